"""Tables and plots for the paper on TanhExp's variants."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .anomalies import read_anomalous
from .plots import plot_curves
from .results import summarise, write_table


def _plot_anomalies(runs: pd.DataFrame, data: Path | None, path: Path) -> None:
    series, labelled = read_anomalous(data)
    window = np.flatnonzero(labelled)[[0, -1]]
    figure = Figure((9, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 3])
    top.plot(series.to_numpy(), linewidth=0.5, color="black")
    top.set(title="art_daily_jumpsdown.csv, with NAB's labelled window shaded", ylabel="value")
    groups = runs.sort_values("seed").groupby(["activation", "examples", "epochs"])
    for position, (_, group) in enumerate(groups):
        height = 0.8 / len(group)
        offsets = position - 0.4 + height * (np.arange(len(group)) + 0.5)
        for rows, offset in zip(group["flagged_rows"], offsets, strict=True):
            bottom.vlines(rows, offset - 0.4 * height, offset + 0.4 * height, color="tab:red", linewidth=0.5)
    bottom.set_yticks(range(len(groups)), [f"{name}, {epochs} epochs" for name, _, epochs in groups.groups])
    bottom.set(title="Flagged rows, one line per seed", xlabel="row", ylim=(len(groups) - 0.5, -0.5))
    for axes in (top, bottom):
        axes.axvspan(*window, color="tab:blue", alpha=0.15)
    figure.savefig(path)


def report(runs: pd.DataFrame, out: Path, data: Path | None) -> None:
    learned = ["mean_abs_alpha", "mean_abs_a"]
    classifiers, detectors = runs[runs["dataset"] != "nab"], runs[runs["dataset"] == "nab"]
    if len(classifiers):
        table = summarise(classifiers, ["accuracy", "loss"], ["train_accuracy", "majority", *learned])
        write_table(table.drop(columns="fits"), out, "accuracy")
    if len(detectors):
        detectors = detectors.assign(detected=(detectors["flagged_inside"] > 0).astype(float))
        table = summarise(
            detectors, ["loss", "threshold", "flagged_inside", "flagged_outside"], ["detected", *learned]
        )
        write_table(table.drop(columns=["fits", "paper_accuracy", "paper_loss"]), out, "anomalies")
        _plot_anomalies(detectors, data, out / "anomalies.png")
    plot_curves(runs, out / "curves.png")
