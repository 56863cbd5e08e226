"""Figures that both reports draw."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from .results import SETTING


def plot_curves(runs: pd.DataFrame, path: Path) -> None:
    """One panel per setting: validation accuracy by epoch, or loss where there is no accuracy."""
    settings = runs.groupby(SETTING)
    columns = min(len(settings), 4)
    rows = -(-len(settings) // columns)
    figure = Figure((4 * columns + 2, 3 * rows + 1), layout="constrained")
    colours = {name: colormaps["tab20"](i) for i, name in enumerate(sorted(set(runs["activation"])))}
    lines = {}
    for position, ((dataset, network, examples, epochs, _), setting) in enumerate(settings, 1):
        score = "accuracy" if "accuracy" in setting.dropna(axis=1) else "loss"
        axes = figure.add_subplot(rows, columns, position, xlabel="epoch", ylabel=f"validation {score}")
        axes.set_title(f"{dataset}, {network}, {examples} examples", fontsize=10)
        for name, curves in setting.groupby("activation")[f"{score}_curve"]:
            mean = np.mean(curves.tolist(), axis=0)
            [lines[name]] = axes.plot(range(1, epochs + 1), mean, ".-", color=colours[name], markersize=3)
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    figure.savefig(path)
