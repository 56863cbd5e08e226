"""Why an activation ran alone. A reason travels with the tensors, from a norm's output to the activation."""

import inspect
import linecache
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils.weak import WeakTensorKeyDictionary

from .._layers.activations import ActivationCall
from .._layers.known import ACTIVATION, EXCLUDED, forward_name, has_own_forward, is_customised, may_fuse
from .._layers.norms import NormCall, is_norm
from ..fuse.metaclass import unfused_class
from ..fuse.methods import definition_or_obstacle
from ..fuse.rewrite import CHAIN
from ..modules import Activation

_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm")
# After a function with one of these in its name, an earlier norm is no longer beside the activation.
_LAYERS = ("conv", "linear", "mm", "matmul", "einsum", "attention", "tanhexp")
_PLUMBING = ("tanhexp_cuda.", "torch.nn.modules.module", "torch.nn.functional", "torch.overrides")


class Explainer(TorchFunctionMode):
    def __init__(self) -> None:
        self.after_norms: Any = WeakTensorKeyDictionary()  # each with its place in time, and its reason
        self.after_activations: Any = WeakTensorKeyDictionary()  # each with its call and its input
        self.clock = 0

    def explain(self, call: ActivationCall, x: Tensor, y: Tensor) -> None:
        if not call.fused_with:
            call.reason = _activation_obstacle(call.activation) or self.after_norms.get(x, (0, None))[1]
            self.after_activations[y] = call, x
        self.after_norms.pop(y, None)

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        y, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        inputs = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
        did_nothing = name in ("contiguous", "to", "float") and y is inputs[0]
        if not isinstance(y, Tensor) or did_nothing or any(part in name for part in _LAYERS):
            return y
        for factor, up in (inputs, inputs[::-1]) if "mul" in name and len(inputs) == 2 else ():
            call, x = self.after_activations.get(factor, (None, None))
            if call is not None and call.reason is None:
                written = "the product is not `act(x) * up`, or other code reads the activation or runs first"
                call.reason = call.gate_obstacle(x, up) or written
        self.clock += 1
        earlier = [self.after_norms[x] for x in inputs if x in self.after_norms]
        module = _innermost(nn.Module)
        if earlier and func in (Tensor.add, Tensor.add_, Tensor.__radd__):
            self.after_norms[y] = max(earlier)  # The latest norm's reason covers the sum.
        elif name in _NORMS or is_norm(unfused_class(type(module))):
            self.after_norms[y] = self.clock, _norm_obstacle(module, name)
        elif earlier:
            self.after_norms[y] = self.clock, f"{resolve_name(func) or name} comes between it and the norm"
        return y


def _frames(skipped: tuple[str, ...] = ()) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(skipped)]


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _innermost(kind: type) -> Any:
    """The instance of `kind` whose method is running."""
    return next((first for first in map(_first_argument, _frames()) if isinstance(first, kind)), None)


def _activation_obstacle(activation: nn.Module | None) -> str | None:
    """Why the activation was called as a module, or None if a chain ran it."""
    if activation is None or all(frame.f_code is not Activation.forward.__code__ for frame in _frames()):
        return None
    if forward_name(unfused_class(type(activation))) != ACTIVATION:
        return "its class has a `forward` of its own"
    return _call_obstacle("it", activation)


def _norm_obstacle(norm: Any, function: str) -> str:
    if not is_norm(unfused_class(type(norm))):
        return f"{type(norm).__name__} calls the function {function}, and is not a norm that fuse knows"
    if (call := _innermost(NormCall)) is None:
        return _call_obstacle("its norm", norm)
    frame = _frames((*_PLUMBING, "torch.nn.modules.", "timm.layers.", "torchvision.ops."))[0]
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return call.obstacle or f"the norm's output is used elsewhere, or other code runs in between, at `{line}`"


def _call_obstacle(subject: str, layer: nn.Module) -> str:
    """Why `layer` was called as it is in the unfused model."""
    if not may_fuse():
        return "it runs under a torch.func transform"
    if is_customised(layer):
        return f"{subject} is excluded" if EXCLUDED in vars(layer) else f"{subject} has hooks or a wrapper"
    frame = next(frame for frame in _frames(_PLUMBING) if _first_argument(frame) is not layer)
    code, module = frame.f_code, _first_argument(frame)
    method = getattr(unfused_class(type(module)), code.co_name, None)
    name = f"{type(module).__name__}.{code.co_name}" if isinstance(module, nn.Module) else code.co_name
    if CHAIN in code.co_varnames + code.co_cellvars:
        return f"{name} passes a layer a keyword, or calls it through a global name or a function"
    if method is None or not isinstance(module, nn.Module):
        return f"{name} calls the layer, and is not a method of a module"
    if isinstance(obstacle := definition_or_obstacle(code, frame.f_globals), str):
        return f"fuse cannot rewrite {name}: {obstacle}"
    if has_own_forward(module) or getattr(inspect.unwrap(method), "__code__", None) is not code:
        return f"a decorator or a wrapper hides {name} from fuse"
    return f"fuse was not applied to {name}, or the method has changed since"
