"""A fused model under the compiler, checkpointing and PyTorch's other features."""

import copy
import operator
from functools import partial
from unittest import mock

import pytest
import torch
from forwards import FUSABLE, NORM, RESIDUAL, Block, block
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torchvision.models.resnet import BasicBlock
from twins import Twins, convolution_bias_fused, fused_op_calls, fused_with, step

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, fuse, replace_activations, unfuse


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 4, device=device, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Wrapped(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x)


CALLS = {
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": partial(checkpoint, use_reentrant=True),
    "saved-tensor hooks": offloaded,
}


def residual_network(activation):
    shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    model = nn.Sequential(nn.Unflatten(2, (2, 2)), BasicBlock(4, 4, downsample=shortcut), BasicBlock(4, 4))
    return replace_activations(model, activation, example_inputs=torch.ones(2, 4, 4))


@pytest.mark.parametrize("activation", [TanhExp, LazyLearnableTanhExp])
@pytest.mark.parametrize("call", CALLS)
def test_fuses_where_saved_tensors_are_hooked(device, x, call, activation):
    twins = Twins(Wrapped(residual_network(activation), CALLS[call]), device)
    twins.check(x, steps=2)
    assert len(fused_with(twins.fused, x.requires_grad_())) == 4


@pytest.mark.parametrize("activation", [TanhExp, LazyLearnableTanhExp])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole_to_the_fused_op(device, x, activation, dynamic, compiled_as_large):
    twins = Twins(residual_network(activation), device)
    twins.fused = torch.compile(twins.fused, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    twins.check(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert fused_op_calls(twins.fused, x) == 4


def test_selective_checkpointing_may_keep_a_convolutions_output(device, x):
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    inner = block("return self.act(self.norm(h)) + self.act_(self.other(x))", track_running_stats=False)
    twins = Twins(Wrapped(inner, partial(checkpoint, use_reentrant=False, context_fn=keep)), device)
    twins.plain.model.act_.inplace = False  # Overwriting a kept output is refused.
    with convolution_bias_fused(device):
        twins.check(x)


def test_compiles_a_checkpoint(device, x, compiled_as_large):
    twins = Twins(Wrapped(Block(track_running_stats=False), CALLS["checkpoint"]), device)
    twins.fused.compile(backend="aot_eager", fullgraph=True)
    twins.check(x)
    assert fused_op_calls(twins.fused, x) >= 1


@pytest.mark.slow
def test_compiles_every_fusable_body(device, x, compiled_as_large):
    for number, body in enumerate(FUSABLE):
        twins = Twins(block(body), device)
        twins.fused.compile(backend="eager", fullgraph=True)
        with convolution_bias_fused(device, number % 2 == 0):
            twins.check(x)


def test_the_methods_of_tensors_and_of_other_objects_compile_and_export(device, x):
    body = """
y = self.act(self.norm(h))
kept, mean, options = [], y.mean, {"dims": (1, 2)}
kept.append(y.mean((1, 2)))
kept.extend([y.to(x.dtype), y.view(x.shape), mean(options.get("dims")), y.split(len(kept))[0]])
function = torch.sin
return kept, function(y), self.norm.weight.type_as(y)
"""
    twins = Twins(block(body).eval(), device)
    for model in (
        torch.compile(twins.fused, backend="eager", fullgraph=True),
        torch.export.export(twins.fused, (x,), strict=True).module(),
    ):
        assert_close(model(x), twins.plain(x))


def test_compiled_code_notices_a_patched_norm(device, x):
    twins = Twins(Block(), device)
    twins.fused.compile(backend="eager", fullgraph=True)
    twins.check(x)
    with mock.patch.object(nn.BatchNorm1d, "forward", lambda self, x: -x):
        twins.check(x)


def test_a_compiled_block_may_overwrite_its_residual(device, x, compiled_as_large):
    inner = block("x += self.act(self.norm(self.other(x * 2)) + x)\nreturn x")
    twins = Twins(Wrapped(inner, lambda model, x: model(x * 1)), device)
    twins.fused.model.compile(backend="aot_eager", fullgraph=True)
    twins.check(x)


@pytest.mark.slow
@pytest.mark.parametrize("fuses_bias", [False, True])
def test_graph_breaks_cost_no_more_compilations_than_unfused(device, x, fuses_bias):
    def graphs(model):
        compiled = []
        torch.compiler.reset()
        results = step(torch.compile(model, backend=lambda graph, _: compiled.append(graph) or graph), x)
        return results, sum(node.target is torch.conv1d for graph in compiled for node in graph.graph.nodes)

    body = "y = self.act(self.norm(h))\ntorch._dynamo.graph_break()\nreturn self.other(y)"
    twins = Twins(nn.Sequential(*(block(body) for _ in range(10)), TanhExp()), device)
    with (
        torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
        convolution_bias_fused(device, fuses_bias),
    ):
        (results, convolutions), (expected, _) = graphs(twins.fused), graphs(twins.plain)
    assert_close(results, expected)
    assert convolutions == 20


def test_a_layer_that_was_compiled_on_its_own_is_called(device, x):
    twins = Twins(Block(), device)
    compiled = []
    twins.fused.act.compile(backend=lambda graph, _: compiled.append(graph) or graph)
    assert twins.fused_with(x) == [] and compiled


def ensemble(model, x):
    weights = {"conv.weight": torch.stack([model.conv.weight, -model.conv.weight])}
    return torch.func.vmap(lambda weights: torch.func.functional_call(model, weights, x))(weights)


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "feature",
    [
        pytest.param(forward_mode, id="forward mode"),
        pytest.param(lambda model, x: torch.func.grad(lambda x: model(x).sum())(x), id="grad"),
        pytest.param(lambda model, x: torch.func.vmap(model)(torch.stack([x, -x])), id="vmap"),
        pytest.param(ensemble, id="ensemble"),
        pytest.param(lambda model, x: copy.deepcopy(model).to("meta")(x.to("meta")).shape, id="meta"),
    ],
)
def test_pytorch_features(device, x, feature):
    twins = Twins(Block().eval(), device)
    assert_close(feature(twins.fused, x), feature(twins.plain, x))


@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda model, x: torch.fx.symbolic_trace(model), id="fx"),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), id="export"),
        pytest.param(lambda model, x: torch.export.export(model, (x,), strict=True).module(), id="strict"),
    ],
)
def test_tracers_record_the_unfused_model(device, x, trace):
    twins = Twins(nn.Sequential(Block(), nn.BatchNorm1d(4), LearnableTanhExp(4)).eval(), device)
    fused, plain = trace(twins.fused, x), trace(twins.plain, x)
    assert [str(node.target) for node in fused.graph.nodes] == [
        str(node.target) for node in plain.graph.nodes
    ]
    assert_close(fused(-x), twins.plain(-x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript(device, x):
    twins = Twins(Block().eval(), device)
    assert_close(torch.jit.trace(twins.fused, x)(-x), twins.plain(-x))
    for model in (twins.plain, twins.fused):
        model.conv = torch.jit.trace(model.conv, x)
    fuse(twins.fused)
    for _ in range(2):
        assert twins.fused_with(x) == [RESIDUAL]


def test_a_graph_module_is_fused_and_can_be_edited(device, x):
    model = Block()
    model.act = nn.ReLU()
    twins = Twins(replace_activations(torch.fx.symbolic_trace(model)), device)
    assert twins.fused_with(x) == [RESIDUAL]
    for model in (twins.plain, twins.fused):
        (add,) = model.graph.find_nodes(op="call_function", target=operator.add)
        add.replace_all_uses_with(add.args[0])
        model.graph.erase_node(add)
        model.recompile()
    assert twins.fused_with(x) == [NORM]
    for change in (copy.deepcopy, unfuse):
        assert_close(change(twins.fused)(x), twins.plain(x))
