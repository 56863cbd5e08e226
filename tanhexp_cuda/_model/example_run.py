"""Running a model on example inputs to see how each activation is called."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..modules import TanhExpBase
from ..per_call import Caller, calling_frames, place_of
from .channels import Channels, ChannelTracker
from .sites import Site, class_of_function, is_target
from .undoing import ExampleInputs, call_on_copies, effects_undone


@dataclass(eq=False)
class Visit:
    """One call of a module. Each call has its own object."""

    module: nn.Module
    depth: int  # how many calling frames lay outside this call


@dataclass
class SiteCall:
    """One call of a site's activation."""

    site: Site
    within: tuple[Visit, ...]  # outermost first
    callers: list[Caller]  # innermost first
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    channels: Channels | None


@dataclass
class Observations:
    calls: list[SiteCall] = field(default_factory=list)
    # How often each module called a function such as F.gelu itself, by the function's name.
    functions: Counter[tuple[nn.Module, str]] = field(default_factory=Counter)
    visits: Counter[nn.Module] = field(default_factory=Counter)


class _Recorder(TorchFunctionMode):
    """Follows a forward pass: the modules through hooks on each, and the functions as a mode."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = Observations()
        self.within: list[Visit] = []
        self.channels = ChannelTracker()
        self.frames: dict[FrameType, int] = {}
        self.in_site = False

    def enter(self, module: nn.Module, args: Any) -> None:
        self.within.append(Visit(module, len(calling_frames(inspect.currentframe()))))
        self.seen.visits[module] += 1

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        # This hook also runs if an earlier pre-hook raised, in which case `enter` never ran.
        if self.within and self.within[-1].module is module:
            self.within.pop()
        self.channels.note_module(module, args, output)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.channels.note_function(name, args, kwargs, result)
        kind = class_of_function(name)
        if kind is not None and self.within and not self.in_site:
            module = self.within[-1].module
            if not isinstance(module, kind | TanhExpBase) and not is_target(type(module), None):
                self.seen.functions[module, name.rstrip("_")] += 1
        return result

    def call_site(self, site: Site, x: Tensor) -> Tensor:
        frames = calling_frames(inspect.currentframe())
        runs = [self.frames.setdefault(frame, len(self.frames)) for frame in frames]
        callers = [Caller(f.f_code.co_name, run, *place_of(f)) for f, run in zip(frames, runs, strict=True)]
        within, channels = tuple(self.within), self.channels.of(x)
        self.seen.calls.append(SiteCall(site, within, callers, x.shape, x.dtype, x.device, channels))
        self.in_site = True
        try:
            return site.original(x)
        finally:
            self.in_site = False


class _Probe(nn.Module):
    """Replaces a site's activation during the run. A hook could not tell apart sites that share a module."""

    def __init__(self, site: Site, recorder: _Recorder) -> None:
        super().__init__()
        self.site, self.recorder = site, recorder

    def forward(self, input: Tensor) -> Tensor:
        return self.recorder.call_site(self.site, input)


def run_example(
    model: nn.Module, sites: list[Site], inputs: ExampleInputs, *, training: bool
) -> Observations:
    """Runs the model once and undoes the effects. With `training`, all but the norms keep their modes."""
    recorder = _Recorder()
    with effects_undone(model), ExitStack() as stack:
        stack.callback(recorder.frames.clear)
        set_modes(model, training=training)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(recorder.enter))
                stack.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        for site in sites:
            site.install(_Probe(site, recorder))
        with recorder:
            call_on_copies(model, inputs)
    return recorder.seen


def set_modes(model: nn.Module, *, training: bool) -> None:
    # A model may override train() to merge weights, so that is not called. Norms cannot train on one sample.
    for module in model.modules():
        module.training &= training and not hasattr(module, "track_running_stats")


def observe(model: nn.Module, sites: list[Site], inputs: ExampleInputs) -> Observations:
    """What `inputs` makes the model call, in eval mode and, if that misses a site, in training."""
    seen = run_example(model, sites, inputs, training=False)
    reached = {call.site for call in seen.calls}
    # Auxiliary heads run only in training.
    if model.training and (missed := [site for site in sites if site not in reached]):
        seen.calls += run_example(model, missed, inputs, training=True).calls
    return seen
