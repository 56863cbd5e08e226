"""Tables and plots for the paper on switching activations."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from .plots import plot_curves
from .results import SETTING, Record, beside_paper, summarise, write_table
from .task import FOLDS

_TIE = 1e-9  # means of equal accuracies may differ by rounding


def corrected_t_test(differences: np.ndarray) -> float:
    """The two-sided p-value of paired folds, allowing for their shared training rows (Nadeau and Bengio)."""
    count = len(differences)
    if count < 2:
        return np.nan
    if not differences.any():
        return 1.0
    error = np.sqrt(differences.var(ddof=1) * (1 / count + 1 / (FOLDS - 1)))
    return 2 * stats.t.sf(abs(differences.mean()) / error, count - 1) if error else 0.0


def compare(pair: pd.Series, first: pd.Series, second: pd.Series) -> Record:
    """Compares a pair with each of its activations alone, from accuracy curves indexed by seed and fold."""
    shared = pd.concat({"pair": pair, "1": first, "2": second}, axis=1, join="inner")
    folds = {name: pd.DataFrame(curves.tolist(), shared.index) for name, curves in shared.items()}
    seeds = {name: curves.groupby("seed").mean().to_numpy() for name, curves in folds.items()}
    row: Record = {"seeds": len(seeds["pair"])}
    for rival in "12":
        differences = (folds["pair"] - folds[rival]).to_numpy()[:, -1]
        row[f"bc{rival}"] = int((seeds["pair"][:, -1] > seeds[rival][:, -1] + _TIE).sum())
        row[f"gain{rival}"] = differences.mean()
        row[f"p{rival}"] = corrected_t_test(differences)
    # The paper's threshold is the lowest accuracy that the three reach; here, per seed.
    threshold = np.min([curves[:, -1] for curves in seeds.values()], axis=0)
    row["threshold"] = threshold.mean()
    for name, curves in seeds.items():
        row[f"epochs_{name}"] = (curves >= threshold[:, None] - _TIE).argmax(axis=1).mean() + 1
    return row


def _comparisons(runs: pd.DataFrame) -> Iterator[Record]:
    for setting, group in runs.groupby(SETTING):
        curves = dict(list(group.set_index(["seed", "fold"]).groupby("activation")["accuracy_curve"]))
        for name, pair in curves.items():
            alone = [curves.get(2 * letter, pair[:0]) for letter in name]
            if name[0] != name[1] and len(
                pair.index.intersection(alone[0].index).intersection(alone[1].index)
            ):
                yield dict(zip(SETTING, setting, strict=True)) | {"activation": name} | compare(pair, *alone)


def _pairs_table(runs: pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame(_comparisons(runs))
    if len(table):
        # Hundreds of comparisons: q is p adjusted for all of them (Benjamini and Hochberg).
        p = table[["p1", "p2"]].to_numpy()
        q = np.full_like(p, np.nan)
        q[~np.isnan(p)] = stats.false_discovery_control(p[~np.isnan(p)])
        table = beside_paper(table.assign(q1=q[:, 0], q2=q[:, 1]), ["paper_bc1", "paper_bc2"])
    return table


def _variances_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Medians over all data sets, seeds and folds."""
    stages = {
        stage: pd.DataFrame(runs[f"{stage}_variances"].tolist(), runs["activation"])
        .groupby("activation")
        .median()
        for stage in ("initial", "trained")
    }
    return pd.concat(stages, names=["stage"]).reset_index()


def _plot_gains(pairs: pd.DataFrame, path: Path) -> None:
    figure = Figure((8, 6), layout="constrained")
    axes = figure.add_subplot(
        xlabel="accuracy of a pair minus the better of its two activations alone, in points"
    )
    names = pairs["dataset"] + ", " + pairs["network"]
    gains = 100 * pairs[["gain1", "gain2"]].min(axis=1)
    colours = np.where(pairs["activation"].str.contains("E"), "tab:orange", "tab:blue")
    axes.scatter(gains, names, c=colours, s=14)
    axes.set_title("One dot per pair: orange with TanhExp, blue without", fontsize=10)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.grid(alpha=0.3)
    axes.invert_yaxis()
    figure.savefig(path)


def report(runs: pd.DataFrame, out: Path, data: Path | None) -> None:
    write_table(summarise(runs, ["accuracy", "loss", "train_accuracy"], ["majority"]), out, "accuracy")
    if len(pairs := _pairs_table(runs)):
        write_table(pairs, out, "pairs")
        _plot_gains(pairs, out / "gains.png")
    if len(tabular := runs[runs["network"] == "mlp"]):
        write_table(_variances_table(tabular), out, "variances")
    plot_curves(runs, out / "curves.png")
