"""glu: D(order)(x) * up. With no `up`, x is packed: the halves of its last dimension are the gate and up."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor

from .._channels import any_per_channel
from ..reference import Formula, Gradients, Term
from . import checks, routing
from .description import Arguments, Elementwise, Kind


def _halves(packed: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = packed.chunk(2, -1)
    return gate, up


class Gate(Elementwise):
    name = "glu"
    more_tensors: ClassVar = {"up": Kind.FULL_SIZE}
    options: ClassVar = {"dim": "int", "order": "int"}
    public_names: ClassVar = {"x": "gate"}

    def call(self, given: Arguments) -> Tensor:
        checks.check(self, given)
        return routing.run_elementwise(self, given)

    def check(self, given: Arguments) -> None:
        shape = given["x"].shape
        if given["up"] is None and (not shape or shape[-1] % 2):
            raise ValueError(
                f"gate has shape {tuple(shape)}, expected an even last dimension when up is None"
            )

    def unpacked(self, given: Arguments) -> Arguments:
        if given["up"] is not None:
            return given
        gate, up = _halves(given["x"])
        return {**given, "x": gate, "up": up}

    def like_output(self, given: Arguments) -> Tensor:
        return self.unpacked(given)["x"]

    def term(self, given: Arguments) -> Term:
        given = self.unpacked(given)
        return Term(given["x"], given["alpha"], given["a"], given["dim"], given["up"], given["order"])

    def backward(
        self, formula: Formula, grad: Tensor, given: Arguments, wanted: Collection[str]
    ) -> Gradients:
        packed = given["up"] is None
        of_x = ["z", "up"] if packed else ["z"]
        gradients = formula.gradients(self.term(given), grad, [*wanted, *of_x] if "x" in wanted else wanted)
        if "x" in wanted:
            gradients["x"] = torch.cat((gradients["z"], gradients["up"]), -1) if packed else gradients["z"]
        return gradients

    def term_tangents(self, tangents: dict[str, Tensor], given: Arguments) -> dict[str, Tensor]:
        if given["up"] is None and "x" in tangents:
            return dict(zip(("z", "up"), _halves(tangents["x"]), strict=True))
        return {part: tangents[name] for part, name in (("z", "x"), ("up", "up")) if name in tangents}

    def beats_inductor(self, given: Arguments) -> bool:
        return given["up"] is None or any_per_channel(given["alpha"], given["a"])

    def can_shard(self, dim: int, given: Arguments) -> bool:
        return given["up"] is not None or dim != given["x"].dim() - 1


GATE = Gate()
