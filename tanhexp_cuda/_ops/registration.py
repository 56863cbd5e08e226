"""Defines the dispatcher ops in Python, so that the ops exist with no compiler. C++ adds the kernels."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._channels import cast
from .._torch_compat import without_subclass_overrides
from ..reference import CAREFUL, Formula
from . import compiler
from .description import Elementwise, Kind, Op
from .transforms import batching_rule, formula_for, tangent_of

library = torch.library.Library("tanhexp_cuda", "DEF")
defined_ops: list[Op] = []

# jit.trace, and the vmap behind `is_grads_batched=True`, can hold only standard ops.
_STANDARD_OPS_KEYS = ("Batched", "Tracer")
_FUNC_TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"

# jit.trace warns of every `if` on a size. Ours only check arguments, so their warnings are silenced.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"tanhexp_cuda\.")


def define(
    name: str,
    signature: str,
    fake: Callable[..., Any],
    composite: Callable[..., Any] | None = None,
    *,
    has_batching_rule: bool = False,
    mutates: bool = False,
    full_size: Sequence[int] = (0,),
) -> None:
    """Defines an op that has a kernel.

    Args:
        composite: Takes a formula, and then the op's arguments.
        full_size: The positions of x, and then of the other full-size tensors, in the op's arguments.
    """
    library.define(name + signature, tags=compiler.TAGS)
    torch.library.register_fake(
        f"tanhexp_cuda::{name}", compiler.announcing(name, fake, full_size), lib=library
    )
    if composite is None:
        return
    on_best_formula = _define_composite(f"{name}_composite", signature, composite)
    for key in _STANDARD_OPS_KEYS:
        library.impl(name, partial(_run_composite, composite, CAREFUL), key)
    if not has_batching_rule:
        library.impl(name, on_best_formula, _FUNC_TRANSFORMS_KEY)
    if mutates:
        # torch's own handling of lazily negated views assumes that a mutating op returns what it mutated.
        library.impl(name, on_best_formula, "Negative")


def _run_composite(composite: Callable[..., Any], formula: Formula, *flat: Any) -> Any:
    # Saved tensors keep their classes, but a native op's backward calls no `__torch_function__`.
    with without_subclass_overrides():
        return composite(formula, *flat)


def _define_composite(name: str, signature: str, composite: Callable[..., Any]) -> Callable[..., Any]:
    def on_best_formula(*flat: Any) -> Any:
        return _run_composite(composite, formula_for(flat), *flat)

    library.define(name + signature)
    for key in ("CompositeImplicitAutograd", _FUNC_TRANSFORMS_KEY):
        library.impl(name, on_best_formula, key)
    for key in _STANDARD_OPS_KEYS:
        library.impl(name, partial(_run_composite, composite, CAREFUL), key)
    return on_best_formula


def schema_arguments(op: Op) -> str:
    """The schema's arguments, without the type of x, which differs for the in-place op."""
    tensors = [
        name if name == "x" else f"Tensor{'' if name in op.required else '?'} {name}" for name in op.tensors
    ]
    options = [f"{kind} {name}" for name, kind in op.options.items()]
    return ", ".join([*tensors, "float alpha_value", "float a_value", *options])


def define_op(op: Op) -> None:
    def forward(formula: Formula, *flat: Any) -> Tensor:
        return op.forward(formula, op.differentiable_arguments(op.unflatten(flat)))

    def backward(formula: Formula, grad: Tensor, *flat: Any) -> list[Tensor]:
        given, wanted = op.unflatten(flat[:-1]), op.wanted_names(flat[-1])
        gradients = op.backward(formula, grad, op.differentiable_arguments(given), wanted)
        return [cast(gradients[name], given[name].dtype) for name in wanted]

    def fake_forward(*flat: Any) -> Tensor:
        return torch.empty_like(op.like_output(op.unflatten(flat)))

    def fake_backward(grad: Tensor, *flat: Any) -> list[Tensor]:
        given = op.unflatten(flat[:-1])
        # The kernels write every full-size gradient in x's layout.
        likes = ("x" if op.tensors[name] is Kind.FULL_SIZE else name for name in op.wanted_names(flat[-1]))
        return [torch.empty_like(given[name]) for name in likes]

    arguments = f"Tensor {schema_arguments(op)}"
    elementwise = isinstance(op, Elementwise)
    full_size = [position for position, kind in enumerate(op.tensors.values()) if kind is Kind.FULL_SIZE]
    define(
        op.name,
        f"({arguments}) -> Tensor",
        fake_forward,
        forward,
        has_batching_rule=elementwise,
        full_size=full_size,
    )
    backward_signature = f"(Tensor grad, {arguments}, bool[] wanted) -> Tensor[]"
    if op.has_backward_kernel:
        with_grad = [*(1 + position for position in full_size), 0]
        define(f"{op.name}_backward", backward_signature, fake_backward, backward, full_size=with_grad)
    else:
        _define_composite(f"{op.name}_backward", backward_signature, backward)
    if isinstance(op, Elementwise):
        torch.library.register_vmap(f"tanhexp_cuda::{op.name}", partial(batching_rule, op), lib=library)
        if op.has_tangent:
            signature = f"(Tensor?[] tangents, {arguments}) -> Tensor"
            _define_composite(f"{op.name}_tangent", signature, partial(tangent_of, op))
    op.define_helpers()
    defined_ops.append(op)


# A copy that Inductor cannot remove. Inductor would drop a clone, and save a tensor that is about to change.
define("snapshot", "(Tensor x) -> Tensor", torch.empty_like, lambda _, x: x.clone())
library.impl("snapshot", Tensor.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("tanhexp_cuda::snapshot", lambda _, grad: grad, lib=library)
