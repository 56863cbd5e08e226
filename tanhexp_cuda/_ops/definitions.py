"""The dispatcher ops: schemas, fake kernels, and the places where the reference stands in.

Every differentiable op follows one convention, on which `csrc/autograd.cpp` relies:

    NAME(x, alpha?, a?, more tensors..., alpha_value, a_value, more options...) -> y
    NAME_backward(grad, the same arguments, wanted) -> the wanted gradients

`alpha_value` and `a_value` count where the tensor is None. `wanted` has a flag for each tensor
argument. Each op has a twin, NAME_reference, made of standard ops.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference

_library = torch.library.Library("tanhexp_cuda", "DEF")

# The full-size arguments besides the first.
SHAPED_LIKE_X = ("up", "residual")

# torch.func, batched gradients and jit.trace cannot look inside a C++ autograd Function.
_SEE_THROUGH_KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched", "Tracer")

# jit.trace warns of every `if` on a size. Ours, like those that torch silences in its own code, are checks.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"tanhexp_cuda\.")


def call(op: Callable[..., Tensor], tensors: Sequence[Any], *options: object) -> Tensor:
    """Calls a differentiable op. `tensors` starts with x, alpha and a, the last two possibly numbers."""
    x, alpha, a, *others = tensors
    alpha_tensor, alpha_value = (alpha, 0.0) if isinstance(alpha, Tensor) else (None, float(alpha))
    a_tensor, a_value = (a, 0.0) if isinstance(a, Tensor) else (None, float(a))
    return op(x, alpha_tensor, a_tensor, *others, alpha_value, a_value, *options)


def _join_coefficients(tensor_count: int, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """An op's arguments as the reference takes them."""
    x, alpha, a, *tensors = arguments[:tensor_count]
    alpha_value, a_value, *options = arguments[tensor_count:]
    return x, alpha_value if alpha is None else alpha, a_value if a is None else a, *tensors, *options


def _define(name: str, signature: str, composite: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"tanhexp_cuda::{name}", fake, lib=_library)
    _library.define(f"{name}_reference{signature}")
    _library.impl(f"{name}_reference", composite, "CompositeImplicitAutograd")
    for key in _SEE_THROUGH_KEYS:
        _library.impl(name, composite, key)
        _library.impl(f"{name}_reference", composite, key)


def _define_differentiable(
    name: str,
    arguments: str,
    forward: Callable[..., Tensor],
    backward: Callable[..., reference.Gradients],
    fake: Callable[..., Tensor],
) -> None:
    names = [argument.split()[-1] for argument in arguments.split(",")]
    join = partial(_join_coefficients, arguments.count("Tensor"))

    def composite_backward(grad: Tensor, *args: Any) -> list[Tensor]:
        *inputs, wanted = args
        gradients = zip(backward(grad, *join(inputs)), inputs, wanted, strict=False)
        return [gradient.to(t.dtype) for gradient, t, want in gradients if want and gradient is not None]

    def fake_backward(grad: Tensor, *args: Any) -> list[Tensor]:
        # The kernels write every full-size gradient in x's layout.
        tensors = [args[0] if name in SHAPED_LIKE_X else t for name, t in zip(names, args, strict=False)]
        return [torch.empty_like(t) for t, want in zip(tensors, args[-1], strict=False) if want]

    _define(name, f"({arguments}) -> Tensor", lambda *args: forward(*join(args)), fake)
    _define(
        f"{name}_backward",
        f"(Tensor grad, {arguments}, bool[] wanted) -> Tensor[]",
        composite_backward,
        fake_backward,
    )


def _fake_like_input(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


def _fake_glu(gate: Tensor, alpha: object, a: object, up: Tensor | None, *_: object) -> Tensor:
    return torch.empty_like(gate.narrow(-1, 0, gate.shape[-1] // 2) if up is None else gate)


def _fake_batch_moments(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    mean = x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    return mean, torch.empty_like(mean)


def _composite_inplace(*args: Any) -> None:
    reference.in_place(reference.tanhexp, *_join_coefficients(4, args))


def _composite_batch_norm(*args: Any) -> Tensor:
    *inputs, mean, var, eps, training = args
    statistics = (None, None) if training else (mean, var)
    arguments: tuple[Any, ...] = (*inputs, *statistics, eps, training, 0.0)
    return reference.batch_norm(*arguments)


def _composite_batch_moments(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    mean, var = reference.batch_moments(x)
    reference.update_statistics(x, mean, var, running_mean, running_var, momentum)
    return mean, var


_TANHEXP = "x, Tensor? alpha, Tensor? a, Tensor? bias, float alpha_value, float a_value, int dim"
_define_differentiable(
    "tanhexp", f"Tensor {_TANHEXP}", reference.tanhexp, reference.tanhexp_backward, _fake_like_input
)
_define("tanhexp_", f"(Tensor(a!) {_TANHEXP}) -> ()", _composite_inplace, lambda *_: None)
_define_differentiable(
    "glu",
    "Tensor gate, Tensor? alpha, Tensor? a, Tensor? up, float alpha_value, float a_value",
    reference.glu,
    reference.glu_backward,
    _fake_glu,
)
# With `training`, mean and var must be batch_moments(x): the gradient allows for their dependence on x.
# Keeping the update of the running statistics in an op of its own leaves this one free of side effects.
_define_differentiable(
    "batch_norm",
    "Tensor x, Tensor? alpha, Tensor? a, Tensor? weight, Tensor? bias, Tensor? residual, Tensor mean, "
    "Tensor var, float alpha_value, float a_value, float eps, bool training",
    _composite_batch_norm,
    reference.batch_norm_backward,
    _fake_like_input,
)
_define(
    "batch_moments",
    "(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum) -> (Tensor, Tensor)",
    _composite_batch_moments,
    _fake_batch_moments,
)
# torch's own handling of lazily negated views assumes that a mutating op returns what it mutated.
_library.impl("tanhexp_", _composite_inplace, "Negative")
_library.impl("batch_moments", _composite_batch_moments, "Negative")

# A copy that Inductor cannot remove. It drops a clone, and then saves for backward what is about to change.
_define("snapshot", "(Tensor x) -> Tensor", Tensor.clone, _fake_like_input)
_library.impl("snapshot", Tensor.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("tanhexp_cuda::snapshot", lambda _, grad: grad, lib=_library)
