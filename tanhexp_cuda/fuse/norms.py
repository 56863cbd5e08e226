"""Each kind of norm that has a fused op: the input it takes, and how it runs with TanhExp and without."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional
from .._torch_compat import check_input_rank


class Norm(NamedTuple):
    prepare: Callable[[Any, Tensor], Tensor | None]
    """x in the dtype and layout of the norm's output, or None if the norm must see to x itself."""
    fused: Callable[..., Tensor]
    """Takes the norm, x, and the keywords alpha, a and residual."""
    alone: Callable[[Any, Tensor], Tensor]
    saves_input: bool = True


def is_dense(x: Tensor) -> bool:
    """In any other layout, a norm's output has other strides than the fused op's."""
    channels_last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    return x.is_contiguous() or x.is_contiguous(memory_format=channels_last)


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
    return functional.batch_norm_tanhexp(
        x, mean, var, norm.weight, norm.bias, training, momentum or 0.0, norm.eps, **rest
    )


def _prepare_frozen(norm: Any, x: Tensor) -> Tensor | None:
    weight = norm.weight
    if x.dim() != 4 or weight.shape != x.shape[1:2] or weight.requires_grad or norm.bias.requires_grad:
        return None
    return x.to(torch.promote_types(x.dtype, weight.dtype))


def _frozen_eps(norm: Any) -> float:
    return getattr(norm, "eps", 1e-5)  # transformers writes this number in `forward`.


def _fused_frozen(norm: Any, x: Tensor, **rest: Any) -> Tensor:
    # A copy, because DDP overwrites buffers at each forward, and an earlier backward would then refuse them.
    mean, var, weight, bias = torch.stack((norm.running_mean, norm.running_var, norm.weight, norm.bias))
    return functional.batch_norm_tanhexp(x, mean, var, weight, bias, eps=_frozen_eps(norm), **rest)


def _frozen_alone(norm: Any, x: Tensor) -> Tensor:
    """Unlike `F.batch_norm`, this does not save x for backward."""
    scale = norm.weight * (norm.running_var + _frozen_eps(norm)).rsqrt()
    return x * scale[:, None, None] + (norm.bias - norm.running_mean * scale)[:, None, None]


_BATCH = Norm(_prepare_batch, _fused_batch, nn.BatchNorm2d.forward)
_FROZEN = Norm(_prepare_frozen, _fused_frozen, _frozen_alone, saves_input=False)

_NORMS = {
    "torch.nn.modules.batchnorm._BatchNorm.forward": _BATCH,
    "torchvision.ops.misc.FrozenBatchNorm2d.forward": _FROZEN,
}
# timm's layers that go on to call `self.drop` and then `self.act`.
NORMS_WITH_ACTIVATION = {
    "timm.layers.norm_act.BatchNormAct2d.forward": _BATCH,
    "timm.layers.norm_act.FrozenBatchNormAct2d.forward": _FROZEN,
}


def norm_named(forward_name: str) -> Norm | None:
    # Each of transformers' detectors has a copy of its own.
    if forward_name.endswith("FrozenBatchNorm2d.forward") and forward_name.startswith("transformers.models."):
        return _FROZEN
    return _NORMS.get(forward_name)
