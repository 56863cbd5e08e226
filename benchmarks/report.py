"""Print the summary of a benchmark's CSV file, and plot it. Of repeated timings the last counts."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.support import model_tables, plots, tables
from tanhexp_cuda.bench import table
from tanhexp_cuda.bench.cases import PHASES
from tanhexp_cuda.bench.command import KERNEL_KEYS
from tanhexp_cuda.bench.results import ENVIRONMENT


class Kind(NamedTuple):
    """How one benchmark is shown. `keys` are the columns that identify a timing."""

    keys: Sequence[str]
    table: Callable[[pd.DataFrame], str]
    draw: Callable[[pd.DataFrame, Axes], None] | None
    legend: str


MODEL_KEYS = ("model", "batch", "dtype", "layout", "task", "mode", "variant")
EXPORTED_KEYS = ("model", "batch", "runtime", "form", "variant")

_MODELS_LEGEND = (
    "One step. `held` is what forward leaves for backward; it and `step's peak` leave out "
    "the weights, the optimizer's state and the batch, which `MiB` and `memory` count."
)
_KINDS = {
    "kernels": Kind(KERNEL_KEYS, tables.kernels, plots.kernels, table.RATIOS_LEGEND),
    "calls": Kind(KERNEL_KEYS, tables.calls, plots.kernels, "Wall time."),
    "uses": Kind(KERNEL_KEYS, tables.uses, plots.kernels, "Memory is the peak, beyond the inputs."),
    "sweep": Kind(KERNEL_KEYS, tables.sweep, plots.sweep, table.RATIOS_LEGEND),
    "models": Kind(MODEL_KEYS, model_tables.models, plots.models, _MODELS_LEGEND),
    "pinn": Kind(["points", "steps", "form", "variant"], model_tables.pinn, None, "Burgers' equation."),
    "exported": Kind(EXPORTED_KEYS, model_tables.exported, None, "Inference."),
    "mnist": Kind(["variant"], model_tables.mnist, None, "Per-channel alpha and a."),
}


def markdown(rows: pd.DataFrame) -> str:
    """One table for each benchmark and machine in the rows."""
    parts = []
    for title, kind, group in _groups(rows):
        parts.append(f"{title}. {kind.legend}")
        if len(timed := _timed(group)):
            parts.append(kind.table(timed))
        parts += table.notes(tables.records(group), kind.keys)
    return "\n\n".join(parts)


def with_report(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Makes a timing command end with its tables, and gives it --plot."""
    parser.add_argument("--plot", type=Path, help="draw the results into this image")
    parser.set_defaults(show=lambda rows, options: show(pd.DataFrame(rows), options.plot))
    return parser


def show(rows: pd.DataFrame, plot: Path | None) -> None:
    """Prints the tables, and draws a panel for each that has a plot."""
    print(f"\n{markdown(rows)}", flush=True)
    panels = [(title, kind.draw, group) for title, kind, group in _groups(_timed(rows)) if kind.draw]
    if plot is None or not panels:
        return
    lines = [group.case.nunique() if draw is plots.kernels else 0 for _, draw, group in panels]
    heights = [max(4.5, 1 + 0.25 * count) for count in lines]
    figure = Figure((11, sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, draw, group) in zip(grid.flat, panels, strict=True):
        draw(group, axes)
        axes.set_title(title, fontsize="medium")
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plots.save(figure, plot)


def _timed(rows: pd.DataFrame) -> pd.DataFrame:
    """A row with a note has no time."""
    return rows[rows.note.isna()] if "note" in rows else rows


def _groups(rows: pd.DataFrame) -> Iterator[tuple[str, Kind, pd.DataFrame]]:
    for _, group in rows.groupby(list(ENVIRONMENT), sort=False):
        first = group.iloc[0]
        kind = _KINDS[first.benchmark.split()[0]]
        yield table.title(first), kind, group.drop_duplicates(list(kind.keys), keep="last")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="+", type=Path)
    parser.add_argument("--phase", choices=PHASES, help="show this phase of the kernels alone")
    parser.add_argument("--plot", type=Path, help="draw the results into this image")
    options = parser.parse_args(arguments)
    frames = []
    for path in options.csv:
        try:
            frames.append(pd.read_csv(path))
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path}: {error}")
        if not set(ENVIRONMENT) <= set(frames[-1].columns):
            parser.error(f"{path} holds no benchmark results")
    rows = pd.concat(frames, ignore_index=True)
    if options.phase:
        rows = rows[rows.reindex(columns=["phase"]).phase == options.phase]
    show(rows, options.plot)


if __name__ == "__main__":
    main()
