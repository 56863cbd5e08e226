"""The 15 tabular data sets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torchvision.ops import Permute

from .activations import Layer
from .files import check_shape, data_file
from .networks import two_hidden_layers
from .task import FOLDS, PADDING, Examples, Findings, Run, Split, Task, majority_accuracy
from .variances import layer_variances

_BROWNLEE = "https://raw.githubusercontent.com/jbrownlee/Datasets/d20fcb6402ae34e653d4513b00f39257bb37ed7f/"
_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/"


@dataclass(frozen=True)
class Table:
    """A comma-separated file. Columns are given by position; those not mentioned are numbers."""

    file: str
    shape: tuple[int, int]
    address: str = _BROWNLEE
    label: int = -1
    positive: Callable[[pd.Series], pd.Series] | None = None  # makes two classes of a number
    categories: tuple[int, ...] = ()
    unused: tuple[int, ...] = ()
    zero_is_missing: tuple[int, ...] = ()
    header_rows: int = 0

    def read(self, folder: Path | None) -> tuple[pd.DataFrame, np.ndarray]:
        with data_file(folder, f"tabular/{self.file}", self.address + self.file) as path:
            frame = pd.read_csv(path, header=None, skiprows=self.header_rows, na_values="?")
            check_shape(frame.shape, self.shape)
            labels = frame.pop(frame.columns[self.label])
            if labels.isna().any():
                raise ValueError("a row has no label")
            frame = frame.drop(columns=list(self.unused))
            frame = frame.astype({column: object if column in self.categories else float for column in frame})
            frame = frame.replace({column: {0.0: np.nan} for column in self.zero_is_missing})
            return frame, pd.factorize(self.positive(labels) if self.positive else labels, sort=True)[0]


TABLES = {
    "iris": Table("iris.csv", (150, 5)),
    "wheat-seeds": Table("wheat-seeds.csv", (210, 8)),
    "banknote": Table("banknote_authentication.csv", (1372, 5)),
    "diabetes": Table("pima-indians-diabetes.csv", (768, 9), zero_is_missing=(1, 2, 3, 4, 5)),
    "mushroom": Table(
        "agaricus-lepiota.data", (8124, 23), _UCI + "mushroom/", label=0, categories=tuple(range(1, 23))
    ),
    "heart-disease": Table(
        "processed.cleveland.data", (303, 14), _UCI + "heart-disease/", positive=lambda stage: stage > 0
    ),
    "breast-cancer": Table("breast-cancer-wisconsin.data", (699, 11), unused=(0,)),
    "sonar": Table("sonar.csv", (208, 61)),
    "zoo": Table("zoo.data", (101, 18), _UCI + "zoo/", unused=(0,)),
    "car": Table("car.data", (1728, 7), _UCI + "car/", categories=tuple(range(6))),
    "abalone": Table("abalone.csv", (4177, 9), positive=lambda rings: rings > 9, categories=(0,)),
    "haberman": Table("haberman.csv", (306, 4)),
    "wine": Table("winequality-red.csv", (1599, 12), positive=lambda quality: quality >= 7),
    "ionosphere": Table("ionosphere.csv", (351, 35)),
    "titanic": Table(
        "titanic.csv",
        (891, 12),
        "https://raw.githubusercontent.com/datasciencedojo/datasets/master/",
        label=1,
        categories=(4, 11),
        unused=(0, 3, 8, 10),
        header_rows=1,
    ),
}


def _preprocessing(frame: pd.DataFrame) -> ColumnTransformer:
    numbers = (frame.dtypes == "float64").to_numpy()
    return ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numbers),
            ("categories", OneHotEncoder(handle_unknown="ignore", sparse_output=False), ~numbers),
        ]
    )


class TableTask(Task):
    """Inputs are (row, run, feature) and labels (row, run): each run has its own fold."""

    stacks_runs = True

    def __init__(self, dataset: str, folder: Path | None, examples: int | None) -> None:
        frame, labels = TABLES[dataset].read(folder)
        self.classes = int(labels.max()) + 1
        rows = np.random.default_rng(0).permutation(len(frame))[:examples]  # some files are sorted by class
        self.frame, self.labels, self.examples = frame.iloc[rows], labels[rows], len(rows)
        # Only a width to pad to: a fold may lack a rare category.
        self.features = _preprocessing(self.frame).fit_transform(self.frame).shape[1]

    def split(self, runs: tuple[Run, ...], device: torch.device) -> Split:
        longest = (self.examples - self.examples // FOLDS, -(-self.examples // FOLDS))
        parts = [
            Examples(torch.zeros(length, len(runs), self.features), torch.full((length, len(runs)), PADDING))
            for length in longest
        ]
        for position, run in enumerate(runs):
            train, validation = run.rows(self.examples)
            # Stacked runs share their batches' positions, so each needs its own order of rows.
            train = np.random.default_rng(run.own_seed).permutation(train)
            preprocessing = _preprocessing(self.frame).fit(self.frame.iloc[train])
            for part, rows in zip(parts, (train, validation), strict=True):
                inputs = torch.tensor(preprocessing.transform(self.frame.iloc[rows]))
                part.inputs[: len(rows), position, : inputs.size(1)] = inputs
                part.targets[: len(rows), position] = torch.tensor(self.labels[rows])
        return Split(*(Examples(part.inputs.to(device), part.targets.to(device)) for part in parts))

    def model(self, act: Layer, runs: tuple[Run, ...], device: torch.device) -> nn.Sequential:
        layers = two_hidden_layers(act, self.features, self.classes, [run.own_seed for run in runs])
        return nn.Sequential(*layers, Permute([0, 2, 1])).to(device)

    def findings_before(self, model: nn.Sequential, split: Split) -> Findings:
        return [
            {"majority": majority_accuracy(train, validation), "initial_variances": variances}
            for train, validation, variances in zip(
                split.train.targets.T,
                split.validation.targets.T,
                layer_variances(model, split.train),
                strict=True,
            )
        ]

    def findings_after(self, model: nn.Sequential, split: Split) -> Findings:
        return [{"trained_variances": variances} for variances in layer_variances(model, split.train)]
