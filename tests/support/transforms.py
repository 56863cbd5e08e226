"""Each way to differentiate or batch a function: forward mode, batched gradients and torch.func."""

from functools import partial

import torch
from harness import weights_for
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

SHAPE = (3, 2, 2)


def directions(tensors):
    return tuple(weights_for(tensor) + 0.25 for tensor in tensors)


def loss_of(f):
    """Not linear, so that second derivatives also pass through the incoming gradient."""
    return lambda *xs: ((y := f(*xs)) * weights_for(y) + y.square() / 4096).sum()


def gradient_of(f):
    return lambda *xs: func.grad(loss_of(f), tuple(range(len(xs))))(*xs)


def tangent_of(f):
    return lambda *xs: func.jvp(f, xs, directions(xs))[1]


def backward_of(f):
    """The gradient by plain autograd, with a graph for the next order."""
    return lambda *xs: torch.autograd.grad(loss_of(f)(*xs), xs, create_graph=True)


def joined(f):
    return lambda *xs: torch.cat([tensor.flatten() for tensor in f(*xs)])


def mapped(f, xs, which):
    """vmap over these inputs, with the batch in their last dimension."""
    stacked = [torch.stack((x, x * 0.875), -1) if i in which else x for i, x in enumerate(xs)]
    return func.vmap(f, tuple(-1 if i in which else None for i in range(len(xs))))(*stacked)


def forward_mode(f, xs, which=None):
    with forward_ad.dual_level():
        pairs = enumerate(zip(xs, directions(xs), strict=True))
        duals = [forward_ad.make_dual(x, v) if which in (i, None) else x for i, (x, v) in pairs]
        return forward_ad.unpack_dual(f(*duals))


def forward_mode_without_grad(f, xs):
    with torch.no_grad():
        return [forward_mode(f, [x.detach() for x in xs], i) for i in range(len(xs))]


def forward_over_backward(f, xs):
    return forward_mode(joined(lambda *duals: torch.autograd.grad(loss_of(f)(*duals), duals)), xs)


def pullback(f, xs):
    """Backward through a graph that the kernels have already built."""
    y = f(*xs)
    return partial(torch.autograd.grad, y, xs, retain_graph=True), weights_for(y)


def dual_incoming_gradient(f, xs):
    backward, v = pullback(f, xs)
    return forward_mode(joined(backward), [v])


def jvp_over_autograd_grad(f, xs):
    backward, v = pullback(f, xs)
    return func.jvp(backward, (v,), (v + 1,))


def vmap_over_autograd_grad(f, xs):
    backward, v = pullback(f, xs)
    return func.vmap(backward)(torch.stack((v, v + 1)))


def batched_gradients(f, xs):
    backward, v = pullback(f, xs)
    return backward(torch.stack((v, v + 1)), is_grads_batched=True)


def every(xs):
    return tuple(range(len(xs)))


TRANSFORMS = {
    "forward_mode": forward_mode,
    "forward_mode_without_grad": forward_mode_without_grad,
    "forward_over_backward": forward_over_backward,
    "dual_incoming_gradient": dual_incoming_gradient,
    "jvp_over_autograd_grad": jvp_over_autograd_grad,
    "vmap_over_autograd_grad": vmap_over_autograd_grad,
    "batched_gradients": batched_gradients,
    "vectorized_jacobian": lambda f, xs: jacobian(f, xs, vectorize=True),
    "vectorized_forward_jacobian": lambda f, xs: jacobian(f, xs, vectorize=True, strategy="forward-mode"),
    "vectorized_hessian": lambda f, xs: hessian(loss_of(f), xs, vectorize=True),
    "second_backward": lambda f, xs: backward_of(joined(backward_of(f)))(*xs),
    "third_backward": lambda f, xs: backward_of(joined(backward_of(joined(backward_of(f)))))(*xs),
    "grad": lambda f, xs: gradient_of(f)(*xs),
    "jvp": lambda f, xs: tangent_of(f)(*xs),
    "vmap": lambda f, xs: mapped(f, xs, every(xs)),
    "vmap_of_one_input": lambda f, xs: [mapped(f, xs, [i]) for i in every(xs)],
    "jacrev": lambda f, xs: func.jacrev(f, every(xs))(*xs),
    "jacfwd": lambda f, xs: func.jacfwd(f, every(xs))(*xs),
    "hessian": lambda f, xs: func.hessian(loss_of(f), every(xs))(*xs),
    "functionalize": lambda f, xs: func.functionalize(f)(*xs),
    "grad_of_grad": lambda f, xs: gradient_of(joined(gradient_of(f)))(*xs),
    "grad_of_jvp": lambda f, xs: gradient_of(tangent_of(f))(*xs),
    "jvp_of_grad": lambda f, xs: tangent_of(gradient_of(f))(*xs),
    "jvp_of_jvp": lambda f, xs: tangent_of(tangent_of(f))(*xs),
    "vmap_of_grad": lambda f, xs: mapped(gradient_of(f), xs, [0]),
    "vmap_of_vmap": lambda f, xs: mapped(lambda *rows: mapped(f, rows, [0]), xs, every(xs)),
    "backward_of_vmap": lambda f, xs: backward_of(lambda *ys: mapped(f, ys, [0]))(*xs),
}
# An unbatched tensor cannot be overwritten by a batch of results, with any in-place op.
IMPOSSIBLE_IN_PLACE = ("vmap_of_one_input",)


def differentiable_part(function, form, inputs):
    """`function` with its running statistics, if any, held fixed, and the inputs that are left."""

    def partial_function(*xs):
        given = dict(zip(form.differentiable, xs, strict=True))
        return function(*(given.get(i, tensor) for i, tensor in enumerate(inputs)))

    return partial_function, tuple(inputs[i] for i in form.differentiable)
