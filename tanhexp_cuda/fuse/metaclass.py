"""Makes the class of a fused module behave as the class that `fuse` made it from."""

import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable
from typing import Any

_ABSENT = object()
_NESTED_PATCHES = 4  # A counter on the class is written at every call, so older values are dropped.


class FusedType(ABCMeta):
    """What is written to a fused class reaches the original, as in `type(block).gain = 3`."""

    _unfused_class: type
    _fused_class: type | None  # A later subclass, such as FSDP2's, inherits this and is not it.
    _call_in_chain: Callable[..., Any]
    _overwritten: dict[str, list[Any]]  # for each name, the latest values that writes replaced

    def __setattr__(cls, name: str, value: Any) -> None:
        if (original := unfused_class(cls)) is cls:
            return super().__setattr__(name, value)
        earlier = cls._overwritten.get(name, [])[-_NESTED_PATCHES:]
        cls._overwritten[name] = [*earlier, vars(original).get(name, _ABSENT)]
        setattr(original, name, value)

    def __delattr__(cls, name: str) -> None:
        if (original := unfused_class(cls)) is cls:
            super().__delattr__(name)
        elif (value := (cls._overwritten.get(name) or [_ABSENT]).pop()) is _ABSENT:
            delattr(original, name)
        else:  # `mock.patch` takes the attribute for an inherited one, and deletes its patch to undo it.
            setattr(original, name, value)


def unfused_class(kind: Any) -> Any:
    """The class that `fuse` made `kind` from, or else `kind`."""
    return kind._unfused_class if isinstance(kind, FusedType) and kind._fused_class is kind else kind


def metaclass_for(names: dict[Any, str]) -> type:
    """Has `type(block).forward` give the original class's method, so that a later patch can wrap it.

    The keys of `names` are the methods that instances find. A patch that wrapped one would recurse.
    """

    def on_the_class(name: str) -> property:
        def get(cls: Any) -> Any:
            found = inspect.getattr_static(cls, name)
            # torch.compile reads the class, and guards on the method that the instance finds.
            reader = sys._getframe(1).f_globals.get("__name__", "")
            if inspect.isfunction(found) and found in names and not reader.startswith("torch."):
                return getattr(cls._unfused_class, name)
            return found.__get__(None, cls) if hasattr(found, "__get__") else found

        return property(get)

    return type("FusedType", (FusedType,), {name: on_the_class(name) for name in names.values()})
