"""Summaries of kernel timings. Every ratio is a peer's time over ours: above 1, we are faster."""

import pandas as pd

from tanhexp_cuda.bench import table as core
from tanhexp_cuda.bench.cases import PEERS, SMALL, USES
from tanhexp_cuda.bench.results import Row

_WORST_SHOWN = 8


def speedups(rows: pd.DataFrame) -> pd.DataFrame:
    """Our rows by case and phase, with each peer's ratio, and `best` of formula and compiled."""
    keys = ["case", "phase"]
    times = rows.pivot(index=keys, columns="contender", values="microseconds")
    peaks = rows.pivot(index=keys, columns="contender", values="peak_bytes").reindex(columns=PEERS)
    ours = rows[rows.contender == "ours"].set_index(keys).rename(columns={"compiled": "traced"})
    ours = ours.join(times.reindex(columns=PEERS).div(times["ours"], axis=0).astype(float))
    return ours.assign(
        use=ours.reindex(columns=["use"]).use.astype(object).fillna("first"),  # a file may lack the column
        promoted=[core.is_promoted(row) for row in records(ours)],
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
    ratios = ratios[ratios.use == "first"]
    both = ratios.compiled.notna() & (ratios.formula.notna() | ratios.traced)
    return "the best peer" if both.all() else "the formula"


def kernels(rows: pd.DataFrame) -> str:
    return core.kernels(records(rows))


def uses(rows: pd.DataFrame) -> str:
    whole = whole_calls(speedups(rows))
    table = {
        "case": _marked_cases(whole),
        "us": whole.microseconds.round(1),
        "speed over formula": whole.formula,
        "MiB": whole.peak_bytes / 2**20,
        "memory over formula": whole.peak_bytes / whole.formula_bytes,
    }
    return markdown(pd.DataFrame(table)) + _promotion_note(whole)


def calls(rows: pd.DataFrame) -> str:
    whole = whole_calls(speedups(rows))
    table = {"case": whole.case, "us per layer": whole.microseconds}
    table |= {f"{peer} us": whole[peer] * whole.microseconds for peer in PEERS}
    table["cost over Mish or PReLU"] = _call_cost(whole)
    return markdown(pd.DataFrame(table))


def sweep(rows: pd.DataFrame) -> str:
    whole = whole_calls(speedups(rows))
    # A small call's distance from the floor says nothing about its kernel.
    rankings = {"the floor": (whole[whole.elements > SMALL], "floor"), best_peer_name(whole): (whole, "best")}
    parts = []
    for title, (cases, column) in rankings.items():
        worst = cases.dropna(subset=column).nsmallest(_WORST_SHOWN, column)
        if len(worst):
            table = worst.assign(case=_marked_cases)[["case", "microseconds", "floor", "formula", "compiled"]]
            parts.append(f"Furthest from {title}:\n\n{markdown(table)}")
    return "\n\n".join([*parts, markdown(_groups_of_cases(whole))]) + _promotion_note(whole)


def _call_cost(whole: pd.DataFrame) -> pd.Series:
    return 1 / whole.mish.where(whole.form == "fixed", whole.prelu)


def _promotion_note(whole: pd.DataFrame) -> str:
    return f"\n\n{core.PROMOTION_NOTE}" if (whole.promoted & whole.formula.notna()).any() else ""


def _marked_cases(whole: pd.DataFrame) -> pd.Series:
    return whole.case.mask(whole.promoted & whole.formula.notna(), whole.case + f" {core.PROMOTED}")


def _groups_of_cases(every: pd.DataFrame) -> pd.DataFrame:
    whole = every[every.use == "first"]
    gpu, cpu = whole.device == "cuda", whole.device == "cpu"
    plain, norm = whole.op == "plain", whole.op.str.contains("norm")
    large = gpu & (whole.elements >= 16e6)
    medium = cpu & whole.elements.between(2**16, 2**22) & whole.dtype.isin(["float32", "bfloat16"])
    single = medium & plain & (whole.dtype == "float32")
    best = best_peer_name(whole)
    more_is_better = {
        "eager: speed over the formula": whole.formula,
        "eager: speed over the compiled formula": whole.compiled[~whole.traced],
        "compiled: speed over the compiled formula": whole.compiled[whole.traced],
        "dense, 16M up, no norm: share of floor": whole.floor[large & whole.dense & ~norm],
        "dense, 16M up, norms: share of floor": whole.floor[large & whole.dense & norm],
        "not dense, 16M up: share of floor": whole.floor[large & ~whole.dense],
        f"64K to 4M, plain: speed over {best}": whole.best[medium & plain],
        f"64K to 4M, fused: speed over {best}": whole.best[medium & ~plain],
        "64K to 4M, plain float32: speed over GELU": whole.gelu[single],
        "1M up: speed over one thread": whole.one_thread[whole.elements >= 1e6],
        "a subclass of Tensor: speed over the formula": every.formula[every.case.str.contains("subclass")],
        **{f"use={use}: speed over the formula": every.formula[every.use == use] for use in USES[1:]},
    }
    less_is_better = {
        "small, plain: cost over Mish or PReLU": _call_cost(whole)[plain & (whole.elements <= SMALL)],
        "ten times the size: time": 1 / every.tenth,
        "ten times the size: memory": every.peak_bytes / every.tenth_bytes,
    }
    return pd.DataFrame(
        [
            (group, values.count(), values.median(), values.agg(worst))
            for groups, worst in ((more_is_better, "min"), (less_is_better, "max"))
            for group, values in groups.items()
            if values.count()
        ],
        columns=["group", "cases", "median", "worst"],
    )


def markdown(table: pd.DataFrame) -> str:
    return core.markdown(records(table))


def records(table: pd.DataFrame) -> list[Row]:
    """The rows as the timing core has them, with None for an empty cell."""
    return table.astype(object).where(table.notna(), None).to_dict("records")
