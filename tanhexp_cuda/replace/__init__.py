"""Swapping the activations of a whole model."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from torch import nn

from .._model.example_run import observe
from .._model.sites import Targets, excluded, find_sites, needed_range
from .._model.undoing import ExampleInputs, check_example
from ..functional import tanhexp
from ..modules import Activation, TanhExp, check_model
from . import caveats, matching, neighbours, rehearsal, saving
from .planning import Factory, Plan, plan_sites

Model = TypeVar("Model", bound=nn.Module)


def replace_activations(
    model: Model,
    activation: Factory | Sequence[Factory] = TanhExp,
    *,
    targets: type[nn.Module] | Iterable[type[nn.Module]] | None = None,
    exclude: str | Iterable[str] = (),
    example_inputs: ExampleInputs | None = None,
    match: bool = False,
) -> Model:
    """Give each activation site of `model` a new module, in place, and return `model`.

    The new module takes over the old one's hooks and `inplace`, and is frozen if the
    weights next to it are. Functional calls such as `F.relu` stay. If this raises, the model is unchanged.

    Args:
        activation: a class or factory, or a sequence of them that is cycled layer by layer.
        targets: the classes to replace. By default the ReLU family, Hardswish, GELU, SiLU and
            Mish, timm's and transformers' classes for these, and the activation of
            `nn.Transformer*Layer`; never Sigmoid, Tanh or Softmax.
        exclude: names to leave alone, with everything inside them, as `named_modules` gives them
            or with wildcards: "head", "*gate". A name that matches nothing raises.
        example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments, which is
            run with its effects undone. Lazy modules then come back sized, along the channel
            axis of the layer before, and a module that a block calls several times gets
            parameters for each call. A warning names the activations that did not run, and
            the functional ones that did.
        match: start each of our activations near the one that it replaces, whatever `alpha` and `a`
            it was built with, so that a pretrained model keeps its answers. A warning says if the outputs
            for `example_inputs` move by over 5%, or with no example, which matches are only rough.
    """
    check_model(model)
    check_example(example_inputs)
    if not isinstance(match, bool):
        raise TypeError(f"match must be a bool, got {match!r}")
    factories = _checked_factories(activation)
    kinds = None if targets is None else _checked_targets(targets)
    found, excluded_names = find_sites(model, kinds), excluded(model, exclude)
    holders = {type(module) for site in found for module in site.ancestors}
    if any(base.__module__.startswith("transformers.") for kind in holders for base in kind.__mro__):
        saving.check_transformers_version()

    included = [site for site in found if site.path not in excluded_names]
    needed = {site: reason for site in included if (reason := needed_range(site))}
    sites = [site for site in included if site not in needed]
    notes = [(f"left {{}} alone: {reason}", [site.path]) for site, reason in needed.items()]
    notes.append(caveats.for_unregistered(model, kinds, left=list({*found} - {*sites})))
    if not included:
        advice = "every activation is excluded" if found else _why_none_were_found(model)
        notes.append((f"found nothing to replace in {{}}: {advice}", [type(model).__name__]))

    seen = observe(model, sites, example_inputs) if sites and example_inputs is not None else None
    plans, change = plan_sites(sites, seen, factories), None
    notes += _adapt(plans, match=match)
    notes += caveats.for_plans(plans, kinds, had_example=seen is not None)
    if seen is not None and example_inputs is not None:
        notes += caveats.for_functions(model, seen, kinds, excluded_names)
        notes += _check_training(model, plans, example_inputs)
        change = rehearsal.output_change(model, plans, example_inputs) if match else None
    if match:
        notes.append(caveats.for_match(model, plans, change))
    # Warnings come before any change, because a warning may be set to raise.
    for message in caveats.messages([*notes, caveats.for_saving(plans)]):
        warnings.warn(message, stacklevel=2)

    for plan in plans:
        plan.install()
    saving.mark(sites)
    # Some programs save the config by itself, and the weights by other means.
    saving.update_configs(model, state_dict={})
    return model


def _adapt(plans: list[Plan], *, match: bool) -> Iterator[caveats.Caveat]:
    """Makes the new modules follow the old ones and their neighbours, and says where they cannot."""
    for plan in plans:
        site, inplace = plan.site, getattr(plan.site.original, "inplace", None)
        for module in plan.modules:
            if match and (lost := matching.match(module, site.original)):
                yield f"could not match {{}}: {lost}", [site.path]
            if isinstance(inplace, bool) and hasattr(module, "inplace"):
                module.inplace = inplace  # type: ignore[assignment]
            elif inplace is True:
                kind = type(module).__name__
                yield f"put {kind}, which cannot overwrite its input, in the in-place {{}}", [site.path]
            parameters = list(module.parameters())
            if parameters and neighbours.are_frozen(site):
                for parameter in parameters:
                    parameter.requires_grad = False  # requires_grad_() refuses a lazy Parameter


def _check_training(model: nn.Module, plans: list[Plan], inputs: ExampleInputs) -> Iterator[caveats.Caveat]:
    """The modules were made for the calls of eval mode, and training may make others."""
    depends_on_calls = any(len(plan.modules) > 1 or plan.modules[0].state_dict() for plan in plans)
    if depends_on_calls and (error := rehearsal.training_error(model, plans, inputs)):
        text = f"found that {{}} could not train, where it calls its activations in another way: {error}"
        # A model in eval mode may never train, so it only gets a warning.
        if model.training:
            raise ValueError("replace_activations " + text.replace("{}", type(model).__name__)) from error
        yield text, [type(model).__name__]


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
