"""Benchmark results: rows that name their hardware, appended to a CSV file as they come."""

import csv
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import tanhexp_cuda
from benchmarks.report import ENVIRONMENT

Row = dict[str, Any]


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
        self.environment = {
            "benchmark": benchmark,
            "device": device.type,
            "hardware": _hardware(device),
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
            "backend": tanhexp_cuda.backend(device),
        }
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+", newline="", errors="replace") as file:
                file.seek(0)
                header = next(csv.reader(file), None)
                if header is None:
                    csv.writer(file, lineterminator="\n").writerow(self.columns)
                elif header != self.columns:
                    raise SystemExit(f"{path} holds something other than this benchmark's results")
            if resume:
                earlier = pd.read_csv(path).to_dict("records")
                self.rows = [row for row in earlier if self.environment.items() <= row.items()]

    def has(self, **values: object) -> bool:
        return any(values.items() <= row.items() for row in self.rows)

    def add(self, rows: Sequence[Row]) -> None:
        rows = [self.environment | row for row in rows]
        self.rows += rows
        if self.path is not None:
            with self.path.open("a", newline="") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerows(rows)

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=self.columns)


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
