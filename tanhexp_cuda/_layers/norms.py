"""Each kind of norm that has a fused op: the input it takes, and how it runs with TanhExp and without."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._native.traits import traits_of
from .._torch_compat import BATCH_NORM_FORWARD, INSTANCE_NORM_FORWARD, check_input_rank
from ..functional import batch_norm_tanhexp, group_norm_tanhexp

_BATCHED_RANKS = ((nn.InstanceNorm1d, 3), (nn.InstanceNorm2d, 4), (nn.InstanceNorm3d, 5))


class Norm(NamedTuple):
    prepare: Callable[[Any, Tensor], Tensor | None]
    """x in the layout of the norm's output, or None if only the norm itself takes or refuses it rightly."""
    fused: Callable[..., Tensor]
    """Takes the norm, x, and the keywords alpha, a and residual."""
    alone: Callable[[Any, Tensor], Tensor]
    output_dtype: Callable[[Any, Tensor], torch.dtype] = lambda norm, x: x.dtype
    saves_input: bool = True


def is_dense(x: Tensor) -> bool:
    """In any other layout, a norm's output has other strides than the fused op's."""
    if x.is_contiguous():
        return True
    return x.is_contiguous(memory_format=torch.channels_last_3d if x.dim() == 5 else torch.channels_last)


def _prepare_batch(norm: Any, x: Tensor) -> Tensor | None:
    check_input_rank(norm, x)
    return x if x.shape[1] == norm.num_features else None


def _fused_batch(norm: Any, x: Tensor, **rest: Any) -> Tensor:
    mean, var, momentum = norm.running_mean, norm.running_var, norm.momentum
    if norm.training and not norm.track_running_stats:
        mean = var = None
    elif norm.training and (batches := norm.num_batches_tracked) is not None:
        batches.add_(1)
        if momentum is None:
            momentum = 1.0 / float(batches)
    training = norm.training or (mean is None and var is None)
    return batch_norm_tanhexp(
        x, mean, var, norm.weight, norm.bias, training, momentum or 0.0, norm.eps, **rest
    )


def _fused_synchronised(norm: Any, x: Tensor, **rest: Any) -> Tensor:
    if norm.training and dist.is_available() and dist.is_initialized():
        group = norm.process_group or dist.group.WORLD
        if dist.get_world_size(group) > 1:
            rest["process_group"] = group
    return _fused_batch(norm, x, **rest)


def _prepare_group(norm: Any, x: Tensor) -> Tensor | None:
    # With one value for each sample and channel, the fused op's set-up costs more than it saves.
    if x.dim() < 2 or x.shape[1] != norm.num_channels or x.numel() <= x.shape[0] * x.shape[1]:
        return None
    if getattr(norm, "_fast_norm", False) and torch.is_autocast_enabled(x.device.type):
        return None  # timm then casts to dtypes of its own.
    return x if traits_of(x.device).group_norm_keeps_layout else x.contiguous()


def _group_dtype(norm: Any, x: Tensor) -> torch.dtype:
    is_widened = traits_of(x.device).group_norm_autocasts_to_float32 and torch.is_autocast_enabled(
        x.device.type
    )
    return torch.promote_types(x.dtype, torch.float32) if is_widened else x.dtype


def _fused_group(norm: Any, x: Tensor, **rest: Any) -> Tensor:
    return group_norm_tanhexp(x, norm.num_groups, norm.weight, norm.bias, norm.eps, **rest)


def _prepare_instance(norm: Any, x: Tensor) -> Tensor | None:
    is_batched = any(isinstance(norm, kind) and x.dim() == rank for kind, rank in _BATCHED_RANKS)
    if not is_batched or norm.track_running_stats or norm.running_mean is not None:
        return None
    return x.contiguous() if x.shape[1] == norm.num_features and x.numel() > x.shape[0] * x.shape[1] else None


def _fused_instance(norm: Any, x: Tensor, **rest: Any) -> Tensor:
    return group_norm_tanhexp(x, norm.num_features, norm.weight, norm.bias, norm.eps, **rest)


def _prepare_frozen(norm: Any, x: Tensor) -> Tensor | None:
    weight = norm.weight
    if x.dim() != 4 or weight.shape != x.shape[1:2] or weight.requires_grad or norm.bias.requires_grad:
        return None
    return x


def _frozen_dtype(norm: Any, x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, norm.weight.dtype)


def _frozen_eps(norm: Any) -> float:
    return getattr(norm, "eps", 1e-5)  # transformers writes this number in `forward`.


def _fused_frozen(norm: Any, x: Tensor, **rest: Any) -> Tensor:
    # A copy, because DDP overwrites buffers at each forward, and an earlier backward would then refuse them.
    mean, var, weight, bias = torch.stack((norm.running_mean, norm.running_var, norm.weight, norm.bias))
    return batch_norm_tanhexp(x, mean, var, weight, bias, eps=_frozen_eps(norm), **rest)


def _frozen_alone(norm: Any, x: Tensor) -> Tensor:
    """Unlike `F.batch_norm`, this does not save x for backward."""
    scale = norm.weight * (norm.running_var + _frozen_eps(norm)).rsqrt()
    return x * scale[:, None, None] + (norm.bias - norm.running_mean * scale)[:, None, None]


_BATCH = Norm(_prepare_batch, _fused_batch, nn.BatchNorm2d.forward)
_SYNCHRONISED = Norm(_prepare_batch, _fused_synchronised, nn.SyncBatchNorm.forward)
_GROUP = Norm(_prepare_group, _fused_group, nn.GroupNorm.forward, _group_dtype)
_INSTANCE = Norm(_prepare_instance, _fused_instance, nn.InstanceNorm2d.forward)
_FROZEN = Norm(_prepare_frozen, _fused_frozen, _frozen_alone, _frozen_dtype, saves_input=False)

_NORMS = {
    BATCH_NORM_FORWARD: _BATCH,
    "torch.nn.modules.batchnorm.SyncBatchNorm.forward": _SYNCHRONISED,
    "torch.nn.modules.normalization.GroupNorm.forward": _GROUP,
    "timm.layers.norm.GroupNorm.forward": _GROUP,
    "timm.layers.norm.GroupNorm1.forward": _GROUP,
    INSTANCE_NORM_FORWARD: _INSTANCE,
    "torchvision.ops.misc.FrozenBatchNorm2d.forward": _FROZEN,
}
# timm's layers that go on to call `self.drop` and then `self.act`.
NORMS_WITH_ACTIVATION = {
    "timm.layers.norm_act.BatchNormAct2d.forward": _BATCH,
    "timm.layers.norm_act.SyncBatchNormAct.forward": _SYNCHRONISED,
    "timm.layers.norm_act.GroupNormAct.forward": _GROUP,
    "timm.layers.norm_act.GroupNorm1Act.forward": _GROUP,
    "timm.layers.norm_act.FrozenBatchNormAct2d.forward": _FROZEN,
}


def norm_named(forward_name: str) -> Norm | None:
    if forward_name in _NORMS:
        return _NORMS[forward_name]
    # Each of transformers' detectors has a copy of its own.
    is_frozen = forward_name.endswith("FrozenBatchNorm2d.forward")
    return _FROZEN if is_frozen and forward_name.startswith("transformers.models.") else None
