"""Building the modules that will take each site, without touching the model."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._model.example_run import Observations, SiteCall, Visit
from .._model.methods import methods_naming
from .._model.sites import Site
from .._model.undoing import effects_undone
from ..modules import LazyLearnableTanhExp
from ..per_call import Caller, PerCall
from . import neighbours
from .hooks import SecondName, inherit_hooks

Factory = Callable[[], nn.Module]


@dataclass
class Plan:
    """What a site will hold: one module, or one for each call that `block` makes."""

    site: Site
    block: nn.Module | None = None
    modules: list[nn.Module] = field(default_factory=list)
    callers: list[list[Caller]] = field(default_factory=list)
    second_names: list[Site] = field(default_factory=list)
    guessed_axis: bool = False

    def install(self) -> None:
        new = self._assemble()
        if isinstance(self.site.original, nn.Module):
            inherit_hooks(self.site.original, new)
        self.site.install(new)
        for site in self.second_names:
            site.install(new)
            if new.state_dict():
                SecondName(self.site, site)

    def _assemble(self) -> nn.Module:
        if self.block is None or len(self.modules) == 1:
            return self.modules[0]
        methods = {code.co_name for code in methods_naming(type(self.block), self.site.attribute)}
        only_forward = self.block is self.site.ancestors[0] and methods == {"forward"}
        per_call = PerCall(self.modules, self.callers, only_forward=only_forward)
        per_call.training = self.modules[0].training
        per_call.count_within(self.block)
        return per_call


def plan_sites(sites: list[Site], seen: Observations | None, factories: list[Factory]) -> list[Plan]:
    """Builds the new modules: in the order of the calls seen, then of the sites that had none."""
    calls, calls_of = [] if seen is None else seen.calls, defaultdict(list)
    for call in calls:
        calls_of[call.site].append(call)
    first_names = {} if seen is None else _first_names(sites, seen)
    plans = {site: Plan(site, _enclosing_block(calls_of[site])) for site in sites if site not in first_names}
    for second, first in first_names.items():
        plans[first].second_names.append(second)
    repeating = {site for site in sites if _repeats_one_layer(calls_of[site])}

    cycle = itertools.cycle(factories)
    counts: Counter[tuple[Site, Visit]] = Counter()
    for call in calls:
        plan = plans[call.site]
        visit = next(visit for visit in reversed(call.within) if visit.module is plan.block)
        counts[call.site, visit] += 1
        # A block or a layer that runs again reuses its activations, as it does its weights.
        if counts[call.site, visit] <= len(plan.modules) or (plan.modules and call.site in repeating):
            continue
        if plan.modules and len(factories) == 1 and not plan.modules[0].state_dict():
            continue
        module = _build(next(cycle), call.site).to(call.device)
        plan.guessed_axis |= _choose_axis(module, call)
        _size(module, call.shape, call.dtype, call.device)
        plan.modules.append(module)
        plan.callers.append(call.callers[: len(call.callers) - visit.depth])

    for site, plan in plans.items():
        if not plan.modules:
            plan.modules.append(_build(next(cycle), site))
            if seen is not None:
                # One channel suits any input. Left lazy, the model could not be sharded or exported.
                for lazy in lazy_tanhexps(plan.modules[0]):
                    _size(lazy, (1,) * (abs(lazy.dim) + 1), torch.float32, next(lazy.parameters()).device)
    return list(plans.values())


def _first_names(sites: list[Site], seen: Observations) -> dict[Site, Site]:
    """Maps each site that is only another name for an activation that ran, as in nnU-Net, to that site."""
    reached, found = dict.fromkeys(call.site for call in seen.calls), {}
    for site in sites:
        twins = [] if site in reached else [other for other in reached if other.original is site.original]
        nearest_first = (twin for module in site.ancestors for twin in twins if module in twin.ancestors)
        if twins and not _may_run_for_other_inputs(site, seen):
            found[site] = next(nearest_first)
    return found


def _may_run_for_other_inputs(site: Site, seen: Observations) -> bool:
    if isinstance(parent := site.ancestors[0], nn.Sequential | nn.ModuleList | nn.ModuleDict):
        layers = [child for child in parent.children() if list(child.parameters())]
        return not (layers and all(seen.visits[layer] for layer in layers))
    return any(methods_naming(type(module), site.attribute) for module in site.ancestors)


def _enclosing_block(calls: list[SiteCall]) -> nn.Module | None:
    """The innermost module with weights that was running at all of a site's calls."""
    if not calls:
        return None
    shared = set.intersection(*({visit.module for visit in call.within} for call in calls))
    blocks = [visit.module for visit in calls[0].within if visit.module in shared]
    if len(calls) == 1:
        return blocks[-1]
    return next((b for b in reversed(blocks) if next(b.parameters(), None) is not None), blocks[0])


def _repeats_one_layer(calls: list[SiteCall]) -> bool:
    """Whether one line makes all the calls, after one weight: a loop over time steps, or stacked experts."""
    layers = set()
    for call in calls:
        if not (call.channels and call.channels.weight) or (weight := call.channels.weight()) is None:
            return False
        layers.add((id(weight), call.shape[call.channels.dim], call.callers[0]._replace(invocation=0)))
    return len(layers) == 1


def _build(factory: Factory, site: Site) -> nn.Module:
    """A new module with the mode of its parent, and the device and dtype of the nearest weights."""
    module = factory()
    if not isinstance(module, nn.Module):
        raise TypeError(f"activation must make an nn.Module, got {type(module).__name__}")
    has_state = next(itertools.chain(module.parameters(), module.buffers()), None) is not None
    if has_state and (placement := neighbours.placement(site)) is not None:
        module.to(placement[0])
        # Any other dtype was the factory's own choice.
        if all(parameter.dtype == torch.float32 for parameter in module.parameters()):
            module.to(placement[1])
    return module.train(site.ancestors[0].training)


def lazy_tanhexps(module: nn.Module) -> list[LazyLearnableTanhExp]:
    return [part for part in module.modules() if isinstance(part, LazyLearnableTanhExp)]


def _choose_axis(module: nn.Module, call: SiteCall) -> bool:
    """Gives the lazy modules the axis of the layer before, and says whether it had to be guessed."""
    undecided = [lazy for lazy in lazy_tanhexps(module) if not lazy.dim_was_given]
    for lazy in undecided:
        lazy.dim = call.channels.dim if call.channels else 1 if len(call.shape) > 1 else -1
    return bool(undecided) and call.channels is None and len(call.shape) > 2


def _size(module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if any(isinstance(part, LazyModuleMixin) for part in module.modules()):
        for lazy in lazy_tanhexps(module):
            lazy.dim_was_given = True
        with effects_undone(module):
            module.eval()(torch.zeros(shape, dtype=dtype, device=device))
