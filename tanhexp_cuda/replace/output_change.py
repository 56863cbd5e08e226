"""Measuring how far a conversion would move a model's outputs."""

import copy
import dataclasses
import math

from torch import Tensor, nn

from .._model.example_run import set_modes
from .._model.undoing import ExampleInputs, call_on_copies, effects_undone
from .._torch_compat import tree_leaves
from .planning import Plan


def output_change(model: nn.Module, plans: list[Plan], inputs: ExampleInputs) -> float | None:
    """The largest change of any output in eval mode, as a share of its norm. None if it has no outputs."""
    before, after = _outputs(model, [], inputs), _outputs(model, plans, inputs)
    # A detector may find another number of objects.
    if [old.shape for old in before] != [new.shape for new in after]:
        return math.inf
    changes = []
    for old, new in zip(before, after, strict=True):
        unmasked = old.isfinite()
        if size := old[unmasked].norm():
            changes.append(((new - old)[unmasked].norm() / size).nan_to_num(math.inf, math.inf).item())
    return max(changes, default=None)


def _outputs(model: nn.Module, plans: list[Plan], inputs: ExampleInputs) -> list[Tensor]:
    """The floating-point tensors that the model returns while copies of the planned modules are in it."""
    with effects_undone(model):
        for plan in plans:
            dataclasses.replace(plan, modules=copy.deepcopy(plan.modules)).install()
        set_modes(model, training=False)
        tensors = (leaf for leaf in tree_leaves(call_on_copies(model, inputs)) if type(leaf) is Tensor)
        dense = (t for t in tensors if not (t.is_meta or t.is_nested or t.is_sparse))
        return [t.cpu().double().clone() for t in dense if t.is_floating_point()]
