"""The subclass that `fuse` gives a module: the module's own class, with rewritten methods before it."""

import dis
import inspect
from abc import ABCMeta
from collections.abc import Iterator
from functools import cache, cached_property, update_wrapper
from types import CodeType, FunctionType
from typing import Any, Generic

from torch import fx, nn

from .._layers import known, norms, observing
from .._layers.known import forward_name
from .._layers.norms import NORMS_WITH_ACTIVATION, Norm
from .._torch_compat import compile_only_inlined
from . import chain, results
from .chain import Chain
from .methods import rewritten
from .source import nested_code


@cache
def fused_class(kind: Any) -> Any:
    """The subclass for modules of class `kind`, or `kind` if it has nothing to rewrite."""
    if type(kind) not in (type, ABCMeta) or norms.norm_named(forward_name(kind)) is not None:
        return kind
    _keep_helpers_inlined()
    members = (member for base in kind.__mro__ for member in vars(base).items())
    properties = frozenset(name for name, value in members if isinstance(value, (property, cached_property)))
    if (norm := NORMS_WITH_ACTIVATION.get(forward_name(kind))) is not None:
        forward, in_chain = _norm_and_activation(norm, kind.forward)
        methods = [(kind, "forward", forward)]
    else:
        in_chain = rewritten(kind.forward, properties, continues=True)
        methods = [
            (owner, name, rewritten(vars(owner)[name], properties)) for owner, name, _ in _methods(kind)
        ]
    # A registry of subclasses must not hear of this one.
    namespaces: dict[type, dict[str, Any]] = {kind: {"__init_subclass__": lambda *_, **__: None}}
    for owner, name, function in (methods := [method for method in methods if method[2]]):
        namespaces.setdefault(owner, {})[name] = _until_patched(owner, name, function)
    if not methods:
        return kind
    # Each class's rewritten methods go just before it, so that super() reaches those of its base.
    bases: list[type] = []
    for owner in filter(namespaces.__contains__, kind.__mro__):
        bases += [_mixin(owner, namespaces[owner]), owner]
    namespace = {**_names(kind), "_unfused_class": kind, "__reduce_ex__": _reduce}
    if issubclass(kind, fx.GraphModule):
        namespace["recompile"] = _recompile
    fused: Any = type(kind.__name__, tuple(bases), namespace)
    fused._fused_class = fused  # A later subclass, such as FSDP2's, inherits these two.
    if in_chain is not None:
        fused._call_in_chain = _in_chain_until_patched(fused, in_chain)
    return fused


@cache
def asks_for_a_class(kind: type) -> bool:
    """Whether the class's `forward` uses `type()` or `__class__`, which rewriting keeps as they were."""
    codes = (inner for _, _, code in _methods(kind) for inner in nested_code(code))
    steps = ((step.opname, step.argval) for code in codes for step in dis.get_instructions(code))
    return any(step in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")) for step in steps)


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
    """A method that calls `function` for as long as nobody patches or reloads the original."""
    original = getattr(owner, name)
    code = original.__code__

    def method(*args: Any, **kwargs: Any) -> Any:
        current = getattr(owner, name)
        return (function if current is original and current.__code__ is code else current)(*args, **kwargs)

    method.__code__ = method.__code__.replace(co_name=name)  # torch.compile keeps its cache on this object.
    return update_wrapper(method, original)


def _in_chain_until_patched(fused: Any, function: Any) -> Any:
    kind, forward = fused._unfused_class, fused.forward
    original, code = kind.forward, kind.forward.__code__

    def call_in_chain(module: Any, value: Any, chain: Chain) -> Any:
        if type(module).forward is forward and kind.forward is original and original.__code__ is code:
            return function(module, value, _tanhexp_chain=chain)
        return module(chain.real(value))

    return call_in_chain


def _norm_and_activation(norm: Norm, original: Any) -> tuple[Any, Any]:
    def in_chain(self: Any, x: Any, *, _tanhexp_chain: Chain) -> Any:
        chain = _tanhexp_chain
        waiting = chain.normalise(norm, self, x)
        if waiting is None:
            return original(self, chain.real(x))
        for name in ("drop", "act"):
            waiting = chain.call(getattr(self, name), waiting) if hasattr(self, name) else waiting
        return waiting

    def forward(self: Any, x: Any) -> Any:
        chain = Chain()
        return chain.real(in_chain(self, x, _tanhexp_chain=chain))

    return forward, in_chain


def _recompile(module: Any) -> Any:
    """A GraphModule writes its new `forward` to its exact class, which has to be its own."""
    module.__class__ = kind = module._unfused_class
    code = module.recompile()
    module.__class__ = fused_class.__wrapped__(kind)
    return code


def _reduce(module: Any, protocol: Any) -> Any:
    from . import restore_fused

    original = module._unfused_class
    is_usual = original.__reduce_ex__ is object.__reduce_ex__ and original.__reduce__ is object.__reduce__
    if not is_usual or type(module) is not module._fused_class:
        return original.__reduce_ex__(module, protocol)
    return restore_fused, (original,), module.__getstate__()


@cache
def _keep_helpers_inlined() -> None:
    """Every layer passes through these. After a graph break they would be recompiled for each one."""
    functions = [_in_chain_until_patched, _norm_and_activation]
    for module in (chain, known, norms, observing, results):
        own = [
            value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__
        ]
        functions += [
            *own,
            *(member for kind in own if isinstance(kind, type) for member in vars(kind).values()),
        ]
    for function in filter(inspect.isfunction, functions):
        for code in nested_code(function.__code__):
            compile_only_inlined(code)
