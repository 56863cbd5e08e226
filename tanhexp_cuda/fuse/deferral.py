"""How a BatchNorm meets the TanhExp that follows it, with no change to anyone's `forward`.

At first the norm returns its real output, `Watched`. If only an optional add and then `tanhexp`
touch that, later calls update the statistics and return a `Promise`: a tensor with no data yet,
which `tanhexp` completes with the fused op. Any other use computes the promise, and the norm
stays unfused from then on.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._guards import CompileContext
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from .._joining import begin_batch, fits_norm_channels, is_fusable_residual
from .._ops.checks import check_tanhexp
from ..functional import tanhexp
from .chain import Chain, Verdict, can_be_stamped, stamped, with_batch_moments

_ADDS = {torch.add, Tensor.add, Tensor.add_}
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")
}
_GRADIENT_READERS = {
    torch.autograd.backward,
    torch.autograd.grad,
    Tensor.backward,
    Tensor.register_hook,
    Tensor.retain_grad,
    vars(torch._C.TensorBase)["grad_fn"].__get__,
}


def normalize(norm: _BatchNorm, x: Tensor, verdict: Verdict) -> Tensor:
    """`norm(x)`, watched or promised where that is safe."""
    arguments = begin_batch(norm, x)
    _, mean, var, weight, bias, training, _, _ = arguments
    # F.batch_norm updates statistics without a new version; the count of batches gives it away.
    statistics = () if training else (mean, var, norm.num_batches_tracked)
    sources = [tensor for tensor in (x, weight, bias, *statistics) if tensor is not None]
    # F.batch_norm has the errors for a wrong width, and for one value per channel.
    if not (x.numel() > x.shape[1] == norm.num_features and all(map(can_be_stamped, sources))):
        return F.batch_norm(*arguments)
    stamps, grad_enabled = stamped(sources), torch.is_grad_enabled()
    if verdict.fusable:
        return _promise(Chain(verdict, with_batch_moments(arguments), stamps, grad_enabled))
    return _watch(F.batch_norm(*arguments), Chain(verdict, arguments, stamps, grad_enabled))


class Watched(Tensor):
    """A norm's real output, which notes how it is used and then turns back into a `Tensor`."""

    _chain: Chain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            # Dynamo looks at its inputs before it traces, and that has already counted as a use.
            if (cls is Watched and torch.compiler.is_dynamo_compiling()) or func in _METADATA:
                return func(*args, **kwargs)
            no_other_subclass = all(kind is Tensor or issubclass(kind, Watched) for kind in types)
            if no_other_subclass and func is tanhexp and _ends_chain(*args, **kwargs):
                return args[0]._activate(*args[1:], **kwargs)
            is_add = no_other_subclass and func in _ADDS and len(args) == 2 and not kwargs
            if is_add and (total := _extend_chain(func, *args)) is not None:
                return total
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, Watched):
                    tensor._give_up(func)
            if no_other_subclass:
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _can_continue(self, inplace: bool) -> bool:
        return self._chain.can_continue()

    def _add(self, add: Callable[..., Tensor], left: Tensor, right: Tensor, chain: Chain) -> Tensor:
        return _watch(add(left, right), chain)

    def _activate(self, alpha: Any, a: Any, *, dim: int, bias: None, inplace: bool) -> Tensor:
        chain = self._chain
        chain.continued = True
        if chain.verdict.fusable is None:
            chain.verdict.fusable = True
        x = self._release() if inplace else self.view_as(self)
        return tanhexp(x, alpha, a, dim=dim, inplace=inplace)

    def _give_up(self, func: Any) -> None:
        self._chain.verdict.fusable = False
        self._release()

    def _release(self) -> Tensor:
        del self._chain
        self.__class__ = Tensor  # type: ignore[assignment]
        return self


class Promise(Watched):
    """A norm's output with its shape and its place in the autograd graph, but no data until it is used."""

    _filled = False

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Catches the ops that come from C++ or TorchScript."""
        with DisableTorchFunctionSubclass():
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, Promise):
                    tensor._fill()
            with torch._C._DisableTorchDispatch():
                return func(*args, **(kwargs or {}))

    def _can_continue(self, inplace: bool) -> bool:
        return not self._filled and self._chain.can_continue() and (not inplace or self._can_be_replaced())

    def _add(self, add: Callable[..., Tensor], left: Tensor, right: Tensor, chain: Chain) -> Tensor:
        return self._become(_promise(chain)) if add is Tensor.add_ else _promise(chain)

    def _activate(self, alpha: Any, a: Any, *, dim: int, bias: None, inplace: bool) -> Tensor:
        chain = self._chain
        check_tanhexp(chain.norm.x, alpha, a, None, dim)
        chain.continued = True
        return self._become(chain.fused(alpha, a)) if inplace else chain.fused(alpha, a)

    def _give_up(self, func: Any) -> None:
        chain = self._chain
        chain.verdict.fusable = False
        # Part of its gradient goes straight to the norm's inputs, so it stays a Promise to say so.
        bypassed = chain.continued and self.requires_grad
        if bypassed and func in _GRADIENT_READERS:
            raise RuntimeError(
                "The gradient of a BatchNorm's output was asked for after it had been fused away. "
                "The norm runs unfused from now on: call the model again."
            )
        if bypassed or self._filled or not self._can_be_replaced():
            self._fill()
            return
        with torch.inference_mode(False), torch.set_grad_enabled(chain.grad_enabled):
            self._become(chain.unfused(*chain.inputs))

    def _can_be_replaced(self) -> bool:
        """False while something else holds it: a custom autograd Function, or the compiler."""
        alone = self._use_count() == 1 and not weakref.getweakrefs(self)  # type: ignore[attr-defined]
        return alone and CompileContext.try_get() is None

    def _become(self, value: Tensor) -> Tensor:
        """Take on `value`'s class, data and history, so that every name for the promise sees them."""
        torch.utils.swap_tensors(self, value)
        return self

    def _fill(self) -> None:
        """Get data, but keep the history that `_Deferred` gave."""
        if not self._filled:
            self._chain.verdict.fusable = False
            with torch.inference_mode(False), torch.no_grad():
                self.data = self._chain.unfused(*self._chain.inputs)
            self._filled = True


class _Deferred(torch.autograd.Function):
    """A promise's history. A custom Function links to that before anything can see it coming."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, x: Tensor, *others: Tensor | None) -> Tensor:
        promise = Tensor._make_wrapper_subclass(Promise, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        # For C++ code that reads memory without dispatching. CPU builds of torch have no other such guard.
        torch._C._set_throw_on_mutable_data_ptr(promise)  # type: ignore[attr-defined]
        ctx.chain = promise._chain = chain
        return promise

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needed = ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # Views, or a residual that was computed from x would pass its gradient to x twice.
            inputs = [t.view_as(t) if need else t for t, need in zip(ctx.chain.inputs, needed, strict=True)]
            y = ctx.chain.unfused(*inputs)
        wanted = [t for t, need in zip(inputs, needed, strict=True) if need]
        gradients = iter(torch.autograd.grad(y, wanted, grad, create_graph=torch.is_grad_enabled()))
        return None, *(next(gradients) if need else None for need in needed)


def _promise(chain: Chain) -> Tensor:
    return _Deferred.apply(chain, *chain.inputs)


def _watch(y: Any, chain: Chain) -> Tensor:
    y.__class__, y._chain = Watched, chain
    return y


def _ends_chain(y: Any, alpha: Any, a: Any, *, dim: int, bias: Any, inplace: bool) -> bool:
    """Whether the fused op can do this call of `tanhexp`."""
    return (
        isinstance(y, Watched)
        and bias is None
        and not (isinstance(alpha, Watched) or isinstance(a, Watched))
        and fits_norm_channels(y, alpha, a, dim)
        and y._can_continue(inplace)
    )


def _extend_chain(add: Callable[..., Tensor], left: Any, right: Any) -> Tensor | None:
    """`add(left, right)` with one of them as the other's residual, or None if the fused op cannot."""
    if isinstance(left, Watched) and isinstance(right, Watched):
        right._give_up(add)  # Only one of two norms can be fused: ResNet's shortcut is the other.
    y, residual = (left, right) if isinstance(left, Watched) else (right, left)
    inplace = add is Tensor.add_
    if not (isinstance(y, Watched) and can_be_stamped(residual) and is_fusable_residual(residual, y)):
        return None
    # The left operand is the one that is written to, or whose layout the sum takes.
    if y is right and (inplace or left.stride() != y.stride()):
        return None
    chain = y._chain
    if chain.residual is not None or not y._can_continue(inplace):
        return None
    chain.continued = True
    return y._add(add, left, right, chain.plus(residual))
