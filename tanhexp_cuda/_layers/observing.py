"""A record of what each activation was really fused with. Hooks cannot tell, since they stop the fusing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

# Each one's thread, calls and listener. Testing this list for emptiness is all that an unobserved call pays.
observers: list[tuple[int, list[Any], Callable[..., None]]] = []


@contextmanager
def observed(listener: Callable[..., None] = lambda call, x, y: None) -> Iterator[list[Any]]:
    """Yields a list of this thread's eager `ActivationCall`s. `listener` hears of each as it returns."""
    calls: list[Any] = []
    observers.append((get_ident(), calls, listener))
    try:
        yield calls
    finally:
        observers[:] = [observer for observer in observers if observer[1] is not calls]


def note(call: Any, x: Tensor, y: Tensor, fused_with: tuple[str, ...] = (), layer: Any = None) -> Tensor:
    """Records that `call` made `y` from `x`, and returns `y`."""
    for thread, calls, listener in () if is_compiling() else tuple(observers):
        if thread == get_ident():
            call.fused_with, call.layer = fused_with, layer
            calls += [] if call in calls else [call]  # An activation may run once more, as a gate.
            listener(call, x, y)
    return y
