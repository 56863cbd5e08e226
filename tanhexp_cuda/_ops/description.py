"""An op's description, from which its schema, fake kernel, checks and rules for vmap and DTensor follow.

Every differentiable op follows one convention, on which `csrc/autograd.cpp` relies:

    NAME(x, alpha?, a?, more tensors..., alpha_value, a_value, options...) -> y
    NAME_backward(grad, the same arguments, wanted) -> the wanted gradients
    NAME_tangent(tangents, the same arguments) -> y's tangent, for the ops with `has_tangent`

`alpha_value` and `a_value` apply where the tensor is None. `wanted` and `tangents` have an entry for each
tensor argument. NAME_composite and NAME_backward_composite give the same results through other
differentiable ops.
"""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._channels import cast
from ..reference import Formula, Gradients, Term

# An op's arguments by name. "alpha" and "a" are each a tensor or a number.
Arguments = dict[str, Any]


class Kind(Enum):
    FULL_SIZE = "of the output's shape"
    COEFFICIENT = "one value, or one for each channel"
    PER_CHANNEL = "one value for each channel"
    PER_SAMPLE = "a row for each index of dimension 0"


class Op:
    name: ClassVar[str]
    more_tensors: ClassVar[dict[str, Kind]]  # The tensor arguments after x, alpha and a.
    options: ClassVar[dict[str, str]]  # Each option's name, and its type in the schema.
    required: ClassVar[tuple[str, ...]] = ()  # The names in `more_tensors` that may not be None.
    has_backward_kernel: ClassVar[bool] = True
    statistics_op: ClassVar[str | None] = None  # The op that gives the arguments "mean" and "var".
    public_names: ClassVar[dict[str, str]] = {}  # The public function's names, for error messages.

    def __init__(self) -> None:
        self.tensors = {"x": Kind.FULL_SIZE, "alpha": Kind.COEFFICIENT, "a": Kind.COEFFICIENT}
        self.tensors |= self.more_tensors

    def term(self, given: Arguments) -> Term:
        """The term that the op computes, with everything before the formula done in plain ops."""
        raise NotImplementedError

    def backward(
        self, formula: Formula, grad: Tensor, given: Arguments, wanted: Collection[str]
    ) -> Gradients:
        """At least the wanted gradients, in any dtype."""
        raise NotImplementedError

    def forward(self, formula: Formula, given: Arguments) -> Tensor:
        return cast(formula.value(self.term(given)), given["x"].dtype)

    def differentiable_arguments(self, given: Arguments) -> Arguments:
        """`given`, with the arguments that depend on x recomputed, so that autograd records them."""
        return given

    def check(self, given: Arguments) -> None:
        """Raises for faults that `checks.check` cannot see from the kinds. x is already a valid tensor."""

    def channel_dim(self, given: Arguments) -> int:
        return given.get("dim", 1)

    def like_output(self, given: Arguments) -> Tensor:
        """A tensor whose `empty_like` has the output's shape and strides."""
        return given["x"]

    def beats_inductor(self, given: Arguments) -> bool:
        """Whether the kernel should be faster on a GPU than Inductor's code.

        Inductor reaches the memory floor on simple forms, and can fuse the neighbouring ops in.
        """
        return True

    def can_shard(self, dim: int, given: Arguments) -> bool:
        """Whether the kernel can run on a DTensor's shards along `dim`."""
        return True

    def define_helpers(self) -> None:
        """Defines any further dispatcher ops that this op needs."""

    def statistics_on_shards(self, x: Tensor, options: tuple[Any, ...], ranks: Any) -> tuple[Tensor, Tensor]:
        return getattr(torch.ops.tanhexp_cuda, str(self.statistics_op))(x, *options)

    def backward_on_shards(
        self, grad: Tensor, given: Arguments, wanted: Collection[str], ranks: Any
    ) -> Gradients:
        """The backward of one shard of a DTensor. `ranks` hold the other shards of the same channels."""
        return self.run_backward_kernel(grad, given, wanted)

    def flatten(self, given: Arguments) -> list[Any]:
        """The arguments in the schema's order."""
        tensors = [given[name] if isinstance(given[name], Tensor) else None for name in self.tensors]
        numbers = [0.0 if isinstance(given[name], Tensor) else float(given[name]) for name in ("alpha", "a")]
        return [*tensors, *numbers, *(given[name] for name in self.options)]

    def unflatten(self, flat: Sequence[Any]) -> Arguments:
        given = dict(zip([*self.tensors, "alpha_value", "a_value", *self.options], flat, strict=True))
        for name in ("alpha", "a"):
            number = given.pop(f"{name}_value")
            given[name] = number if given[name] is None else given[name]
        return given

    def wanted_names(self, flags: Sequence[bool]) -> list[str]:
        return [name for name, flag in zip(self.tensors, flags, strict=False) if flag]

    def run_kernel(self, given: Arguments) -> Tensor:
        return getattr(torch.ops.tanhexp_cuda, self.name).default(*self.flatten(given))

    def run_backward_kernel(self, grad: Tensor, given: Arguments, wanted: Collection[str]) -> Gradients:
        flags = [name in wanted for name in self.tensors]
        backward = getattr(torch.ops.tanhexp_cuda, f"{self.name}_backward").default
        gradients = backward(grad, *self.flatten(given), flags)
        return dict(zip(self.wanted_names(flags), gradients, strict=True))


class Elementwise(Op):
    """An op whose elements do not depend on each other. vmap and forward mode call its kernel directly."""

    has_tangent: ClassVar[bool] = True

    def term_tangents(self, tangents: dict[str, Tensor], given: Arguments) -> dict[str, Tensor]:
        """The tangents of the term's "z" and "up", for whichever has a tangent."""
        raise NotImplementedError

    def unpacked(self, given: Arguments) -> Arguments:
        """The same call, with every full-size tensor in the output's shape."""
        return given

    def run_with_batch_first(self, given: Arguments) -> tuple[Tensor, int]:
        """The result for vmap, and its batch dimension."""
        return self.run_kernel(given), 0

    def run_with_batch_in_channels(self, given: Arguments, sizes: tuple[int, ...]) -> tuple[Tensor, int]:
        """The result for vmap and its batch dimension, when the channel dimension holds vmap's batch.

        `sizes` splits the channel dimension into the batch and any real channels.
        """
        return self.run_kernel(given).unflatten(given["dim"], sizes), given["dim"]
