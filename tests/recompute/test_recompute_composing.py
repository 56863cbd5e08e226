"""recompute_activations with other users of saved-tensor hooks, with torch.compile and with torch.func."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from comparison import assert_same_bits
from recomputing import Network, Outputs, assert_same_training, images, step
from torch.autograd.graph import allow_mutation_on_saved_tensors, save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tanhexp_cuda import batch_norm_tanhexp, recompute_activations, tanhexp

CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non_reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
    ),
}


def nested(outer, inner):
    @contextmanager
    def both():
        with outer(), inner():
            yield

    return both


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("where", ["outside", "inside", "both", "around_backward"])
def test_checkpointed_blocks(device, kind, where):
    x = images(device)

    def train(model, context):
        def run(block, hidden):
            with context() if where in ("inside", "both") else nullcontext():
                return block(block(hidden))

        model.run_block = partial(CHECKPOINTS[kind], run)
        if where != "around_backward":
            return step(model, x, nullcontext if where == "inside" else context)
        with context():
            return step(model, x)

    assert_same_training(Network().to(device), train)


def test_a_checkpoint_keeps_no_output_as_its_input(device):
    model = Network(blocks=1).to(device)
    model.run_block = lambda block, x: checkpoint(block, x, use_reentrant=False) * 2
    with recompute_activations():
        loss = model(images(device))
    assert model.outputs.alive() == 0 and loss.requires_grad


def test_retained_graph_inside_a_checkpoint(device):
    x = images(device)

    def train(model, context):
        def run():
            with context():
                return model(x)

        loss = checkpoint(run, use_reentrant=False)
        first = torch.autograd.grad(loss, model.blocks[1].first.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        return first

    assert_same_training(Network().to(device), train)


@pytest.mark.parametrize("hooks", [save_on_cpu, allow_mutation_on_saved_tensors])
@pytest.mark.parametrize("ours", ["outside", "inside"])
def test_with_other_hooks(device, hooks, ours):
    x = images(device)

    def train(model, context):
        with nested(context, hooks)() if ours == "outside" else nested(hooks, context)():
            return step(model, x)

    assert_same_training(Network().to(device), train)


def test_outer_hooks_get_all_that_is_kept_once_and_no_output(device):
    def moved_bytes(context):
        model, originals, copies, unpacked = Network().to(device), Outputs(), [], []

        def pack(tensor):
            if tensor.dim() == 4 and not isinstance(tensor, torch.nn.Parameter):
                originals(tensor)
            copies.append(tensor.clone())
            return len(copies) - 1

        with saved_tensors_hooks(pack, lambda index: unpacked.append(index) or copies[index]), context():
            loss = model(images(device))
        assert originals.alive() == 0
        loss.backward()
        assert sorted(unpacked) == list(range(len(copies)))
        return sum(copy.nbytes for copy in copies)

    assert moved_bytes(recompute_activations) < 0.7 * moved_bytes(nullcontext)


def test_outer_hooks_that_change_the_layout(device):
    x = images(device).contiguous(memory_format=torch.channels_last).requires_grad_()

    def gradient(context):
        with saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t), context():
            return torch.autograd.grad(tanhexp(x)[1:, 2].square().sum(), x)

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


def test_saved_tensors_of_other_kinds(device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    sparse, offsets = torch.eye(4, device=device).to_sparse(), torch.tensor([0, 1, 4], device=device)

    def gradient(context):
        with context():
            y = tanhexp(torch.sparse.mm(sparse, tanhexp(x)))
            jagged = tanhexp(torch.nested.nested_tensor_from_jagged(y, offsets)).sin()
            return torch.autograd.grad(jagged.values()[offsets[:2]].sum(), x)

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


@pytest.fixture
def graphs():
    """A backend for torch.compile, and the graphs that it was given."""
    torch.compiler.reset()
    seen = []
    return seen, lambda graph, inputs: seen.append(graph) or graph.forward


def test_inside_a_compiled_function_it_does_nothing(device, graphs):
    (seen, backend), x = graphs, torch.randn(5, device=device, requires_grad=True)

    def plain(x):
        return tanhexp(x).sin().sum()

    def with_block(x):
        with recompute_activations():
            return plain(x)

    expected = torch.autograd.grad(torch.compile(plain, backend=backend)(x), x)
    for function in (with_block, recompute_activations()(plain)):
        loss = torch.compile(function, backend=backend, fullgraph=True)(x)
        assert_same_bits(torch.autograd.grad(loss, x), expected)
    assert len({len(graph.graph.nodes) for graph in seen}) == 1


def test_around_compiled_code_with_graph_breaks(device, graphs):
    (seen, backend), x = graphs, torch.randn(5, device=device, requires_grad=True)
    eager = torch.compiler.disable(tanhexp)

    class Squaring(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            torch._dynamo.graph_break()
            ctx.save_for_backward(y)
            return y * y

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad

    def function(x):
        with recompute_activations():
            y = Squaring.apply(eager(x.cos()))
        return torch.autograd.grad(eager(y).sin().sum(), x)

    with recompute_activations():
        actual = torch.compile(function, backend=backend)(x)
    assert_same_bits(actual, function(x))
    assert not any("detach" in graph.code or "as_strided" in graph.code for graph in seen)


@pytest.mark.slow
def test_around_a_model_with_compiled_blocks(device, compiled_as_large):
    x = images(device)

    def train(model, context):
        model.blocks[0].compile(backend="aot_eager", fullgraph=True)
        return step(model, x, context)

    assert_same_training(Network().to(device), train)


@pytest.mark.slow
def test_compiled_autograd(device):
    x = torch.randn(5, device=device, requires_grad=True)
    with recompute_activations():
        loss = sine_of_tanhexp(x)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_same_bits((x.grad,), torch.autograd.grad(sine_of_tanhexp(x), x))


def sine_of_tanhexp(x):
    return tanhexp(x).sin().sum()


def test_inside_torch_func_it_does_nothing(device):
    x = torch.randn(3, 4, device=device)
    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.vmap):
        actual = transform(recompute_activations()(sine_of_tanhexp))(x)
        assert_same_bits(actual, transform(sine_of_tanhexp)(x))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacfwd])
def test_around_vmap_and_forward_mode(device, transform):
    x = torch.randn(3, 4, device=device, requires_grad=True)

    def gradient(context):
        with context():
            return torch.autograd.grad(transform(sine_of_tanhexp)(x).square().sum(), x)

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


def test_around_torch_func_grad_it_raises(device):
    with recompute_activations(), pytest.raises(RuntimeError, match=r"torch\.func.*saved tensor hooks"):
        torch.func.grad(sine_of_tanhexp)(torch.randn(3, device=device))


def test_around_an_ensemble_of_torchs_batch_norms(device):
    x, weights = (torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2))

    def member(weight):
        residual = torch.nn.functional.batch_norm(x, None, None, weight, training=True)
        return batch_norm_tanhexp(x, None, None, training=True, residual=residual).sin()

    def gradients(context):
        with context():
            return torch.autograd.grad(torch.func.vmap(member)(weights).sum(), (x, weights))

    assert_same_bits(gradients(recompute_activations), gradients(nullcontext))
