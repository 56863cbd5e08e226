"""The saved-tensor hooks of `recompute_activations`."""

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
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
from .sources import Entrusted, Hooks, Reader, Recipe, Saved, is_ordinary, keep

# The most recipes in a row that take each other's outputs, as residual blocks do. The next output is kept.
# Backward recurses through a chain, and holds all its outputs at once.
LONGEST_CHAIN = 4


class _Plan(NamedTuple):
    """An op's kernel, and what its tensor arguments are, by position."""

    kernel: Callable[..., Tensor]
    tensor_count: int
    full_size: frozenset[int]
    statistics: frozenset[int]
    residual: int | None


def _plan_for(op: Op) -> _Plan:
    names = list(op.tensors)
    return _Plan(
        getattr(torch.ops.tanhexp_cuda, op.name).default,
        len(names),
        frozenset(names.index(name) for name in names if op.tensors[name] is Kind.FULL_SIZE),
        frozenset(names.index(name) for name in names if name in ("mean", "var")),
        names.index("residual") if "residual" in names else None,
    )


_PLANS = {op.name: _plan_for(op) for op in (ACTIVATION, GATE, BATCH_NORM, GROUP_NORM)}
# A synchronised norm also saves its count.
_MOST_SAVED = 1 + max(plan.tensor_count for plan in _PLANS.values())
_FUNCTIONAL = vars(nn.functional)


class Packer:
    """The pack hook of one `recompute_activations` block. `outer` are the hooks around the block.

    Recipes are found only within their block. A checkpoint that runs the block again then packs the same
    tensors, although its inputs are no longer the outputs of our ops.
    """

    def __init__(self, outer: Hooks | None, extension: Any) -> None:
        self._outer, self._extension = outer, extension
        self._recipes: WeakValueDictionary[int, Recipe] = WeakValueDictionary()  # By the output's serial.
        self._latest: deque[tuple[int, ref[Saved]]] = deque(maxlen=_MOST_SAVED)  # With the tensors' ids.
        hide_from_selective_checkpointing(self, outer)

    @never_compile
    def __call__(self, tensor: Tensor) -> Saved:
        saved: Saved
        serial = self._extension.serial_of_output(tensor)
        if serial and (recipe := self._recipes.get(serial)) is not None and not tensor.is_nested:
            saved = recipe.reader_of(tensor)
        elif self._outer is not None:
            source = Entrusted(tensor, self._outer)
            saved = source.add_reader(Reader(source))
        else:
            saved = keep(tensor)
            caller = getattr(inspect.currentframe(), "f_back", None)
            if caller is not None and caller.f_globals is _FUNCTIONAL:
                shortcuts.note_batch_norm(caller, tensor, saved)
        self._latest.append((id(tensor), ref(saved)))
        return saved

    @never_compile
    def add_tanhexp_recipe(self, name: str, output: Tensor, flat: Sequence[Any]) -> None:
        """Called once the node of the op `name` has saved the tensors among its arguments, `flat`."""
        if name not in _PLANS:
            return
        kernel, tensor_count, full_size, statistics, residual = _PLANS[name]
        latest, arguments, chain_length = dict(self._latest), list(flat), 1
        of_node: dict[int, Saved] = {}
        with without_subclass_overrides():
            if not _can_repeat(output):
                return
            for position in range(tensor_count):
                if (tensor := flat[position]) is None:
                    continue
                # Autograd's threads for several devices share one hook, and so its latest tensors.
                if id(tensor) not in latest or (saved := latest[id(tensor)]()) is None:
                    return
                if position in full_size:
                    # FSDP may have freed a parameter by then, and this one is too large to copy.
                    if isinstance(base_of(tensor), nn.Parameter):
                        return
                    if isinstance(saved, Reader):
                        chain_length = max(chain_length, 1 + saved.source.chain_length)
                of_node[position], arguments[position] = saved, None
            if residual in of_node and flat[residual] is not flat[0]:
                shortcuts.recompute_if_possible(flat[residual], of_node[residual])
            if chain_length > LONGEST_CHAIN:
                return
            of_recipe: dict[int, Saved] = {}
            for position, saved in of_node.items():
                if position in full_size or position in statistics:
                    of_recipe[position] = saved.for_recipe()
                    continue
                # A recipe runs in the next layer's backward, before FSDP gathers this layer's parameters.
                copy = flat[position].detach().clone()
                if self._outer is None:
                    arguments[position] = copy
                else:
                    of_recipe[position] = Reader(Entrusted(copy, self._outer))
            recipe = Recipe(kernel, arguments, of_recipe, output, chain_length)
        # Once backward has released the node, the recipe is gone, and the output is an ordinary tensor.
        self._recipes[self._extension.mark_output(output)] = of_node[0].owned = recipe


@never_compile
def unpack(saved: Saved) -> Tensor:
    return saved.read()


def _can_repeat(output: Tensor) -> bool:
    """Whether running an op again in backward is safe, and gives all of the output's memory."""
    return (
        is_ordinary(output)
        # In place, the op may have written only a part of the storage, or negated values.
        and output.untyped_storage().nbytes() == output.nbytes
        and not output.is_neg()
    )
