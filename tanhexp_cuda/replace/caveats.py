"""What the user should know about a conversion, gathered into one warning for each kind of thing."""

from collections import defaultdict

from torch import nn

from .._model.example_run import Observations
from .._model.sites import Site, Targets, class_of_function, is_target, overrides_forward, unregistered
from . import matching, saving
from .planning import Plan, by_site, lazy_tanhexps

_NAMES_SHOWN = 8
# Pretrained ResNets move by under 0.1% and distilgpt2 by 4%; SmolLM2, which gets clearly worse, by 21%.
_TOLERATED_CHANGE = 0.05


class Caveats:
    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self._names)

    def add(self, template: str, name: str) -> None:
        """`template` continues "replace_activations ...", and has `{}` where the names go."""
        self._names[template][name] = None

    def messages(self) -> list[str]:
        return [
            "replace_activations " + template.replace("{}", _listed(list(names)))
            for template, names in self._names.items()
        ]

    def add_for_plans(self, plans: list[Plan], seen: Observations | None) -> None:
        for plan in plans:
            path = plan.site.path
            if seen is not None and plan.block is None:
                self.add(
                    "found that example_inputs did not reach {}: if the model never calls these, replacing "
                    "them changes nothing; a lazy one learns one value for all channels",
                    path,
                )
            if plan.guessed_axis:
                self.add(
                    "could not tell the channel axis of {}, and took dimension 1; if that is wrong, give "
                    "LazyLearnableTanhExp its dim",
                    path,
                )
            if not all(lazy.dim_was_given for lazy in lazy_tanhexps(plan.modules[0])):
                self.add(
                    "had no example, so {} will take dimension 1 for the channels, which is wrong after a "
                    "Linear on sequences, and a module that is called several times shares its parameters; "
                    "pass example_inputs, or give dim explicitly",
                    path,
                )
        learned = [(plan, p) for plan in plans for module in plan.modules for p in module.parameters()]
        if not any(parameter.requires_grad for _, parameter in learned):
            for plan, _ in learned:
                self.add(
                    "froze every new activation, as the weights next to them are frozen: {}; call "
                    "requires_grad_() on those that should learn",
                    plan.site.path,
                )

    def check_training(self, model: nn.Module, plans: list[Plan], seen: Observations) -> None:
        """A model in eval mode may never train, so it gets a warning in place of the error."""
        calls_of = by_site(seen.calls_in_training)
        template = (
            "found that training calls {} in another way than eval mode does, so the model could not train; "
            "give each call an attribute of its own, or pass LearnableTanhExp and no example_inputs"
        )
        for plan in plans:
            if not plan.suits(calls_of[plan.site]):
                if model.training:
                    raise ValueError("replace_activations " + template.format(plan.site.path))
                self.add(template, plan.site.path)

    def add_for_subclasses(self, sites: list[Site], targets: Targets | None) -> None:
        for site in sites:
            kind = type(site.original)
            if kind not in (targets or ()) and overrides_forward(kind):
                self.add(
                    f"replaced {{}}, and with it what {kind.__name__}.forward adds to its base class; "
                    "exclude it, or name its class in targets",
                    site.path,
                )

    def add_for_functions(
        self, model: nn.Module, seen: Observations, targets: Targets | None, excluded: set[str]
    ) -> None:
        names = {module: name for name, module in model.named_modules()}
        for module, function in seen.functions:
            name, kind = names[module], class_of_function(function)
            if name not in excluded and kind is not None and is_target(kind, targets):
                self.add(f"cannot replace the calls to F.{function} in {{}}", name or type(model).__name__)

    def add_for_unregistered(self, model: nn.Module, targets: Targets | None, left: list[Site]) -> None:
        for path, module in unregistered(model, targets):
            if not any(module is site.original for site in left):
                self.add(
                    "cannot replace the activations that a plain list, tuple or dict holds, in {}; make it "
                    "an nn.ModuleList or nn.ModuleDict",
                    path,
                )

    def add_for_match(self, model: nn.Module, plans: list[Plan], change: float | None) -> None:
        if change is None:
            for plan in plans:
                if any(matching.is_rough(module, plan.site.original) for module in plan.modules):
                    self.add(
                        "could match {} only roughly, so the model may need fine-tuning; with "
                        "example_inputs it measures how far the output tensors move",
                        plan.site.path,
                    )
        elif change > _TOLERATED_CHANGE:
            amount = f"by {change:.0%} of their norm" if change < 1 else "entirely"
            self.add(
                f"could match {{}} only roughly: its outputs for example_inputs change {amount}, so "
                "fine-tune it before use",
                type(model).__name__,
            )

    def add_for_saving(self, plans: list[Plan]) -> None:
        holders = dict.fromkeys(module for plan in plans for module in reversed(plan.site.ancestors))
        adapted = [module for module in holders if hasattr(module, "peft_config")]
        published = [
            module
            for module in holders
            if hasattr(type(module), "save_pretrained") and not saving.is_transformers_model(module)
        ]
        if adapted:
            self.add(
                "changed a model with peft adapters ({}), whose files hold neither the new activations nor "
                "their values; convert the base model first, save it, and name the learnable activations in "
                "modules_to_save",
                type(adapted[0]).__name__,
            )
        elif published:
            self.add(
                "changed {}, whose from_pretrained will bring the old activations back; to load it, build "
                "it, convert it and then load its state_dict",
                type(published[0]).__name__,
            )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
