"""Finding the places in a model that hold an activation, and putting another there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .._torch_compat import children_of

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


def _is_target(kind: type, targets: Targets | None) -> bool:
    if targets is not None:
        return issubclass(kind, targets)
    return issubclass(kind, _TORCH_TARGETS) or any(
        base.__name__ in _LIBRARY_TARGETS.get(base.__module__.partition(".")[0], ()) for base in kind.__mro__
    )


def _is_target_function(function: Callable[..., Any], targets: Targets | None) -> bool:
    """F.gelu counts as nn.GELU, and so on; a function with no such class only by default."""
    name = getattr(getattr(function, "func", function), "__name__", "")
    kind = _CLASS_OF_FUNCTION.get(name.replace("_", ""))
    return targets is None if kind is None else _is_target(kind, targets)


def _must_stay_positive(parent: nn.Module, name: str) -> bool:
    """The ReLU of timm's linear attention, whose sum is a denominator."""
    return name == "kernel_func" and any(base.__module__.startswith("timm.") for base in type(parent).__mro__)


def find_sites(model: nn.Module, targets: Targets | None) -> list[Site]:
    """The sites that hold one of `targets`, in the order of definition."""
    visited = {model}

    def walk(prefix: str, ancestors: tuple[nn.Module, ...]) -> Iterator[Site]:
        parent = ancestors[0]
        # named_children() would skip the second attribute that holds the same module.
        for name, child in parent._modules.items():
            if child is None or _must_stay_positive(parent, name):
                continue
            if _is_target(type(child), targets):
                yield Site(prefix + name, ancestors, child)
            elif child not in visited:
                visited.add(child)
                yield from walk(f"{prefix}{name}.", (child, *ancestors))
        holds_function = isinstance(parent, _TRANSFORMER_LAYERS) and ("activation" not in parent._modules)
        if holds_function and _is_target_function(function := vars(parent)["activation"], targets):
            yield Site(prefix + "activation", ancestors, function)

    return list(walk("", (model,)))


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
