"""The saved-tensor hooks of `recompute_activations`."""

import inspect
from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from .._ops import ACTIVATION, BATCH_NORM, GATE, GROUP_NORM
from .._ops.description import Kind, Op
from .._torch_compat import (
    base_of,
    hide_from_selective_checkpointing,
    never_compile,
    without_subclass_overrides,
)
from . import shortcuts
from .sources import Entrusted, Hooks, Kept, Reader, Recipe, Source, is_ordinary, view_of

# The most recipes in a row that take each other's outputs, as residual blocks do. The next output is kept.
# Backward recurses through a chain, and holds all its outputs at once.
LONGEST_CHAIN = 4

_OPS = {op.name: op for op in (ACTIVATION, GATE, BATCH_NORM, GROUP_NORM)}
_MOST_SAVED = 1 + max(len(op.tensors) for op in _OPS.values())  # A synchronised norm also saves its count.


class Packer:
    """The pack hook of one `recompute_activations` block. `outer` are the hooks around the block.

    Recipes are found only within their block. A checkpoint that runs the block again then packs the same
    tensors, although its inputs are no longer the outputs of our ops.
    """

    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer
        self._recipes: WeakValueDictionary[int, Recipe] = WeakValueDictionary()  # By id of the output's base.
        self._latest_readers: deque[tuple[int, ref[Reader]]] = deque(maxlen=_MOST_SAVED)  # With tensors' ids.
        hide_from_selective_checkpointing(self, outer)

    @never_compile
    def __call__(self, tensor: Tensor) -> Reader:
        reader = self._reader_of_recipe(tensor) or Reader(self._keep(tensor))
        reader.source.add_reader(reader)
        self._latest_readers.append((id(tensor), ref(reader)))
        shortcuts.note_batch_norm(getattr(inspect.currentframe(), "f_back", None), tensor, reader)
        return reader

    @never_compile
    def add_tanhexp_recipe(self, name: str, output: Tensor, flat: Sequence[Any]) -> None:
        """Called once the node of the op `name` has saved the tensors among its arguments, `flat`."""
        op = _OPS.get(name)
        if op is None:
            return
        tensors = {key: tensor for key, tensor in zip(op.tensors, flat, strict=False) if tensor is not None}
        latest = dict(self._latest_readers)
        saved = {key: reader for key, t in tensors.items() if id(t) in latest and (reader := latest[id(t)]())}
        if len(saved) < len(tensors):
            return  # Autograd's threads for several devices share one hook, and so its latest readers.
        full_size = [tensor for key, tensor in tensors.items() if op.tensors[key] is Kind.FULL_SIZE]
        with without_subclass_overrides():
            if not _can_repeat(output, full_size):
                return
            if "residual" in saved and self._outer is None:
                _recompute_shortcut(tensors["residual"], saved["residual"])
            if any(reader.source.chain_length >= LONGEST_CHAIN for reader in saved.values()):
                return
            readers = {key: self._argument(op, key, tensors[key], saved[key]) for key in tensors}
            arguments = [*map(readers.get, op.tensors), *flat[len(op.tensors) :]]
            recipe = Recipe(getattr(torch.ops.tanhexp_cuda, name).default, arguments, output)
            # Once backward has released the node, the recipe is gone, and the output is an ordinary tensor.
            self._recipes[id(base_of(output))] = saved["x"].owned = recipe

    def _argument(self, op: Op, name: str, tensor: Tensor, saved: Reader) -> Reader:
        if op.tensors[name] is Kind.FULL_SIZE or name in ("mean", "var"):
            return Reader(saved.source, saved.view)
        # A recipe runs in the next layer's backward, when FSDP has not yet gathered this layer's parameters.
        return Reader(self._keep(tensor.detach().clone()))

    def _reader_of_recipe(self, tensor: Tensor) -> Reader | None:
        with without_subclass_overrides():
            recipe = self._recipes.get(id(base_of(tensor)))
            return Reader(recipe, view_of(tensor)) if recipe is not None and recipe.makes(tensor) else None

    def _keep(self, tensor: Tensor) -> Source:
        return Kept(tensor) if self._outer is None else Entrusted(tensor, self._outer)


@never_compile
def unpack(reader: Reader) -> Tensor:
    return reader.read()


def _recompute_shortcut(residual: Tensor, saved: Reader) -> None:
    source = shortcuts.source_of(residual)
    if source is not None:
        saved.source, saved.view = source, view_of(residual)


def _can_repeat(output: Tensor, full_size: list[Tensor]) -> bool:
    """Whether running an op again in backward is safe, and gives all of the output's memory."""
    return (
        is_ordinary(output)
        # FSDP may have freed a parameter by then, and one of the output's size is too large to copy.
        and not any(isinstance(base_of(tensor), nn.Parameter) for tensor in full_size)
        # In place, the op may have written only a part of the storage, or negated values.
        and output.untyped_storage().nbytes() == output.nbytes
        and not output.is_neg()
    )
