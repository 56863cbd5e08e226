"""Running a model as a conversion would leave it, before anything is changed."""

import copy
import dataclasses
import math
from contextlib import suppress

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


def training_error(model: nn.Module, plans: list[Plan], inputs: ExampleInputs) -> Exception | None:
    """What a training step would raise after the conversion, and does not raise before it."""
    try:
        _outputs(model, plans, inputs, training=True)
    except Exception as error:
        # An example need not suit training: a detector, for one, raises without its targets.
        with suppress(Exception):
            _outputs(model, [], inputs, training=True)
            return error
    return None


def _outputs(
    model: nn.Module, plans: list[Plan], inputs: ExampleInputs, training: bool = False
) -> list[Tensor]:
    """The floating-point tensors that the model returns while copies of the planned modules are in it."""
    with effects_undone(model):
        for plan in plans:
            dataclasses.replace(plan, modules=copy.deepcopy(plan.modules)).install()
        for module in model.modules():
            module.training = True
        set_modes(model, training=training)
        tensors = (leaf for leaf in tree_leaves(call_on_copies(model, inputs)) if type(leaf) is Tensor)
        dense = (t for t in tensors if not (t.is_meta or t.is_nested or t.is_sparse))
        return [t.cpu().double().clone() for t in dense if t.is_floating_point()]
