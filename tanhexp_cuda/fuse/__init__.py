"""`fuse`: give a model's modules methods that join each TanhExp to the layers around it.

`rewrite` edits a method's syntax tree, the edited code calls `chain`, and `classes` puts it on a module.
"""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._layers.known import EXCLUDED, forward_name, has_own_forward, unfused_class
from .._layers.norms import NORMS_WITH_ACTIVATION, norm_named
from .._model.sites import excluded, find_sites
from ..modules import Activation, check_model
from .classes import asks_for_a_class, fused_class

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
    for module in model.modules():
        vars(module).pop(EXCLUDED, None)
    for module in left_out:
        vars(module)[EXCLUDED] = True
        _restore_class(module)
    for module in _holders_of_chains(model, False):
        # Removing a parametrization expects the class that it gave the module.
        if not (module in left_out or hasattr(type(module), "_unfused_class") or is_parametrized(module)):
            # A wrapper's own __setattr__ may pass the class on to the module that it wraps.
            object.__setattr__(module, "__class__", fused_class(type(module)))  # type: ignore[arg-type]
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place, for tools that know a block by its exact class."""
    check_model(model)
    for name, module in model.named_modules():
        if hasattr(type(module), "_unfused_class") and unfused_class(type(module)) is type(module):
            raise ValueError(
                f"{name or 'the model'} became a {type(module).__name__} after fuse, which "
                "unfuse would undo: unfuse before you parametrize or shard"
            )
    for module in model.modules():
        vars(module).pop(EXCLUDED, None)
        _restore_class(module)
    return model


def restore_fused(original: type) -> nn.Module:
    """Pickled models name this function, so its path and argument must never change."""
    kind = fused_class(original)
    if kind is not original and original in torch.serialization.get_safe_globals():
        # weights_only=True builds only allowed classes. The newline keeps any file from naming this one.
        torch.serialization.add_safe_globals([(kind, f"fused\n{id(kind)}")])
    return object.__new__(kind)


def _restore_class(module: nn.Module) -> None:
    if (original := unfused_class(type(module))) is not type(module):
        if not has_own_forward(module):
            vars(module).pop("forward", None)
        object.__setattr__(module, "__class__", original)


def _is_link(kind: type) -> bool:
    """Whether `kind` is a norm or a TanhExp."""
    name = forward_name(unfused_class(kind))
    return issubclass(kind, Activation) or norm_named(name) is not None or name in NORMS_WITH_ACTIVATION


def _holders_of_chains(module: nn.Module, is_in_a_holder: bool) -> Iterator[nn.Module]:
    """Each module with a norm or TanhExp at hand, and those inside it that a chain may pass through."""
    kind: Any = type(module)
    members = module.modules() if is_in_a_holder or asks_for_a_class(kind) else _at_hand(module)
    holds = any(map(_is_link, {kind, *map(type, members)}))
    if holds:
        yield module
    for child in module.children():
        yield from _holders_of_chains(child, holds)


def _at_hand(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if isinstance(child, _CONTAINERS):
            yield from _at_hand(child)
