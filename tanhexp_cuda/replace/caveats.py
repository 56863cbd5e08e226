"""What the user should know about a conversion, gathered into one warning for each kind of thing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from .._model.example_run import Observations
from .._model.sites import Site, Targets, class_of_function, is_target, overrides_forward, unregistered
from . import matching, saving
from .planning import Plan, lazy_tanhexps

# A text that continues "replace_activations ...", and the names for its `{}`. With no names it is not shown.
Caveat = tuple[str, list[str]]

_NAMES_SHOWN = 8
# Pretrained ResNets move by under 0.1% and distilgpt2 by 4%; SmolLM2, which gets clearly worse, by 21%.
_TOLERATED_CHANGE = 0.05


def messages(caveats: Iterable[Caveat]) -> Iterator[str]:
    names_for: dict[str, list[str]] = defaultdict(list)
    for text, names in caveats:
        names_for[text] += names
    for text, repeated in names_for.items():
        if names := list(dict.fromkeys(repeated)):
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            yield "replace_activations " + text.replace("{}", ", ".join(names[:_NAMES_SHOWN]) + more)


def for_unregistered(model: nn.Module, targets: Targets | None, left: list[Site]) -> Caveat:
    return (
        "cannot replace the activations that a plain list, tuple or dict holds, in {}; make it an "
        "nn.ModuleList or nn.ModuleDict",
        [path for path, held in unregistered(model, targets) if all(held is not s.original for s in left)],
    )


def for_plans(plans: list[Plan], targets: Targets | None, *, had_example: bool) -> Iterator[Caveat]:
    yield (
        "found that example_inputs did not reach {}: if the model never calls these, replacing them changes "
        "nothing; a lazy one learns one value for all channels",
        [plan.site.path for plan in plans if had_example and plan.block is None],
    )
    yield (
        "could not tell the channel axis of {}, and took dimension 1; if that is wrong, give "
        "LazyLearnableTanhExp its dim",
        [plan.site.path for plan in plans if plan.guessed_axis],
    )
    yield (
        "had no example, so {} will take dimension 1 for the channels, which is wrong after a Linear on "
        "sequences, and a module that is called several times shares its parameters; pass example_inputs, or "
        "give dim explicitly",
        [
            plan.site.path
            for plan in plans
            for lazy in lazy_tanhexps(plan.modules[0])
            if not lazy.dim_was_given
        ],
    )
    learned = [(plan, p) for plan in plans for module in plan.modules for p in module.parameters()]
    if not any(parameter.requires_grad for _, parameter in learned):
        yield (
            "froze every new activation, as the weights next to them are frozen: {}; call requires_grad_() "
            "on those that should learn",
            [plan.site.path for plan, _ in learned],
        )
    for plan in plans:
        if (kind := type(plan.site.original)) not in (targets or ()) and overrides_forward(kind):
            yield (
                f"replaced {{}}, and with it what {kind.__name__}.forward adds to its base class; exclude "
                "it, or name its class in targets",
                [plan.site.path],
            )


def for_functions(
    model: nn.Module, seen: Observations, targets: Targets | None, excluded: set[str]
) -> Iterator[Caveat]:
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    for module, function in seen.functions:
        if names[module] not in excluded and is_target(class_of_function(function) or object, targets):
            yield f"cannot replace the calls to F.{function} in {{}}", [names[module]]


def for_match(model: nn.Module, plans: list[Plan], change: float | None) -> Caveat:
    if change is None:
        return (
            "could match {} only roughly, so the model may need fine-tuning; with example_inputs it measures "
            "how far the output tensors move",
            [
                p.site.path
                for p in plans
                for module in p.modules
                if matching.is_rough(module, p.site.original)
            ],
        )
    amount = f"by {change:.0%} of their norm" if change < 1 else "entirely"
    return (
        f"could match {{}} only roughly: its outputs for example_inputs change {amount}, so fine-tune it "
        "before use",
        [type(model).__name__] if change > _TOLERATED_CHANGE else [],
    )


def for_saving(plans: list[Plan]) -> Caveat:
    """Names the outermost model whose own files would lack the conversion."""
    holders = dict.fromkeys(module for plan in plans for module in reversed(plan.site.ancestors))
    if adapted := [type(module).__name__ for module in holders if hasattr(module, "peft_config")]:
        return (
            "changed a model with peft adapters ({}), whose files hold neither the new activations nor their "
            "values; convert the base model first, save it, and name the learnable activations in "
            "modules_to_save",
            adapted[:1],
        )
    others = (type(module) for module in holders if not saving.is_transformers_model(module))
    return (
        "changed {}, whose from_pretrained will bring the old activations back; to load it, build it, "
        "convert it and then load its state_dict",
        [kind.__name__ for kind in others if hasattr(kind, "save_pretrained")][:1],
    )
