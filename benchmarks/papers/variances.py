"""The second paper's case study: how much variance each hidden layer passes on."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.ops import Permute

from .networks import StackedLinear
from .task import PADDING, Examples


def layer_variances(model: nn.Sequential, examples: Examples) -> list[dict[str, float]]:
    """Per run, each hidden layer's variance of output and of d(loss)/d(input): over rows, mean of units."""
    x, targets = examples
    before, after = [], []
    for layer in model:
        if not isinstance(layer, StackedLinear | Permute):
            before.append(x)
            after.append(x := layer(x))
        else:
            x = layer(x)
    gradients = torch.autograd.grad(cross_entropy(x, targets, reduction="sum"), before)
    measured: dict[str, Tensor] = {f"output_{depth}": value.detach() for depth, value in enumerate(after, 1)}
    measured |= {f"gradient_{depth}": value for depth, value in enumerate(gradients, 1)}
    return [
        {name: value[real, run].var(0).mean().item() for name, value in measured.items()}
        for run, real in enumerate(targets.T != PADDING)
    ]
