"""Running a model on example inputs to see how each activation is called, leaving no trace."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_map_only

from .sites import Site

ExampleInputs = Tensor | tuple[Any, ...] | Mapping[str, Any]


@dataclass(eq=False)
class Visit:
    """One call of a module, told from its other calls by identity."""

    module: nn.Module


@dataclass
class Call:
    """One call of a site's activation."""

    site: Site
    within: tuple[Visit, ...]  # outermost first
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    channel_dim: int


@contextmanager
def _random_state_kept(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([], device_type="cpu"))
        for device in {parameter.device for parameter in model.parameters()}:
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.clear()
    table.update(content)


@contextmanager
def no_trace(model: nn.Module) -> Iterator[None]:
    """Undoes what happens to the attributes, children and buffers, and to the random state."""
    with ExitStack() as stack, _random_state_kept(model), torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            # A lazy module keeps the size that it learns.
            if isinstance(module, LazyModuleMixin | torch.jit.ScriptModule):
                continue
            for table in (vars(module), module._modules, module._buffers):
                stack.callback(_refill, table, dict(table))
            module._buffers.update(tree_map_only(Tensor, torch.clone, dict(module._buffers)))
        yield


def _channel_dim(layer: nn.Module) -> int | None:
    """Where a layer puts its channels, if it is of a kind that says."""
    if isinstance(layer, _ConvNd | _NormBase | nn.GroupNorm):
        return 1
    kind = type(layer)
    # Subclasses of LayerNorm are often channels-first. transformers' Conv1D is a Linear.
    if (
        isinstance(layer, nn.Linear | nn.Bilinear | nn.Embedding | nn.RNNBase | nn.MultiheadAttention)
        or kind in (nn.LayerNorm, nn.RMSNorm)
        or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."))
    ):
        return -1
    return None


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


class _Recorder:
    """Follows a forward pass through hooks on every module."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.within: list[Visit] = []
        self.layer_dim = 1
        self.layer_output: Tensor | None = None
        self.dim_by_rank: dict[int, int] = {}

    def enter(self, module: nn.Module, args: Any) -> None:
        self.within.append(Visit(module))
        # timm's BatchNormAct2d calls its activation before it returns.
        self._note_layer(module, None)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.within.pop()
        self._note_layer(module, output)

    def _note_layer(self, module: nn.Module, output: Any) -> None:
        if (dim := _channel_dim(module)) is not None:
            self.layer_dim = dim
            self.layer_output = output if isinstance(output, Tensor) else None
            if self.layer_output is not None:
                self.dim_by_rank[output.dim()] = dim

    def _follow_channels(self, x: Tensor) -> int:
        """The last layer's channel dimension, or the other one if `x` was permuted since."""
        dim, output = self.layer_dim, self.layer_output
        if x.dim() < 2:
            return -1
        if output is None or output.dim() < 2:
            return dim

        def likeness(candidate: int) -> int:
            if x.size(candidate) != output.size(dim):
                return 0
            return 1 + (_base(x) is _base(output) and x.stride(candidate) == output.stride(dim))

        best = max((dim, -dim), key=likeness)
        # A BatchNorm1d on flattened tokens says nothing about a 3-D tensor of another width.
        return best if likeness(best) else self.dim_by_rank.get(x.dim(), dim)

    def record(self, site: Site, x: Tensor) -> None:
        dim = self._follow_channels(x)
        self.calls.append(Call(site, tuple(self.within), x.shape, x.dtype, x.device, dim))


class _Probe(nn.Module):
    """Takes a site for the run: a hook could not tell apart the sites that share a module."""

    def __init__(self, site: Site, record: Callable[[Site, Tensor], None]) -> None:
        super().__init__()
        self.site, self.record = site, record

    def forward(self, x: Tensor) -> Tensor:
        self.record(self.site, x)
        return self.site.original(x)


def _run(model: nn.Module, sites: list[Site], inputs: ExampleInputs, *, training: bool) -> list[Call]:
    recorder = _Recorder()
    with no_trace(model), ExitStack() as hooks:
        for module in model.modules():
            # Not train(), which a model may override to merge weights. Norms refuse a batch of 1.
            module.training &= training and not isinstance(module, _NormBase)
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(recorder.enter))
                hooks.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        for site in sites:
            site.install(_Probe(site, recorder.record))
        # Copies, because a model may write to its inputs.
        if isinstance(inputs, Mapping):
            model(**tree_map_only(Tensor, torch.clone, dict(inputs)))
        else:
            args = inputs if isinstance(inputs, tuple) else (inputs,)
            model(*tree_map_only(Tensor, torch.clone, args))
    return recorder.calls


def observe(model: nn.Module, sites: list[Site], inputs: ExampleInputs) -> list[Call]:
    """The calls that `inputs` makes to `sites`, in order."""
    calls = _run(model, sites, inputs, training=False)
    reached = {id(call.site.original) for call in calls}
    missed = [site for site in sites if id(site.original) not in reached]
    if missed and model.training:
        # Auxiliary heads run only in training.
        calls += _run(model, missed, inputs, training=True)
    return calls
