"""`fuse`: give a model's modules a `forward` that joins each BatchNorm to the TanhExp after it."""

import warnings
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._joining import is_customised, is_fusable_activation, is_plain_tensor, joined
from .._native import loader
from ..batch_norm import BatchNormTanhExp
from ..modules import Activation, check_model
from ..replace.sites import find_sites
from . import optimizer_steps
from .chain import Verdict, is_ordinary_eager
from .deferral import normalize

Model = TypeVar("Model", bound=nn.Module)

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def fuse(model: Model) -> Model:
    """Send every BatchNorm, optional residual add, TanhExp chain through the fused op, in place.

    Chains inside a `forward` are found by the model's first call, which runs them unfused. Results,
    `state_dict` keys, Parameters and hooks stay as they were, and whatever cannot be fused safely
    runs unfused. Calling `fuse` again looks for the chains afresh.
    """
    check_model(model)
    if not any(isinstance(module, Activation) for module in model.modules()) and find_sites(model, None):
        warnings.warn(
            f"fuse found no TanhExp module in {type(model).__name__}: "
            "unless its forward calls tanhexp itself, call replace_activations first",
            stacklevel=2,
        )
    already_fused = {module.norm for module in model.modules() if isinstance(module, BatchNormTanhExp)}
    for module in model.modules():
        if module not in already_fused and not isinstance(module, _Fused) and _may_hold_a_chain(module):
            module.__class__ = _fused_class(module.__class__)  # type: ignore[arg-type]
        if isinstance(module, _DeferringNorm):
            module._verdict = Verdict()
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place, for tools that know a layer by its exact class."""
    check_model(model)
    fused = {name: module for name, module in model.named_modules() if isinstance(module, _Fused)}
    for name, module in fused.items():
        if "_unfused_class" not in vars(type(module)):
            raise ValueError(
                f"{name or 'the model'} became a {type(module).__name__} after fuse, which "
                "unfuse would undo: unfuse before you parametrize or shard"
            )
    for module in fused.values():
        vars(module).pop("_verdict", None)
        module.__class__ = module._unfused_class
    return model


def _may_hold_a_chain(module: nn.Module) -> bool:
    """Only for the classes whose `forward` is known: any other may do anything there."""
    kind = type(module)
    if isinstance(module, nn.Sequential) and kind.forward is nn.Sequential.forward:
        return any(isinstance(a, _NORMS) and isinstance(b, Activation) for a, b in pairwise(module))
    return kind in _NORMS or f"{kind.__module__}.{kind.__name__}" == "timm.layers.norm_act.BatchNormAct2d"


class _Fused(nn.Module):
    """Goes before a module's own class in the bases of the class that `fuse` gives it."""

    _unfused_class: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        state.pop("_verdict", None)
        return restore_fused, (self._unfused_class,), state


class _DeferringNorm(_Fused, _BatchNorm):
    """A norm that can wait and see what its output is used for."""

    @cached_property
    def _verdict(self) -> Verdict:
        return Verdict()

    def _can_defer(self, x: Tensor) -> bool:
        return (
            not torch.compiler.is_compiling()
            and self._verdict.fusable is not False
            and _is_fusable_input(x)
            and x.device.type in loader.KERNEL_DEVICES
            and is_ordinary_eager()
            and not is_customised(self)
        )

    def extra_repr(self) -> str:
        fusable = self._verdict.joined or self._verdict.fusable
        return super().extra_repr() + ("" if fusable is None else f", fused={fusable}")


class _PlainNorm(_DeferringNorm):
    def forward(self, input: Tensor) -> Tensor:
        return normalize(self, input, self._verdict) if self._can_defer(input) else super().forward(input)


class _TimmNorm(_DeferringNorm):
    """`BatchNormAct2d`, which holds its own activation, or none where a residual add follows."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if _does_nothing(self.drop):
            if _can_join(x, self.act):
                return _joined(self, self.act, x)
            if _does_nothing(self.act) and self._can_defer(x):
                return normalize(self, x, self._verdict)
        return super().forward(x)


class _FusedSequential(_Fused, nn.Sequential):
    """Nothing can come between two layers here, so there is no need to wait."""

    def forward(self, input: Any) -> Any:
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            is_norm = isinstance(layer, _PlainNorm) and not is_customised(layer)
            if is_norm and layers and _can_join(input, layers[0]):
                input = _joined(layer, layers.pop(0), input)
            else:
                input = layer(input)
        return input


def _does_nothing(module: nn.Module) -> bool:
    return type(module) is nn.Identity and not is_customised(module)


def _can_join(x: Any, activation: nn.Module) -> bool:
    return _is_fusable_input(x) and is_fusable_activation(activation, x)


def _joined(norm: Any, activation: Any, x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        norm._verdict.joined = True
    return joined(norm, activation, x)


def _is_fusable_input(x: Any) -> bool:
    """In any other layout, BatchNorm's output has other strides than the fused op's."""
    if not is_plain_tensor(x):
        return False
    channels_last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    return x.is_contiguous() or x.is_contiguous(memory_format=channels_last)


@cache
def _fused_class(original: type) -> Any:
    optimizer_steps.start_noting()
    mixin: type[_Fused]
    if issubclass(original, nn.Sequential):
        mixin = _FusedSequential
    else:
        mixin = _PlainNorm if original in _NORMS else _TimmNorm
    # The same name and module: torch.fx and much initialisation code know a layer by those.
    namespace = {"__module__": original.__module__, "_unfused_class": original}
    return type(original.__name__, (mixin, original), namespace)


def restore_fused(original: type) -> nn.Module:
    """Pickled models name this function, so its path and argument must never change."""
    return object.__new__(_fused_class(original))
