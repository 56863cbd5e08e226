"""Starting our activation near the one that it replaces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._model.sites import class_of_function, name_of_function
from ..modules import Activation, LearnableTanhExp

# These values were chosen on pretrained models: see benchmarks/matching.py. `a` stays 0 where the old left
# tail is flat, because the linear tail that a curve fit asks for ruins such models.
_RECTIFIER_ALPHA = 100.0
_ALPHA_BY_WORD = {"gelu": 1.7, "silu": 1.0, "swish": 1.0, "mish": 1.0}
_STEEPEST_SLOPE = 0.999


def match(module: nn.Module, old: Callable[..., Any]) -> str | None:
    """Sets the values of each of our activations in `module`, and names any part of `old` that is lost."""
    ours = [part for part in module.modules() if isinstance(part, Activation)]
    if not ours:
        return None
    old = _as_module(old)
    values = _values_for(old)
    if values is None:
        return f"TanhExp has no shape like {name_of_function(old)}'s, so alpha and a are as given"
    alpha, slopes = values
    lost = None
    if isinstance(old, nn.ReLU6):
        lost = "TanhExp lacks ReLU6's limit of 6"
    elif (slopes.abs() > _STEEPEST_SLOPE).any():
        lost = "the slope of TanhExp's left tail stays between -1 and 1"
    for part in ours:
        _start_at(part, "alpha", torch.tensor(alpha, dtype=torch.float64))
        # Far to the left, f(x) is x * tanh(a).
        _start_at(part, "a", slopes.clamp(-_STEEPEST_SLOPE, _STEEPEST_SLOPE).atanh())
        if isinstance(old, nn.PReLU) and not (isinstance(part.a, Tensor) and _holds(part.a, slopes)):
            lost = "PReLU's slopes became one number; LazyLearnableTanhExp with example_inputs keeps them"
    return lost


def is_rough(module: nn.Module, old: Callable[..., Any]) -> bool:
    """Whether `module` was matched to a smooth curve, which it misses by over 0.1 in places."""
    values = _values_for(_as_module(old))
    is_ours = any(isinstance(part, Activation) for part in module.modules())
    return is_ours and values is not None and values[0] != _RECTIFIER_ALPHA


def _as_module(old: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(old, nn.Module) or (kind := class_of_function(name_of_function(old))) is None:
        return old
    return kind(**getattr(old, "keywords", {})) if kind is nn.LeakyReLU else kind()


def _values_for(old: object) -> tuple[float, Tensor] | None:
    """alpha, and the slope of the left tail: one, or one for each channel."""
    slope: float | Tensor = 0.0
    if isinstance(old, nn.LeakyReLU):
        slope = old.negative_slope
    elif isinstance(old, nn.RReLU):
        slope = (old.lower + old.upper) / 2
    elif isinstance(old, nn.PReLU):
        slope = old.init if old.weight.is_meta else old.weight.detach()
    slopes = torch.as_tensor(slope, dtype=torch.float64, device="cpu")
    if isinstance(old, nn.ReLU | nn.ReLU6 | nn.LeakyReLU | nn.RReLU | nn.PReLU):
        return _RECTIFIER_ALPHA, slopes
    # Smooth curves are known by name, which covers timm's and transformers' classes, and users' own.
    names = [base.__name__.lower() for base in type(old).__mro__]
    if any(name.startswith("hard") for name in names):
        return None
    return next(((alpha, slopes) for n in names for word, alpha in _ALPHA_BY_WORD.items() if word in n), None)


def _holds(parameter: Tensor, values: Tensor) -> bool:
    return values.numel() == 1 or (not nn.parameter.is_lazy(parameter) and parameter.shape == values.shape)


def _start_at(module: Activation, name: str, values: Tensor) -> None:
    mean, current = values.mean().item(), getattr(module, name)
    if isinstance(module, LearnableTanhExp):
        module.initial[name] = mean
    if not isinstance(current, Tensor):
        setattr(module, name, mean)
    elif not nn.parameter.is_lazy(current):
        with torch.no_grad():
            current.copy_(values if _holds(current, values) else values.mean())
