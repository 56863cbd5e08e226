"""What the tests of PyTorch's features share: overflowing inputs, every form as a module, and checks."""

import contextlib
import copy
from functools import partial

import oracle
import torch
from forms import ACTIVATIONS, FIXED, FORMS, OPERANDS, Form, along
from torch import nn
from torch.utils._pytree import tree_leaves

import tanhexp_cuda
from tanhexp_cuda._bounds import BOUNDS

# Every op once, and each kind of parameter several times: for the checks that cost seconds per form.
SAMPLE = [FORMS[3 * row + (2 - row) % 3] for row in range(len(OPERANDS))]
TOLERANCE = {dtype: bounds.small_call_error for dtype, bounds in BOUNDS.items()}


def overflowing(form, device, dtype=torch.float32, shape=(4, 6, 5), seed=0):
    """`form.inputs`, with a few at which exp overflows and the typed formula's gradient is NaN."""
    tensors = form.inputs("cpu", dtype, shape, requires_grad=False, seed=seed)
    arguments = form.arguments(tensors)
    large = 2000.0 if dtype == torch.float64 else 200.0
    arguments["x"][0, 0, :2] = torch.tensor([large, -large])
    if "norm" in form.op:
        arguments["bias"][0] = large
    return tuple(t.to(device).requires_grad_(i in form.differentiable) for i, t in enumerate(tensors))


def exact(form, *tensors):
    """`form.exact` with the norm spelled out: some higher derivatives of `F.batch_norm` are wrong."""
    if form.op not in ("norm", "norm_residual"):
        return form.exact(*tensors)
    arguments = form.arguments([tensor.double() for tensor in tensors])
    x = arguments["x"]
    weight, bias, alpha, a = (along(arguments[name], 1, x) for name in ("weight", "bias", "alpha", "a"))
    dims = [0, *range(2, x.dim())]
    centred = x - x.mean(dims, keepdim=True)
    z = centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt() * weight + bias
    return oracle.capped(z + arguments.get("residual", 0), alpha, a)


def weights_for(y):
    """An uneven incoming gradient, the same in every dtype: a norm's gradient for an even one is small."""
    return (torch.arange(y.numel(), device=y.device) * 5 % 13 / 8 - 0.5).reshape(y.shape).to(y.dtype)


def with_gradients(function, inputs, parameters=()):
    """The output, and the gradient of each input and parameter that takes one."""
    y = function(*inputs)
    leaves = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad]
    return y, torch.autograd.grad(y, leaves, weights_for(y), materialize_grads=True)


def assert_matches(actual, expected, dtype=None):
    """Compares two nests of tensors at the precision of `dtype`, by default each actual tensor's own."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    assert pairs
    for index, (ours, theirs) in enumerate(pairs):
        tolerance = TOLERANCE.get(dtype or ours.dtype, 0)
        ours, theirs = ours.detach().double().cpu(), theirs.detach().double().cpu()
        assert theirs.isfinite().all()
        # The mean, so that the few large values do not hide an error in the others.
        scale = max(theirs.abs().mean().item(), 1)
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance * scale, msg=partial("tensor {}: {}".format, index)
        )


def assert_right(function, form, inputs):
    """`function` has the value and gradients of `form`."""
    assert_matches(with_gradients(function, inputs), with_gradients(partial(exact, form), inputs))


@contextlib.contextmanager
def kernels_run():
    """Yields a set, and on exit fills it with the names of the package's ops that were called."""
    names = set()
    with torch.autograd.profiler.profile() as profile:
        yield names
    called = (event.name().partition("::") for event in profile.kineto_results.events())
    names.update(name for namespace, _, name in called if namespace == "tanhexp_cuda")


def kernels_of(*forms):
    """The ops that a forward and backward pass through these forms calls, and no reference."""
    ops = {"glu": "glu", "group": "group_norm", "norm": "batch_norm", "": "tanhexp"}
    names = {next(name for word, name in ops.items() if word in form.op) for form in forms}
    return names | {f"{name}_backward" for name in names}


def assert_on_kernels(names, *forms):
    helpers = {"batch_moments", "group_moments", "batch_norm_input_gradient", "snapshot"}
    assert {name.removesuffix("_") for name in names} - helpers == kernels_of(*forms)


class Layer(nn.Module):
    """A form on the public modules, as a function of two tensors of one shape."""

    def __init__(self, form: Form, device):
        super().__init__()
        self.form, self.op, self.is_exact = form, form.op, False
        values = form.arguments(overflowing(form, device))
        if "glu" in form.op:
            learned = {name: nn.Parameter(values[name]) for name in FIXED if name in form.names}
            self.activation = tanhexp_cuda.TanhExpGLU(**FIXED | learned)
        elif form.parameters == "fixed":
            self.activation = tanhexp_cuda.TanhExp("inplace" in form.op, **FIXED)
        else:
            size, inplace = len(values["alpha"]), "inplace" in form.op
            self.activation = tanhexp_cuda.LearnableTanhExp(size, inplace=inplace, device=device)
        if "bias" in form.op:
            self.bias = nn.Parameter(values["bias"])
        if "group" in form.op:
            self.weight, self.bias = nn.Parameter(values["weight"]), nn.Parameter(values["bias"])
        elif "norm" in form.op:
            norm = nn.BatchNorm1d(len(values["weight"]), device=device).train("eval" not in form.op)
            self.activation = tanhexp_cuda.BatchNormTanhExp(norm, self.activation)
        with torch.no_grad():
            for name, tensor in self.state().items():
                if name in values:
                    tensor.copy_(values[name])

    def state(self):
        tensors = (*self.named_parameters(), *self.named_buffers())
        return {name.rpartition(".")[2]: tensor for name, tensor in tensors}

    def forward(self, x, other):
        activation = self.activation
        if self.op == "glu_packed":
            x = torch.cat((x, other), -1)
        if "group" in self.op:
            tensors = {"x": x, "residual": other, **self.state()}
            return (self.form.exact if self.is_exact else self.form)(*(tensors[n] for n in self.form.names))
        if self.is_exact:
            if "norm" in self.op:
                activation.norm(x)  # For its running statistics.
            tensors = {"x": x, "up": other, "residual": other, **self.state()}
            form = self.form
            if "norm" in self.op and not activation.norm.training and "eval" not in self.op:
                form = Form(self.op.replace("norm", "norm_eval"), form.parameters)
            return exact(form, *(tensors[name] for name in form.names))
        if "inplace" in self.op:
            x = x.clone()
        if "bias" in self.op:
            coefficients = (activation.alpha, activation.a)
            y = tanhexp_cuda.tanhexp(x, *coefficients, bias=self.bias, inplace=activation.inplace)
        elif len(set(OPERANDS[self.op]).intersection(ACTIVATIONS)) == 2:
            y = activation(x, other)
        else:
            y = activation(x)
        return x if "inplace" in self.op else y


class Layers(nn.Module):
    """Many forms side by side on the same two tensors, with their outputs stacked along dimension 1."""

    def __init__(self, forms, device):
        super().__init__()
        self.layers = nn.ModuleList(Layer(form, device) for form in forms)

    def forward(self, x, other):
        return torch.stack([layer(x, other) for layer in self.layers], 1)

    def exact_copy(self):
        """The same model in float64 and plain PyTorch."""
        twin = copy.deepcopy(self).double()
        for layer in twin.layers:
            layer.is_exact = True
        return twin


def batch(device, size=4, dtype=torch.float32, seed=0):
    """The two inputs of `Layers`."""
    return overflowing(Form("glu", "fixed"), device, dtype, (size, 6, 5), seed)


def step(model, inputs):
    """A model's output, gradients and buffers after one forward and backward pass."""
    return *with_gradients(model, inputs, model.parameters()), list(model.buffers())


def widened(inputs):
    return [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
