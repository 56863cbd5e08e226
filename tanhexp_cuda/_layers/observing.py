"""A record of what each activation was really fused with. Hooks cannot tell, since they stop the fusing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import nn
from torch.compiler import is_compiling


@dataclass
class Call:
    activation: nn.Module | None
    """None for the function `tanhexp`."""
    fused_with: tuple[str, ...] = ()
    """Some of "norm", "residual", "gate" and "bias"."""
    layer: nn.Module | None = None
    """The norm or convolution that it was fused with."""
    reason: str | None = None
    """Why it ran alone, where that is known."""


_calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)


@contextmanager
def observed() -> Iterator[list[Call]]:
    """Collects this thread's eager activation calls from rewritten code and from `BatchNormTanhExp`."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def note(
    activation: nn.Module | None,
    fused_with: tuple[str, ...] = (),
    layer: nn.Module | None = None,
    reason: str | None = None,
) -> Call | None:
    if is_compiling() or (calls := _calls.get()) is None:
        return None
    calls.append(Call(activation, fused_with, layer, reason))
    return calls[-1]
