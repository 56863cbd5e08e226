"""The activations under comparison, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any

from torch import nn

import tanhexp_cuda

Layer = Callable[[int], nn.Module]  # makes the activation for a number of channels


@dataclass(frozen=True)
class Activation:
    layers: tuple[Layer, ...]
    weight_decay: float = 0.0
    spare_alpha: bool = False

    def alternate(self) -> Layer:
        """Returns a factory that takes the layers in turn, starting with the first."""
        layers = cycle(self.layers)
        return lambda channels: next(layers)(channels)

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        if self.spare_alpha:
            return tanhexp_cuda.parameter_groups(model, self.weight_decay)
        return [{"params": list(model.parameters()), "weight_decay": self.weight_decay}]


LETTERS: dict[str, Layer] = {
    "S": lambda _: nn.Sigmoid(),
    "T": lambda _: nn.Tanh(),
    "R": lambda _: nn.ReLU(),
    "E": lambda _: tanhexp_cuda.TanhExp(),
}
PAIRS = {
    first + second: Activation((LETTERS[first], LETTERS[second]))
    for first, second in product(LETTERS, LETTERS)
}


def _learn_alpha(start: float) -> tuple[Layer]:
    return (lambda _: tanhexp_cuda.LearnableTanhExp(alpha=start, learn="alpha"),)


VARIANTS = {
    "relu": Activation((LETTERS["R"],)),
    "tanh": Activation((LETTERS["T"],)),
    "tanhexp": Activation((LETTERS["E"],)),
    "learn-alpha": Activation(_learn_alpha(1.0)),
    "fixed-a": Activation((lambda _: tanhexp_cuda.TanhExp(a=0.1),)),
    "learn-a": Activation((lambda _: tanhexp_cuda.LearnableTanhExp(learn="a"),)),
    "per-channel": Activation((lambda channels: tanhexp_cuda.LearnableTanhExp(channels),)),
}

# Ways in which a learned alpha might end near 0, where the function is linear, and their controls.
ALPHA_STUDY = {
    "alpha-from-0": Activation(_learn_alpha(0.0)),
    "alpha-held-at-0": Activation((lambda _: tanhexp_cuda.TanhExp(alpha=0.0),)),
    "decay-5e-4": Activation(_learn_alpha(1.0), weight_decay=5e-4),
    "decay-5e-4-spared": Activation(_learn_alpha(1.0), weight_decay=5e-4, spare_alpha=True),
    "decay-1e-2": Activation(_learn_alpha(1.0), weight_decay=1e-2),
    "decay-1e-2-spared": Activation(_learn_alpha(1.0), weight_decay=1e-2, spare_alpha=True),
}

ACTIVATIONS = VARIANTS | ALPHA_STUDY | PAIRS
