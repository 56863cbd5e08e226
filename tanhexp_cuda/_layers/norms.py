"""The norms that have a fused op, and the one decision whether a call of a norm fuses."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .._native.traits import traits_of
from .._torch_compat import BATCH_NORM_FORWARD, INSTANCE_NORM_FORWARD, check_input_rank, stored_tensor
from ..functional import batch_norm_tanhexp, group_norm_tanhexp
from .activations import ActivationCall
from .known import can_combine, forward_name, input_obstacle, is_ordinary, is_unpatched
from .observing import note, observers

_BATCHED_RANKS = ((nn.InstanceNorm1d, 3), (nn.InstanceNorm2d, 4), (nn.InstanceNorm3d, 5))
_TORCH_CLASSES = {nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm}
_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")
# A norm that might raise runs at once, so that the traceback shows the line of its call.
_UNUSUAL = "the norm's input has an unusual rank, size, dtype or device"
_PATCHED = "PyTorch's function for the norm has been patched"


class NormCall:
    """A call of a norm that has not run yet. `obstacle` says why it has to run alone, or is None.

    A subclass's `prepare` returns an obstacle, or gives `x` the layout and `dtype` of the norm's output.
    """

    function: str | None = None  # what the norm calls, in `torch.nn.functional` and from there in `torch`
    saves_input = True
    prepare: Any
    run_op: Any

    def __init__(self, norm: Any, x: Any, forward: Any, is_dtensor: bool = False) -> None:
        self.norm, self.x, self.forward, name = norm, x, forward, self.function
        if name is not None and not is_unpatched(getattr(F, name), getattr(torch, name)):
            self.obstacle: str | None = _PATCHED
        elif type(norm) not in _TORCH_CLASSES and any(hasattr(type(norm), key) for key in _TENSOR_NAMES):
            self.obstacle = "the norm computes its weight or bias at each call"
        elif not is_dtensor and (reason := input_obstacle(x)) is not None:
            self.obstacle = reason
        elif not (is_dtensor or x.is_contiguous() or _is_channels_last(x)):
            # The norm's output would have other strides than the fused op's.
            self.obstacle = "the norm's input is neither contiguous nor channels_last"
        else:
            weight, self.bias, self.dtype = (
                stored_tensor(norm, "weight"),
                stored_tensor(norm, "bias"),
                x.dtype,
            )
            self.weight = weight
            fits = weight is None or (weight.device == x.device and _can_mix(weight.dtype, x.dtype))
            self.obstacle = self.prepare(norm, x) if fits else _UNUSUAL

    def takes_residual(self, residual: Any) -> bool:
        if not can_combine(self.x, self.dtype, residual):
            self.obstacle = "the residual has another shape, dtype or type"
        return self.obstacle is None

    def takes_activation(self, call: ActivationCall) -> bool:
        if not call.fits(self.x, 1):
            self.obstacle = "its parameters lie along another dimension than the channels"
        return self.obstacle is None

    def gives_a_new_tensor(self) -> bool:
        return self.obstacle != _PATCHED and is_ordinary(self.x)

    def run_alone(self) -> Tensor:
        return self.forward(self.norm, self.x)

    def run_with(self, call: ActivationCall, residual: Tensor | None) -> Tensor:
        x = self.x if self.x.dtype is self.dtype else self.x.to(self.dtype)
        y = self.run_op(self.norm, x, call.alpha, call.a, residual)
        parts = ("norm",) if residual is None else ("norm", "residual")
        return note(call, x, y, parts, self.norm) if observers else y


class _BatchNormCall(NormCall):
    function = "batch_norm"

    def prepare(self, norm: Any, x: Tensor) -> str | None:
        check_input_rank(norm, x)
        self.group, channels = None, x.shape[1]
        if (
            norm.training
            and isinstance(norm, nn.SyncBatchNorm)
            and dist.is_available()
            and dist.is_initialized()
        ):
            group = norm.process_group or dist.group.WORLD
            self.group = group if dist.get_world_size(group) > 1 else None
        lacks_variance = norm.training and self.group is None and x.numel() == channels
        return _UNUSUAL if channels != norm.num_features or lacks_variance or norm.eps <= 0 else None

    def run_op(self, norm: Any, x: Tensor, alpha: Any, a: Any, residual: Tensor | None) -> Tensor:
        mean, var = stored_tensor(norm, "running_mean"), stored_tensor(norm, "running_var")
        training, momentum = norm.training, norm.momentum
        if training and not norm.track_running_stats:
            mean = var = None
        elif training and (batches := stored_tensor(norm, "num_batches_tracked")) is not None:
            batches.add_(1)
            momentum = 1.0 / float(batches) if momentum is None else momentum
        training = training or (mean is None and var is None)
        arguments = x, mean, var, self.weight, self.bias, training, momentum or 0.0, norm.eps
        return batch_norm_tanhexp(*arguments, alpha=alpha, a=a, residual=residual, process_group=self.group)


class _GroupNormCall(NormCall):
    function = "group_norm"

    def prepare(self, norm: Any, x: Tensor) -> str | None:
        traits, is_autocast = traits_of(x.device), torch.is_autocast_enabled(x.device.type)
        if x.dim() < 2 or x.shape[1] != norm.num_channels or x.numel() <= norm.num_groups:
            return _UNUSUAL
        if is_autocast and getattr(norm, "_fast_norm", False):
            return "under autocast, timm's fast norm chooses dtypes of its own"
        if is_autocast and traits.group_norm_autocasts_to_float32:
            self.dtype = torch.promote_types(x.dtype, torch.float32)
        self.x, self.groups = x if traits.group_norm_keeps_layout else x.contiguous(), norm.num_groups
        return None

    def run_op(self, norm: Any, x: Tensor, alpha: Any, a: Any, residual: Tensor | None) -> Tensor:
        arguments = x, self.groups, self.weight, self.bias, norm.eps
        return group_norm_tanhexp(*arguments, alpha=alpha, a=a, residual=residual)


class _InstanceNormCall(_GroupNormCall):
    function = "instance_norm"

    def prepare(self, norm: Any, x: Tensor) -> str | None:
        if norm.track_running_stats or norm.running_mean is not None:
            return "an InstanceNorm with running statistics has no fused op"
        is_batched = any(isinstance(norm, kind) and x.dim() == rank for kind, rank in _BATCHED_RANKS)
        if not is_batched or x.shape[1] != norm.num_features or x.numel() <= x.shape[0] * x.shape[1]:
            return _UNUSUAL
        self.x, self.groups = x.contiguous(), norm.num_features
        return None


class _FrozenNormCall(NormCall):
    saves_input = False

    def prepare(self, norm: Any, x: Tensor) -> str | None:
        self.dtype = torch.promote_types(x.dtype, self.weight.dtype)
        if self.weight.requires_grad or self.bias.requires_grad:
            return "the frozen norm's weight or bias needs a gradient"
        return None if x.dim() == 4 and self.weight.shape == x.shape[1:2] else _UNUSUAL

    def run_op(self, norm: Any, x: Tensor, alpha: Any, a: Any, residual: Tensor | None) -> Tensor:
        # A copy, because DDP overwrites buffers at each forward, and an earlier backward would refuse them.
        mean, var, weight, bias = torch.stack((norm.running_mean, norm.running_var, self.weight, self.bias))
        eps = getattr(norm, "eps", 1e-5)  # transformers writes this number in `forward`.
        return batch_norm_tanhexp(x, mean, var, weight, bias, eps=eps, alpha=alpha, a=a, residual=residual)


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last_3d if x.dim() == 5 else torch.channels_last)


def _can_mix(weight: torch.dtype, x: torch.dtype) -> bool:
    return weight == x or (weight == torch.float32 and x.itemsize == 2)


def _frozen_forward(norm: Any, x: Tensor) -> Tensor:
    """Unlike `F.batch_norm`, this does not save x for backward."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return x * scale[:, None, None] + (norm.bias - norm.running_mean * scale)[:, None, None]


_NORMS: dict[str, type[NormCall]] = {
    BATCH_NORM_FORWARD: _BatchNormCall,
    "torch.nn.modules.batchnorm.SyncBatchNorm.forward": _BatchNormCall,
    "torch.nn.modules.normalization.GroupNorm.forward": _GroupNormCall,
    "timm.layers.norm.GroupNorm.forward": _GroupNormCall,
    "timm.layers.norm.GroupNorm1.forward": _GroupNormCall,
    INSTANCE_NORM_FORWARD: _InstanceNormCall,
    "torchvision.ops.misc.FrozenBatchNorm2d.forward": _FrozenNormCall,
}
# timm's layers that go on to call `self.drop` and then `self.act`, each with a `forward` that does not.
NORMS_WITH_ACTIVATION: dict[str, tuple[type[NormCall], Any]] = {
    "timm.layers.norm_act.BatchNormAct2d.forward": (_BatchNormCall, nn.BatchNorm2d.forward),
    "timm.layers.norm_act.SyncBatchNormAct.forward": (_BatchNormCall, nn.SyncBatchNorm.forward),
    "timm.layers.norm_act.GroupNormAct.forward": (_GroupNormCall, nn.GroupNorm.forward),
    "timm.layers.norm_act.GroupNorm1Act.forward": (_GroupNormCall, nn.GroupNorm.forward),
    "timm.layers.norm_act.FrozenBatchNormAct2d.forward": (_FrozenNormCall, _frozen_forward),
}


def is_norm(kind: type) -> bool:
    return norm_named(name := forward_name(kind)) is not None or name in NORMS_WITH_ACTIVATION


def norm_named(name: str) -> type[NormCall] | None:
    if name in _NORMS:
        return _NORMS[name]
    # Each of transformers' detectors has a copy of its own.
    is_frozen = name.endswith("FrozenBatchNorm2d.forward")
    return _FrozenNormCall if is_frozen and name.startswith("transformers.models.") else None
