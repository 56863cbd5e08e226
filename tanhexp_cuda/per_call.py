"""One activation for each call, where a block calls the same attribute several times.

Users pickle these: the class paths, attribute names and names of the hooks are a stored format.
"""

import dis
import inspect
import threading
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ._torch_compat import call_with_side_effects, hooks_of, is_in_backward

_SKIPPED_FRAMES = (f"{__package__}.", nn.Module.__module__)


class Caller(NamedTuple):
    """One frame on the way from a block to its activation, as seen for the example."""

    function: str
    invocation: int  # equal for calls that one run of that function made
    place: int = 0  # The call is on this one of the function's lines of code,
    places: int = 0  # of so many. Blank lines and comments do not count.


def place_of(frame: FrameType) -> tuple[int, int]:
    lines = {line for *_, line in frame.f_code.co_lines() if line and line > frame.f_code.co_firstlineno}
    return sum(line <= frame.f_lineno for line in lines), len(lines)


def calling_frames(frame: FrameType | None) -> list[FrameType]:
    """The stack, innermost first, without this package's frames and those of `nn.Module.__call__`."""
    frames = []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_SKIPPED_FRAMES):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _callers_from(stored: Sequence[Sequence[Any]]) -> list[list[Caller]]:
    """0.3.0 stored "file.py:function+line" where there is now the function's name."""
    return [[Caller(at.split(":")[-1].partition("+")[0], *rest) for at, *rest in entry] for entry in stored]


class _Progress:
    """How many calls one thread has made: within the block, and from each function outside it."""

    def __init__(self) -> None:
        self.calls = 0
        self.in_block = False
        self.unfinished: dict[int, tuple[FrameType, int]] = {}

    def move_to(self, calls: int, in_block: bool) -> None:
        call_with_side_effects(_Progress._write, self, calls, in_block)

    def _write(self, calls: int, in_block: bool) -> None:
        self.calls, self.in_block = calls, in_block

    def next_entry(self, frame: FrameType, callers: dict[int, Caller]) -> int:
        """Holding `frame` tells its run from the next. The last call lets go of it, and of its tensors."""
        entries, (place, places) = list(callers), place_of(frame)
        earlier, calls = self.unfinished.pop(entries[0], (frame, 0))
        if earlier is not frame:
            # An exception may end a run at any call, but a run that returned must have made them all.
            if dis.opname[earlier.f_code.co_code[earlier.f_lasti]].startswith("RETURN"):
                raise _miscounted(f"the previous run of {frame.f_code.co_name}", calls, len(entries))
            calls = 0
        # In a function whose code has been edited, only the order of the calls is known.
        if places == callers[entries[calls]].places and place != callers[entries[calls]].place:
            raise _unmatched(f"from another line of {frame.f_code.co_name} than for example_inputs")
        if calls + 1 < len(entries):
            self.unfinished[entries[0]] = frame, calls + 1
        return entries[calls]


class _PerThread(threading.local):
    """The progress is an object of its own because compiled code loses writes to a `threading.local`."""

    def __init__(self) -> None:
        self.progress = _Progress()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class PerCall(nn.ModuleList):
    """Stands in for a module like ResNet's `relu`: a block's n-th call goes to the n-th entry.

    Outside a call of the block, as in `vae.decode(z)`, a function's n-th call goes to the entry that its n-th
    call had for the example. `only_forward` says that no method but the block's `forward` names the
    activation.
    """

    only_forward = False  # Pickles from before 0.3.0 lack it.

    def __init__(
        self,
        activations: Iterable[nn.Module],
        callers: Sequence[Sequence[Caller]] = (),
        *,
        only_forward: bool = False,
    ) -> None:
        super().__init__(activations)
        self.callers, self.only_forward = _callers_from(callers), only_forward
        self._thread = _PerThread()
        self._last_hook_id = 0

    def count_within(self, block: nn.Module) -> None:
        """Start from the first entry whenever `block` is called."""
        block.register_forward_pre_hook(self._enter_block)
        self._last_hook_id = block.register_forward_hook(self._leave_block, always_call=True).id

    def counts_within(self, block: object) -> bool:
        hooks = hooks_of(block) if isinstance(block, nn.Module) else ()
        return any(getattr(table[key], "__self__", None) is self for table, key, _ in hooks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "callers": _callers_from(state.get("callers", ()))})
        # Each process numbers hooks from 0, so a later hook on the block could overwrite ours.
        RemovableHandle.next_id = max(RemovableHandle.next_id, self._last_hook_id + 1)

    def take(self) -> nn.Module:
        """Counts a call, and returns the activation that it goes to."""
        progress = self._thread.progress
        calls, in_block = progress.calls, progress.in_block
        if torch.compiler.is_dynamo_compiling():
            if not (in_block or self.only_forward):
                raise _unmatched()
        elif not (in_block and self.only_forward):
            frames = calling_frames(inspect.currentframe())
            # A KeyboardInterrupt skips the hook that ends the block, and leaves `in_block` set.
            if not (in_block and any("forward" in frame.f_code.co_name for frame in frames)):
                return self[progress.next_entry(*self._match_caller(frames))]
        # A compiled block.forward(x) runs no hooks, so there the count wraps to 0 after the last entry.
        progress.move_to(calls + 1 if in_block else (calls + 1) % len(self), in_block)
        return self[calls % len(self)]

    def _match_caller(self, frames: list[FrameType]) -> tuple[FrameType, dict[int, Caller]]:
        """The innermost frame whose function ran just once on this path for the example, and its entries."""
        # Pickles from before 0.3.0 have no callers. In backward, their `forward` may be a part of the block.
        callers = self.callers or [[] if is_in_backward() else [Caller("forward", 0)]] * len(self)
        known = {caller.function for entry in callers for caller in entry}
        # Tools such as higher and accelerate put a `patched_forward` or `new_forward` around each module.
        frames = [f for f in frames if f.f_code.co_name in known or not f.f_code.co_name.endswith("_forward")]
        entries = list(range(len(self)))
        for depth, frame in enumerate(frames):
            at_depth = {entry: callers[entry][depth] for entry in entries if depth < len(callers[entry])}
            entries = [entry for entry, caller in at_depth.items() if caller.function == frame.f_code.co_name]
            if len({at_depth[e].invocation for e in entries}) == 1 and not self._is_outside_block(frame):
                return frame, {entry: at_depth[entry] for entry in entries}
        raise _unmatched()

    def _is_outside_block(self, frame: FrameType) -> bool:
        """A module around the block has methods of the same names, such as `forward`."""
        owner = frame.f_locals.get("self")
        inner = owner.modules() if isinstance(owner, nn.Module) else ()
        return any(module is not owner and self.counts_within(module) for module in inner)

    def forward(self, input: Tensor) -> Tensor:
        return self.take()(input)

    def _enter_block(self, block: nn.Module, args: Any) -> None:
        self._thread.progress.move_to(0, True)

    def _leave_block(self, block: nn.Module, args: Any, output: Any) -> None:
        calls = self._thread.progress.calls
        self._thread.progress.move_to(0, False)
        # There is no output when the block raised.
        if output is not None and calls not in (0, len(self)):
            raise _miscounted(type(block).__name__, calls, len(self))


def _miscounted(caller: str, calls: int, expected: int) -> RuntimeError:
    return RuntimeError(
        f"{caller} called one activation {calls} times, but {expected} times on example_inputs, so calls "
        "cannot be matched with their modules; give each call an attribute of its own, or convert this "
        "block without example_inputs"
    )


def _unmatched(how: str = "apart from its block") -> RuntimeError:
    return RuntimeError(
        f"an activation with a module for each call was called {how}, and cannot tell which "
        "call this is; call, compile or checkpoint the whole block, as in checkpoint(block, x), or give each "
        "call an attribute of its own"
    )
