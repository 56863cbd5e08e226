"""What the training loop needs from a data set and its network."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.model_selection import KFold
from torch import Tensor, nn

from .activations import Layer

FOLDS = 5
PADDING = -100  # the label that cross_entropy ignores

Findings = list[dict[str, Any]]  # one entry per run


class Run(NamedTuple):
    seed: int
    fold: int | None  # None validates on the last fifth, as Keras's validation_split=0.2 does

    @property
    def own_seed(self) -> int:
        return self.seed * FOLDS + (self.fold or 0)

    def rows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The training rows and the validation rows."""
        if self.fold is None:
            return np.arange(count * 4 // 5), np.arange(count * 4 // 5, count)
        return list(KFold(FOLDS, shuffle=True, random_state=self.seed).split(range(count)))[self.fold]


class Examples(NamedTuple):
    inputs: Tensor
    targets: Tensor


class Split(NamedTuple):
    train: Examples
    validation: Examples


class Task(ABC):
    """A loaded data set and the network for it."""

    examples: int
    stacks_runs = False  # whether one model holds many runs, along the last axis of its output

    @abstractmethod
    def split(self, runs: tuple[Run, ...], device: torch.device) -> Split: ...

    @abstractmethod
    def model(self, act: Layer, runs: tuple[Run, ...], device: torch.device) -> nn.Sequential: ...

    def findings_before(self, model: nn.Sequential, split: Split) -> Findings:
        """Measurements of the untrained model."""
        return [{}]

    def findings_after(self, model: nn.Sequential, split: Split) -> Findings:
        """Measurements of the trained model, besides its loss and accuracy."""
        return [{}]


def majority_accuracy(train_labels: Tensor, validation_labels: Tensor) -> float:
    """The score of always answering with the commonest training label."""
    commonest = train_labels[train_labels != PADDING].bincount().argmax()
    return ((validation_labels == commonest).sum() / (validation_labels != PADDING).sum()).item()
