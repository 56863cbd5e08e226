"""Summaries of the rows of the benchmarks that run whole models."""

import pandas as pd

from benchmarks.support.tables import markdown


def models(rows: pd.DataFrame) -> str:
    keys = ["model", "batch", "dtype", "layout", "task", "mode"]
    rows = rows.sort_values(keys, kind="stable", ascending=[True, True, True, False, False, False])
    table = rows[[*keys, "variant"]].assign(
        ms=rows.milliseconds, MiB=(rows.peak_bytes / 2**20).round(), loss=rows.first_loss
    )
    # What a step adds to the weights, the optimizer's state and the batch.
    added = rows.assign(
        held=(rows.held_bytes - rows.resident_bytes).where(rows.task == "training"),
        peak=rows.peak_bytes - rows.resident_bytes,
    )
    native = _peer(added, keys, "native")
    shares = {
        "held over native": added.held / native.held,
        "step's peak over native": added.peak / native.peak,
    }
    return markdown(table.assign(**_ratios(rows, keys, "native"), **shares, **_ratios(rows, keys, "formula")))


def pinn(rows: pd.DataFrame) -> str:
    keys = ["points", "steps", "form"]
    columns = {
        "relative error %": 100 * rows.error,
        "seconds": rows.seconds,
        "ms per step": rows.milliseconds,
        "MiB": rows.peak_bytes / 2**20,
    }
    return markdown(rows[[*keys, "variant"]].assign(**columns, **_ratios(rows, keys, "formula")))


def exported(rows: pd.DataFrame) -> str:
    keys = ["model", "batch", "runtime", "form"]
    table = rows[[*keys, "variant"]].assign(**{"ms": rows.milliseconds, "error %": 100 * rows.error})
    return markdown(table.assign(**_ratios(rows, keys, "native"), **_ratios(rows, keys, "formula")))


def mnist(rows: pd.DataFrame) -> str:
    titles = {
        "variant": "variant",
        "accuracy": "test accuracy %",
        "seconds": "seconds",
        "final_loss": "final loss",
        "largest_loss_gap": "largest gap to formula's loss",
    }
    table = rows[list(titles)].rename(columns=titles)
    return table.to_markdown(index=False, tablefmt="github", floatfmt=".4g")


def _peer(rows: pd.DataFrame, keys: list[str], variant: str) -> pd.DataFrame:
    """For each row, the row of `variant` with the same keys."""
    return rows[keys].join(rows[rows.variant == variant].set_index(keys), on=keys)


def _ratios(rows: pd.DataFrame, keys: list[str], peer: str) -> dict[str, pd.Series]:
    """Each row's speed, and memory if it was measured, over the variant `peer` with the same keys."""
    base = _peer(rows, keys, peer)
    ratios = {f"speed over {peer}": base.milliseconds / rows.milliseconds}
    if "peak_bytes" in rows:
        ratios[f"memory over {peer}"] = rows.peak_bytes / base.peak_bytes
    return ratios
