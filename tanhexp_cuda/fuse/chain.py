"""The arithmetic that a fused norm puts off, and the checks that it may still be done later."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from .._joining import NormArguments, is_plain_tensor
from .._ops.definitions import call
from .optimizer_steps import Moment, now, stepped_since

_ops = torch.ops.tanhexp_cuda

Stamp = tuple[Tensor, int, int]


@dataclass
class Verdict:
    """Whether one norm's outputs go only to a TanhExp. None until the first is used."""

    fusable: bool | None = None
    joined: bool = False  # To a neighbouring layer, with no need to wait. Only for printing.


def is_ordinary_eager() -> bool:
    """False wherever PyTorch records or replays ops: it would miss the ones that were put off."""
    return not (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        # Checkpointing's second run must save what its first did, whatever the verdict is by then.
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
    )


def can_be_stamped(tensor: Any) -> bool:
    # An inference tensor has no version counter, so a write to it would go unnoticed.
    return is_plain_tensor(tensor) and not tensor.is_inference()


def stamped(tensors: Iterable[Tensor]) -> list[Stamp]:
    return [(tensor, tensor._version, tensor.data_ptr()) for tensor in tensors]


def with_batch_moments(norm: NormArguments) -> NormArguments:
    """Update the running statistics now, and put the batch's own in their place."""
    if not norm.training:
        return norm
    x, running_mean, running_var, weight, bias, training, momentum, eps = norm
    mean, var = _ops.batch_moments.default(x.detach(), running_mean, running_var, momentum)
    return NormArguments(x, mean, var, weight, bias, training, momentum, eps)


@dataclass
class Chain:
    """`batch_norm(x) + residual`, with the statistics already updated: the rest has no side effects."""

    verdict: Verdict
    norm: NormArguments
    stamps: list[Stamp]
    grad_enabled: bool
    residual: Tensor | None = None
    continued: bool = False
    made: Moment = field(default_factory=now)

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.norm.x, self.norm.weight, self.norm.bias, self.residual

    def is_unchanged(self) -> bool:
        if stepped_since(self.made, self.inputs):
            return False
        return all(t._version == version and t.data_ptr() == address for t, version, address in self.stamps)

    def can_continue(self) -> bool:
        same_mode = self.grad_enabled == torch.is_grad_enabled() and is_ordinary_eager()
        return not self.continued and same_mode and self.is_unchanged()

    def plus(self, residual: Tensor) -> "Chain":
        return Chain(self.verdict, self.norm, self.stamps + stamped([residual]), self.grad_enabled, residual)

    def fused(self, alpha: Tensor | float, a: Tensor | float) -> Tensor:
        x, mean, var, weight, bias, training, _, eps = self.norm
        tensors = (x, alpha, a, weight, bias, self.residual, mean, var)
        return call(_ops.batch_norm.default, tensors, eps, training)

    def unfused(self, x: Any, weight: Any, bias: Any, residual: Any) -> Tensor:
        if not self.is_unchanged():
            raise RuntimeError(
                "A fused BatchNorm's output was used after its input, residual, parameters or statistics "
                "had been changed in place. The norm runs unfused from now on: call the model again."
            )
        _, mean, var, _, _, training, _, eps = self.norm
        statistics = (None, None) if training else (mean, var)
        y = F.batch_norm(x, *statistics, weight, bias, training, 0.0, eps)
        return y if residual is None else y + residual
