"""The hooks that a conversion leaves on a model.

Users pickle them: their class paths and attribute names are a stored format.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._model.sites import Site
from .._torch_compat import HookTable, hooks_of


class InheritedHook:
    """Runs a hook from the old module's table, so that the handle which the user holds still removes it."""

    handle: RemovableHandle

    def __init__(self, table: HookTable, key: int) -> None:
        self.table, self.key = table, key

    def __call__(self, *args: Any) -> Any:
        if self.key in self.table:
            return self.table[self.key](*args)
        if not torch.compiler.is_compiling():
            # Any hook, even an idle one, keeps the module from being fused.
            self.handle.remove()
        return None


def inherit_hooks(old: nn.Module, new: nn.Module) -> None:
    for table, key, register in hooks_of(old):
        # A method of the old module, such as a lazy one's initialiser, is about that module's own state.
        if getattr(table[key], "__self__", None) is not old:
            hook = InheritedHook(table, key)
            hook.handle = register(new, hook)


class SecondName:
    """Makes a `state_dict` treat one activation under two names as two, of which only the first name runs."""

    def __init__(self, first: Site, second: Site) -> None:
        owner = next(module for module in second.ancestors if module in first.ancestors)
        self.first, self.second = (
            ".".join(site.path.split(".")[-1 - site.ancestors.index(owner) :]) + "."
            for site in (first, second)
        )
        owner.register_state_dict_post_hook(self)
        owner.register_load_state_dict_pre_hook(self.before_loading)

    def __call__(self, owner: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """safetensors refuses two keys that share memory. `keep_vars=True` must get the Parameters."""
        for key, value in state.items():
            if key.startswith(prefix + self.second) and type(value) is torch.Tensor:
                state[key] = value.clone()

    def before_loading(self, owner: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Up to 0.3.0 the second name had a module of its own, whose values never trained."""
        first, second = prefix + self.first, prefix + self.second
        if trained := {second + k.removeprefix(first): v for k, v in state.items() if k.startswith(first)}:
            for key in [key for key in state if key.startswith(second)]:
                del state[key]
            state.update(trained)
