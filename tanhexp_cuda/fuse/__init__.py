"""`fuse`: give a model's modules methods that join each TanhExp to the layers around it.

`rewrite` edits a method's syntax tree, the edited code calls `chain`, and `classes` gives it to a module.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._layers.known import EXCLUDED, has_own_forward
from .._model.sites import excluded, find_sites
from ..modules import Activation, check_model
from .classes import asks_for_a_class, fused_class, is_link, restore_fused
from .metaclass import FusedType, unfused_class

Model = TypeVar("Model", bound=nn.Module)

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def fuse(model: Model, *, exclude: str | Iterable[str] = ()) -> Model:
    """Run each TanhExp as one op with the norm, residual, gate or bias beside it. Works in place.

    Results, `state_dict` keys, Parameters and hooks stay as they were, and whatever cannot be fused
    safely runs unfused.

    Args:
        exclude: Names of modules to leave unfused, with all that they hold, as in `replace_activations`.
    """
    check_model(model)
    names = excluded(model, exclude)
    left_out = {module for name, module in model.named_modules(remove_duplicate=False) if name in names}
    if not any(isinstance(module, Activation) for module in model.modules()) and find_sites(model, None):
        warnings.warn(
            f"fuse found no TanhExp module in {type(model).__name__}: "
            "unless its forward calls tanhexp itself, call replace_activations first",
            stacklevel=2,
        )
    _restore_classes(model)  # A class may have been patched or reloaded since an earlier call.
    for module in left_out:
        vars(module)[EXCLUDED] = True
    class_for = cache(fused_class)
    for module in _holders_of_chains(model, False, cache(asks_for_a_class), cache(is_link)):
        # Removing a parametrization expects the class that it gave the module.
        if not (module in left_out or is_parametrized(module)):
            # A wrapper's own __setattr__ may pass the class on to the module that it wraps.
            object.__setattr__(module, "__class__", class_for(type(module)))  # type: ignore[arg-type]
    return model


# This function hides its package, and a `weights_only` load has to allow `tanhexp_cuda.fuse.restore_fused`.
fuse.restore_fused = restore_fused  # type: ignore[attr-defined]


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place, for tools that know a block by its exact class."""
    check_model(model)
    for name, module in model.named_modules():
        if isinstance(type(module), FusedType) and unfused_class(type(module)) is type(module):
            raise ValueError(
                f"{name or 'the model'} became a {type(module).__name__} after fuse, which "
                "unfuse would undo: unfuse before you parametrize or shard"
            )
    _restore_classes(model)
    return model


def _restore_classes(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(EXCLUDED, None)
        if (original := unfused_class(type(module))) is not type(module):
            if not has_own_forward(module):
                vars(module).pop("forward", None)
            object.__setattr__(module, "__class__", original)


def _holders_of_chains(
    module: nn.Module, is_in_a_holder: bool, asks: Callable[..., bool], links: Callable[..., bool]
) -> Iterator[nn.Module]:
    """Each module with a norm or TanhExp at hand, and those inside it that a chain may pass through."""
    members = module.modules() if is_in_a_holder or asks(type(module)) else _at_hand(module)
    holds = any(map(links, {type(module), *map(type, members)}))
    if holds:
        yield module
    for child in module.children():
        yield from _holders_of_chains(child, holds, asks, links)


def _at_hand(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if isinstance(child, _CONTAINERS):
            yield from _at_hand(child)
