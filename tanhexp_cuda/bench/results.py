"""Benchmark results: rows that name their hardware, appended to a CSV file as they come."""

import ast
import csv
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._native.loader import backend

Row = dict[str, Any]

ENVIRONMENT = ("benchmark", "device", "hardware", "threads", "torch", "backend")


class Results:
    """Collects rows. An existing file is added to, and only if it has the same columns.

    With `resume`, the file's rows of the same benchmark and machine count as collected.
    """

    def __init__(
        self, benchmark: str, columns: Sequence[str], device: torch.device, path: Path | None, resume: bool
    ) -> None:
        self.path = path
        self.columns = [*ENVIRONMENT, *columns]
        self.rows: list[Row] = []
        self.environment = environment(benchmark, device)
        if path is None:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+", newline="", errors="replace") as file:
                file.seek(0)
                earlier = csv.DictReader(file)
                if earlier.fieldnames is None:
                    csv.writer(file, lineterminator="\n").writerow(self.columns)
                elif earlier.fieldnames != self.columns:
                    raise SystemExit(f"{path} holds something other than this benchmark's results")
                elif resume:
                    rows = ({column: _parsed(cell) for column, cell in row.items()} for row in earlier)
                    self.rows = [row for row in rows if self.environment.items() <= row.items()]
        except (OSError, csv.Error) as error:
            raise SystemExit(f"cannot add results to {path}: {error}") from None

    def has(self, **values: object) -> bool:
        return any(values.items() <= row.items() for row in self.rows)

    def add(self, rows: Sequence[Row]) -> None:
        rows = [dict.fromkeys(self.columns) | self.environment | row for row in rows]
        self.rows += rows
        if self.path is not None:
            with self.path.open("a", newline="") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerows(rows)


def environment(benchmark: str, device: torch.device) -> Row:
    """The values of the `ENVIRONMENT` columns."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    values = (
        benchmark,
        device.type,
        hardware,
        torch.get_num_threads(),
        str(torch.__version__),
        backend(device),
    )
    return dict(zip(ENVIRONMENT, values, strict=True))


def _parsed(cell: str) -> object:
    try:
        return ast.literal_eval(cell)
    except (ValueError, SyntaxError):
        return cell or None
