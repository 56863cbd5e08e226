"""One activation for each call, where a block calls the same attribute several times.

Users pickle these: the class paths, attribute names and names of the hooks are a stored format.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class _Turn:
    """How far one thread has come through the block."""

    def __init__(self) -> None:
        self.calls = 0
        self.in_block = False

    def move_to(self, calls: int, in_block: bool) -> None:
        if torch.compiler.is_dynamo_compiling():
            # torch 2.11 refuses any write within a compiled checkpoint(), even one that is undone there.
            unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
            unchecked(_Turn._write, self, calls, in_block)
        else:
            self._write(calls, in_block)

    def _write(self, calls: int, in_block: bool) -> None:
        self.calls, self.in_block = calls, in_block


class _PerThread(threading.local):
    """The turn is an object of its own because compiled code loses writes to a `threading.local`."""

    def __init__(self) -> None:
        self.turn = _Turn()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class PerCall(nn.ModuleList):
    """Stands in for a module like ResNet's `relu`: a block's n-th call goes to the n-th entry."""

    def __init__(self, activations: Iterable[nn.Module]) -> None:
        super().__init__(activations)
        self._thread = _PerThread()
        self._last_hook_id = 0

    def count_within(self, block: nn.Module) -> None:
        """Start from the first entry whenever `block` is called."""
        block.register_forward_pre_hook(self._enter_block)
        self._last_hook_id = block.register_forward_hook(self._leave_block, always_call=True).id

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Each process numbers hooks from 0, so a later hook on the block could overwrite ours.
        RemovableHandle.next_id = max(RemovableHandle.next_id, self._last_hook_id + 1)

    def upcoming(self) -> nn.Module:
        """The activation that this thread's next call goes to."""
        return self[self._thread.turn.calls % len(self)]

    def take(self) -> nn.Module:
        """Counts a call, and returns the activation that it goes to."""
        turn, activation = self._thread.turn, self.upcoming()
        if turn.in_block:
            turn.move_to(turn.calls + 1, True)
        elif not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "an activation with a module for each call was recomputed apart from its block, "
                "so it cannot tell which call this is; checkpoint the whole block, as in "
                "checkpoint(block, x), or give each call an attribute of its own"
            )
        else:
            # block.forward(x) runs no hooks, so the count has to come round by itself.
            turn.move_to((turn.calls + 1) % len(self), False)
        return activation

    def forward(self, x: Tensor) -> Tensor:
        return self.take()(x)

    def _enter_block(self, block: nn.Module, args: Any) -> None:
        self._thread.turn.move_to(0, True)

    def _leave_block(self, block: nn.Module, args: Any, output: Any) -> None:
        calls = self._thread.turn.calls
        self._thread.turn.move_to(0, False)
        # There is no output when the block raised.
        if output is not None and calls not in (0, len(self)):
            raise RuntimeError(
                f"{type(block).__name__} called one activation {calls} times, but {len(self)} "
                "times on example_inputs, so calls cannot be matched with their modules; give "
                "each call an attribute of its own, or convert this block without example_inputs"
            )
