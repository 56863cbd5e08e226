"""What the public functions accept, and the errors that they raise on every path."""

import numbers

import torch
from torch import Tensor

from .description import Arguments, Kind, Op

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPE_NAMES = "float16, bfloat16, float32 or float64"


def check(op: Op, given: Arguments) -> None:
    x = _check_tensor(op.public_names.get("x", "x"), given["x"])
    op.check(given)
    shape, dim = op.like_output(given).shape, op.channel_dim(given)
    for key, kind in op.tensors.items():
        name, value = op.public_names.get(key, key), given[key]
        if kind is Kind.COEFFICIENT:
            _check_coefficient(name, value, x, shape, dim)
        elif key == "x" or value is None:
            continue
        elif kind is Kind.PER_CHANNEL:
            _check_per_channel(name, _check_tensor(name, value, x), shape, dim)
        elif _check_tensor(name, value, x).shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, expected the output's shape, {tuple(shape)}"
            )


def check_integer(name: str, value: object) -> None:
    # A size, such as x.shape[1], is a SymInt under export and a tensor under jit.trace.
    is_size = isinstance(value, torch.SymInt) or (torch.jit.is_tracing() and isinstance(value, Tensor))
    if isinstance(value, bool) or not (is_size or isinstance(value, (int, numbers.Integral))):
        raise TypeError(f"{name} is a {type(value).__name__}, expected an int")


def check_number(name: str, value: object) -> None:
    if not isinstance(value, (float, int, numbers.Real, Tensor)):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a real number")


def _check_tensor(name: str, value: object, x: Tensor | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
    if value.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {_DTYPE_NAMES}")
    if value.layout not in (torch.strided, torch.jagged):
        raise TypeError(f"{name} has layout {value.layout}, expected torch.strided")
    if value.is_nested and value.layout != torch.jagged:
        raise TypeError(f"{name} is a strided nested tensor, expected one made with layout=torch.jagged")
    if x is not None and value.device != x.device:
        raise ValueError(f"{name} is on device {value.device}, expected the input's device, {x.device}")
    return value


def _check_coefficient(name: str, value: object, x: Tensor, shape: torch.Size, dim: int) -> None:
    if isinstance(value, Tensor):
        if _check_tensor(name, value, x).numel() != 1:
            _check_per_channel(name, value, shape, dim, "one element or ")
    elif isinstance(value, bool):
        raise TypeError(f"{name} is a bool, expected a real number or a tensor; pass inplace by keyword")
    elif not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a real number or a tensor")


def _check_per_channel(name: str, values: Tensor, shape: torch.Size, dim: int, alternative: str = "") -> None:
    rank = len(shape)
    if not -rank <= dim < rank:
        expected = f"a value from {-rank} to {rank - 1}" if rank else "an input with at least one dimension"
        raise IndexError(
            f"dim is {dim}, expected {expected}: {name} is per channel and the input has shape {tuple(shape)}"
        )
    if values.dim() != 1 or values.shape[0] != shape[dim]:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, expected {alternative}shape ({shape[dim]},): "
            f"the size of dim {dim} in {tuple(shape)}"
        )
