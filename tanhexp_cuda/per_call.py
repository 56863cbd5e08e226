"""One activation for each call, where a block calls the same attribute several times.

Users pickle these: the class path and the names of the hooks are a stored format.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class _Turn(threading.local):
    """How far one thread has come through the block."""

    def __init__(self) -> None:
        self.calls = 0
        self.in_block = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class PerCall(nn.ModuleList):
    """Stands in for a module like ResNet's `relu`: a block's n-th call goes to the n-th entry."""

    def __init__(self, activations: Iterable[nn.Module]) -> None:
        super().__init__(activations)
        self._turn = _Turn()

    def count_within(self, block: nn.Module) -> None:
        """Start from the first entry whenever `block` is called."""
        block.register_forward_pre_hook(self._enter_block)
        block.register_forward_hook(self._leave_block, always_call=True)

    def upcoming(self) -> nn.Module:
        """The activation that this thread's next call goes to."""
        return self[self._turn.calls % len(self)]

    def forward(self, x: Tensor) -> Tensor:
        turn, activation = self._turn, self.upcoming()
        if turn.in_block:
            turn.calls += 1
        elif not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "an activation with a module for each call was recomputed apart from its block, "
                "so it cannot tell which call this is; checkpoint the whole block, as in "
                "checkpoint(block, x), or give each call an attribute of its own"
            )
        else:
            # block.forward(x) runs no hooks, so the count has to come round by itself.
            turn.calls = (turn.calls + 1) % len(self)
        return activation(x)

    def _enter_block(self, block: nn.Module, args: Any) -> None:
        self._turn.calls = 0
        self._turn.in_block = True

    def _leave_block(self, block: nn.Module, args: Any, output: Any) -> None:
        calls = self._turn.calls
        self._turn.calls = 0
        self._turn.in_block = False
        # There is no output when the block raised.
        if output is not None and calls not in (0, len(self)):
            raise RuntimeError(
                f"{type(block).__name__} called one activation {calls} times, but {len(self)} "
                "times on example_inputs, so calls cannot be matched with their modules; give "
                "each call an attribute of its own, or convert this block without example_inputs"
            )
