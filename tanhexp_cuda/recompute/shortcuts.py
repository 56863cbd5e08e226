"""Recomputes a residual that is the output of torch's own BatchNorm, as in a ResNet's projecting shortcuts.

A fused norm keeps its residual, which a ReLU network does not: 7% more memory in ResNet-50. The shortcut's
BatchNorm keeps its input anyway, and running the same op on that input gives the same bits.

No hook sees that output before it becomes the residual, so a write through `data` in between leaves no trace.
Backward therefore checks what it has recomputed against a checksum of the residual.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_compat import assert_on_device, packed_input_of, version_of
from .sources import Kept, Saved, is_ordinary

# By the name of their autograd nodes.
_BATCH_NORMS = {
    "NativeBatchNormBackward0": torch.native_batch_norm,
    "CudnnBatchNormBackward0": torch.cudnn_batch_norm,
}
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")
_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNSEEN_WRITE = (
    "recompute_activations: the output of a BatchNorm was changed through `.data` or NumPy before it became "
    "a residual, and backward cannot repeat that. Change it through `.detach()`, or out of place."
)


class _Call(NamedTuple):
    """A call of `F.batch_norm`."""

    x: Saved
    per_channel: list[Tensor | None]
    training: bool
    eps: float
    threads: int
    stream: object


class _Shortcut:
    """Runs the call again for each reader: one shared result would raise backward's peak."""

    def __init__(self, op: Callable[..., Any], call: _Call, residual: Tensor) -> None:
        self._op, self._call = op, call
        self._unchecked_sums: Tensor | None = _checksums(residual)

    def __call__(self) -> Tensor:
        call, threads = self._call, torch.get_num_threads()
        try:
            _use_threads(call.threads)  # On the CPU, the order of the sums depends on the number of threads.
            with torch.no_grad():
                output = self._op(call.x.read(), *call.per_channel, call.training, 0.0, call.eps)[0]
        finally:
            _use_threads(threads)
        if (expected := self._unchecked_sums) is not None:
            assert_on_device((_checksums(output) == expected).all(), _UNSEEN_WRITE)
            self._unchecked_sums = None
        return output


def _checksums(tensor: Tensor) -> Tensor:
    """Each channel's first value and sum, as integers, so that neither a NaN nor the order matters.

    The sum wraps around, so alone it would miss the negating or doubling of a round number of values.
    """
    bits = tensor.view(_INTEGERS_BY_SIZE[tensor.itemsize])
    first = bits.as_strided([bits.shape[1]], [bits.stride(1)])
    return torch.stack((first, bits.sum([0, *range(2, bits.dim())], dtype=bits.dtype)))


def _use_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _stream_of(tensor: Tensor) -> object:
    return torch.get_device_module(tensor.device).current_stream(tensor.device)


def note_batch_norm(caller: FrameType, tensor: Tensor, saved: Saved) -> None:
    """If `F.batch_norm` is saving `tensor` as its input, gives `saved` the call.

    The node does not save the bias, so the arguments are read from `caller`, the frame of
    `torch.nn.functional` that called the pack hook.
    """
    if caller.f_code.co_name != "batch_norm":
        return
    given = caller.f_locals
    if tensor is not given["input"] or not is_ordinary(tensor):
        return
    # Training does not read the running statistics, but their dtype can choose that of the arithmetic.
    per_channel = [given[name] for name in _PER_CHANNEL]
    # The copy of a strided tensor is contiguous, and would take another kernel, which rounds differently.
    if all(t is None or (is_ordinary(t) and t.is_contiguous()) for t in per_channel):
        copies = [None if t is None else t.detach().clone() for t in per_channel]
        options = bool(given["training"]), given["eps"], torch.get_num_threads(), _stream_of(tensor)
        saved.owned = _Call(saved.for_recipe(), copies, *options)


def recompute_if_possible(residual: Tensor, saved: Saved) -> None:
    """Makes `saved` let go of `residual`, if that is the unchanged output of a noted call."""
    node = residual.grad_fn
    op = None if node is None else _BATCH_NORMS.get(node.name())
    if op is None or version_of(residual) != 0 or not isinstance(saved, Kept):
        return
    call = getattr(packed_input_of(node), "owned", None)
    # The allocator would not know that another stream reads the call's tensors.
    if isinstance(call, _Call) and call.stream == _stream_of(residual):
        saved.let_go_for(_Shortcut(op, call, residual))
