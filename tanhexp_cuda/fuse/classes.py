"""The subclass that `fuse` gives a module: the module's own class, with rewritten methods before it."""

import dis
import inspect
from abc import ABCMeta
from collections.abc import Callable, Iterator
from functools import cache, cached_property, update_wrapper
from types import CodeType, FunctionType
from typing import Any, Generic
from weakref import WeakValueDictionary

import torch
from torch import fx, nn

from .._layers import activations, known, norms, observing
from .._layers.known import forward_name
from .._layers.norms import NORMS_WITH_ACTIVATION, NormCall, is_norm, norm_named
from .._model.methods import nested_code
from .._torch_compat import compile_only_inlined, stored_tensor
from ..modules import Activation
from . import chain, results
from .chain import Chain
from .metaclass import metaclass_for, unfused_class
from .methods import rewritten

# A key names the class's methods, so a patched or reloaded class is rewritten anew. It keeps no class alive.
_fused_classes: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def fused_class(kind: Any) -> Any:
    """The subclass for modules of class `kind`, or `kind` if it has nothing to rewrite."""
    if type(kind) not in (type, ABCMeta) or norm_named(forward_name(kind)) is not None:
        return kind
    key = id(kind), *((id(vars(owner)[name]), code) for owner, name, code in _methods(kind))
    if (fused := _fused_classes.get(key)) is None and (fused := _new_class(kind)) is not kind:
        _fused_classes[key] = fused
    return fused


def restore_fused(original: type) -> nn.Module:
    """Pickled models name this function, so its path and argument must never change."""
    kind = fused_class(original)
    if kind is not original and original in torch.serialization.get_safe_globals():
        # weights_only=True builds only allowed classes. The newline keeps any file from naming this one.
        torch.serialization.add_safe_globals([(kind, f"fused\n{id(kind)}")])
    return object.__new__(kind)


restore_fused.__module__ = "tanhexp_cuda.fuse"


def is_link(kind: type) -> bool:
    """Whether the class is a norm or a TanhExp, or calls the function `tanhexp`."""
    codes = (inner for _, _, code in _methods(kind) for inner in nested_code(code))
    return issubclass(kind, Activation) or is_norm(kind) or any("tanhexp" in code.co_names for code in codes)


def asks_for_a_class(kind: type) -> bool:
    """Whether the class's `forward` uses `type()` or `__class__`, which rewriting keeps as they were."""
    codes = (inner for _, _, code in _methods(kind) for inner in nested_code(code))
    codes = (code for code in codes if "type" in code.co_names or "__class__" in code.co_names)
    steps = ((step.opname, step.argval) for code in codes for step in dis.get_instructions(code))
    return any(step in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")) for step in steps)


def _new_class(kind: Any) -> Any:
    _keep_helpers_inlined()
    members = (member for base in kind.__mro__ for member in vars(base).items())
    properties = frozenset(name for name, value in members if isinstance(value, (property, cached_property)))
    if (norm := NORMS_WITH_ACTIVATION.get(forward_name(kind))) is not None:
        in_chain = _norm_and_activation(*norm, kind.forward)
        methods = [(kind, "forward", in_chain)]
    else:
        in_chain = rewritten(kind.forward, properties, continues=True)
        methods = [
            (owner, name, rewritten(vars(owner)[name], properties)) for owner, name, _ in _methods(kind)
        ]
    # A registry of subclasses must not hear of this one.
    namespaces: dict[type, dict[str, Any]] = {kind: {"__init_subclass__": lambda *_, **__: None}}
    names = {}
    for owner, name, function in methods:
        if function is not None:
            method = namespaces.setdefault(owner, {})[name] = _until_patched(owner, name, function)
            names[method] = name
    if not names:
        return kind
    # Each class's rewritten methods go just before it, so that super() reaches those of its base.
    bases: list[type] = []
    for owner in filter(namespaces.__contains__, kind.__mro__):
        bases += [_mixin(owner, namespaces[owner]), owner]
    namespace = {**_names(kind), "_unfused_class": kind, "_fused_class": None, "_overwritten": {}}
    namespace |= {"__reduce_ex__": _reduce, "_call_in_chain": _in_chain_until_patched(kind, in_chain)}
    for name in ("__setstate__", "recompile") if issubclass(kind, fx.GraphModule) else ("__setstate__",):
        namespace[name] = _in_the_original_class(name)
    fused = metaclass_for(names)(kind.__name__, tuple(bases), namespace)
    fused._fused_class = fused
    return fused


def _methods(kind: type) -> Iterator[tuple[type, str, CodeType]]:
    """The methods with "forward" in their name, and the methods that those name, each with its class."""
    owners = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    owners = [owner for owner in owners if not owner.__module__.startswith("tanhexp_cuda.")]
    names = list({name for owner in owners for name in vars(owner) if "forward" in name})
    for name in names:
        for owner in owners:
            function = vars(owner).get(name)
            if isinstance(function, FunctionType) and not name.startswith("__"):
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                names += {used for inner in nested_code(code) for used in inner.co_names}.difference(names)
                yield owner, name, code


def _names(kind: type) -> dict[str, Any]:
    """torch.fx, transformers and much initialisation code know a class by these."""
    return {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}


def _mixin(owner: Any, methods: dict[str, Any]) -> type:
    """`__class__` can be assigned only if both classes add their `__dict__` to one base, such as ABC."""
    root = owner
    while root.__dictoffset__:
        root = root.__base__
    generic = {"__orig_bases__": getattr(owner, "__orig_bases__", ())} if root is Generic else {}
    return type(owner.__name__, (root,), {**_names(owner), **generic, **methods})


def _until_patched(owner: type, name: str, function: Any) -> Any:
    """A method that calls `function` until the original is patched or reloaded."""
    original = getattr(owner, name)
    code = original.__code__

    def method(*args: Any, **kwargs: Any) -> Any:
        current = getattr(owner, name)
        return (function if current is original and current.__code__ is code else current)(*args, **kwargs)

    method.__code__ = method.__code__.replace(co_name=name)  # torch.compile keeps its cache on the code.
    return update_wrapper(method, original)


def _in_chain_until_patched(kind: Any, function: Any) -> Any:
    original, code = kind.forward, getattr(kind.forward, "__code__", None)

    def call_in_chain(module: Any, value: Any, chain: Chain) -> Any:
        is_exact = function is not None and type(module)._fused_class is type(module)
        if is_exact and kind.forward is original and original.__code__ is code:
            return function(module, value, _tanhexp_chain=chain)
        return module(chain.real(value))

    return call_in_chain


def _norm_and_activation(kind: type[NormCall], norm_alone: Any, original: Any) -> Any:
    """The `forward` of timm's norms that hold their activation."""

    def forward(self: Any, x: Any, *, _tanhexp_chain: Chain | None = None) -> Any:
        chain = _tanhexp_chain or Chain()
        if not (chain.fuses and isinstance(x, (torch.Tensor, results.Result))):
            return original(self, x)
        y = chain.normalise(kind, self, x, norm_alone)
        for name in ("drop", "act"):
            y = chain.call(getattr(self, name), y) if hasattr(self, name) else y
        return chain.leave(y) if _tanhexp_chain is None else y

    return forward


def _in_the_original_class(name: str) -> Callable[..., Any]:
    """For methods that may read and rewrite their exact class, as those of fx and PyTorch Geometric do."""

    def method(module: Any, *args: Any) -> Any:
        original = module._unfused_class
        if unfused_class(type(module)) is not original:
            return getattr(original, name)(module, *args)
        object.__setattr__(module, "__class__", original)
        result = getattr(original, name)(module, *args)
        object.__setattr__(module, "__class__", fused_class(type(module)))
        return result

    return method


def _reduce(module: Any, protocol: Any) -> Any:
    original = module._unfused_class
    is_usual = original.__reduce_ex__ is object.__reduce_ex__ and original.__reduce__ is object.__reduce__
    if not is_usual or type(module) is not module._fused_class:
        return original.__reduce_ex__(module, protocol)
    return restore_fused, (original,), module.__getstate__()


@cache
def _keep_helpers_inlined() -> None:
    """Every layer passes through these. After a graph break they would be recompiled for each one."""
    functions = [_in_chain_until_patched, _norm_and_activation, stored_tensor]
    for module in (activations, chain, known, norms, observing, results):
        own = [
            value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__
        ]
        classes = filter(inspect.isclass, own)
        functions += own + [
            getattr(kind, name) for kind in classes for name in vars(kind) if name != "__dict__"
        ]
    for function in filter(inspect.isfunction, functions):
        for code in nested_code(function.__code__):
            compile_only_inlined(code)
