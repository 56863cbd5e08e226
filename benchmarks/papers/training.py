"""The one training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from .cuda import graphed
from .task import PADDING, Examples, Split

Groups = list[dict[str, Any]]


def sgd(groups: Groups, rate: float, device: torch.device) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, rate)


def adam(groups: Groups, rate: float, device: torch.device) -> torch.optim.Optimizer:
    # A CUDA graph sees the rate decay only if it is a tensor. eps is Keras's.
    return torch.optim.Adam(
        groups, torch.tensor(rate, device=device), eps=1e-7, fused=True, capturable=device.type == "cuda"
    )


def rmsprop(groups: Groups, rate: float, device: torch.device) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(groups, rate, alpha=0.9, eps=1e-7, capturable=device.type == "cuda")


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    optimizer: Callable[[Groups, float, torch.device], torch.optim.Optimizer]
    rate: float
    rate_decay: float = 1.0  # per epoch; for Adam only
    bfloat16: bool = False


def _losses(output: Tensor, targets: Tensor) -> Tensor:
    """One loss per example and stacked run."""
    if targets.is_floating_point():
        return (output - targets).square().flatten(1).mean(1)
    return cross_entropy(output.float(), targets, reduction="none")


class Training:
    """Trains one model. Iterating over `steps` does the work, so that several can take turns."""

    def __init__(self, model: nn.Sequential, groups: Groups, split: Split, recipe: Recipe, seed: int) -> None:
        self.model, self.split, self.recipe, self.seed = model, split, recipe, seed
        self.device = split.train.inputs.device
        self.optimizer = recipe.optimizer(groups, recipe.rate, self.device)
        self.steps_per_epoch = -(-len(split.train.inputs) // recipe.batch_size)
        self.validation: list[dict[str, Tensor]] = []  # after each epoch

    def _forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.recipe.bfloat16, cache_enabled=False):
            return self.model(inputs)

    def _step(self, rows: Tensor) -> None:
        inputs, targets = (tensor.index_select(0, rows) for tensor in self.split.train)
        self.optimizer.zero_grad()
        _losses(self._forward(inputs), targets).mean(0).sum().backward()
        self.optimizer.step()

    def _batches(self) -> Tensor:
        """Rows as (epoch, step, batch). An epoch's last batch is filled up from its first."""
        count, generator = len(self.split.train.inputs), torch.Generator().manual_seed(self.seed)
        orders = [torch.randperm(count, generator=generator) for _ in range(self.recipe.epochs)]
        positions = torch.arange(self.steps_per_epoch * self.recipe.batch_size) % count
        return torch.stack(orders)[:, positions.view(self.steps_per_epoch, -1)].to(self.device)

    def steps(self) -> Iterator[None]:
        step = graphed(self._step) if self.device.type == "cuda" else self._step
        schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, self.recipe.rate_decay)
        for epoch in self._batches():
            self.model.train()
            for rows in epoch:
                step(rows)
                yield
            schedule.step()
            self.validation.append(self.evaluate(self.split.validation))

    @torch.no_grad()
    def evaluate(self, examples: Examples) -> dict[str, Tensor]:
        """The mean loss and, for a classifier, the accuracy: each a vector with one entry per run."""
        self.model.eval()
        output, targets = torch.cat([self._forward(x) for x in examples.inputs.split(1024)]), examples.targets
        if targets.is_floating_point():
            return {"loss": _losses(output, targets).mean().view(1)}
        scores = {"loss": _losses(output, targets), "accuracy": output.argmax(1) == targets}
        count = (targets != PADDING).sum(0)
        return {name: (score.sum(0, dtype=torch.float64) / count).view(-1) for name, score in scores.items()}
