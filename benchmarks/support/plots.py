"""Plots of benchmark rows, each onto axes that it is given."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.support import tables
from tanhexp_cuda.bench.cases import PEERS

_MARKERS = "|osv^*<>DP"


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def kernels(rows: pd.DataFrame, axes: Axes) -> None:
    whole = tables.whole_calls(tables.speedups(rows))
    for index, (peer, marker) in enumerate(zip(PEERS, _MARKERS, strict=True)):
        if whole[peer].count():
            axes.scatter(whole[peer], whole.case, marker=marker, color=f"C{index}", label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("peer's time / ours")
    axes.invert_yaxis()


def sweep(rows: pd.DataFrame, axes: Axes) -> None:
    whole = tables.whole_calls(tables.speedups(rows))
    axes.scatter(whole.elements, whole.best, s=14, label=tables.best_peer_name(whole))
    axes.scatter(whole.elements, whole.floor, s=14, marker="x", label="the floor")
    axes.axhline(1, color="black", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="elements", ylabel="peer's time / ours")
    axes.yaxis.set_major_formatter("{x:g}")


def models(rows: pd.DataFrame, axes: Axes) -> None:
    rows = rows.assign(
        run=rows[["model", "batch", "layout", "task", "mode"]].astype(str).agg(" ".join, axis=1)
    )
    times = rows.pivot_table("milliseconds", "run", "variant", sort=False)
    times.div(times.min(axis=1), axis=0).plot.barh(ax=axes, width=0.8, ylabel="")
    axes.set_xlabel("time of a step / the fastest variant's")
    axes.invert_yaxis()
