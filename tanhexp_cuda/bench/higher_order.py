"""The runs that go beyond forward and backward: higher derivatives, and the transforms of torch.func."""

from collections.abc import Callable

import torch
from torch import Tensor

from .cases import Case, Tensors
from .contenders import build

_ORDERS = {"second": 2, "third": 3}
_INPUTS = ("x", "other")


def higher_order_run(contender: str, case: Case, tensors: Tensors) -> Callable[[], Tensors]:
    """A function that does the case's use once. Gradients come back under their tensors' names."""
    if case.use in _ORDERS:
        return _derivative(contender, case, tensors, _ORDERS[case.use])

    leaves = {name: tensor.detach() for name, tensor in tensors.items() if tensor.requires_grad}
    inputs = {name: leaves[name] for name in _INPUTS if name in leaves}

    def whole_batch(values: Tensors) -> Tensor:
        return build(contender, case, leaves | values).call(values["x"])

    def one_sample(values: Tensors) -> Tensor:
        return whole_batch(values | {name: values[name][None] for name in inputs})[0]

    def sample_loss(values: Tensors, grad: Tensor) -> Tensor:
        return (one_sample(values) * grad).sum()

    if case.use == "jvp":
        tangents = dict.fromkeys(inputs, tensors["direction"])
        names = ("output", "tangent")
        return lambda: dict(zip(names, torch.func.jvp(whole_batch, (inputs,), (tangents,)), strict=True))
    if case.use == "vmap":
        return lambda: {"output": torch.func.vmap(one_sample)(inputs)}
    mapped = {name: 0 if name in inputs else None for name in leaves}
    per_sample = torch.func.vmap(torch.func.grad(sample_loss), in_dims=(mapped, 0))
    return lambda: per_sample(leaves, tensors["grad"])


def _derivative(contender: str, case: Case, tensors: Tensors, order: int) -> Callable[[], Tensors]:
    """As in a gradient penalty, each derivative is in the inputs, and the last in the parameters too."""
    layer = build(contender, case, tensors)
    leaves = {"x": tensors["x"], **layer.leaves}
    inputs = [leaves[name] for name in _INPUTS if name in leaves]
    directions = [tensors["direction"]] * len(inputs)

    def run() -> Tensors:
        results = torch.autograd.grad(layer.call(tensors["x"]), inputs, tensors["grad"], create_graph=True)
        for _ in range(order - 2):
            results = torch.autograd.grad(results, inputs, directions, create_graph=True)
        return dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), directions), strict=True))

    return run
