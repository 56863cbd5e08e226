"""The ops that are checked, and the layouts that lead each through every traversal of the kernels.

Every tensor is (batch, channels, length), and every parameter holds one value or one for each channel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import functional

Tensors = dict[str, Tensor]

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FORMS = ("per channel", "learned", "fixed")
STORAGES = ("aligned", "unaligned", "rows with gaps")
FULL_SIZE = ("x", "up", "residual")
STATISTICS = ("mean", "var")

_AFFINE = ("x", "weight", "bias")
# The tensors that each op takes, beside alpha and a.
OPS = {
    "plain": ("x",),
    "in place": ("x",),
    "bias": ("x", "bias"),
    "gate": ("x", "up"),
    "packed gate": ("x", "up"),
    "batch norm": _AFFINE,
    "batch norm + residual": (*_AFFINE, "residual"),
    "eval batch norm": (*_AFFINE, *STATISTICS),
    "eval batch norm + residual": (*_AFFINE, *STATISTICS, "residual"),
    "group norm": _AFFINE,
    "group norm + residual": (*_AFFINE, "residual"),
}


class Layout(NamedTuple):
    name: str
    shape: tuple[int, int, int]
    channels_last: bool = False


# With fixed parameters, a dense tensor takes the flat traversal in any of these layouts.
LAYOUTS = (
    Layout("planes", (2, 4, 1024)),
    Layout("odd planes", (3, 6, 1031)),
    Layout("columns", (4, 16, 130), channels_last=True),
    Layout("columns of small planes", (40, 8, 7)),
    Layout("odd columns", (41, 9, 7)),
)
# These layouts fill a GPU, so that a channel's sums come from many blocks.
LARGE_LAYOUTS = (
    Layout("large planes", (16, 16, 8200)),
    Layout("large columns", (8, 256, 1025), channels_last=True),
)


def stored(values: Tensor, layout: Layout, storage: str) -> Tensor:
    """A differentiable copy of `values` that lies in memory as the layout and the storage say."""
    values = values.mT if layout.channels_last else values
    if storage == "rows with gaps":
        batch, rows, width = values.shape
        memory = (
            values.new_empty(batch, rows, width + 1)
            if layout.channels_last
            else values.new_empty(batch, rows + 1, width)
        )
        copy = memory[:, :rows, :width]
    else:
        start = int(storage == "unaligned")
        copy = values.new_empty(start + values.numel())[start:].view(values.shape)
    copy = copy.copy_(values)
    return copy.mT if layout.channels_last else copy


def call(op: str, tensors: Tensors, layout: Layout, storage: str, eps: float) -> Tensor:
    """Runs the op on stored copies of its full-size tensors."""
    alpha, a = tensors.get("alpha", 1.0), tensors.get("a", 0.0)
    if op == "packed gate":
        packed = stored(torch.cat([tensors["x"], tensors["up"]], 1), layout, storage)
        return functional.tanhexp_glu(packed.mT, alpha=alpha, a=a).mT
    given = {name: stored(t, layout, storage) if name in FULL_SIZE else t for name, t in tensors.items()}
    x, weight, bias, residual = given["x"], given.get("weight"), given.get("bias"), given.get("residual")
    if op == "gate":
        return functional.tanhexp_glu(x.mT, given["up"].mT, alpha=alpha, a=a).mT
    if "group norm" in op:
        return functional.group_norm_tanhexp(
            x, groups(x), weight, bias, eps, alpha=alpha, a=a, residual=residual
        )
    if "batch norm" in op:
        mean, var = given.get("mean"), given.get("var")
        return functional.batch_norm_tanhexp(
            x, mean, var, weight, bias, training=mean is None, eps=eps, alpha=alpha, a=a, residual=residual
        )
    return functional.tanhexp(x, alpha, a, bias=bias, inplace=op == "in place")


def groups(x: Tensor) -> int:
    return 3 if x.size(1) % 2 else 2


def takes_moments(op: str) -> bool:
    """Whether the op normalises by the mean and variance of its own input."""
    return "norm" in op and "mean" not in OPS[op]


def parameter_sizes(op: str, form: str, channels: int) -> dict[str, int]:
    """The length of each of the call's tensors that is not full-size."""
    sizes = {name: channels for name in OPS[op] if name not in FULL_SIZE}
    if form != "fixed":
        sizes |= dict.fromkeys(("alpha", "a"), channels if form == "per channel" else 1)
    return sizes


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Finding(NamedTuple):
    """The worst error of one result of one call, and its bound. `row` names the kind of check."""

    row: str
    dtype: torch.dtype
    where: str
    error: float
    bound: float
