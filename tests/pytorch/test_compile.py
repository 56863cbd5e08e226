"""torch.compile: one graph for every batch size, on the kernels wherever they were chosen."""

from functools import partial

import oracle
import pytest
import torch
from forms import FORMS, Form
from harness import (
    SAMPLE,
    Layers,
    assert_matches,
    assert_on_kernels,
    assert_right,
    batch,
    exact,
    kernels_run,
    overflowing,
    step,
    widened,
    with_gradients,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from transforms import SHAPE, TRANSFORMS, differentiable_part

import tanhexp_cuda
from tanhexp_cuda._native.traits import traits_of
from tanhexp_cuda._ops import routing


@pytest.fixture(autouse=True)
def _fresh_compiler(compiled_as_large):
    torch.compiler.reset()


def keeps_kernel(form, device):
    """On a GPU, the simple forms are left to Inductor."""
    if not traits_of(torch.device(device)).leaves_simple_forms_to_inductor:
        return True
    return form.parameters == "per_channel" or form.op not in ("plain", "inplace", "glu")


def assert_trains_right(compiled, model, twin, inputs):
    y, gradients, _ = step(compiled, inputs)
    assert_matches((y, gradients, list(model.buffers())), step(twin, widened(inputs)))


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=[] if form in SAMPLE else pytest.mark.slow) for form in FORMS], ids=str
)
def test_one_graph_serves_every_batch_size(form, device):
    model = Layers([form], device)
    twin, compiled = (
        model.exact_copy(),
        torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
    )
    assert_trains_right(compiled, model, twin, batch(device, 4))
    with torch.compiler.set_stance("fail_on_recompile"), kernels_run() as names:
        assert_trains_right(compiled, model, twin, batch(device, 7))
    assert_on_kernels(names, *[form] * keeps_kernel(form, device))


@pytest.mark.parametrize(
    "form",
    [Form("inplace", "per_channel"), Form("glu", "per_channel", -1), Form("norm_residual", "learned")],
    ids=str,
)
def test_only_tensors_known_to_be_small_are_left_to_the_compiler(form, device, monkeypatch):
    monkeypatch.undo()
    largest_small_batch = routing.SMALL_UNDER_COMPILE // batch(device)[0][0].numel()
    model = Layers([form], device)
    twin = model.exact_copy()
    for dynamic, sizes, kept in (
        (False, [largest_small_batch], []),
        (False, [largest_small_batch + 1], [form]),
        (True, [4, largest_small_batch + 1], [form]),
    ):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        assert_trains_right(compiled, model, twin, batch(device, sizes[0]))
        with torch.compiler.set_stance("fail_on_recompile"), kernels_run() as names:
            assert_trains_right(compiled, model, twin, batch(device, sizes[-1]))
        assert_on_kernels(names, *kept)


@pytest.mark.slow
def test_inductor(device):
    """Inductor also asserts that each op's result has the strides that its fake kernel promised."""
    model = Layers(SAMPLE, device)
    twin, compiled = model.exact_copy(), torch.compile(model, fullgraph=True)
    inputs = [tensor.detach().mT.contiguous().mT.requires_grad_() for tensor in batch(device)]
    assert_trains_right(compiled, model, twin, inputs)
    with kernels_run() as names:
        assert_trains_right(compiled, model, twin, inputs)
    # BatchNormTanhExp leaves a transposed input to the norm, so the next test calls the function.
    assert_on_kernels(names, *(form for form in SAMPLE if not form.op.startswith("norm")))


@pytest.mark.slow
def test_inductor_on_a_transposed_batch_norm(device):
    form = Form("norm_residual", "per_channel")
    x, *others = overflowing(form, device)
    inputs = x.detach().mT.contiguous().mT.requires_grad_(), *others
    compiled = torch.compile(form, fullgraph=True)
    assert_right(compiled, form, inputs)
    with kernels_run() as names:
        assert_right(compiled, form, inputs)
    assert_on_kernels(names, form)


@pytest.mark.slow
def test_inductor_keeps_the_reference_safe(device, without_kernels):
    """Its simplifications must neither bring the NaN back nor hide an overflow from GradScaler."""
    model = Layers([Form("inplace", "learned"), Form("norm_residual", "per_channel")], device)
    twin, compiled = model.exact_copy(), torch.compile(model, fullgraph=True)
    assert_trains_right(compiled, model, twin, batch(device))

    y = compiled(*batch(device))
    incoming = torch.zeros_like(y)
    incoming[0, :, 0, 0] = torch.inf  # Where the function is saturated.
    y.backward(incoming)
    assert not any(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("form", [form for form in FORMS if form.op == "bias_inplace"], ids=str)
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_in_place_overwrites_the_callers_tensor(form, training, device):
    @partial(torch.compile, backend="aot_eager", fullgraph=True)
    def overwrite(x, arguments):
        return tanhexp_cuda.tanhexp(x, inplace=True, **arguments)

    def call(*tensors):
        arguments = form.arguments(tensors)
        x = arguments.pop("x").clone()
        assert overwrite(x, arguments) is x
        return x

    inputs = overflowing(form, device)
    with torch.set_grad_enabled(training):
        call(*inputs)
        with kernels_run() as names:
            assert_matches(call(*inputs), exact(form, *inputs))
    assert {name.removesuffix("_") for name in names} - {"snapshot"} == {"tanhexp"}
    if training:
        assert_right(call, form, inputs)


@pytest.mark.slow
def test_inductor_keeps_what_is_overwritten_before_backward(device, path):
    """An input of the graph, through a view, and the statistics of a norm in eval mode."""

    def overwrite(x, other, alpha, mean, var):
        y = tanhexp_cuda.batch_norm_tanhexp(other, mean, var)
        return y + tanhexp_cuda.tanhexp(x.view(-1), alpha, inplace=True).view_as(y)

    x = torch.randn(8, 6, device=device, requires_grad=True)
    alpha, mean, var = x.new_ones(1, requires_grad=True), x.new_zeros(6), x.new_ones(6)
    expected = oracle.typed(x * 2 / (1 + 1e-5) ** 0.5, 1, 0) + oracle.typed(x, alpha, 0)
    y = torch.compile(overwrite, fullgraph=True)(x * 1, x * 2, alpha, mean, var)
    torch.nn.functional.batch_norm(x + 5, mean, var, training=True, momentum=1.0)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), (x, alpha)) for output in (y, expected)))


def test_forward_mode_through_a_compiled_call_in_place(device):
    x, alpha = torch.randn(4, 6, device=device), torch.ones(1, device=device, requires_grad=True)

    def tangent(x, activation):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            return forward_ad.unpack_dual(activation(dual * 1) + dual).tangent

    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True)
    actual = compiled(x, lambda z: tanhexp_cuda.tanhexp(z, alpha, inplace=True))
    torch.testing.assert_close(actual, tangent(x, lambda z: oracle.typed(z, alpha, 0)))


def test_a_tensor_assigned_to_a_module_follows_a_schedule(device):
    module, x = tanhexp_cuda.TanhExp(), torch.randn(4, 6, device=device)
    module.alpha = torch.tensor(0.5, device=device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    compiled(x)
    module.alpha.fill_(2.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), oracle.typed(x, 2.0, 0))


def test_a_new_number_for_alpha_is_not_mistaken_for_the_old(device):
    form = Form("bias", "fixed")
    x, bias = overflowing(form, device)
    compiled = torch.compile(tanhexp_cuda.tanhexp, backend="aot_eager", fullgraph=True, dynamic=True)
    for alpha, a in ((0.5, 0.25), (1.0, 0.0), (-2.0, 0.25), (2, 1)):
        expected = exact(Form("bias", "learned"), x, bias, x.new_tensor([alpha]), x.new_tensor([a]))
        assert_matches(compiled(x, alpha, a, bias=bias), expected)


@pytest.mark.parametrize("op", ["inplace", "glu", "norm_residual"])
def test_compiled_autograd_of_an_eager_forward(op, device):
    for parameters in ("fixed", "per_channel"):
        form = Form(op, parameters, dim=-1 if op == "glu" else 1)
        tensors = form.inputs(device)
        expected = torch.autograd.grad(form.exact(*tensors).square().sum(), tensors)
        loss = form(*tensors).square().sum()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda loss: loss.backward(), backend="aot_eager")(loss)
        assert_matches([tensor.grad for tensor in tensors], list(expected))


def test_inference_mode(device):
    model, inputs = Layers(SAMPLE, device).eval(), batch(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        assert_matches(compiled(*inputs), model.exact_copy()(*widened(inputs)))


def test_autocast(device):
    """A bfloat16 input beside float32 parameters and a float32 second operand."""
    model = Layers([form for form in SAMPLE if form.op != "glu_packed"], device)
    twin, compiled = model.exact_copy(), torch.compile(model, backend="aot_eager", fullgraph=True)
    inputs = batch(device, dtype=torch.bfloat16)[0], batch(device)[1]
    with torch.autocast(device, torch.bfloat16):
        y, gradients, buffers = step(compiled, inputs)
    assert_matches((y, gradients, buffers), step(twin, widened(inputs)), torch.bfloat16)


def test_checkpointing_inside_the_graph(device):
    model = Layers(SAMPLE, device)
    twin = model.exact_copy()
    function = torch.compile(
        lambda *xs: checkpoint(model, *xs, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    inputs = batch(device)
    actual = with_gradients(function, inputs, model.parameters())
    assert_matches(actual, step(twin, widened(inputs))[:2])


@pytest.mark.parametrize(
    "backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("means", ["checkpoint", "budget"])
def test_a_recomputed_batch_norm_updates_its_statistics_once(means, backend, device):
    model = Layers([Form("norm_residual", "per_channel"), Form("norm", "fixed")], device)
    twin = model.exact_copy()
    function = partial(checkpoint, model, use_reentrant=False) if means == "checkpoint" else model
    compiled = torch.compile(lambda *xs: function(*xs).tanh(), backend=backend, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=1.0 if means == "checkpoint" else 0.0):
        for seed in range(2):
            inputs = batch(device, seed=seed)
            actual = with_gradients(compiled, inputs, model.parameters())
            expected = with_gradients(lambda *xs: twin(*xs).tanh(), widened(inputs), twin.parameters())
            assert_matches((actual, list(model.buffers())), (expected, list(twin.buffers())))


@pytest.mark.parametrize(("before", "momentum"), [(1.0, 1.0), (torch.inf, 0.1)])
def test_running_statistics_far_from_the_batchs_move_as_torchs_do(before, momentum, device):
    """A momentum of 1 is the first step of a cumulative average, as in `swa_utils.update_bn`."""
    x = torch.randn(64, 2, device=device) * 1e-4 + 1e-3
    ours, native = ([torch.full_like(x[0], before) for _ in range(2)] for _ in range(2))
    compiled = torch.compile(tanhexp_cuda.batch_norm_tanhexp, backend="aot_eager", fullgraph=True)
    compiled(x, *ours, training=True, momentum=momentum)
    torch.nn.functional.batch_norm(x, *native, training=True, momentum=momentum)
    torch.testing.assert_close(ours, native, rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_norm_may_run_unfused_and_then_fused_before_one_backward(backend, device):
    """The native call saves the running statistics, and refuses them if their version has changed."""

    def twice(norm, x, fused):
        return fused(norm(x) + x)

    norm, twin = (torch.nn.BatchNorm1d(6, device=device) for _ in range(2))
    ours = tanhexp_cuda.BatchNormTanhExp(norm, tanhexp_cuda.TanhExp())
    compiled = torch.compile(partial(twice, norm, fused=ours), backend=backend, fullgraph=True)
    inputs = [torch.randn(4, 6, 5, device=device, requires_grad=True)]
    expected = with_gradients(partial(twice, twin, fused=lambda x: oracle.typed(twin(x), 1, 0)), inputs)
    assert_matches((with_gradients(compiled, inputs), list(norm.buffers())), (expected, list(twin.buffers())))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        (name, Form(op, "per_channel", -1 if "glu" in op else 1))
        for name, ops in {
            "grad": ["bias_inplace", "norm_residual"],
            "jvp": ["bias", "glu"],
            "vmap": ["inplace", "norm"],
            "vmap_of_grad": ["glu_packed"],
            "jacrev": ["norm_eval"],
            "jvp_of_grad": ["plain"],
            "forward_mode": ["bias_inplace", "glu", "norm"],
        }.items()
        for op in ops
    ],
    ids=str,
)
def test_transform_inside_the_graph(name, form, device):
    inputs = [tensor.detach() for tensor in overflowing(form, device, torch.float64, SHAPE)]
    ours, theirs = (differentiable_part(f, form, inputs) for f in (form, partial(exact, form)))
    compiled = torch.compile(TRANSFORMS[name], backend="aot_eager", fullgraph=True)
    assert_matches(compiled(*ours), TRANSFORMS[name](*theirs))


def test_cuda_graphs(cuda):
    model = Layers([Form("bias", "per_channel"), Form("norm_eval_residual", "per_channel")], cuda)
    twin, compiled = model.exact_copy(), torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):  # Warm-up, capture and replays.
        torch.compiler.cudagraph_mark_step_begin()
        assert_trains_right(compiled, model, twin, batch(cuda, seed=seed))
