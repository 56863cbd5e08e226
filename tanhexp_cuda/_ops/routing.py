"""Chooses what runs a call whose arguments have been checked: the kernels, or one form of the reference."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from .._channels import any_per_channel, cast, is_distributed, promoted
from .._native import loader
from .._native.traits import traits_of
from .._subclasses import all_have_native_dispatch
from .._torch_compat import (
    are_func_transforms_active,
    is_exporting,
    is_forward_mode_active,
    is_make_fx_tracing,
    with_values,
    without_subclass_overrides,
)
from ..reference import CAREFUL, CLAMPED, NOTHING_KEPT, Formula, Gradients, Kept, Lean
from .description import Arguments, Kind, Op

# Up to this many elements, a compiled graph loses more by calling out to a kernel than the kernel saves.
SMALL_UNDER_COMPILE = 4096


def is_overridden(values: tuple[object, ...]) -> bool:
    """Whether an argument, such as an fx Proxy, wants the whole call through `__torch_function__`."""
    return not is_compiling() and has_torch_function(values)


def choose(op: Op, given: Arguments) -> Formula | None:
    """The form of the reference to use, or None for the kernels."""
    x = given["x"]
    if is_compiling():
        return None if _compiles_kernel(op, given) else CLAMPED
    if torch.jit.is_tracing():
        return CLAMPED
    if _suit_kernels(given) and loader.has_kernels(x.device):
        return None
    # A transform would differentiate the lean form's ops, and so may the user of a traced graph.
    if are_func_transforms_active() or is_forward_mode_active() or is_make_fx_tracing():
        return CAREFUL
    return lean_for(given)


def lean_for(given: Arguments, kept: Kept = NOTHING_KEPT) -> Lean:
    return Lean(given["x"], kept, overwrites=all_have_native_dispatch(given.values()))


def run(op: Op, given: Arguments, formula: Formula | None) -> Tensor:
    if formula is None:
        return cast(op.run_kernel(in_one_dtype(op, given)), given["x"].dtype)
    if formula.differentiable or not needs_graph(given.values()):
        return op.forward(formula, given)
    return _LeanFunction.apply(*separated(op, given))


def run_elementwise(op: Op, given: Arguments) -> Tensor:
    """Chooses and runs. A jagged tensor is run as its dense values, which have no batch dimension."""
    x = given["x"]
    if not x.is_nested:
        return run(op, given, choose(op, given))
    dense = {name: t.values() for name, t in given.items() if isinstance(t, Tensor) and t.is_nested}
    dim = given["dim"] % x.dim()
    if dim == 0 and any_per_channel(*(given[name] for name in op.tensors if name not in dense)):
        raise ValueError("dim is the batch dimension of a jagged tensor, expected one of those after it")
    values = run_elementwise(op, {**given, **dense, "dim": dim - x.dim()})
    return with_values(x, values)


def in_one_dtype(op: Op, given: Arguments) -> Arguments:
    for name, kind in op.more_tensors.items():
        if kind is Kind.FULL_SIZE:
            x, other = promoted(given["x"], given[name])
            given = {**given, "x": x, name: other}
    return given


def needs_graph(values: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in values)


def compiles_backward(given: Arguments) -> bool:
    if not is_compiling() or is_exporting() or not needs_graph(given.values()):
        return False
    # The snapshot op would drop a tangent.
    return not is_forward_mode_active() and _suit_kernels(given)


def copied(given: Arguments, names: Iterable[str], *, opaquely: bool) -> Arguments:
    """`given`, with the named tensors copied for backward. Inductor removes a copy that is not opaque."""
    copy = torch.ops.tanhexp_cuda.snapshot if opaquely else torch.clone
    return {**given, **{name: copy(given[name]) for name in names if isinstance(given[name], Tensor)}}


def completed(sums: Tensor) -> Tensor:
    """Has a DTensor add up its ranks' partial sums, as any op that is not linear does.

    `redistribute` would also add the sums up, but on torch 2.11 it drops second derivatives.
    """
    return sums.clamp(max=torch.inf) if is_distributed(sums) else sums


def _suit_kernels(given: Arguments) -> bool:
    """Whether the tensors all have native dispatch, or are all DTensors with an x that is not empty."""
    if all_have_native_dispatch(given.values()):
        return True
    if not is_distributed(given["x"]) or given["x"].numel() == 0:
        return False
    from .dtensor import DTensor  # The import also registers the ops' rules for DTensor.

    return all(isinstance(t, DTensor) for t in given.values() if isinstance(t, Tensor))


def _compiles_kernel(op: Op, given: Arguments) -> bool:
    x = given["x"]
    if is_exporting() or x.device.type not in loader.KERNEL_DEVICES or not _suit_kernels(given):
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    # Comparing a size that may vary would add a guard, and so a recompilation.
    if statically_known_true(x.numel() <= SMALL_UNDER_COMPILE):
        return False
    return not traits_of(x.device).leaves_simple_forms_to_inductor or op.beats_inductor(given)


def separated(op: Op, given: Arguments) -> tuple[Any, ...]:
    """The arguments of an autograd Function: the op, its numbers and options, and then its tensors."""
    others = {name: v for name, v in given.items() if name in op.options or not isinstance(v, Tensor)}
    return op, others, *[given[name] if name not in others else None for name in op.tensors]


def rejoined(op: Op, others: Arguments, tensors: Iterable[Tensor | None]) -> Arguments:
    return {**dict(zip(op.tensors, tensors, strict=True)), **others}


def in_order(op: Op, gradients: Gradients, wanted: Collection[str]) -> tuple[Tensor | None, ...]:
    return None, None, *(gradients[name] if name in wanted else None for name in op.tensors)


class _LeanFunction(torch.autograd.Function):
    """First-order training with no kernels, saving no more tensors than the typed formula does."""

    @staticmethod
    def forward(ctx: Any, op: Op, others: Arguments, *tensors: Tensor | None) -> Tensor:
        given = rejoined(op, others, tensors)
        formula = lean_for(given)
        y = cast(formula.value_for_training(op.term(given)), given["x"].dtype)
        ctx.op, ctx.others = op, others
        ctx.save_for_backward(*tensors, *formula.kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        op, saved, count = ctx.op, ctx.saved_tensors, len(ctx.op.tensors)
        given, wanted = rejoined(op, ctx.others, saved[:count]), op.wanted_names(ctx.needs_input_grad[2:])
        with without_subclass_overrides():
            if torch.is_grad_enabled() or is_forward_mode_active():
                gradients = op.backward(CAREFUL, grad, op.differentiable_arguments(given), wanted)
            else:
                gradients = op.backward(lean_for(given, Kept(*saved[count:])), grad, given, wanted)
        return in_order(op, gradients, wanted)
