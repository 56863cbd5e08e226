"""Tells when saving a tensor for backward asks nothing new of the user."""

from torch import Tensor
from torch.compiler import is_compiling

# The autograd nodes that save their input, and which of their edges leads to it.
_INPUT_EDGES = {
    "ConvolutionBackward0": 0,
    "CudnnBatchNormBackward0": 0,
    "NativeBatchNormBackward0": 0,
    "NativeGroupNormBackward0": 0,
    "AddmmBackward0": 1,
}
_MOST_NODES = 48


def is_saved_before(tensor: Tensor, x: Tensor) -> bool:
    """Whether the backward of `x` already needs `tensor` unchanged, as a block's first convolution does."""
    if is_compiling():
        return False  # The graph cannot be read, and the compiler drops a copy that is not needed.
    source, node = tensor.grad_fn, x.grad_fn
    for _ in range(_MOST_NODES):
        if node is None or not (edges := node.next_functions):
            break
        name = node.name()
        node, output = edges[_INPUT_EDGES.get(name, 0)]
        if (node is source and output == tensor.output_nr) or getattr(node, "variable", None) is tensor:
            # A Linear saves its input only for the gradient of its weight.
            return (
                node is not None
                and name in _INPUT_EDGES
                and (name != "AddmmBackward0" or edges[2][0] is not None)
            )
    return False
