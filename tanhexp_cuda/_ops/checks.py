"""What the public functions accept, and the errors that they raise on every path."""

import numbers

import torch
from torch import Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPE_NAMES = "float16, bfloat16, float32 or float64"


def check_tanhexp(x: Tensor, alpha: object, a: object, bias: object, dim: int) -> None:
    _check_tensor("x", x)
    if not isinstance(dim, (int, numbers.Integral)):
        raise TypeError(f"dim is a {type(dim).__name__}, expected an int")
    _check_coefficients(alpha, a, x, x.shape, dim)
    if bias is not None:
        _check_per_channel("bias", _check_tensor("bias", bias, x), x.shape, dim)


def check_glu(gate: Tensor, up: object, alpha: object, a: object) -> None:
    shape = _check_tensor("gate", gate).shape
    if up is not None:
        _check_like("up", up, gate)
    elif not shape or shape[-1] % 2:
        raise ValueError(f"gate has shape {tuple(shape)}, expected an even last dimension when up is None")
    else:
        shape = torch.Size((*shape[:-1], shape[-1] // 2))
    _check_coefficients(alpha, a, gate, shape, -1)


def check_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: object,
    bias: object,
    training: bool,
    momentum: float,
    eps: float,
    alpha: object,
    a: object,
    residual: object,
) -> None:
    shape = _check_tensor("x", x).shape
    if len(shape) < 2:
        raise ValueError(f"x has shape {tuple(shape)}, expected at least 2 dimensions (batch, channels, ...)")
    statistics = (("running_mean", running_mean), ("running_var", running_var))
    for name, values in (*statistics, ("weight", weight), ("bias", bias)):
        if values is not None:
            _check_per_channel(name, _check_tensor(name, values, x), shape, 1)
    for name, statistic in statistics:
        if statistic is None:
            if not training or running_mean is not running_var:
                when = "the other running statistic is given" if training else "training=False"
                raise ValueError(f"{name} is None, expected a tensor when {when}")
        elif statistic.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, expected a statistic that does not")
    _check_coefficients(alpha, a, x, shape, 1)
    if residual is not None:
        _check_like("residual", residual, x)
    for name, number in (("momentum", momentum), ("eps", eps)):
        if not isinstance(number, (float, int, numbers.Real, Tensor)):
            raise TypeError(f"{name} is a {type(number).__name__}, expected a real number")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps is {eps}, expected a {'positive' if training else 'non-negative'} number")
    if training and x.numel() == shape[1] != 0:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")


def _check_tensor(name: str, value: object, x: Tensor | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
    if value.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {_DTYPE_NAMES}")
    if value.layout not in (torch.strided, torch.jagged):
        raise TypeError(f"{name} has layout {value.layout}, expected torch.strided")
    if x is not None and value.device != x.device:
        raise ValueError(f"{name} is on device {value.device}, expected the input's device, {x.device}")
    return value


def _check_like(name: str, value: object, x: Tensor) -> None:
    shape = _check_tensor(name, value, x).shape
    if shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(shape)}, expected the output's shape, {tuple(x.shape)}")


def _check_coefficients(alpha: object, a: object, x: Tensor, shape: torch.Size, dim: int) -> None:
    for name, value in (("alpha", alpha), ("a", a)):
        if isinstance(value, Tensor):
            if _check_tensor(name, value, x).numel() != 1:
                _check_per_channel(name, value, shape, dim, "one element or ")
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
