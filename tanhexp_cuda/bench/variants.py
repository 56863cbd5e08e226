"""The variants of a model that `compare` times."""

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._model.undoing import ExampleInputs, input_copier
from .._torch_compat import tree_leaves, tree_map_only
from ..fuse import fuse, unfuse
from ..modules import TanhExpBase
from ..recompute import recompute_activations
from ..replace import replace_activations
from .contenders import with_typed_formula
from .steps import Step

ORIGINAL = "as it is"


class Variants:
    """Makes steps of copies of a model. The copies share their weights, which no step updates."""

    def __init__(
        self, model: nn.Module, inputs: ExampleInputs, convert: Callable[[nn.Module], object] | None
    ) -> None:
        try:
            self.original = _copy_of(model, share_weights=False)
        except (TypeError, copy.Error) as error:
            raise TypeError(
                f"compare works on a copy of the model, and copy.deepcopy failed: {error}"
            ) from error
        # Backward must not reach the graph that made an input.
        inputs = inputs if isinstance(inputs, Tensor | tuple) else dict(inputs)
        self.inputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
        self.arguments = input_copier(model, self.inputs)
        self.convert = convert

    @staticmethod
    def names(training: bool, compiled: bool) -> list[str]:
        """Inference keeps nothing to recompute, and torch.compile chooses for itself what to keep."""
        return [ORIGINAL, "formula", "converted", "fused", *["recomputing"] * (training and not compiled)]

    def step(self, name: str, loss: Callable[[Any], Tensor] | None, **options: Any) -> Step:
        model = _copy_of(self.original if name == ORIGINAL else self.converted, share_weights=True)
        if name == "formula":
            with_typed_formula(model)
        elif name in ("fused", "recomputing"):
            fuse(model)
        # A model that is in training mode may have parts that its owner keeps in eval mode.
        if loss is None or not model.training:
            model.train(loss is not None)
        around_forward = recompute_activations if name == "recomputing" else nullcontext
        return Step(model, self.arguments, loss, around_forward=around_forward, **options)

    @functools.cached_property
    def converted(self) -> nn.Module:
        # The user's function may cast or rewrite the weights, which must not reach the model as it is.
        model = _copy_of(self.original, share_weights=self.convert is None)
        if self.convert is not None:
            result = self.convert(model)
            model = result if isinstance(result, nn.Module) else model
        elif not _holds_tanhexp(model):
            replace_activations(model, example_inputs=self.inputs)
        if not _holds_tanhexp(model):
            raise ValueError("no activation module was converted")
        return unfuse(model)


def checked_loss(loss: Callable[[Any], Tensor] | None, output: Any) -> Tensor:
    """The user's loss of a model's output; or else the output's own; or else a sum of its tensors' means."""
    if loss is not None:
        value = loss(output)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"loss must return a tensor with one element, got {got}")
        terms = [value]
    else:
        own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
        terms = [leaf for leaf in tree_leaves(output if own is None else own) if isinstance(leaf, Tensor)]
        if not terms:
            raise TypeError(f"found no tensor in the model's output, a {type(output).__name__}: pass a loss")
    means = [term.mean() for term in terms if term.requires_grad]
    if not means:
        raise ValueError("the loss needs no gradient, so there is nothing to train: pass tasks='inference'")
    return functools.reduce(torch.add, means)


def _holds_tanhexp(model: nn.Module) -> bool:
    return any(isinstance(module, TanhExpBase) for module in model.modules())


def _copy_of(model: nn.Module, share_weights: bool) -> nn.Module:
    # deepcopy refuses a tensor that has a grad_fn, such as an output that a module has kept.
    attributes = tree_leaves([vars(module) for module in model.modules()])
    known = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    if share_weights:
        known |= {id(weight): weight for weight in model.parameters() if not is_lazy(weight)}
    return copy.deepcopy(model, known)
