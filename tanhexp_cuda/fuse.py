"""`fuse`: give each BatchNorm of a model a `forward` that can join the TanhExp after it."""

from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import _loader
from ._chain import Verdict, is_ordinary_eager
from ._deferral import normalize
from .batch_norm import BatchNormTanhExp, begin_batch, is_customised, is_fusable_activation, is_plain_tensor
from .functional import batch_norm_tanhexp

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Send every BatchNorm, optional residual add, TanhExp chain through the fused op, in place.

    The model's first call runs unfused and finds the chains. Results, `state_dict` keys, Parameters
    and hooks stay as they were, and whatever cannot be fused safely runs unfused. Calling `fuse`
    again looks for the chains afresh.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected an nn.Module")
    already_fused = {module.norm for module in model.modules() if isinstance(module, BatchNormTanhExp)}
    for module in model.modules():
        if module not in already_fused and (fused_class := _fused_class(module.__class__)):
            module.__class__ = fused_class
        if isinstance(module, _DeferringNorm):
            module._verdict = Verdict()
    return model


class _FusedNorm(_BatchNorm):
    """Goes before a norm's own class in the bases of the class that `fuse` gives it."""

    _unfused_class: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        state.pop("_verdict", None)
        return restore_fused_norm, (self._unfused_class,), state


class _DeferringNorm(_FusedNorm):
    """A plain BatchNorm, which has to wait and see what its output is used for."""

    @cached_property
    def _verdict(self) -> Verdict:
        return Verdict()

    def forward(self, input: Tensor) -> Tensor:
        if (
            not torch.compiler.is_compiling()
            and self._verdict.fusable is not False
            and _is_fusable_input(input)
            and input.device.type in _loader.KERNEL_DEVICES
            and is_ordinary_eager()
            and not is_customised(self)
        ):
            return normalize(self, input, self._verdict)
        return super().forward(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fused={self._verdict.fusable}"


class _ActivatingNorm(_FusedNorm):
    """timm's `BatchNormAct2d`, which holds its activation and so has nothing to wait for."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        act, no_drop = self.act, type(self.drop) is nn.Identity and not is_customised(self.drop)
        if no_drop and _is_fusable_input(x) and x.dim() == 4 and is_fusable_activation(act, x):
            return batch_norm_tanhexp(*begin_batch(self, x), alpha=act.alpha, a=act.a)
        return super().forward(x)


def _is_fusable_input(x: Tensor) -> bool:
    """In any other layout, BatchNorm's output has other strides than the fused op's."""
    if not is_plain_tensor(x):
        return False
    channels_last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    return x.is_contiguous() or x.is_contiguous(memory_format=channels_last)


@cache
def _fused_class(original: type) -> Any:
    """The subclass that takes `original`'s place, or None. Other subclasses may do anything in `forward`."""
    mixin: type[_FusedNorm]
    if original in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        mixin = _DeferringNorm
    elif f"{original.__module__}.{original.__name__}" == "timm.layers.norm_act.BatchNormAct2d":
        mixin = _ActivatingNorm
    else:
        return None
    if issubclass(original, _FusedNorm):
        return None
    # The same name and module: torch.fx and much initialisation code know a norm by those.
    namespace = {"__module__": original.__module__, "_unfused_class": original}
    return type(original.__name__, (mixin, original), namespace)


def restore_fused_norm(original: type) -> nn.Module:
    """Pickled models name this function, so its path and argument must never change."""
    return object.__new__(_fused_class(original))
