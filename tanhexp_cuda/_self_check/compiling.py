"""Checks that torch.compile captures a call to the kernels. No code is generated, so this is quick."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from .. import functional


def problem(device: torch.device) -> str | None:
    """Why the compiled call does not match the kernels, or None if it does."""
    targets: list[str] = []

    def record(graph: fx.GraphModule, _: list[Tensor]) -> Callable[..., object]:
        parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
        targets.extend(str(node.target) for part in parts for node in part.graph.nodes)
        return graph.forward

    def layer(x: Tensor, alpha: Tensor, a: Tensor) -> Tensor:
        return functional.tanhexp(x, alpha, a)

    # A smaller tensor, or fixed parameters on a GPU, would be left to the compiler's own code.
    inputs = [torch.rand(shape, device=device, requires_grad=True) for shape in [(8, 16, 64), (16,), (16,)]]
    torch.compiler.reset()
    try:
        outputs = [torch.compile(layer, fullgraph=True, backend=record)(*inputs), layer(*inputs)]
        compiled, eager = ([y, *torch.autograd.grad(y.sum(), inputs)] for y in outputs)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if not any(target.startswith("tanhexp_cuda.") for target in targets):
        return "no graph with the kernels' op was captured"
    if not all(map(torch.equal, compiled, eager)):
        return "the graph's results are not those of the kernels"
    return None
