"""Finding the places in a model that hold an activation, and putting another there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .._torch_compat import children_of
from .methods import divides_by_six, methods_naming

Targets = tuple[type[nn.Module], ...]

_TORCH_TARGETS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU),
    *(nn.Hardswish, nn.GELU, nn.SiLU, nn.Mish),
)
# By name, so that neither library has to be installed or imported.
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
    """Also of a `partial`, and of a module."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def class_of_function(name: str) -> type[nn.Module] | None:
    """nn.GELU for "gelu", nn.ReLU for "relu_", and so on."""
    return _CLASS_OF_FUNCTION.get(name.replace("_", ""))


def _is_target_function(function: Callable[..., Any], targets: Targets | None) -> bool:
    """A function counts as its class, and one with no class only by default."""
    kind = class_of_function(name_of_function(function))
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
    """The sites that hold one of `targets`, in the order of definition."""
    return list(_walk("", (model,), targets, {model}))


def _walk(
    prefix: str, ancestors: tuple[nn.Module, ...], targets: Targets | None, visited: set[nn.Module]
) -> Iterator[Site]:
    parent = ancestors[0]
    for name, child in children_of(parent).items():
        if child is not None and is_target(type(child), targets):
            yield Site(prefix + name, ancestors, child)
        elif child is not None and child not in visited:
            visited.add(child)
            yield from _walk(f"{prefix}{name}.", (child, *ancestors), targets, visited)
    holds_function = isinstance(parent, _TRANSFORMER_LAYERS) and "activation" not in children_of(parent)
    if holds_function and _is_target_function(function := vars(parent)["activation"], targets):
        yield Site(prefix + "activation", ancestors, function)


def excluded(model: nn.Module, exclude: str | Iterable[str]) -> set[str]:
    """Every name of each module that, by any of its names, matches `exclude` or lies inside a match."""
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must be names of modules, got {exclude!r}")
    # An attribute has several names when its parent has. One module in two attributes is two places.
    names_of: dict[tuple[nn.Module, str], list[str]] = defaultdict(list)
    for prefix, parent in model.named_modules(remove_duplicate=False):
        for attribute in {*children_of(parent), *["activation"] * isinstance(parent, _TRANSFORMER_LAYERS)}:
            names_of[parent, attribute].append(f"{prefix}.{attribute}".lstrip("."))
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for names in names_of.values() for name in names):
            raise ValueError(f"exclude has {pattern!r}, which names nothing inside {type(model).__name__}")
    wider = [*patterns, *(f"{pattern}.*" for pattern in patterns)]
    matches = (names for names in names_of.values() if any(fnmatchcase(n, p) for n in names for p in wider))
    return {name for names in matches for name in names}
