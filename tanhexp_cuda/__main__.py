"""Say which kernels are in use, check their gradients, and time them briefly beside the typed formula."""

import argparse
import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from . import backend, tanhexp
from ._native import loader

CHANNELS = 16
# The batch that is timed: large enough to show the kernels, not the cost of calling them.
BATCH = {"cpu": 16, "cuda": 512}

Activation = Callable[..., Tensor]


def formula(x: Tensor, alpha: Tensor | None = None, a: Tensor | None = None) -> Tensor:
    if alpha is None or a is None:
        return x * torch.tanh(torch.exp(x))
    return x * torch.tanh(torch.exp(alpha.view(-1, 1, 1) * x) + a.view(-1, 1, 1))


def make_forms(batch: int, side: int, device: str, dtype: torch.dtype) -> dict[str, list[Tensor]]:
    """The arguments of each form of the activation."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype).uniform_(low, high).requires_grad_()

    x = uniform(-3, 2, batch, CHANNELS, side, side)
    return {
        "fixed": [x],
        "learned": [x, uniform(0.5, 1.5, 1), uniform(-0.5, 0.5, 1)],
        "per channel": [x, uniform(0.5, 1.5, CHANNELS), uniform(-0.5, 0.5, CHANNELS)],
    }


def is_correct(inputs: list[Tensor]) -> bool:
    matches = torch.allclose(tanhexp(*inputs), formula(*inputs), rtol=1e-12, atol=1e-14)  # type: ignore[arg-type]
    return matches and torch.autograd.gradcheck(tanhexp, tuple(inputs), raise_exception=False)


def milliseconds(activation: Activation, inputs: list[Tensor], calls: int = 5) -> float:
    """The best time of one forward and backward pass."""
    gradient = torch.ones_like(inputs[0])

    def run() -> None:
        for _ in range(calls):
            torch.autograd.grad(activation(*inputs), inputs, gradient)
        if gradient.is_cuda:
            torch.cuda.synchronize()

    return min(timeit.repeat(run, number=1, repeat=6)) / calls * 1e3


def report(device: str) -> bool:
    """Prints the table of one device, and returns whether every check passed."""
    checked = make_forms(2, 2, device, torch.float64)
    timed = make_forms(BATCH[device], 64, device, torch.float32)
    name = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"\n{device} ({name}): forward + backward of float32 {tuple(timed['fixed'][0].shape)}")
    print(f"  {'form':<12}{'gradcheck':>10}{'tanhexp':>12}{'formula':>12}{'speed-up':>10}")
    passed = True
    for form, inputs in timed.items():
        correct = is_correct(checked[form])
        passed &= correct
        ours, typed = milliseconds(tanhexp, inputs), milliseconds(formula, inputs)
        verdict = "ok" if correct else "FAILED"
        print(f"  {form:<12}{verdict:>10}{ours:9.3f} ms{typed:9.3f} ms{typed / ours:9.1f}x")
    return passed


def main() -> int:
    argparse.ArgumentParser(prog="python -m tanhexp_cuda", description=__doc__).parse_args()
    torch.manual_seed(0)
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    print(f"torch {torch.__version__}")
    for device in devices:
        print(f"{device} backend: {backend(device)}", flush=True)
    if "cuda" not in devices:
        print(f"cuda backend: {'compiled, but there is ' if 'cuda' in loader.KERNEL_DEVICES else ''}no GPU")
    if loader.extension is not None:
        print(f"binary: {loader.extension.__file__}")
    passed = [report(device) for device in devices]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
