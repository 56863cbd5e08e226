"""One activation for each call, where a block calls the same attribute several times.

Users pickle these: the class paths, attribute names and names of the hooks are a stored format.
"""

import inspect
import itertools
import os
import threading
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ._torch_compat import call_with_side_effects, is_in_backward

_SKIPPED_FRAMES = (f"{__package__}.", nn.Module.__module__)


class Caller(NamedTuple):
    """One frame on the way from a block to its activation, as seen for the example."""

    position: str
    invocation: int  # equal for calls that one run of that function made


def calling_frames(frame: FrameType | None) -> list[FrameType]:
    """The stack, innermost first, without this package's frames and those of `nn.Module.__call__`."""
    frames = []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_SKIPPED_FRAMES):
            frames.append(frame)
        frame = frame.f_back
    return frames


def position_of(frame: FrameType) -> str:
    """Lines count from the top of the function, so that edits elsewhere in the file do not move them."""
    code = frame.f_code
    line = (frame.f_lineno or 0) - code.co_firstlineno
    return f"{os.path.basename(code.co_filename)}:{code.co_name}+{line}"


class _Progress:
    """How many calls one thread has made within the block."""

    def __init__(self) -> None:
        self.calls = 0
        self.in_block = False

    def move_to(self, calls: int, in_block: bool) -> None:
        call_with_side_effects(_Progress._write, self, calls, in_block)

    def _write(self, calls: int, in_block: bool) -> None:
        self.calls, self.in_block = calls, in_block


class _PerThread(threading.local):
    """The progress is an object of its own because compiled code loses writes to a `threading.local`."""

    def __init__(self) -> None:
        self.progress = _Progress()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class PerCall(nn.ModuleList):
    """Stands in for a module like ResNet's `relu`: a block's n-th call goes to the n-th entry.

    Outside a call of the block, as in `vae.decode(z)`, the entry is the one that the same line called for the
    example. `only_forward` says that no method but the block's `forward` names the activation.
    """

    # For pickles that lack them.
    callers: Sequence[Sequence[Caller]] = ()
    only_forward = False

    def __init__(
        self,
        activations: Iterable[nn.Module],
        callers: Sequence[Sequence[Caller]] = (),
        *,
        only_forward: bool = False,
    ) -> None:
        super().__init__(activations)
        self.callers, self.only_forward = callers, only_forward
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
        return self[self._index(step=0)]

    def take(self) -> nn.Module:
        """Counts a call, and returns the activation that it goes to."""
        return self[self._index(step=1)]

    def _index(self, step: int) -> int:
        progress = self._thread.progress
        calls = progress.calls
        if torch.compiler.is_dynamo_compiling():
            in_block, counts = progress.in_block, progress.in_block or self.only_forward
        elif progress.in_block and (self.only_forward or not self.callers):
            in_block = counts = True
        else:
            frames = calling_frames(inspect.currentframe())
            # A KeyboardInterrupt skips the hook that ends the block, and leaves `in_block` set.
            in_block = progress.in_block and any("forward" in frame.f_code.co_name for frame in frames)
            if not in_block and self.callers:
                return self._index_by_caller(frames, step)
            counts = in_block or (frames[0].f_code.co_name == "forward" and not is_in_backward())
        if not counts:
            raise _unmatched()
        if step:
            # block.forward(x) runs no hooks, so there the count wraps to 0 after the last entry.
            progress.move_to(calls + 1 if in_block else (calls + 1) % len(self), in_block)
        return calls % len(self)

    def _index_by_caller(self, frames: list[FrameType], step: int) -> int:
        positions = [position_of(frame) for frame in frames]
        agreeing = [_frames_in_common(callers, positions) for callers in self.callers]
        depth = max(agreeing)
        entries = [index for index, count in enumerate(agreeing) if count == depth]
        if not depth or len({self.callers[index][depth - 1].invocation for index in entries}) > 1:
            raise _unmatched()
        # A loop makes several calls from one line. Their count is kept in its frame, and so ends with it.
        counters, key = frames[depth - 1].f_locals, f"<calls to {id(self)} from entry {entries[0]}>"
        calls = counters.get(key, 0)
        if calls >= len(entries):
            raise _unmatched()
        counters[key] = calls + step
        return entries[calls]

    def forward(self, input: Tensor) -> Tensor:
        return self.take()(input)

    def _enter_block(self, block: nn.Module, args: Any) -> None:
        self._thread.progress.move_to(0, True)

    def _leave_block(self, block: nn.Module, args: Any, output: Any) -> None:
        calls = self._thread.progress.calls
        self._thread.progress.move_to(0, False)
        # There is no output when the block raised.
        if output is not None and calls not in (0, len(self)):
            raise RuntimeError(
                f"{type(block).__name__} called one activation {calls} times, but {len(self)} "
                "times on example_inputs, so calls cannot be matched with their modules; give "
                "each call an attribute of its own, or convert this block without example_inputs"
            )


def _frames_in_common(callers: Sequence[Caller], positions: list[str]) -> int:
    """How many of the innermost frames are where they were for the example."""
    same = (caller.position == position for caller, position in zip(callers, positions, strict=False))
    return sum(itertools.takewhile(bool, same))


def _unmatched() -> RuntimeError:
    return RuntimeError(
        "an activation with a module for each call was called apart from its block, and cannot tell which "
        "call this is; call, compile or checkpoint the whole block, as in checkpoint(block, x), or give each "
        "call an attribute of its own"
    )
