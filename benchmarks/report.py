"""Print the summary of a benchmark's CSV file, and plot it. Of repeated timings the last counts."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks import plots, tables
from benchmarks.measure import PHASES
from benchmarks.results import ENVIRONMENT

_KERNEL_KEYS = ["case", "phase", "contender"]
_RATIOS = "Under a peer's name: its time over ours."
# For each benchmark: what identifies a timing, its table, its plot, and a legend for the table.
_KINDS = {
    "kernels": (_KERNEL_KEYS, tables.kernels, plots.kernels, _RATIOS),
    "calls": (_KERNEL_KEYS, tables.calls, plots.kernels, "Wall time."),
    "sweep": (_KERNEL_KEYS, tables.sweep, plots.sweep, _RATIOS),
    "models": (
        ["model", "batch", "dtype", "mode", "variant"],
        tables.models,
        plots.models,
        "One training step.",
    ),
}


def show(rows: pd.DataFrame, plot: Path | None) -> None:
    """One table, and one panel of the plot, for each benchmark and machine in the rows."""
    groups = [group for _, group in rows.groupby(list(ENVIRONMENT), sort=False)]
    panels = []
    for group in groups:
        first = group.iloc[0]
        keys, table, draw, legend = _KINDS[first.benchmark.split()[0]]
        group = group.drop_duplicates(keys, keep="last")
        threads = f", {first.threads} thread(s)" if first.device == "cpu" else ""
        title = f"{first.benchmark}: {first.hardware}{threads}, torch {first.torch}, backend {first.backend}"
        print(f"\n{title}. {legend}\n\n{table(group)}", flush=True)
        lines = group.case.nunique() if draw is plots.kernels else 0
        panels.append((title, draw, group, max(4.5, 1 + 0.25 * lines)))

    if plot is not None and panels:
        heights = [height for *_, height in panels]
        figure = Figure((11, sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, draw, group, _) in zip(grid.flat, panels, strict=True):
            draw(group, axes)
            axes.set_title(title, fontsize="medium")
            axes.grid(alpha=0.3)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        plots.save(figure, plot)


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
