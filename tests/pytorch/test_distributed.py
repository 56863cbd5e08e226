"""DDP, FSDP2 and DTensor on two gloo ranks over loopback, against one process."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from forms import ACTIVATIONS, FORMS, Form
from harness import (
    SAMPLE,
    Layers,
    assert_matches,
    assert_on_kernels,
    batch,
    exact,
    kernels_run,
    overflowing,
    step,
    weights_for,
    widened,
    with_gradients,
)
from ranks import RANKS, cpu_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import tanhexp_cuda
from tanhexp_cuda._native import loader
from tanhexp_cuda._ops import routing

UNEVEN = (5, 3, 3)


def whole(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def assert_data_parallel(model, twin, dtype=torch.float32):
    """Each rank has its own batch, and ends with the mean of the gradients."""
    batches = [batch("cpu", dtype=dtype, seed=rank) for rank in range(RANKS)]
    expected = [step(twin, widened(inputs)) for inputs in batches]
    mean = [
        sum(values) / RANKS for values in zip(*(gradients[2:] for _, gradients, _ in expected), strict=True)
    ]
    with kernels_run() as names:
        y = model(*batches[dist.get_rank()])
        y.backward(weights_for(y))
    assert y.dtype == dtype
    assert_matches(y, expected[dist.get_rank()][0])
    assert_matches(whole(p.grad for p in model.parameters()), mean, dtype)
    return names


def ddp(mesh):
    model = Layers(FORMS, "cpu")
    twin, model = model.exact_copy(), DistributedDataParallel(model)
    for _ in range(2):  # DDP rebuilds its buckets after the first step.
        model.zero_grad()
        assert_on_kernels(assert_data_parallel(model, twin), *FORMS)


def fsdp(mesh):
    model = Layers(FORMS, "cpu")
    twin = model.exact_copy()
    for module in (*model.layers[::2], model):
        fully_shard(module, mesh=mesh)
    assert_on_kernels(assert_data_parallel(model, twin), *FORMS)


def fsdp_with_a_bfloat16_policy(mesh):
    model = Layers(FORMS, "cpu")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    twin = model.exact_copy()
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_on_kernels(assert_data_parallel(model, twin, torch.bfloat16), *FORMS)


def fsdp_with_a_bfloat16_model(mesh):
    """alpha and a stay float32, and FSDP wants one dtype in a group, so they get groups of their own.

    Such a group cannot overwrite its input, or lend its parameters to a call outside it.
    """
    model = Layers(
        [form for form in FORMS if not any(word in form.op for word in ("bias", "inplace", "group"))], "cpu"
    ).bfloat16()
    twin = model.exact_copy()
    for module in model.modules():
        if isinstance(module, tanhexp_cuda.LearnableTanhExp | tanhexp_cuda.TanhExpGLU):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert_data_parallel(model, twin, torch.bfloat16)
    learned = [p for name, p in model.named_parameters() if name.endswith((".alpha", ".a"))]
    assert {p.dtype for p in learned} == {p.grad.dtype for p in learned} == {torch.float32}


def spread(tensor, mesh, placement):
    if placement.is_partial():
        share = 0.25 + 0.5 * dist.get_rank()
        result = DTensor.from_local(tensor.detach() * share, mesh, [placement])
    else:
        result = distribute_tensor(tensor.detach().clone(), mesh, [placement], src_data_rank=None)
    return result.detach().requires_grad_(tensor.requires_grad)


def spread_inputs(form, inputs, mesh, activations, parameters):
    placements = (activations if name in ACTIVATIONS else parameters for name in form.names)
    return [spread(tensor, mesh, p) for tensor, p in zip(inputs, placements, strict=True)]


def layouts(form):
    """Pairs of placements, for the full-size tensors and for the parameters."""
    channel = form.dim % len(UNEVEN)
    return [(Shard(0), Replicate()), (Shard(channel), Shard(0)), (Shard(channel), Replicate())]


def assert_sharded_form(form, mesh, activations, parameters, function=None, shape=UNEVEN):
    print(form, activations, parameters)
    inputs = overflowing(form, "cpu", shape=shape)
    sharded = spread_inputs(form, inputs, mesh, activations, parameters)
    y = (function or form)(*sharded)
    leaves = [sharded[i] for i in form.differentiable]
    gradients = torch.autograd.grad(y, leaves, spread(weights_for(y.full_tensor()), mesh, Shard(0)))
    assert_matches(whole((y, *gradients)), with_gradients(partial(exact, form), inputs))
    return y


def dtensor_shards_reach_the_kernels(mesh):
    for form in FORMS:
        with kernels_run() as names:
            for activations, parameters in layouts(form):
                y = assert_sharded_form(form, mesh, activations, parameters)
                is_gathered = activations != Shard(0) and ("group" in form.op or "packed" in form.op)
                assert y.placements == (Replicate() if is_gathered else activations,)
        assert_on_kernels(names, form)


def dtensor_in_other_layouts(mesh):
    for form in SAMPLE:
        assert_sharded_form(form, mesh, Partial(), Replicate())
        assert_sharded_form(form, mesh, Replicate(), Shard(0))
        assert_sharded_form(form, mesh, Shard(1 if "glu" in form.op else 2), Replicate())
        # One rank gets nothing.
        assert_sharded_form(form, mesh, Shard(0), Replicate(), shape=(1, 3, 4))
        assert_sharded_form(form, mesh, Shard(1), Shard(0), shape=(3, 1, 4))


def dtensor_second_derivatives(mesh):
    def second(function, inputs, form):
        leaves = [inputs[i] for i in form.differentiable]
        first = torch.autograd.grad(function(*inputs).sin().sum(), leaves, create_graph=True)
        return whole(torch.autograd.grad(sum(g.square().sum() for g in first), leaves))

    for form in SAMPLE:
        inputs = overflowing(form, "cpu", torch.float64, (4, 2, 2))
        for layout in layouts(form)[:2]:
            print(form, layout)
            actual = second(form, spread_inputs(form, inputs, mesh, *layout), form)
            assert_matches(actual, second(partial(exact, form), inputs, form))


def dtensor_third_derivatives(mesh):
    def third(function, x):
        y = function(x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y

    x = torch.linspace(-3, 3, 12, dtype=torch.float64, requires_grad=True)
    actual = third(tanhexp_cuda.tanhexp, spread(x, mesh, Shard(0)))
    assert_matches(actual.full_tensor(), third(lambda x: oracle.typed(x, 1, 0), x))


def dtensor_modules_keep_their_running_statistics(mesh):
    for placement in (Shard(0), Shard(1)):
        model = Layers(SAMPLE, "cpu")
        twin, model, inputs = model.exact_copy(), distribute_module(model, mesh), batch("cpu", size=5)
        y = model(*(spread(tensor, mesh, placement) for tensor in inputs))
        assert_matches(whole((y, *model.buffers())), (twin(*widened(inputs)), *twin.buffers()))


@mock.patch.object(routing, "SMALL_UNDER_COMPILE", 0)
def dtensor_under_compile(mesh):
    for form in (Form("bias_inplace", "learned"), Form("norm_residual", "per_channel")):
        for layout in layouts(form)[:2]:
            torch.compiler.reset()
            compiled = torch.compile(form.__call__, backend="aot_eager", fullgraph=True)
            assert_sharded_form(form, mesh, *layout, compiled, (4, 6, 5))
            with kernels_run() as names:
                assert_sharded_form(form, mesh, *layout, compiled, (4, 6, 5))
            assert_on_kernels(names, form)


@mock.patch.object(routing, "SMALL_UNDER_COMPILE", 0)
def dtensor_statistics_updated_before_a_compiled_backward(mesh):
    form = Form("norm_eval", "fixed")
    inputs = overflowing(form, "cpu", shape=(4, 6, 5))
    x, weight, bias, mean, var = spread_inputs(form, inputs, mesh, Shard(0), Replicate())
    y = torch.compile(form.__call__, fullgraph=True)(x, weight, bias, mean, var)
    tanhexp_cuda.batch_norm_tanhexp(x.detach() + 5, mean, var, training=True, momentum=1.0)
    gradients = torch.autograd.grad(
        y, (x, weight, bias), spread(weights_for(y.full_tensor()), mesh, Shard(0))
    )
    assert_matches(whole((y, *gradients)), with_gradients(partial(exact, form), inputs))


def assert_synchronised(form, sizes, dtype=torch.float32, compiled=False):
    """Each rank holds `sizes[rank]` samples. Their parameter gradients add up to the whole batch's."""
    print(form, sizes, dtype)
    inputs = overflowing(form, "cpu", dtype, (sum(sizes), 3, 5))
    statistics = [[torch.zeros(3), torch.ones(3)] for _ in range(2)]
    F.batch_norm(inputs[0].detach().float(), *statistics[1], training=True)

    def own(tensor):
        return tensor.split(sizes)[dist.get_rank()]

    def synchronised(*tensors):
        arguments = form.arguments(tensors)
        x = arguments.pop("x")
        options = {"training": True, "process_group": dist.group.WORLD}
        return tanhexp_cuda.batch_norm_tanhexp(x, *statistics[0], **options, **arguments)

    local = [own(t) if name in ACTIVATIONS else t for name, t in zip(form.names, inputs, strict=True)]
    function = torch.compile(synchronised, backend="aot_eager", fullgraph=True) if compiled else synchronised
    y, expected = function(*local), exact(form, *inputs)
    assert_matches(statistics[0], statistics[1])
    if len(y):
        assert_matches(y, own(expected))
    for create_graph in (False,) if compiled or dtype != torch.float32 else (False, True):
        results = []
        for output, weights in ((y, own(weights_for(expected))), (expected, weights_for(expected))):
            gradients = torch.autograd.grad(output, inputs, weights.to(output), not compiled, create_graph)
            if create_graph:
                gradients = torch.autograd.grad(gradients[0].square().sum(), inputs)
            results.append([gradient.float() for gradient in gradients])
        for gradient in results[0]:
            dist.all_reduce(gradient)
        assert_matches(*results, dtype)


def synchronised_norm(mesh):
    for form in (form for form in FORMS if form.op in ("norm", "norm_residual")):
        for sizes in ([3, 3], [1, 4], [4, 0]):
            assert_synchronised(form, sizes)
        assert_synchronised(form, [2, 3], torch.bfloat16)


def synchronised_norm_under_compile(mesh):
    """On the kernels, and on the reference that small tensors take."""
    for small in (0, 4096):
        torch.compiler.reset()
        with mock.patch.object(routing, "SMALL_UNDER_COMPILE", small):
            assert_synchronised(Form("norm_residual", "per_channel"), [2, 3], compiled=True)


def synchronised_norm_gathering_as_on_nccl(mesh):
    """gloo can gather into one tensor too, so it shows that the rows arrive in the right places."""
    torch.compiler.reset()
    with (
        mock.patch.object(dist.ProcessGroup, "_get_backend_name", lambda _: "nccl"),
        mock.patch.object(dist, "all_gather", side_effect=AssertionError("gathered into a list")),
    ):
        for compiled in (False, True):
            assert_synchronised(Form("norm", "per_channel"), [1, 4], compiled=compiled)


def synchronised_norm_sends_what_torch_does(mesh):
    """One collective each way, so that a rank that runs nn.SyncBatchNorm itself stays in step."""
    x = (torch.randn(4, 3, 5) * 3 + 1).requires_grad_()
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", side_effect=lambda *_, **__: None) as reduce,
        kernels_run() as names,
    ):
        y = tanhexp_cuda.batch_norm_tanhexp(x, None, None, training=True, process_group=dist.group.WORLD)
        y.sum().backward()
    assert_on_kernels(names, Form("norm", "fixed"))
    ((_, sent, _),), ((summed,),) = ([call.args for call in m.call_args_list] for m in (gather, reduce))
    var, mean = torch.var_mean(x, (0, 2), correction=0)
    assert_matches(sent, torch.cat((mean, (var + 1e-5).rsqrt(), torch.tensor([20]))))
    dz = oracle.closed_form(F.batch_norm(x, None, None, training=True).double(), 1, 0)[1]
    assert_matches(summed, torch.cat((dz.sum((0, 2)), (dz * (x - mean[:, None])).sum((0, 2)))))


def dtensor_in_the_usual_layouts(mesh):
    for form in SAMPLE:
        for layout in layouts(form)[:2]:
            assert_sharded_form(form, mesh, *layout)


def on_the_mesh(scenario):
    scenario(cpu_mesh())


def without_kernels(scenario):
    with mock.patch.multiple(loader, extension=None, KERNEL_DEVICES=frozenset()):
        on_the_mesh(scenario)


def slow(scenario):
    return pytest.param(scenario, marks=pytest.mark.slow)


def name_of(scenario):
    return scenario.__name__


@pytest.mark.parametrize(
    "scenario",
    [
        ddp,
        fsdp,
        fsdp_with_a_bfloat16_policy,
        fsdp_with_a_bfloat16_model,
        # First, so that the compiler is the one to meet the first DTensor.
        slow(dtensor_under_compile),
        slow(dtensor_statistics_updated_before_a_compiled_backward),
        dtensor_shards_reach_the_kernels,
        dtensor_in_other_layouts,
        dtensor_second_derivatives,
        dtensor_third_derivatives,
        dtensor_modules_keep_their_running_statistics,
        synchronised_norm,
        slow(synchronised_norm_under_compile),
        synchronised_norm_gathering_as_on_nccl,
        synchronised_norm_sends_what_torch_does,
    ],
    ids=name_of,
)
def test_two_ranks_match_one_process(two_ranks, scenario):
    two_ranks.run(on_the_mesh, scenario)


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    "scenario", [dtensor_in_the_usual_layouts, dtensor_third_derivatives, synchronised_norm], ids=name_of
)
def test_two_ranks_with_no_kernels_match_one_process(two_ranks, scenario):
    two_ranks.run(without_kernels, scenario)


@pytest.mark.not_emulated
@pytest.mark.slow
def test_importing_the_package_leaves_dtensor_unimported():
    """It would add seconds to every import."""
    code = "import sys, tanhexp_cuda; assert 'torch.distributed.tensor' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
