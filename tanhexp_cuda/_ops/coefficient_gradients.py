"""coefficient_gradients: alpha's and a's gradients in the backward of D(order)(x) * up, as an op.

Dimension 0 of x holds samples, and the result has shape (2, samples, channels), with one channel if neither
coefficient is per channel. `incoming` is the gradient that the backward received. The op is differentiable,
but its own backward has no kernel.
"""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor

from .._channels import any_per_channel, arithmetic_type, sum_except, summed_for
from ..reference import Formula, Gradients, Term, derivative
from .description import Arguments, Elementwise, Kind


class CoefficientGradients(Elementwise):
    name = "coefficient_gradients"
    more_tensors: ClassVar = {"incoming": Kind.FULL_SIZE, "up": Kind.FULL_SIZE}
    required = ("incoming",)
    options: ClassVar = {"dim": "int", "order": "int"}
    has_backward_kernel = has_tangent = False

    def term(self, given: Arguments) -> Term:
        return Term(given["x"], given["alpha"], given["a"], given["dim"], given["up"], given["order"])

    def _kept_dims(self, given: Arguments) -> tuple[int, ...]:
        return (0, given["dim"]) if any_per_channel(given["alpha"], given["a"]) else (0,)

    def like_output(self, given: Arguments) -> Tensor:
        x = given["x"]
        channels = x.size(given["dim"]) if len(self._kept_dims(given)) == 2 else 1
        return x.new_empty((2, x.size(0), channels), dtype=arithmetic_type(x))

    def forward(self, formula: Formula, given: Arguments) -> Tensor:
        term, kept = self.term(given), self._kept_dims(given)
        terms = (derivative(term, *orders, [given["incoming"]]) for orders in ((1, 0), (0, 1)))
        sums = torch.stack([sum_except(of_one, *kept) for of_one in terms])
        return sums if len(kept) == 2 else sums[..., None]

    def backward(
        self, formula: Formula, grad: Tensor, given: Arguments, wanted: Collection[str]
    ) -> Gradients:
        term, incoming, kept = self.term(given), given["incoming"], self._kept_dims(given)
        shape = [size if dim in kept else 1 for dim, size in enumerate(term.z.shape)]
        of_alpha, of_a = (row.reshape(shape) for row in grad.unbind())

        def of_both(term: Term, in_alpha: int, in_a: int, *factors: Tensor) -> Tensor:
            through_alpha = derivative(term, in_alpha + 1, in_a, [of_alpha, *factors])
            return through_alpha + derivative(term, in_alpha, in_a + 1, [of_a, *factors])

        rules = {
            "x": lambda: of_both(term._replace(order=term.order + 1), 0, 0, incoming),
            "alpha": lambda: summed_for(given["alpha"], of_both(term, 1, 0, incoming), term.dim),
            "a": lambda: summed_for(given["a"], of_both(term, 0, 1, incoming), term.dim),
            "incoming": lambda: of_both(term, 0, 0),
            "up": lambda: of_both(term._replace(up=incoming), 0, 0),
        }
        return {name: rules[name]() for name in wanted}

    def run_with_batch_first(self, given: Arguments) -> tuple[Tensor, int]:
        sizes = given["x"].shape[:2]
        joined = {
            name: given[name].flatten(0, 1) for name in ("x", "incoming", "up") if given[name] is not None
        }
        return self.run_kernel(given | joined | {"dim": max(given["dim"] - 1, 1)}).unflatten(1, sizes), 1

    def run_with_batch_in_channels(self, given: Arguments, sizes: tuple[int, ...]) -> tuple[Tensor, int]:
        return self.run_kernel(given).unflatten(2, (sizes[0], -1)), 2


COEFFICIENT_GRADIENTS = CoefficientGradients()
