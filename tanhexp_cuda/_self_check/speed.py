"""A brief timing beside the typed formula."""

import timeit
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import functional

_CHANNELS = 16
# Large enough to show the kernels, not the cost of calling them.
SHAPES = {"cpu": (16, _CHANNELS, 64, 64), "cuda": (512, _CHANNELS, 64, 64)}
_CALLS = 3


def timings(device: torch.device) -> Iterator[tuple[str, float, float]]:
    """Each form of the parameters, with our milliseconds and the formula's, forward and backward."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=device).uniform_(low, high).requires_grad_()

    x = uniform(-3, 2, *SHAPES[device.type])
    for form, length in (("fixed", 0), ("learned", 1), ("per channel", _CHANNELS)):
        inputs = [x, uniform(0.5, 1.5, length), uniform(-0.5, 0.5, length)] if length else [x]
        yield form, _milliseconds(functional.tanhexp, inputs), _milliseconds(_formula, inputs)


def _formula(x: Tensor, alpha: Tensor | None = None, a: Tensor | None = None) -> Tensor:
    if alpha is None or a is None:
        return x * torch.tanh(torch.exp(x))
    return x * torch.tanh(torch.exp(alpha.view(-1, 1, 1) * x) + a.view(-1, 1, 1))


def _milliseconds(activation: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    gradient = torch.ones_like(inputs[0])

    def run() -> None:
        for _ in range(_CALLS):
            torch.autograd.grad(activation(*inputs), inputs, gradient)
        if gradient.is_cuda:
            torch.cuda.synchronize(gradient.device)

    return min(timeit.repeat(run, number=1, repeat=6)) / _CALLS * 1e3
