"""The tables of `bench` and `compare`, and what the project's other tables share with them."""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from tabulate import tabulate

from .cases import PEERS
from .results import Row
from .timing import NOISE_WARNING

RATIOS_LEGEND = "Under a peer's name: its time over ours, so more than 1 is a win."
PROMOTED = "†"
PROMOTION_NOTE = (
    f"{PROMOTED} The formula's float32 parameters promote this 16-bit input to float32, which doubles its "
    "memory traffic. torch.compile does not pay for that, so `compiled` is the fairer peer."
)

_PROFILE_LEGEND = (
    "Each kernel, by the profiler. `passes` is how often the floor reads or writes a tensor in that time."
)
_WHOLE_PHASES = ("both", "inference")
_LONGEST_NAME = 100


def title(row: Row) -> str:
    """The benchmark and the machine that a row comes from."""
    threads = f", {row['threads']} thread(s)" if row["device"] == "cpu" else ""
    return f"{row['benchmark']}: {row['hardware']}{threads}, torch {row['torch']}, backend {row['backend']}"


def markdown(lines: Sequence[Row]) -> str:
    """Leaves out empty columns, and rounds to two decimals."""
    columns = dict.fromkeys(column for line in lines for column in line)
    filled = [column for column in columns if any(line.get(column) is not None for line in lines)]
    cells = [[line.get(column) for column in filled] for line in lines]
    rounded = [[round(cell, 2) if isinstance(cell, float) else cell for cell in line] for line in cells]
    return tabulate(rounded, filled, tablefmt="github")


def notes(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Paragraphs on what was not timed, and on noise. `keys` are the columns that identify a row."""
    untimed = [
        f"- {' '.join(str(row[key]) for key in keys if row[key] is not None)}: {row['note']}"
        for row in rows
        if row.get("note")
    ]
    paragraphs = ["\n".join(["Not timed:", *untimed])] if untimed else []
    if noisy := sum(bool(row.get("noisy")) for row in rows):
        paragraphs.append(f"{noisy} of {len(rows)} timings are {NOISE_WARNING}")
    return paragraphs


def kernels(rows: Sequence[Row]) -> str:
    """A line for each case, or for each of its phases if they were not timed together."""
    timings: dict[str, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row["microseconds"] is not None:
            timings[row["case"]][row["phase"]][row["contender"]] = row
    lines, profiled = [], []
    for phases in timings.values():
        whole = [phase for phase in phases if phase in _WHOLE_PHASES]
        lines += [_line(phases[phase]) for phase in whole or phases]
        for phase, label in (("forward", "fwd"), ("backward", "bwd")):
            if whole and phase in phases:
                part = _line(phases[phase])
                lines[-1] |= {f"{label} us": part["us"], f"{label} floor": part["floor"]}
        for contenders in phases.values():
            profiled += _profiled_lines(contenders)
    parts = [markdown(lines)]
    if any(line["case"].endswith(PROMOTED) for line in lines):
        parts.append(PROMOTION_NOTE)
    if profiled:
        parts += [_PROFILE_LEGEND, markdown(profiled)]
    return "\n\n".join(parts)


def comparison(rows: Sequence[Row]) -> str:
    """The first row of each task and mode is the one that the others are compared with."""
    bases = {(row["task"], row["mode"]): row for row in reversed(rows)}
    lines = []
    for row in rows:
        line = {column: row[column] for column in ("task", "mode", "variant")}
        line |= dict.fromkeys(("ms", "speed", "peak MiB", "memory"))
        if not row["note"]:
            line |= {"ms": float(f"{row['milliseconds']:.4g}"), "peak MiB": row["peak_bytes"] / 2**20}
            if not (base := bases[row["task"], row["mode"]])["note"]:
                line["speed"] = base["milliseconds"] / row["milliseconds"]
                line["memory"] = row["peak_bytes"] / base["peak_bytes"]
        lines.append(line | {"note": "noisy" if row["noisy"] else row["note"]})
    parts = [f"{title(rows[0])}. Speed and memory are over the model as it is.", markdown(lines)]
    if any(row["noisy"] for row in rows):
        parts.append(f"Some timings are {NOISE_WARNING}")
    return "\n\n".join(parts)


def is_promoted(row: Row) -> bool:
    """Whether the typed formula computes this row's 16-bit case in float32."""
    return row["form"] == "per_channel" and row["dtype"] in ("float16", "bfloat16")


def _line(contenders: dict[str, Row]) -> Row:
    ours, typed = contenders["ours"], contenders.get("formula")
    name = ours["case"] if ours["phase"] in _WHOLE_PHASES else f"{ours['case']} {ours['phase']}"
    return {
        "case": f"{name} {PROMOTED}" if typed and is_promoted(ours) else name,
        "us": round(ours["microseconds"], 1),
        "GB/s": ours["gb_per_s"] and round(ours["gb_per_s"], 1),
        "MiB": ours["peak_bytes"] / 2**20,
        "formula MiB": typed and typed["peak_bytes"] / 2**20,
        **{
            peer: contenders[peer]["microseconds"] / ours["microseconds"] if peer in contenders else None
            for peer in PEERS
        },
    }


def _profiled_lines(contenders: dict[str, Row]) -> list[Row]:
    ours, floor = contenders["ours"], contenders.get("floor")
    nbytes = ours["elements"] * getattr(torch, ours["dtype"]).itemsize
    return [
        {
            "case": row["case"],
            "phase": row["phase"],
            "kernel": f"`{_kernel_name(name)}`",
            "us": round(row["microseconds"], 1),
            "passes": floor and row["microseconds"] * floor["gb_per_s"] * 1e3 / nbytes,
        }
        for name, row in contenders.items()
        if row["clock"] == "profiler"
    ]


def _kernel_name(signature: str) -> str:
    """A CUDA kernel goes by its C++ signature. This keeps its name and its template arguments."""
    return re.sub(r"^void |\(anonymous namespace\)|\w*::|\([^()]*\)$", "", signature)[:_LONGEST_NAME]
