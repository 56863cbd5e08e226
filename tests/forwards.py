"""Ways that a `forward` might use a norm's output: FUSABLE, AWKWARD and OVERWRITING."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tanhexp_cuda import LearnableTanhExp, tanhexp


def simple(m, h):
    return m.act(m.norm(h))


class Block(nn.Module):
    """Each call names the body of its `forward`."""

    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 1)
        self.norm = nn.BatchNorm1d(4, **options)
        self.act = LearnableTanhExp(4)
        self.act_ = LearnableTanhExp(4, inplace=True)

    def forward(self, x, body=simple):
        return body(self, self.conv(x))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y

    @staticmethod
    def backward(ctx, grad):
        return -grad


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.mark_dirty(y)
        return y.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Subclass(torch.Tensor):
    pass


def add_in_place_through_an_alias(m, h):
    y = alias = m.norm(h)
    alias += h
    return m.act(y)


def activate_in_place_and_drop_the_result(m, h):
    y = m.norm(h)
    m.act_(y)
    return Scaled.apply(y)


def read_the_shape(m, h):
    y = m.norm(h)
    assert isinstance(y, torch.Tensor) and y.shape == h.shape and y.dtype == h.dtype and y.dim() == 3
    return m.act(y) * y.size(1)


def read_the_statistics(m, h):
    y = m.norm(h)
    mean = m.norm.running_mean.clone()
    return m.act(y) + mean


def finish_in_reverse_order(m, h):
    first, second = m.norm(h), m.norm(h * 2 + 1)
    return m.act(second) * m.act(first)


def drop_an_output(m, h):
    m.norm(h + 1)
    return simple(m, h)


def call_twice(m, h):
    return simple(m, h) * simple(m, h.sin())


def all_without_grad(m, h):
    with torch.no_grad():
        y = simple(m, h)
    return y * h


FUSABLE = [
    simple,
    add_in_place_through_an_alias,
    activate_in_place_and_drop_the_result,
    read_the_shape,
    read_the_statistics,
    finish_in_reverse_order,
    drop_an_output,
    call_twice,
    all_without_grad,
    pytest.param(lambda m, h: m.act(m.norm(h) + h), id="residual on the right"),
    pytest.param(lambda m, h: m.act_(h.sin() + m.norm(h)), id="residual on the left"),
    pytest.param(lambda m, h: m.act(torch.add(m.norm(h), h.mT)), id="transposed residual"),
    pytest.param(lambda m, h: tanhexp(m.norm(h), 0.5, 0.1), id="functional"),
]


def use_before(m, h):
    y = m.norm(h)
    return y.sin() * m.act(y)


def use_after(m, h):
    y = m.norm(h)
    return m.act(y) * y.sin()


def activate_twice(m, h):
    y = m.norm(h)
    return m.act(y) * tanhexp(y)


def use_after_the_add(m, h):
    y = m.norm(h)
    z = y + h
    y.mul_(2)
    return m.act(z) * y


def write_through_a_view(m, h):
    y = m.norm(h)
    y[0].mul_(3)
    return m.act(y) + Scaled.apply(y)


def add_to_the_residual(m, h):
    total = h.clone()
    total += m.norm(h)
    return m.act(total)


def normalise_without_grad(m, h):
    with torch.no_grad():
        y = m.norm(h)
    return m.act(y)


def activate_without_grad(m, h):
    y = m.norm(h)
    with torch.no_grad():
        z = m.act(y)
    return z * y


def add_without_grad(m, h):
    y = m.norm(h)
    with torch.no_grad():
        y += h
    return m.act(y)


def look_in_inference_mode(m, h):
    y = m.norm(h)
    with torch.inference_mode():
        largest = y.max().item()
    return m.act(y) * largest


def custom_function_after_the_activation(m, h):
    y = m.norm(h) + h
    return m.act(y) * Scaled.apply(y)


def custom_function_in_place(m, h):
    y = m.norm(h)
    DoubledInPlace.apply(y)
    return m.act(y)


def tensor_hook(m, h):
    y = m.norm(h)
    y.register_hook(lambda grad: grad * 3)
    return m.act(y)


def switch_mode_in_between(m, h):
    y = m.norm(h)
    m.train(not m.training)
    y = m.act(y * 2)
    m.train(not m.training)
    return y


def behind_torch_function(m, h):
    y = m.norm(h)
    with torch._C.DisableTorchFunction():  # As an op called from C++ or TorchScript is.
        z = y.sin()
    return m.act(y) * z


def saved_and_loaded(m, h):
    file = io.BytesIO()
    torch.save(m.norm(h), file)
    return torch.load(io.BytesIO(file.getvalue())).detach() * h


AWKWARD = [
    use_before,
    use_after,
    activate_twice,
    use_after_the_add,
    write_through_a_view,
    add_to_the_residual,
    normalise_without_grad,
    activate_without_grad,
    add_without_grad,
    look_in_inference_mode,
    custom_function_after_the_activation,
    custom_function_in_place,
    tensor_hook,
    switch_mode_in_between,
    behind_torch_function,
    saved_and_loaded,
    *(
        pytest.param(body, id=name)
        for name, body in {
            "returned": lambda m, h: m.norm(h),
            "custom function": lambda m, h: m.act(Scaled.apply(m.norm(h))),
            "custom function of the sum": lambda m, h: Scaled.apply(m.norm(h).add_(h.sin())),
            "custom identity": lambda m, h: m.act(Reversed.apply(m.norm(h))),
            "dropout": lambda m, h: m.act(F.dropout(m.norm(h), 0.5, m.training)),
            "in a list": lambda m, h: m.act(torch.cat([m.norm(h), h])),
            "by keyword": lambda m, h: m.act(torch.mul(h, other=m.norm(h))),
            "as a list": lambda m, h: h * m.norm(h).tolist()[0][0][0],
            "two adds": lambda m, h: m.act(m.norm(h) + h + h),
            "two norms": lambda m, h: m.act(m.norm(h) + m.norm(h.sin())),
            "added to itself": lambda m, h: m.act(torch.add(*[m.norm(h)] * 2)),
            "scaled add": lambda m, h: m.act(torch.add(m.norm(h), h, alpha=2)),
            "number added": lambda m, h: m.act(m.norm(h) + 1),
            "broadcast add": lambda m, h: m.act(m.norm(h) + h[0]),
            "narrower residual": lambda m, h: m.act(m.norm(h) + h.float()),
            "subclass": lambda m, h: m.act(m.norm(h) + h.as_subclass(Subclass)).as_subclass(torch.Tensor),
            "another axis": lambda m, h: tanhexp(m.norm(h), m.act.alpha, dim=2),
            "bias": lambda m, h: tanhexp(m.norm(h), bias=m.act.a),
            "strides of a transposed input": lambda m, h: h * m.act(m.norm(h.mT)).stride(1),
            "strides of a transposed sum": lambda m, h: h * m.act(h.mT + m.norm(h)).stride(1),
            "checkpoint": lambda m, h: checkpoint(simple, m, h, use_reentrant=False),
            "checkpoint in between": lambda m, h: checkpoint(m.act, m.norm(h), use_reentrant=False),
            "reentrant checkpoint": lambda m, h: checkpoint(simple, m, h, use_reentrant=True),
            "reentrant checkpoint in between": lambda m, h: checkpoint(m.act, m.norm(h), use_reentrant=True),
        }.items()
    ),
]


def overwrite_the_input(m, h):
    y = m.norm(h)
    h.mul_(2)
    return m.act(y)


def overwrite_the_residual(m, h):
    residual = h.clone()
    y = m.norm(h) + residual
    residual[0] = 0
    return m.act(y)


def overwrite_the_weight(m, h):
    y = m.norm(h)
    m.norm.weight.mul_(2)
    return m.act(y)


def replace_the_weight(m, h):
    y = m.norm(h)
    m.norm.weight.data = m.norm.weight * 2
    return m.act(y)


def train_in_between(m, h):
    y = m.norm.eval()(h)
    z = m.norm.train()(h)
    return m.act(y) + m.act(z)


OVERWRITING = [
    overwrite_the_input,
    overwrite_the_residual,
    overwrite_the_weight,
    replace_the_weight,
    train_in_between,
]
