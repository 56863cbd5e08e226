"""Recomputes a residual that is the output of torch's own BatchNorm, as in a ResNet's projecting shortcuts.

A fused norm keeps its residual, which a ReLU network does not: 7% more memory in ResNet-50. The shortcut's
BatchNorm keeps its input anyway, and running the same op on that input gives the same bits.
"""

from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_compat import base_of, packed_input_of, version_of
from .sources import Kept, Reader, Source, is_ordinary

# By the name of their autograd nodes.
_BATCH_NORMS = {
    "NativeBatchNormBackward0": torch.native_batch_norm,
    "CudnnBatchNormBackward0": torch.cudnn_batch_norm,
}
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


class TorchBatchNorm(Source):
    """A call of `F.batch_norm`. Each reader runs it again: one shared result would raise backward's peak."""

    def __init__(self, x: Source, call: dict[str, Any]) -> None:
        self._x, self._training, self._eps = x, bool(call["training"]), call["eps"]
        # Training does not read the running statistics, but their dtype can choose that of the arithmetic.
        self._per_channel = [
            None if call[name] is None else call[name].detach().clone() for name in _PER_CHANNEL
        ]
        self._threads = torch.get_num_threads()
        self.op: Any = None  # Known once the call has a node.

    def serve(self) -> Kept:
        x, threads = self._x.serve().checked(), torch.get_num_threads()
        try:
            _use_threads(self._threads)  # On the CPU, the order of the sums depends on the number of threads.
            with torch.no_grad():
                return Kept(self.op(x, *self._per_channel, self._training, 0.0, self._eps)[0])
        finally:
            _use_threads(threads)


def _use_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def note_batch_norm(caller: FrameType | None, tensor: Tensor, reader: Reader) -> None:
    """If `F.batch_norm` is saving `tensor` as its input, gives `reader` the call.

    The node does not save the bias, so the arguments are read from the frame that called the pack hook.
    """
    if caller is None or caller.f_code.co_name != "batch_norm" or caller.f_globals is not vars(F):
        return
    call = caller.f_locals
    if tensor is not call["input"] or not isinstance(reader.source, Kept):
        return
    if is_ordinary(tensor) and all(is_ordinary(call[name]) for name in _PER_CHANNEL):
        reader.owned = TorchBatchNorm(reader.source, call)


def source_of(residual: Tensor) -> Source | None:
    """The noted call whose output `residual` is, or is a view of, unchanged."""
    node = base_of(residual).grad_fn
    op = None if node is None else _BATCH_NORMS.get(node.name())
    if op is None or version_of(residual) != 0 or residual.is_neg():
        return None
    packed = packed_input_of(node)
    if not isinstance(packed, Reader) or not isinstance(packed.owned, TorchBatchNorm):
        return None
    packed.owned.op = op
    return packed.owned
