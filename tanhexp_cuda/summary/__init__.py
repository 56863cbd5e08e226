"""What converting and fusing did to a model."""

import copy
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._layers.activations import ActivationCall
from .._layers.observing import observed
from .._model import sites
from .._model.example_run import Observations, run_example, set_modes
from .._model.undoing import ExampleInputs, call_on_copies, check_example, effects_undone
from .._torch_compat import children_of
from ..modules import COEFFICIENTS, Activation, LearnableTanhExp, TanhExpBase, check_model
from .reasons import Explainer
from .report import Converted, Left, Summary

_BOUNDED = (nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.Hardtanh, nn.Softsign, nn.Softplus)


def summary(model: nn.Module, example_inputs: ExampleInputs | None = None) -> Summary:
    """The model's activations, ours and those that were left. It prints as a table, and has `.plot()`.

    With `example_inputs`, as `replace_activations` takes them, the model is run without leaving a trace. The
    summary then says how often each activation ran and what it was fused with, and lists functional calls.
    """
    check_model(model)
    check_example(example_inputs)
    if example_inputs is None:
        return _summarise(model, None, [])
    holder, with_grad = nn.ModuleList([model]), torch.is_grad_enabled()
    with effects_undone(holder):
        _copy_lazy_modules(holder)
        # The first run has a hook on every module, which stops fusing, so the second has none.
        seen = run_example(holder[0], [], example_inputs, training=True)
        with effects_undone(holder), torch.set_grad_enabled(with_grad), Explainer() as explainer:
            set_modes(holder[0], training=True)
            with observed(explainer.explain) as calls:
                call_on_copies(holder[0], example_inputs)
        return _summarise(holder[0], seen, calls)


def _copy_lazy_modules(model: nn.Module) -> None:
    """A call would size them for good."""
    copies: dict[int, object] = {}
    for parent in list(model.modules()):
        for name, child in children_of(parent).items():
            if isinstance(child, LazyModuleMixin):
                children_of(parent)[name] = copy.deepcopy(child, copies)


def _summarise(model: nn.Module, seen: Observations | None, calls: list[ActivationCall]) -> Summary:
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    calls_of = defaultdict(list)
    for call in calls:
        calls_of[call.activation].append(call)
    converted = [
        _converted(module, None if seen is None else seen.visits[module], calls_of[module], names)
        for module in names
        if isinstance(module, TanhExpBase)
    ]
    return Summary(converted, list(_left(model, seen, names)), had_example=seen is not None)


def _converted(
    module: TanhExpBase, count: int | None, calls: list[ActivationCall], names: dict[nn.Module, str]
) -> Converted:
    held = {key: getattr(module, key) for key in COEFFICIENTS}
    parameters = {key: value for key, value in held.items() if isinstance(value, nn.Parameter)}
    learnable = isinstance(module, LearnableTanhExp)
    initial = module.initial if isinstance(module, LearnableTanhExp) else {}
    # Values that do not exist yet are shown as they will start.
    values = {key: _values(value, initial.get(key, torch.nan)) for key, value in held.items()}
    sizes = [v.numel() for v in held.values() if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)]
    channels = max(sizes, default=0 if learnable else 1)
    is_gate = not isinstance(module, Activation)

    fused_with = [
        names.get(call.layer, part) if part in ("norm", "bias") else part  # type: ignore[arg-type]
        for call in calls
        for part in call.fused_with
    ]
    reasons = [call.reason or "no norm or gate is beside it" for call in calls if not call.fused_with]
    return Converted(
        name=names[module],
        channels=channels,
        dim=None if channels == 1 else module.dim if isinstance(module, Activation) else -1,
        alpha=values["alpha"],
        a=values["a"],
        initial=(initial["alpha"], initial["a"]) if learnable else None,
        learning=tuple(key for key, value in parameters.items() if value.requires_grad),
        frozen=tuple(key for key, value in parameters.items() if not value.requires_grad),
        calls=count,
        fused_with=("gate",) if is_gate and count else tuple(dict.fromkeys(fused_with)),
        unfused_because=tuple(dict.fromkeys(reasons)),
    )


def _values(value: float | Tensor, fallback: float) -> Tensor:
    if isinstance(value, Tensor):
        if not nn.parameter.is_lazy(value) and not value.is_meta:
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            return whole.detach().to("cpu", torch.float64, copy=True).flatten()
        value = fallback
    return torch.tensor([value], dtype=torch.float64, device="cpu")


def _left(model: nn.Module, seen: Observations | None, names: dict[nn.Module, str]) -> Iterator[Left]:
    for site in sites.find_sites(model, None):
        kind, reason = sites.name_of_function(site.original), sites.needed_range(site) or "not replaced"
        if isinstance(site.original, nn.Module):
            yield Left(site.path, kind, None if seen is None else seen.visits[site.original], reason)
        elif seen is None or sites.class_of_function(kind) is None:
            # With an example, a function of torch's shows among the calls below.
            yield Left(site.path, kind, None, reason)
    for path, module in sites.unregistered(model, None):
        yield Left(path, type(module).__name__, None, "a plain list, tuple or dict holds it")
    for module, name in names.items():
        if isinstance(module, _BOUNDED) and not sites.is_target(type(module), None):
            calls = None if seen is None else seen.visits[module]
            yield Left(name, type(module).__name__, calls, "replaced only if named in targets")
    for (module, function), calls in ({} if seen is None else seen.functions).items():
        if sites.is_target(sites.class_of_function(function) or object, None):
            yield Left(names[module], f"F.{function}", calls, "a functional call")
