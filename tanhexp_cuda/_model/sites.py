"""Finding the places in a model that hold an activation, and putting another there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .._torch_compat import children_of, tree_leaves
from .methods import divides_by_six, methods_naming

Targets = tuple[type[nn.Module], ...]

_TORCH_TARGETS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU),
    *(nn.Hardswish, nn.GELU, nn.SiLU, nn.Mish),
)
# These classes are known by name, so that neither library has to be installed or imported.
_LIBRARY_TARGETS = {
    "timm": {
        *("GELU", "GELUTanh", "QuickGELU", "Swish", "SwishMe", "HardSwish", "HardSwishMe"),
        *("Mish", "MishMe", "HardMish", "HardMishMe", "SquaredReLU"),
    },
    "transformers": {
        *("GELUActivation", "NewGELUActivation", "FastGELUActivation", "QuickGELUActivation"),
        *("ClippedGELUActivation", "AccurateGELUActivation", "GELUTanh", "PytorchGELUTanh"),
        *("BloomGelu", "SiLUActivation", "MishActivation", "ReLUSquaredActivation"),
    },
}
_CLASS_OF_FUNCTION = {name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__}
_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_MODULE_ATTRIBUTES = set(vars(nn.Module()))


@dataclass(eq=False)
class Site:
    """An attribute that holds an activation. Sites that share one module are still distinct."""

    path: str
    ancestors: tuple[nn.Module, ...]  # innermost first
    original: Callable[..., Any]

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    def install(self, activation: nn.Module) -> None:
        parent, name = self.ancestors[0], self.attribute
        setattr(parent, name, activation)
        if name != "activation":
            return
        if isinstance(parent, nn.TransformerEncoderLayer):
            # The inference fast paths have ReLU or GELU built in.
            parent.activation_relu_or_gelu = 0
            for ancestor in self.ancestors:
                if isinstance(ancestor, nn.TransformerEncoder):
                    ancestor.use_nested_tensor = False
        elif isinstance(parent, nn.TransformerDecoderLayer):
            # A copy or an unpickled layer goes back to F.relu unless it finds the name here.
            vars(parent)[name] = activation


def is_target(kind: type, targets: Targets | None) -> bool:
    if targets is not None:
        return issubclass(kind, targets)
    return issubclass(kind, _TORCH_TARGETS) or any(
        base.__name__ in _LIBRARY_TARGETS.get(base.__module__.partition(".")[0], ()) for base in kind.__mro__
    )


def overrides_forward(kind: type) -> bool:
    """Whether a subclass of one of torch's activations computes something of its own. timm's do not."""
    source = getattr(getattr(kind, "forward", None), "__module__", None) or ""
    is_known = source.startswith(("torch.nn.", "timm.layers."))
    return issubclass(kind, _TORCH_TARGETS) and not is_known


def name_of_function(function: Callable[..., Any]) -> str:
    """The name of a function, of the function in a `partial`, or of a module's class."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def class_of_function(name: str) -> type[nn.Module] | None:
    """nn.GELU for "gelu", nn.ReLU for "relu_", and so on."""
    return _CLASS_OF_FUNCTION.get(name.replace("_", ""))


def _is_target_held(held: Callable[..., Any], targets: Targets | None) -> bool:
    """A function counts as its class. A function with no class is a target only by default."""
    kind = type(held) if isinstance(held, nn.Module) else class_of_function(name_of_function(held))
    return targets is None if kind is None else is_target(kind, targets)


def needed_range(site: Site) -> str | None:
    """What the model needs this activation's range for, if anything: TanhExp has no bound on either side."""
    parent = type(site.ancestors[0])
    if site.attribute == "kernel_func" and any(
        base.__module__.startswith("timm.") for base in parent.__mro__
    ):
        return "it keeps the denominator of linear attention positive"
    if isinstance(site.original, nn.ReLU6) and any(
        map(divides_by_six, methods_naming(parent, site.attribute))
    ):
        return "it bounds a hard sigmoid"
    return None


def find_sites(model: nn.Module, targets: Targets | None) -> list[Site]:
    """The sites that hold one of `targets` and lie inside none, in the order of definition."""
    found: dict[tuple[nn.Module, str], Site] = {}
    for site in all_sites(model):
        if _is_target_held(site.original, targets) and not any(
            is_target(type(ancestor), targets) for ancestor in site.ancestors[:-1]
        ):
            found.setdefault((site.ancestors[0], site.attribute), site)
    return list(found.values())


def all_sites(model: nn.Module, path: str = "", outer: tuple[nn.Module, ...] = ()) -> Iterator[Site]:
    """Every attribute that could hold an activation, once for each path that leads to it."""
    ancestors, table = (model, *outer), dict[str, Any](children_of(model))
    if isinstance(model, _TRANSFORMER_LAYERS):
        table.setdefault("activation", model.activation)  # which may be a function
    for name, held in table.items():
        if held is not None and held not in ancestors:
            yield Site(path + name, ancestors, held)
            if isinstance(held, nn.Module):
                yield from all_sites(held, f"{path}{name}.", ancestors)


def unregistered(model: nn.Module, targets: Targets | None) -> Iterator[tuple[str, nn.Module]]:
    """The `targets` in plain lists, tuples and dicts, which are not sites, each with its attribute's path."""
    for prefix, parent in model.named_modules():
        for name in sorted(vars(parent).keys() - _MODULE_ATTRIBUTES - children_of(parent).keys()):
            for leaf in tree_leaves(vars(parent)[name]):
                if issubclass(type(leaf), nn.Module) and is_target(type(leaf), targets):
                    yield f"{prefix}.{name}".lstrip("."), leaf


def excluded(model: nn.Module, exclude: str | Iterable[str]) -> set[str]:
    """Every name of each module that, by any of its names, matches `exclude` or lies inside a match."""
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must be names of modules, got {exclude!r}")
    # An attribute has several names when its parent has. One module in two attributes is two places.
    places = {site.path: (site.ancestors[0], site.attribute) for site in all_sites(model)}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in places):
            raise ValueError(f"exclude has {pattern!r}, which names nothing inside {type(model).__name__}")
    wider = [*patterns, *(f"{pattern}.*" for pattern in patterns)]
    matches = {place for name, place in places.items() if any(fnmatchcase(name, p) for p in wider)}
    return {name for name, place in places.items() if place in matches}
