"""Notes optimisers' steps: a `fused=True` one, like many outside PyTorch, leaves version counters alone."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_steps = 0
_last_step_by_id: dict[int, int] = {}
_last_compiled_step: object = None


class Moment(NamedTuple):
    steps: int
    last_compiled_step: object


def _note(optimizer: Optimizer, *_: object) -> None:
    global _steps, _last_compiled_step
    if not torch.compiler.is_compiling():
        _steps += 1
        stepped = (id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        _last_step_by_id.update(dict.fromkeys(stepped, _steps))
    elif any(group.get("fused") for group in optimizer.param_groups):
        _last_compiled_step = []  # A new object on each run. A count would compile the step each time.


@cache
def start_noting() -> None:
    register_optimizer_step_post_hook(_note)


def now() -> Moment:
    return Moment(_steps, _last_compiled_step)


def stepped_since(moment: Moment, tensors: Iterable[Tensor | None]) -> bool:
    """Whether an optimiser may have changed one of `tensors`, which were all alive at that moment."""
    if moment.last_compiled_step is not _last_compiled_step:
        return True
    return moment.steps != _steps and any(_last_step_by_id.get(id(t), 0) > moment.steps for t in tensors)
