"""Notes optimisers' steps: a `fused=True` one, like many outside PyTorch, leaves version counters alone."""

from collections.abc import Iterable
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_steps = 0
_last_step: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


@cache
def start_counting() -> None:
    def count(optimizer: Optimizer, *_: object) -> None:
        global _steps
        if not torch.compiler.is_compiling():  # Each new count would compile the step again.
            _steps += 1
            _last_step[optimizer] = _steps

    register_optimizer_step_post_hook(count)


def steps_so_far() -> int:
    return _steps


def stepped_since(steps: int, tensors: Iterable[Tensor | None]) -> bool:
    """Whether an optimiser that holds one of `tensors` has stepped since `steps_so_far()` gave `steps`."""
    if steps == _steps:
        return False
    identities = set(map(id, tensors))
    # keyrefs() is a copy, so another thread's optimiser may step meanwhile.
    optimizers = [
        optimizer for ref in _last_step.keyrefs() if (optimizer := ref()) and _last_step[optimizer] > steps
    ]
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return any(id(parameter) in identities for group in groups for parameter in group["params"])
