"""The layers that are timed: our fused op, and the same layer typed out around another activation."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional, modules
from .._channels import cast
from ..batch_norm import BatchNormTanhExp
from .cases import NATIVE_PEERS, Case, Tensors

Function = Callable[[Tensor], Tensor]

_NATIVE: dict[str, tuple[Function, type[nn.Module]]] = {
    "relu": (F.relu, nn.ReLU),
    "gelu": (F.gelu, nn.GELU),
    "silu": (F.silu, nn.SiLU),
    "mish": (F.mish, nn.Mish),
}


class Layer(NamedTuple):
    """A function of x, and the other tensors whose gradients it gives."""

    call: Function
    leaves: Tensors


def formula(x: Tensor, alpha: Tensor | float | None = None, a: Tensor | float | None = None) -> Tensor:
    """TanhExp as one would type it."""
    exponential = torch.exp(x if alpha is None else alpha * x)
    return x * torch.tanh(exponential if a is None else exponential + a)


class Formula(nn.Module):
    """The formula as a module: fixed, or with alpha and a for each of the channels in dimension 1."""

    def __init__(self, channels: int | None = None) -> None:
        super().__init__()
        self.channels = channels
        if channels:
            self.alpha = nn.Parameter(torch.ones(channels))
            self.a = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if not self.channels:
            return formula(x)
        shape = (-1,) + (1,) * (x.ndim - 2)
        return formula(x, self.alpha.view(shape), self.a.view(shape))


def with_typed_formula(model: nn.Module) -> nn.Module:
    """Makes the TanhExp modules of an unfused model compute `formula`, with their own alpha and a."""
    for module in model.modules():
        if isinstance(module, modules.TanhExpBase):
            forward = _typed_gate if isinstance(module, modules.TanhExpGLU) else _typed_activation
            module.forward = MethodType(forward, module)
    return model


def _typed_activation(module: Any, input: Tensor) -> Tensor:
    def shaped(value: Tensor | float, neutral: float) -> Tensor | float | None:
        if not isinstance(value, Tensor):
            return None if value == neutral else value
        later_dims = input.ndim - 1 - getattr(module, "dim", -1) % input.ndim
        return value.view(()) if value.numel() == 1 else value.view(-1, *[1] * later_dims)

    return cast(formula(input, shaped(module.alpha, 1), shaped(module.a, 0)), input.dtype)


def _typed_gate(module: Any, gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, dim=-1)
    return _typed_activation(module, gate) * up


def build(name: str, case: Case, tensors: Tensors) -> Layer:
    """The layer `ours`, `formula`, `compiled` or a native peer, holding the case's tensors."""
    leaves = {key: value for key, value in tensors.items() if value.requires_grad and key != "x"}
    # Running statistics are updated in place, so one contender's would spoil another's saved graph.
    tensors = tensors | {key: tensors[key].clone() for key in ("mean", "var") if key in tensors}
    if name == "ours":
        call = _our_module(case, tensors) if case.module else _our_function(case, tensors)
    elif name in NATIVE_PEERS:
        activation = _native(name, case, tensors)
        call = _unfused(case, tensors, activation.call)
        leaves = {key: leaves[key] for key in leaves if key not in ("alpha", "a")}
        leaves |= activation.leaves
    else:
        call = _unfused(case, tensors, _typed(case, tensors))

    if case.inplace:
        call = _on_a_copy(call)
    if name == "compiled" or case.compiled:
        # With fullgraph, a graph break or the recompile limit raises and never times eager code.
        call = torch.compile(call, fullgraph=True, dynamic=False)
    return Layer(call, leaves)


def _on_a_copy(call: Function) -> Function:
    """The copy is compiled too, like the layer before: backward refuses an overwritten graph input."""
    return lambda x: call(x.clone())


def _our_function(case: Case, tensors: Tensors) -> Function:
    alpha, a = tensors.get("alpha", 1.0), tensors.get("a", 0.0)
    other, bias = tensors.get("other"), tensors.get("bias")
    if case.gated:
        return lambda x: functional.tanhexp_glu(x, other, alpha=alpha, a=a)
    if case.grouped:
        groups, weight = case.groups, tensors["weight"]
        return lambda x: functional.group_norm_tanhexp(
            x, groups, weight, bias, alpha=alpha, a=a, residual=other
        )
    if case.normalises:
        mean, var, weight = tensors["mean"], tensors["var"], tensors["weight"]
        training = not case.inference
        return lambda x: functional.batch_norm_tanhexp(
            x, mean, var, weight, bias, training, alpha=alpha, a=a, residual=other
        )
    dim, inplace = case.channel_dim, case.inplace
    return lambda x: functional.tanhexp(x, alpha, a, dim=dim, bias=bias, inplace=inplace)


def _our_module(case: Case, tensors: Tensors) -> Function:
    module: nn.Module
    if case.gated:
        module = modules.TanhExpGLU()
    elif case.form == "fixed":
        module = modules.TanhExp(case.inplace)
    else:
        length = len(tensors["alpha"])
        module = modules.LearnableTanhExp(length, dim=case.channel_dim, inplace=case.inplace)
        _assign(module, alpha=tensors["alpha"], a=tensors["a"])
    if case.normalises:
        module = BatchNormTanhExp(_norm_module(case, tensors), module)
    other = tensors.get("other")
    return module if other is None else lambda x: module(x, other)


def _unfused(case: Case, tensors: Tensors, activation: Function) -> Function:
    if case.op == "plain":
        return activation
    if case.op == "bias":
        bias, shape = tensors["bias"], _channel_shape(case)
        return lambda x: activation(x + bias.view(shape).to(x.dtype))
    if case.op == "gate":
        up = tensors["other"]
        return lambda x: activation(x) * up
    if case.op == "packed_gate":

        def packed_gate(x: Tensor) -> Tensor:
            gate, up = x.chunk(2, dim=-1)
            return activation(gate) * up

        return packed_gate

    norm = _norm_module(case, tensors) if case.module and not case.grouped else _norm_function(case, tensors)
    if "other" not in tensors:
        return lambda x: activation(norm(x))
    residual = tensors["other"]
    return lambda x: activation(norm(x) + residual)


def _typed(case: Case, tensors: Tensors) -> Function:
    if case.form == "fixed":
        return lambda x: formula(x)
    alpha, a = tensors["alpha"], tensors["a"]
    # A shared pair is viewed as 0-dim, so that it does not promote half-precision input.
    shape = _channel_shape(case) if case.form == "per_channel" else ()
    return lambda x: formula(x, alpha.view(shape), a.view(shape)).to(x.dtype)


def _native(name: str, case: Case, tensors: Tensors) -> Layer:
    if name in _NATIVE:
        function, module_class = _NATIVE[name]
        return Layer(module_class() if case.module else function, {})

    length = case.channels if case.form == "per_channel" else 1
    module = nn.PReLU(length, device=tensors["x"].device, dtype=case.torch_dtype)
    slope, dim = module.weight, case.channel_dim
    prelu: Function = module if case.module else lambda x: F.prelu(x, slope)
    if length == 1 or dim == 1:
        return Layer(prelu, {"slope": slope})
    return Layer(lambda x: prelu(x.movedim(dim, 1)).movedim(1, dim), {"slope": slope})


def _norm_function(case: Case, tensors: Tensors) -> Function:
    weight, bias = tensors["weight"], tensors["bias"]
    if case.grouped:
        # The check passes some of the channels. On CUDA the parameters must have x's dtype.
        groups = len(weight) // case.group_size
        return lambda x: F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype))
    mean, var = tensors["mean"], tensors["var"]
    training = not case.inference
    return lambda x: F.batch_norm(x, mean, var, weight, bias, training)


def _norm_module(case: Case, tensors: Tensors) -> Any:
    if case.grouped:
        group_norm = nn.GroupNorm(case.groups, case.channels)
        _assign(group_norm, weight=tensors["weight"], bias=tensors["bias"])
        return group_norm
    norm_class = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(case.shape), nn.BatchNorm1d)
    norm = norm_class(case.channels, device=tensors["x"].device).train(not case.inference)
    _assign(norm, weight=tensors["weight"], bias=tensors["bias"])
    _assign(norm, running_mean=tensors["mean"], running_var=tensors["var"])
    return norm


def _assign(module: nn.Module, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        setattr(module, name, tensor)


def _channel_shape(case: Case) -> tuple[int, ...]:
    return (-1,) + (1,) * (len(case.shape) - 1 - case.channel_dim)
