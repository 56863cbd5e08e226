"""Following each tensor's channel axis from the layer that made it, through the functions that come after."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakTensorKeyDictionary

from .._torch_compat import base_of, tree_leaves

_LAST_AXIS_LAYERS = {
    *("linear", "bilinear", "embedding", "embedding_bag", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"),
}
_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_NORM_AXES = {"batch_norm": 1, "group_norm": 1, "instance_norm": 1, "layer_norm": -1, "rms_norm": -1}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "grouped_mm"}
_WEIGHT_COPIES = {"__getitem__", "index_select", "to", "float", "contiguous"}
# These functions may move the axes even where the number of axes stays the same.
_REARRANGING = {"reshape", "einsum", "tensordot", *_PRODUCTS}


@dataclass(frozen=True)
class Channels:
    dim: int
    weight: "weakref.ref[Tensor] | None"  # of the layer that made the channels
    age: int = 0  # larger for a later layer


class ChannelTracker:
    def __init__(self) -> None:
        self._known = WeakTensorKeyDictionary()
        self._weight_copies = WeakTensorKeyDictionary()
        self._layers = 0

    def of(self, x: Tensor) -> Channels | None:
        return self._known.get(x)

    def note_function(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        outputs = _tensors([result])
        inputs = _tensors([args, kwargs]) if outputs else []
        for output in outputs:
            if name in _WEIGHT_COPIES and inputs and self._is_weight(inputs[0]):
                self._weight_copies[output] = True
            found = self._made_by_layer(name, inputs, output) or self._carried(name, inputs, output)
            if found is not None:
                self._known[output] = found

    def note_module(self, module: nn.Module, args: Any, result: Any) -> None:
        """Follows a module whose work `note_function` cannot see, such as a call to an extension."""
        for output in _tensors([result]):
            if output not in self._known:
                inputs = [x for x in _tensors(args) if x.shape == output.shape]
                found = (
                    self._new(-1, None)
                    if isinstance(module, nn.Linear)
                    else self._carried("", inputs, output)
                )
                if found is not None:
                    self._known[output] = found

    def _is_weight(self, tensor: Tensor) -> bool:
        return isinstance(base_of(tensor), nn.Parameter) or base_of(tensor) in self._weight_copies

    def _new(self, dim: int, weight: Tensor | None) -> Channels:
        self._layers += 1
        return Channels(dim, None if weight is None else weakref.ref(base_of(weight)), self._layers)

    def _made_by_layer(self, name: str, inputs: list[Tensor], output: Tensor) -> Channels | None:
        if name in _LAST_AXIS_LAYERS:
            return self._new(-1, next((t for t in inputs if t.dim() > 1 and self._is_weight(t)), None))
        if name in _CONVOLUTIONS and len(inputs) > 1:
            return self._new(1 + output.dim() - inputs[1].dim(), inputs[1])
        if name.removeprefix("_") in _PRODUCTS and len(inputs) > 1:
            left, right = inputs[-2:]
            if self._is_weight(right):
                return self._new(-1, right)
            if self._is_weight(left):
                return self._new(max(output.dim() - 2, 0), left)
        if name in _NORM_AXES and inputs:
            before = self.of(inputs[0])
            # A norm over the last axes of an image says nothing about its channels.
            if before is not None and _NORM_AXES[name] == -1 and any(t.dim() > 1 for t in inputs[1:]):
                return before
            return replace(self._new(_NORM_AXES[name], None), weight=before and before.weight)  # type: ignore[arg-type]
        return None

    def _carried(self, name: str, inputs: list[Tensor], output: Tensor) -> Channels | None:
        known = [
            (x, channels) for x in inputs if (channels := self.of(x)) and (x.dim() > 1 or output.dim() == 1)
        ]
        known.sort(key=lambda pair: (pair[0].shape == output.shape, pair[1].age), reverse=True)
        # A function that takes a weight matrix may be a layer that we do not know.
        may_rearrange = name in _REARRANGING or any(t.dim() > 1 and self._is_weight(t) for t in inputs)
        for x, channels in known:
            if (dim := _follow(name, x, channels.dim, output, may_rearrange)) is not None:
                return replace(channels, dim=dim)
        return None


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in `values` that could have channels. Indices and masks have none."""
    tensors = (t for t in tree_leaves(list(values)) if isinstance(t, Tensor) and not is_lazy(t))
    return [t for t in tensors if t.is_floating_point() and not t.is_nested and t.dim()]


def _follow(name: str, x: Tensor, dim: int, output: Tensor, may_rearrange: bool) -> int | None:
    """The axis of `output` that the axis `dim` of `x` became."""
    size, axes = x.size(dim), range(output.dim())
    found = []
    if output is not x and base_of(output) is base_of(x) and size > 1:
        if x.dim() == 2 < output.dim() and output.size(0) == x.size(0) and size not in output.shape[1:]:
            return 1  # features that are unflattened into an image
        found = [axis for axis in axes if output.stride(axis) == x.stride(dim) and output.size(axis) > 1]
    if not found:
        if output.dim() == x.dim() and (not may_rearrange or output.size(dim) == size):
            return dim
        if name in ("reshape", "flatten") and dim == -1:
            return -1
        found = [axis for axis in axes if output.size(axis) == size]
    if len(found) != 1:
        return None
    return -1 if found[0] == output.dim() - 1 else found[0]
