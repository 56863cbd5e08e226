"""Swapping the activations of a whole model."""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..functional import tanhexp
from ..modules import Activation, LazyLearnableTanhExp, TanhExp, check_model
from ..per_call import PerCall
from .example_run import Call, ExampleInputs, Visit, no_trace, observe
from .sites import Site, Targets, excluded, find_sites

Factory = Callable[[], nn.Module]
Model = TypeVar("Model", bound=nn.Module)


def replace_activations(
    model: Model,
    activation: Factory | Sequence[Factory] = TanhExp,
    *,
    targets: type[nn.Module] | Iterable[type[nn.Module]] | None = None,
    exclude: str | Iterable[str] = (),
    example_inputs: ExampleInputs | None = None,
) -> Model:
    """Give each activation site of `model` a new module, in place, and return `model`.

    Functional calls such as `F.relu` stay. If this raises, the model is unchanged.

    Args:
        activation: a class or factory, or a sequence of them that is cycled layer by layer.
        targets: the classes to replace. By default the ReLU family, Hardswish, GELU, SiLU and
            Mish, timm's and transformers' classes for these, and the activation of
            `nn.Transformer*Layer`; never Sigmoid, Tanh or Softmax.
        exclude: names to leave alone, with everything inside them, as `named_modules` gives them
            or with wildcards: "head", "*gate". A name that matches nothing raises.
        example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments, which is
            run without leaving a trace. Lazy modules then come back sized, along the channel
            axis of the layer before, and a module that a block calls several times gets
            parameters for each call.
    """
    check_model(model)
    if not isinstance(example_inputs, torch.Tensor | tuple | Mapping | None):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keyword "
            f"arguments, got {type(example_inputs).__name__}"
        )
    factories = _checked_factories(activation)
    found = find_sites(model, None if targets is None else _checked_targets(targets))
    names = excluded(model, exclude)
    sites = [site for site in found if site.path not in names]
    if not sites:
        advice = "every activation is excluded" if found else _why_none_were_found(model)
        warnings.warn(
            f"replace_activations found nothing to replace in {type(model).__name__}: {advice}", stacklevel=2
        )
        return model

    calls = [] if example_inputs is None else observe(model, sites, example_inputs)
    plans = _plan(sites, calls, factories)
    if caveat := _settle_unsized(plans, ran_example=example_inputs is not None):
        warnings.warn(caveat, stacklevel=2)
    for site, plan in plans.items():
        site.install(plan.assemble())
    return model


def _why_none_were_found(model: nn.Module) -> str:
    if any(isinstance(module, Activation) for module in model.modules()):
        return "it is already converted"
    return "pass its activation classes as targets; functional calls such as F.relu cannot be replaced"


def _checked_factories(activation: Factory | Sequence[Factory]) -> list[Factory]:
    factories = list(activation) if isinstance(activation, Sequence) else [activation]
    if not factories:
        raise ValueError("activation must not be an empty sequence")
    if any(
        isinstance(factory, nn.Module) or factory is tanhexp or not callable(factory) for factory in factories
    ):
        raise TypeError(
            "activation must be a class or a factory, such as TanhExp or "
            f"lambda: TanhExp(alpha=0.5), or a sequence of them, got {activation!r}"
        )
    return factories


def _checked_targets(targets: type[nn.Module] | Iterable[type[nn.Module]]) -> Targets:
    kinds = tuple(targets) if isinstance(targets, Iterable) else (targets,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in kinds):
        raise TypeError(f"targets must be nn.Module classes, got {targets!r}")
    return kinds


@dataclass
class _Plan:
    """What a site will hold: one module, or one for each call that `block` makes."""

    block: nn.Module | None = None
    modules: list[nn.Module] = field(default_factory=list)

    def assemble(self) -> nn.Module:
        if self.block is None or len(self.modules) == 1:
            return self.modules[0]
        per_call = PerCall(self.modules)
        per_call.training = self.modules[0].training
        per_call.count_within(self.block)
        return per_call


def _plan(sites: list[Site], calls: list[Call], factories: list[Factory]) -> dict[Site, _Plan]:
    """Builds the new modules: in the order of `calls`, then of the sites that had none."""
    calls_of: dict[Site, list[Call]] = defaultdict(list)
    for call in calls:
        calls_of[call.site].append(call)
    plans = {site: _Plan(_enclosing_block(calls_of[site])) for site in sites}

    cycle: Iterator[Factory] = itertools.cycle(factories)
    turns: Counter[tuple[Site, Visit]] = Counter()
    for call in calls:
        plan = plans[call.site]
        visit = next(visit for visit in reversed(call.within) if visit.module is plan.block)
        turns[call.site, visit] += 1
        # A block that runs again reuses its activations, as it does its weights.
        if turns[call.site, visit] <= len(plan.modules):
            continue
        if plan.modules and len(factories) == 1 and not plan.modules[0].state_dict():
            continue
        module = _build(next(cycle), call.site).to(call.device)
        if _is_lazy(module):
            for lazy in _lazy_tanhexps(module):
                lazy.dim = lazy.dim if lazy.dim_was_given else call.channel_dim
            _size(module, torch.zeros(call.shape, dtype=call.dtype, device=call.device))
        plan.modules.append(module)

    for site, plan in plans.items():
        if not plan.modules:
            plan.modules.append(_build(next(cycle), site))
    return plans


def _enclosing_block(calls: list[Call]) -> nn.Module | None:
    """The innermost module with weights that was running at all of a site's calls."""
    if not calls:
        return None
    shared = set.intersection(*({visit.module for visit in call.within} for call in calls))
    blocks = [visit.module for visit in calls[0].within if visit.module in shared]
    return next((block for block in reversed(blocks) if list(block.parameters())), blocks[0])


def _build(factory: Factory, site: Site) -> nn.Module:
    """A new module with the mode of its parent, and the device and dtype of the nearest weights."""
    module = factory()
    if not isinstance(module, nn.Module):
        raise TypeError(f"activation must make an nn.Module, got {type(module).__name__}")
    nearby = (
        tensor
        for ancestor in site.ancestors
        for tensor in itertools.chain(ancestor.parameters(), ancestor.buffers())
        if tensor.is_floating_point()
    )
    if (like := next(nearby, None)) is not None:
        module.to(like.device)
        # Any other dtype was the factory's own choice.
        if all(parameter.dtype == torch.float32 for parameter in module.parameters()):
            module.to(like.dtype)
    return module.train(site.ancestors[0].training)


def _is_lazy(module: nn.Module) -> bool:
    return any(isinstance(part, LazyModuleMixin) for part in module.modules())


def _lazy_tanhexps(module: nn.Module) -> list[LazyLearnableTanhExp]:
    return [part for part in module.modules() if isinstance(part, LazyLearnableTanhExp)]


def _size(module: nn.Module, x: torch.Tensor) -> None:
    with no_trace(module):
        module.eval()(x)


def _settle_unsized(plans: dict[Site, _Plan], *, ran_example: bool) -> str | None:
    """Deals with the lazy modules that no call has sized, and says what the user should know."""
    unsized = [(site, lazy) for site, plan in plans.items() for lazy in _lazy_tanhexps(plan.modules[0])]
    if ran_example and unsized:
        for _, lazy in unsized:
            # One channel suits any input. Left lazy, the model could not be sharded or exported.
            _size(lazy, torch.zeros((1,) * (abs(lazy.dim) + 1), device=next(lazy.parameters()).device))
        return (
            f"example_inputs did not reach {', '.join(site.path for site, _ in unsized)}: "
            "each of these learns one value for all channels"
        )
    if not all(lazy.dim_was_given for _, lazy in unsized):
        return (
            "without example_inputs, LazyLearnableTanhExp takes dimension 1 for the channels, "
            "which is wrong after a Linear on sequences, and a module that is called several "
            "times shares its parameters; pass example_inputs, or give dim explicitly"
        )
    return None
