"""tanhexp: f(x + bias), also in place."""

from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from .._channels import along, any_per_channel, summed_for, widened
from .._torch_compat import base_of
from ..reference import Formula, Gradients, Term
from . import checks, registration, routing
from .description import Arguments, Elementwise, Kind


class ActivationOp(Elementwise):
    name = "tanhexp"
    more_tensors: ClassVar = {"bias": Kind.PER_CHANNEL}
    options: ClassVar = {"dim": "int"}

    def call(self, given: Arguments, inplace: bool) -> Tensor:
        checks.check(self, given)
        if not inplace:
            return routing.run_elementwise(self, given)
        x = given["x"]
        # Backward needs the inputs' old values, and a parameter may be a view of x. Under compile, x may
        # also share its memory with an input of the graph, and the compiled call overwrites that input.
        opaquely = routing.compiles_backward(given) and (base_of(x) is not x or not x.requires_grad)
        return x.copy_(routing.run_elementwise(self, routing.copied(given, self.tensors, opaquely=opaquely)))

    def check(self, given: Arguments) -> None:
        checks.check_integer("dim", given["dim"])

    def term(self, given: Arguments) -> Term:
        z, bias, dim = given["x"], given["bias"], given["dim"]
        if bias is not None:
            z = widened(z)
            z = z + along(bias, z, dim)
        return Term(z, given["alpha"], given["a"], dim)

    def backward(
        self, formula: Formula, grad: Tensor, given: Arguments, wanted: Collection[str]
    ) -> Gradients:
        needs_dz = "x" in wanted or "bias" in wanted
        gradients = formula.deferred_gradients(
            partial(self.term, given), grad, [*wanted, "z"] if needs_dz else wanted
        )
        if "x" in wanted:
            gradients["x"] = gradients["z"]
        if "bias" in wanted:
            gradients["bias"] = summed_for(given["bias"], gradients["z"], given["dim"])
        return gradients

    def term_tangents(self, tangents: dict[str, Tensor], given: Arguments) -> dict[str, Tensor]:
        if "bias" not in tangents:
            return {"z": tangents["x"]} if "x" in tangents else {}
        z = widened(given["x"])
        shift = along(tangents["bias"], z, given["dim"])
        return {"z": tangents["x"] + shift if "x" in tangents else shift.expand_as(z)}

    def beats_inductor(self, given: Arguments) -> bool:
        return any_per_channel(given["alpha"], given["a"], given["bias"])

    def define_helpers(self) -> None:
        def composite(formula: Formula, *flat: Any) -> None:
            given = self.unflatten(flat)
            given["x"].copy_(self.forward(formula, routing.copied(given, self.tensors, opaquely=False)))

        signature = f"(Tensor(a!) {registration.schema_arguments(self)}) -> ()"
        registration.define("tanhexp_", signature, lambda *_: None, composite, mutates=True)


ACTIVATION = ActivationOp()
