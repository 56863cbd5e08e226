"""Finished runs, kept as JSON files that are written whole or not at all."""

import json
import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from .files import DataError

SETTING = ["dataset", "network", "examples", "epochs", "dtype"]  # runs are compared only within one setting
KEY = [*SETTING, "activation", "seed", "fold"]

Record = dict[str, Any]


def key(record: Record) -> tuple[Any, ...]:
    return tuple(record[field] for field in KEY)


def save(out: Path, records: list[Record]) -> None:
    path = out / "runs" / f"{records[0]['dataset']}-{uuid.uuid4().hex}.partial"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(records))
    path.replace(path.with_suffix(".json"))


def load(out: Path) -> dict[tuple[Any, ...], Record]:
    records: dict[tuple[Any, ...], Record] = {}
    for path in sorted(out.glob("runs/*.json")):
        try:
            records |= {key(record): record for record in json.loads(path.read_text())}
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} is damaged ({error}). Delete it to repeat its runs.") from error
    return records


def write_table(table: pd.DataFrame, out: Path, name: str) -> None:
    table.to_csv(out / f"{name}.csv", index=False, float_format="%.5g")
    (out / f"{name}.md").write_text(table.to_markdown(index=False, floatfmt=".4g") + "\n")


def beside_paper(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Adds the figures that the papers print, where they print one."""
    on = ["dataset", "network", "activation"]
    return table.merge(
        pd.read_csv(Path(__file__).with_name("published.csv"))[on + columns], how="left", on=on
    )


def _mean(scores: pd.Series) -> float:
    return scores.mean(skipna=False)  # a run that diverged must not drop out of the mean


def summarise(runs: pd.DataFrame, spread: list[str], plain: list[str]) -> pd.DataFrame:
    """Means over seeds, each seed being the mean of its folds, with the deviation of the `spread` columns."""
    group = [*SETTING, "activation"]
    scores = runs.reindex(columns=[*group, "seed", *spread, *plain])
    seeds = scores.groupby([*group, "seed"]).agg(_mean).groupby(group)
    table = pd.DataFrame({"seeds": seeds.size(), "fits": scores.groupby(group).size()})
    for column in spread + plain:
        table[column] = seeds[column].agg(_mean)
        if column in spread:
            table[f"{column}_sd"] = seeds[column].std()
    table["backend"] = runs.groupby(group)["backend"].agg(lambda names: " ".join(sorted(set(names))))
    return beside_paper(table.reset_index(), ["paper_accuracy", "paper_loss"])
