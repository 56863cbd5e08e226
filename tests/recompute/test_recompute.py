"""What recompute_activations keeps, what it runs, and that no bit changes."""

import gc
import threading
import warnings
from contextlib import nullcontext

import pytest
import torch
from comparison import assert_matches_oracle, assert_same_bits
from forms import FORMS
from layouts import CHANNELS_LAST, ROW_MAJOR, Case, Layout
from recomputing import Calls, Network, Outputs, assert_same_training, images, step

from tanhexp_cuda import batch_norm_tanhexp, recompute_activations, tanhexp, tanhexp_glu
from tanhexp_cuda.recompute.hooks import LONGEST_CHAIN


def leaf(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


def gradients_with_and_without(loss, *leaves):
    def gradients(context):
        with context():
            return torch.autograd.grad(loss(), leaves)

    return gradients(recompute_activations), gradients(nullcontext)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [(ROW_MAJOR, torch.float32), (CHANNELS_LAST, torch.bfloat16), (Layout(step=2), torch.float64)],
    ids=["row_major", "channels_last", "strided"],
)
def test_backward_gets_the_output_that_was_not_kept(device, form, layout, dtype):
    tensors, grad = Case((4, 6, 3, 5), layout).inputs(form, device, dtype)
    weight, outputs = torch.ones_like(grad, requires_grad=True), Outputs()
    with recompute_activations():
        product = outputs(form(*tensors)) * weight
    assert outputs.alive() == 0
    (y,) = torch.autograd.grad(product, weight, torch.ones_like(product))
    assert_same_bits(y, product.detach())
    assert_matches_oracle(form, tensors, grad, {"y": y})


VIEWS = {
    "reshaped": lambda y: y.t().view(-1, 2),
    "transposed": lambda y: y.t(),
    "sliced": lambda y: y[1:, ::2],
    "expanded": lambda y: y[2].expand(3, -1),
    "chunk": lambda y: y.chunk(2, 1)[1],
    "subclass": lambda y: y.as_subclass(Tagged),
}


class Tagged(torch.Tensor):
    """A subclass that only carries metadata."""


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("inplace", [False, True])
def test_views_of_an_output_are_not_kept(device, view, inplace):
    x, outputs = leaf(device, 4, 6), Outputs()

    def loss():
        # As the output of nn.Linear can be, the input is a view of all of its base.
        total = VIEWS[view](outputs(tanhexp((x * 2).view(6, 4).t(), inplace=inplace))).sin().sum()
        alive.append(outputs.alive())
        return total

    alive = []
    assert_same_bits(*gradients_with_and_without(loss, x))
    assert alive == [0, 1]


@pytest.mark.parametrize("context", [nullcontext, recompute_activations])
def test_only_the_context_drops_outputs(device, context):
    model = Network().to(device)
    with context():
        loss = model(images(device))
    assert (model.outputs.alive() == 0) == (context is recompute_activations)
    loss.backward()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_same_gradients_and_statistics(device, training, memory_format, autocast):
    x = images(device).contiguous(memory_format=memory_format)

    def train(model, context):
        with context(), torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(x)
        loss.backward()
        return loss.detach()

    assert_same_training(Network().to(device, memory_format=memory_format).train(training), train)


def test_a_nested_view_of_an_output(device):
    x = leaf(device, 2, 3, 4)

    def loss():
        return torch.nn.functional.gelu(torch.nested.as_nested_tensor(tanhexp(x))).to_padded_tensor(0).sum()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors is in prototype")
        assert_same_bits(*gradients_with_and_without(loss, x))


def test_a_network_of_a_subclass_that_carries_metadata(device):
    x = images(device).as_subclass(Tagged)

    def train(model, context):
        with context():
            loss = model(x)
        assert type(loss) is Tagged and (model.outputs.alive() == 0) == (context is recompute_activations)
        loss.backward()

    assert_same_training(Network().to(device), train)


def test_an_activated_parameter_is_kept_since_sharding_may_free_the_parameter(device):
    weight, outputs = torch.nn.Parameter(torch.randn(5, device=device)), Outputs()
    with recompute_activations():
        y = outputs(tanhexp(weight)).sin()
    assert outputs.alive() == 1 and y.requires_grad


def test_a_parameter_whose_data_is_swapped_out_until_backward(device):
    x, weight = leaf(device, 5), torch.nn.Parameter(torch.randn(5, device=device))
    values, gathered = weight.detach().clone(), Outputs()
    with recompute_activations():
        loss = (x * gathered(weight)).sum()
    weight.data = values.new_empty(0)
    assert gathered.alive() == 0
    weight.data = values
    assert_same_bits(torch.autograd.grad(loss, x), (values,))


def test_backward_repeats_each_op_once_and_no_statistics(device):
    model = Network(blocks=LONGEST_CHAIN - 2).to(device)  # The first and last norms are links too.
    with Calls() as forward, recompute_activations():
        loss = model(images(device))
    with Calls() as backward:
        loss.backward()
    for name in ("batch_norm", "group_norm", "glu"):
        assert backward.counts[f"tanhexp_cuda::{name}"] == forward.counts[f"tanhexp_cuda::{name}"] > 0
    assert backward.counts["tanhexp_cuda::tanhexp"] == forward.counts["tanhexp_cuda::tanhexp_"] > 0
    assert not any("moments" in name for name in backward.counts)


def test_around_a_whole_training_loop(device):
    batches = [images(device) for _ in range(3)]

    def train(model, context):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        with context():
            for x in batches:
                optimizer.zero_grad()
                loss = model(x)
                assert context is nullcontext or model.outputs.alive() == 0
                loss.backward()
                optimizer.step()
                with torch.no_grad():
                    losses.append(model(x))
        return losses

    assert_same_training(Network().to(device), train)


def test_as_a_decorator_of_a_function_that_calls_itself(device):
    outputs = Outputs()

    @recompute_activations()
    def nested(x, depth):
        return x if depth == 0 else nested(outputs(tanhexp(x)), depth - 1).sin()

    x = leaf(device, 5)
    for _ in range(2):
        y = nested(x, 3)
        assert outputs.alive() == 0
        expected = tanhexp(tanhexp(tanhexp(x))).sin().sin().sin()
        assert_same_bits(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_an_error_ends_the_block(device):
    with pytest.raises(ZeroDivisionError), recompute_activations():
        raise ZeroDivisionError
    outputs = Outputs()
    y = outputs(tanhexp(leaf(device, 5))).sin()
    assert outputs.alive() == 1 and y.requires_grad


def test_backward_in_another_thread(device):
    x = images(device)

    def train(model, context):
        with context():
            thread = threading.Thread(target=model(x).backward)
        thread.start()
        thread.join()

    assert_same_training(Network().to(device), train)


def test_backward_in_inference_mode(device):
    x = images(device)

    def train(model, context):
        with context():
            loss = model(x)
        with torch.inference_mode():
            loss.backward()

    assert_same_training(Network().to(device), train)


def test_a_retained_graph_gives_the_same_again_and_holds_no_output(device):
    x = images(device)

    def train(model, context):
        with context():
            loss = model(x)
        recomputed = Outputs()

        class Watching(Calls):
            def __torch_dispatch__(self, func, *arguments):
                result = super().__torch_dispatch__(func, *arguments)
                is_forward = func.namespace == "tanhexp_cuda" and "backward" not in func.name()
                return recomputed(result) if is_forward else result

        with Watching():
            loss.backward(retain_graph=True)
        assert context is nullcontext or recomputed.alive() == 0
        partial = torch.autograd.grad(loss, model.blocks[1].second.weight, retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return partial

    assert_same_training(Network().to(device), train)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_gradient_penalty(device, backward_inside):
    x = images(device).requires_grad_()

    def train(model, context):
        with context():
            loss = model(x)
        with context() if backward_inside else nullcontext():
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            (loss + slope.square().sum()).backward()
        return slope.detach()

    assert_same_training(Network().to(device), train)


def test_second_derivatives_match_finite_differences(device):
    @recompute_activations()
    def function(x, alpha):
        y = tanhexp(x * 1, alpha, inplace=True)
        return tanhexp_glu(y.sin(), y) * y

    inputs = [leaf(device, *shape).detach().double().requires_grad_() for shape in [(2, 3), (3,)]]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_a_head_trains_after_the_trunk_has_stepped(device):
    def gradient(context):
        torch.manual_seed(0)
        x, alpha, weight = leaf(device, 4, 3), leaf(device, 3), leaf(device, 4, 3)
        with context():
            y = tanhexp(x * 2, alpha)
            early = (y * weight).sum()
            y.sum().backward()
            alpha.detach().add_(1)
            late = (y * weight).sum() + (y.detach() * weight).sum()
            return torch.autograd.grad(early + late, weight)

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


def test_an_output_that_outlives_backward_holds_no_input(device):
    inputs = Outputs()
    with recompute_activations():
        y = tanhexp(inputs(leaf(device, 5) * 2))
        y.sin().sum().backward()
        assert inputs.alive() == 0


def test_an_output_that_takes_no_gradient_is_kept_in_place_of_its_input(device):
    inputs, outputs = Outputs(), Outputs()
    with recompute_activations():
        product = outputs(tanhexp(inputs(torch.randn(5, device=device)))) * leaf(device, 5)
    assert (inputs.alive(), outputs.alive(), product.requires_grad) == (0, 1, True)


@pytest.mark.not_emulated
def test_an_output_saved_on_another_stream_is_kept(cuda):
    outputs = Outputs()
    with recompute_activations():
        y = outputs(tanhexp(leaf(cuda, 5)))
        with torch.cuda.stream(torch.cuda.Stream()):
            y = y.sin()
    assert outputs.alive() == 1


@pytest.mark.parametrize("runs_backward", [False, True])
def test_a_dropped_graph_is_freed_without_the_garbage_collector(device, runs_backward):
    model, inputs = Network().to(device), Outputs()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda _, __, output: inputs(output))
    gc.disable()
    try:
        with recompute_activations():
            loss = model(images(device)).exp()  # exp saves its own output.
            inputs(loss)
            if runs_backward:
                torch.autograd.grad(loss, model.mix.weight, retain_graph=True)
            assert inputs.alive() > 0
            del loss
            assert inputs.alive() == 0
    finally:
        gc.enable()


def test_a_thousand_residual_blocks(device):
    blocks, x, scale = 1000, leaf(device, 4, 2), leaf(device, 2)

    def loss(outputs):
        y = x
        for _ in range(blocks):
            y = outputs(batch_norm_tanhexp(y * scale, None, None, training=True, residual=y, alpha=0.5))
        return y.sum()

    outputs = Outputs()
    with recompute_activations():
        total, dropped = loss(outputs), loss(Outputs())
    del dropped
    assert outputs.alive() == (blocks - 1) // (LONGEST_CHAIN + 1)  # Nothing saves the last output.
    with Calls() as calls:
        gradient = torch.autograd.grad(total, scale)
    assert calls.counts["tanhexp_cuda::batch_norm"] <= blocks
    assert_same_bits(gradient, torch.autograd.grad(loss(Outputs()), scale))


def test_without_kernels_nothing_changes(device, without_kernels):
    x = images(device)
    assert_same_training(Network().to(device), lambda model, context: step(model, x, context))
