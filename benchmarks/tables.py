"""Summaries of benchmark rows. Every ratio is a peer's time over ours: above 1, we are faster."""

import pandas as pd

from benchmarks.cases import SMALL
from benchmarks.measure import PEERS

_WORST_SHOWN = 8


def speedups(rows: pd.DataFrame) -> pd.DataFrame:
    """Our rows by case and phase, with each peer's ratio, and `best` of formula and compiled."""
    keys = ["case", "phase"]
    times = rows.pivot(index=keys, columns="contender", values="microseconds")
    peaks = rows.pivot(index=keys, columns="contender", values="peak_bytes").reindex(columns=PEERS)
    ours = rows[rows.contender == "ours"].set_index(keys).rename(columns={"compiled": "traced"})
    ours = ours.join(times.reindex(columns=PEERS).div(times["ours"], axis=0))
    return ours.assign(
        best=ours[["formula", "compiled"]].min(axis=1),
        formula_bytes=peaks["formula"],
        tenth_bytes=peaks["tenth"],
    ).reset_index()


def whole_calls(ratios: pd.DataFrame) -> pd.DataFrame:
    """One row per case: forward and backward together, where that was timed."""
    whole = ratios[ratios.phase.isin(["both", "inference"])]
    return pd.concat([whole, ratios[~ratios.case.isin(whole.case)]])


def best_peer_name(ratios: pd.DataFrame) -> str:
    """What `best` stands for: the formula is not the best peer if its compiled form was left out."""
    both = ratios.compiled.notna() & (ratios.formula.notna() | ratios.traced)
    return "the best peer" if both.all() else "the formula"


def kernels(rows: pd.DataFrame) -> str:
    ratios = speedups(rows)
    whole = whole_calls(ratios)
    table = {
        "case": whole.case.where(whole.phase.isin(["both", "inference"]), whole.case + " " + whole.phase),
        "us": whole.microseconds.round(1),
        "GB/s": whole.gb_per_s.round(1),
        "MiB": (whole.peak_bytes / 2**20).round(1),
        "formula MiB": (whole.formula_bytes / 2**20).round(1),
        **{peer: whole[peer] for peer in PEERS},
    }
    if whole.phase.isin(["both", "inference"]).all():
        for phase, label in (("forward", "fwd"), ("backward", "bwd")):
            part = ratios[ratios.phase == phase].set_index("case")
            table[f"{label} us"] = whole.case.map(part.microseconds).round(1)
            table[f"{label} floor"] = whole.case.map(part.floor)
    return _markdown(pd.DataFrame(table))


def calls(rows: pd.DataFrame) -> str:
    whole = whole_calls(speedups(rows))
    table = {"case": whole.case, "us per layer": whole.microseconds}
    table |= {f"{peer} us": whole[peer] * whole.microseconds for peer in PEERS}
    table["cost over Mish or PReLU"] = _call_cost(whole)
    return _markdown(pd.DataFrame(table))


def sweep(rows: pd.DataFrame) -> str:
    whole = whole_calls(speedups(rows))
    # A small call's distance from the floor says nothing about its kernel.
    rankings = {"the floor": (whole[whole.elements > SMALL], "floor"), best_peer_name(whole): (whole, "best")}
    parts = []
    for title, (cases, column) in rankings.items():
        worst = cases.dropna(subset=column).nsmallest(_WORST_SHOWN, column)
        if len(worst):
            table = worst[["case", "microseconds", "floor", "formula", "compiled"]]
            parts.append(f"Furthest from {title}:\n\n{_markdown(table)}")
    return "\n\n".join([*parts, _markdown(_targets(whole))])


def models(rows: pd.DataFrame) -> str:
    keys = ["model", "batch", "dtype", "mode"]
    rows = rows.sort_values(keys, kind="stable", ascending=[True, True, True, False])
    table = rows[[*keys, "variant"]].assign(
        ms=rows.milliseconds, MiB=(rows.peak_bytes / 2**20).round(), loss=rows.first_loss
    )
    for peer in ("native", "formula"):
        base = rows[keys].join(rows[rows.variant == peer].set_index(keys), on=keys)
        table[f"speed over {peer}"] = base.milliseconds / rows.milliseconds
        table[f"memory over {peer}"] = rows.peak_bytes / base.peak_bytes
    return _markdown(table)


def _call_cost(whole: pd.DataFrame) -> pd.Series:
    return 1 / whole.mish.where(whole.form == "fixed", whole.prelu)


def _targets(whole: pd.DataFrame) -> pd.DataFrame:
    gpu, cpu = whole.device == "cuda", whole.device == "cpu"
    plain, norm = whole.op == "plain", whole.op.str.startswith("batch_norm")
    large = gpu & (whole.elements >= 16e6)
    medium = cpu & whole.elements.between(2**16, 2**22) & whole.dtype.isin(["float32", "bfloat16"])
    single = medium & plain & (whole.dtype == "float32")
    fixed = whole.form == "fixed"
    best = best_peer_name(whole)
    typed = whole.compiled.where(whole.traced, whole.formula)
    at_least = [
        ("any case: speed over the formula", typed, "1"),
        ("dense, 16M up: share of floor", whole.floor[large & whole.dense & ~norm], "0.95, 0.85"),
        ("the same, BatchNorm", whole.floor[large & whole.dense & norm], "0.85, 0.75"),
        ("the same, not dense", whole.floor[large & ~whole.dense], ""),
        (f"64K to 4M, plain: speed over {best}", whole.best[medium & plain], "3"),
        (f"64K to 4M, fused: speed over {best}", whole.best[medium & ~plain], "2"),
        ("64K to 4M, float32 fixed: speed over GELU", whole.gelu[single & fixed], "1"),
        ("64K to 4M, float32 learned: speed over GELU", whole.gelu[single & ~fixed], "1"),
        ("1M up: speed over one thread", whole.one_thread[whole.elements >= 1e6], "1.8"),
    ]
    small = plain & (whole.elements <= SMALL)
    at_most = [
        ("small, plain: cost over Mish or PReLU", _call_cost(whole)[small], "1.25"),
        ("ten times the size: time", 1 / whole.tenth, "10"),
        ("ten times the size: memory", whole.peak_bytes / whole.tenth_bytes, "10"),
    ]
    return pd.DataFrame(
        [
            (group, values.count(), values.median(), values.agg(worst), target and sign + target)
            for groups, worst, sign in ((at_least, "min", ">= "), (at_most, "max", "<= "))
            for group, values, target in groups
            if values.count()
        ],
        columns=["group", "cases", "median", "worst", "target"],
    )


def _markdown(table: pd.DataFrame) -> str:
    table = table.dropna(axis=1, how="all").round(2).astype(object)
    return table.where(table.notna(), None).to_markdown(index=False, tablefmt="github")
