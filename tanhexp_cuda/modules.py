"""The activations as `nn.Module`s.

Users pickle these: the class paths and attribute names are a stored format.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter, is_lazy
from typing_extensions import Self

from ._layers.activations import ActivationCall
from ._layers.observing import observers
from .functional import tanhexp, tanhexp_glu

COEFFICIENTS = ("alpha", "a")


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def _number(name: str, value: object, expected: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def _flag(inplace: object) -> bool:
    # TanhExp(0.5) would otherwise pass for inplace=True, with alpha still 1.
    if not isinstance(inplace, bool):
        raise TypeError(f"inplace must be a bool, got {inplace!r}; alpha and a are passed by keyword")
    return inplace


def _learned_names(learn: str | Iterable[str]) -> tuple[str, ...]:
    names = {learn} if isinstance(learn, str) else set(learn)
    if not names or not names.issubset(COEFFICIENTS):
        raise ValueError(f"learn must be 'alpha', 'a' or both, got {learn!r}")
    return tuple(name for name in COEFFICIENTS if name in names)


def _has_channels_first(x: Tensor) -> bool:
    """Whether `x` has no other likely axis: it is a matrix, square images, or images stored channels_last."""
    return x.dim() < 3 or (x.dim() > 3 and (x.size(-1) == x.size(-2) or x.stride(1) == 1))


class TanhExpBase(nn.Module):
    """Holds `alpha` and `a`, each a number or a Parameter that casts leave in float32."""

    alpha: float | Tensor
    a: float | Tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # In bfloat16 a step of 1e-3 is lost in the rounding of 1.0, so alpha would never move.
        def without_narrowing(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype.itemsize < 4 <= tensor.dtype.itemsize:
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(without_narrowing, recurse)

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in COEFFICIENTS}
        return ", ".join(
            f"{name}={'learned' if isinstance(value, Tensor) else value}" for name, value in values.items()
        )


class Activation(TanhExpBase):
    """What `TanhExp`, `LearnableTanhExp` and `LazyLearnableTanhExp` have in common."""

    dim: int = 1
    inplace: bool

    # The argument has nn.ReLU's name, for models that pass it by keyword.
    def forward(self, input: Tensor) -> Tensor:
        if observers:  # `summary` is running.
            return ActivationCall(self, self.alpha, self.a, self.dim, self.inplace).run(input)
        return tanhexp(input, self.alpha, self.a, dim=self.dim, inplace=self.inplace)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", inplace=True" if self.inplace else "")


class TanhExp(Activation):
    """`x * tanh(exp(alpha * x) + a)` with fixed `alpha` and `a`.

    It has no state, so it swaps with `nn.ReLU` and adds nothing to a checkpoint.
    """

    def __init__(self, inplace: bool = False, *, alpha: float = 1.0, a: float = 0.0) -> None:
        super().__init__()
        self.inplace = _flag(inplace)
        self.alpha = _number("alpha", alpha)
        self.a = _number("a", a)


class LearnableTanhExp(Activation):
    """`x * tanh(exp(alpha * x) + a)` that learns `alpha`, `a` or both.

    Args:
        num_parameters: 1 for one shared pair, or `x.size(dim)` for a pair per channel.
            A bool means `inplace`, because timm builds activations as `act_layer(True)`.
        alpha, a: the initial value if learned, otherwise the fixed one.
        learn: "alpha", "a" or both. These become Parameters of shape `(num_parameters,)`.
        dim: the channel dimension: 1 after a convolution, -1 after a Linear.
        dtype: of the Parameters. Without it they are at least float32, and `.half()` and
            `.bfloat16()` leave them so.
    """

    def __init__(
        self,
        num_parameters: int = 1,
        *,
        alpha: float = 1.0,
        a: float = 0.0,
        learn: str | Iterable[str] = COEFFICIENTS,
        dim: int = 1,
        inplace: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(num_parameters, bool):
            inplace = num_parameters or inplace
            num_parameters = 1
        for name, value in (("num_parameters", num_parameters), ("dim", dim)):
            if not isinstance(value, Integral):
                raise TypeError(f"{name} must be an int, got {value!r}")
        if num_parameters < 1:
            raise ValueError(f"num_parameters must be at least 1, got {num_parameters}")
        if dtype is None:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        elif not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point type, got {dtype}")

        self.inplace = _flag(inplace)
        self.dim = int(dim)
        self.learn = _learned_names(learn)
        self.initial = {"alpha": _number("alpha", alpha), "a": _number("a", a)}
        for name, start in self.initial.items():
            if name in self.learn:
                values = torch.full((num_parameters,), start, device=device, dtype=dtype)
                setattr(self, name, nn.Parameter(values))
            else:
                setattr(self, name, start)

    @property
    def num_parameters(self) -> int:
        """The length of the learned values; 0 while a lazy module has not been sized."""
        values = (getattr(self, name) for name in self.learn)
        return next((value.numel() for value in values if not is_lazy(value)), 0)

    def reset_parameters(self) -> None:
        """Restore the initial values."""
        for name in self.learn:
            if not is_lazy(parameter := getattr(self, name)):
                nn.init.constant_(parameter, self.initial[name])

    def extra_repr(self) -> str:
        axis = "" if self.num_parameters == 1 else f", dim={self.dim}"
        return f"{self.num_parameters}, {super().extra_repr()}{axis}"


class LazyLearnableTanhExp(LazyModuleMixin, LearnableTanhExp):
    """A per-channel `LearnableTanhExp`, sized by its first input or by a checkpoint.

    Without `dim`, channels lie along dimension 1, unless `replace_activations` finds
    that the layer before puts them elsewhere. An input that leaves doubt gives a warning.
    """

    cls_to_become = LearnableTanhExp

    def __init__(
        self,
        inplace: bool = False,
        *,
        alpha: float = 1.0,
        a: float = 0.0,
        learn: str | Iterable[str] = COEFFICIENTS,
        dim: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if type(inplace) is int:
            raise TypeError(
                f"inplace must be a bool, got {inplace}; for a known size use LearnableTanhExp({inplace})"
            )
        options: dict[str, Any] = {"alpha": alpha, "a": a, "learn": learn, "inplace": inplace}
        super().__init__(dim=1 if dim is None else dim, device=device, dtype=dtype, **options)
        self.dim_was_given = dim is not None
        self._unsize(self.learn)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A move to the meta device would turn an unsized Parameter into a sized, empty one.
        unsized = [name for name in self.learn if is_lazy(getattr(self, name))]
        super()._apply(fn, recurse)
        self._unsize(unsized)
        return self

    def _unsize(self, names: Iterable[str]) -> None:
        for name in names:
            if not is_lazy(like := getattr(self, name)):
                placement: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
                setattr(self, name, UninitializedParameter(**placement))

    def initialize_parameters(self, input: Tensor) -> None:
        if not -input.dim() <= self.dim < input.dim():
            raise IndexError(
                f"dim is {self.dim}, expected a dimension of an input of shape {tuple(input.shape)}"
            )
        if not self.dim_was_given and not _has_channels_first(input):
            warnings.warn(
                f"LazyLearnableTanhExp cannot tell the channel axis of a {input.dim()}-D input, and takes "
                "dimension 1; pass dim=1 if that is right, or dim=-1 after a Linear, as in a transformer",
                stacklevel=2,
            )
        # A checkpoint may have filled one Parameter or both.
        size = self.num_parameters or int(input.size(self.dim))
        # A first call in inference mode must not leave Parameters that cannot be trained.
        with torch.inference_mode(False):
            for name in self.learn:
                if is_lazy(parameter := getattr(self, name)):
                    parameter.materialize((size,))
                    nn.init.constant_(parameter, self.initial[name])


class TanhExpGLU(TanhExpBase):
    """The gated unit `f(gate) * up`; one argument is split along its last dimension.

    `alpha` and `a` are numbers, or `nn.Parameter`s to learn them along the last dimension.
    """

    def __init__(self, *, alpha: float | nn.Parameter = 1.0, a: float | nn.Parameter = 0.0) -> None:
        super().__init__()
        expected = "a number or an nn.Parameter"
        self.alpha = alpha if isinstance(alpha, nn.Parameter) else _number("alpha", alpha, expected)
        self.a = a if isinstance(a, nn.Parameter) else _number("a", a, expected)

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return tanhexp_glu(gate, up, alpha=self.alpha, a=self.a)
