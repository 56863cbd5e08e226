"""A module that is called several times: each call must reach its own parameters, whatever happens."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from networks import Reusing, formula, scatter_coefficients
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, fuse, replace_activations


@pytest.fixture
def x(device):
    return torch.randn(2, 4, device=device, requires_grad=True)


@pytest.fixture
def block(x):
    """Its widths agree, so a call that reached the wrong parameters would raise no error."""
    model = replace_activations(Reusing().to(x.device), LazyLearnableTanhExp, example_inputs=x)
    return scatter_coefficients(model)


def assert_trains_as_typed(run, block, x):
    def value_and_gradients(function):
        block.zero_grad()
        y = function(x)
        y.sum().backward()
        return y, [parameter.grad for parameter in block.parameters()]

    for _ in range(2):
        assert_close(value_and_gradients(run), value_and_gradients(block.expected))


def test_each_call_has_its_own_keys_and_gradients(block, x):
    keys = [key for key in block.state_dict() if key.startswith("relu")]
    assert keys == [f"relu.{call}.{name}" for call in range(3) for name in ("alpha", "a")]
    assert_trains_as_typed(block, block, x)


def test_forward_called_directly(block, x):
    assert_trains_as_typed(block.forward, block, x)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_an_interrupted_forward(block, x, error):
    def interrupt():
        raise error

    with pytest.raises(error):
        block(x, interrupt)
    assert_trains_as_typed(block, block, x)


def test_threads_in_step(block, x):
    barrier = threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: block(x, barrier.wait), range(3)))
    assert_close(results, [block.expected(x)] * 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_counts_for_itself(block, x, duplicate):
    twin = scatter_coefficients(duplicate(block))
    assert_close(block(x, partial(twin, x)), block.expected(x))
    assert_trains_as_typed(twin, twin, x)


def test_hooks_added_in_another_process_leave_ours_in_place(block, x, monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", min(block._forward_pre_hooks))
    twin = pickle.loads(pickle.dumps(block))
    twin.register_forward_pre_hook(print).remove()
    twin.register_forward_hook(print).remove()
    assert_trains_as_typed(partial(checkpoint, twin, use_reentrant=False), twin, x)
    assert (len(twin._forward_pre_hooks), len(twin._forward_hooks)) == (1, 1)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_the_block(block, x, use_reentrant):
    assert_trains_as_typed(partial(checkpoint, block, use_reentrant=use_reentrant), block, x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_part_of_the_block_is_refused(block, x, use_reentrant):
    def forward(x):
        return block.relu(checkpoint(block.relu, block.relu(x), use_reentrant=use_reentrant))

    block.forward = forward
    with pytest.raises(RuntimeError, match="checkpoint the whole block"):
        block(x).sum().backward()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.middle = nn.Linear(4, 4), nn.Linear(4, 4)
        self.outer = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.relu = nn.ReLU()

    def encode(self, x):
        x = self.relu(self.inner(x))
        return self.relu(self.middle(x))

    def decode(self, z, between=lambda: None):
        for layer in self.outer:
            z = self.relu(layer(z))
            between()
        return z

    def forward(self, x, between=lambda: None):
        return self.decode(self.encode(x), between)

    def unseen(self, x):
        return self.relu(x)

    def expected(self, x, calls):
        for call in calls:
            layer = [self.inner, self.middle, *self.outer][call]
            x = formula(layer(x), self.relu[call].alpha, self.relu[call].a)
        return x


def per_call(model, x):
    return scatter_coefficients(
        replace_activations(model.to(x.device), LazyLearnableTanhExp, example_inputs=x)
    )


@pytest.mark.parametrize("prepare", [lambda m: m, fuse, lambda m: pickle.loads(pickle.dumps(m))])
def test_methods_other_than_forward(x, prepare):
    model = prepare(per_call(Autoencoder(), x))
    for _ in range(3):
        assert_close(model.decode(x), model.expected(x, [2, 3]))
    assert_close(model.encode(x), model.expected(x, [0, 1]))
    assert_close([model(x), model.forward(x)], [model.expected(x, range(4))] * 2)
    gradient = partial(torch.autograd.grad, inputs=[model.relu[2].alpha, model.relu[3].a])
    recomputed = checkpoint(model.decode, x, use_reentrant=False)
    assert_close(gradient(recomputed.sum()), gradient(model.expected(x, [2, 3]).sum()))


@pytest.mark.parametrize("method", ["__call__", "decode"])
def test_another_method_after_an_interruption(x, method):
    def interrupt():
        raise KeyboardInterrupt

    model = per_call(Autoencoder(), x)
    with pytest.raises(KeyboardInterrupt):
        getattr(model, method)(x, interrupt)
    assert_close(model.decode(x), model.expected(x, [2, 3]))


@pytest.mark.parametrize(("method", "calls"), [("encode", [0, 1]), ("decode", [2, 3])])
def test_another_method_under_compile(x, method, calls):
    model = per_call(Autoencoder(), x)
    compiled = torch.compile(getattr(model, method), backend="eager")
    assert_close([compiled(x), compiled(x)], [model.expected(x, calls)] * 2)


def test_a_model_outlives_edits_of_its_source_and_a_new_file_name(x, monkeypatch):
    model = per_call(Autoencoder(), x)
    saved, names = pickle.dumps(model), {"nn": nn}
    source = inspect.getsource(Autoencoder).replace("        for layer", "        # New.\n        for layer")
    exec(compile(source, "elsewhere.py", "exec"), names)
    monkeypatch.setattr(Autoencoder, "decode", names["Autoencoder"].decode)
    assert b".py" not in saved
    assert_close(pickle.loads(saved).decode(x), model.expected(x, [2, 3]))


def test_a_class_that_cloudpickle_stores_by_value(x):
    names = {"nn": nn, "__name__": "__main__"}
    exec(inspect.getsource(Autoencoder), names)
    model = per_call(names["Autoencoder"](), x)
    restored = pickle.loads(pytest.importorskip("cloudpickle").dumps(model))
    assert_close(restored.decode(x), Autoencoder.expected(model, x, [2, 3]))


def with_a_shared_wrapper():
    wrapper = nn.Sequential(nn.ReLU())
    return nn.Sequential(nn.Linear(4, 4), wrapper, nn.Linear(4, 4), wrapper)


@pytest.mark.parametrize("build", [Autoencoder, with_a_shared_wrapper])
def test_under_higher_which_drops_hooks(x, build):
    model = per_call(nn.Sequential(build()).eval(), x)
    functional = pytest.importorskip("higher").monkeypatch(model, copy_initial_weights=True).eval()
    for _ in range(2):
        assert_close(functional(x), model(x))


def test_a_method_leaves_nothing_in_its_frame_and_its_frame_is_let_go(x):
    def between():
        names.update(inspect.currentframe().f_back.f_locals)

    model, names = per_call(Autoencoder(), x), {}
    gc.disable()
    try:
        output = weakref.ref(model.decode(x, between))
        assert set(names) == {"self", "z", "between", "layer"}
        names.clear()
        assert output() is None
    finally:
        gc.enable()


def test_calls_that_the_example_cannot_explain_are_refused(x):
    class Siamese(Autoencoder):
        def forward(self, x):
            return self.encode(x) - self.encode(-x)

    class Around(nn.Sequential):
        """Its method has the name of the block's."""

        def forward(self, call):
            return call(x)

    model, siamese, block = per_call(Autoencoder(), x), per_call(Siamese(), x), per_call(Reusing(), x)
    for call in (model.unseen, model.relu, siamese.encode, block.relu):
        for attempt in (partial(call, x), partial(Around(model, siamese, block), call)):
            with pytest.raises(RuntimeError, match="cannot tell which call this is"):
                attempt()
    assert_close(Around(model)(model.decode), model.expected(x, [2, 3]))
    assert_close(siamese.forward(x), siamese(x))


def test_a_method_that_made_another_number_of_calls_is_refused_from_then_on(x):
    model = per_call(Autoencoder(), x)
    del model.outer[1]
    model.decode(x)
    with pytest.raises(RuntimeError, match="previous run of decode called one activation 1 times, but 2"):
        model.decode(x)


class Auxiliary(Reusing):
    def __init__(self, widths, head_width):
        super().__init__(widths)
        self.head = nn.Linear(4, head_width)

    def forward(self, x):
        return super().forward(x).sum() + (self.relu(self.head(x)).sum() if self.training else 0)


class AuxiliaryOutside(nn.Sequential):
    def forward(self, x):
        return self[0].relu(self[0].relu(self[0](x))) if self.training else self[0](x)


@pytest.mark.parametrize(
    "build",
    [partial(Auxiliary, (4, 4), 4), partial(Auxiliary, (4,), 5), lambda: AuxiliaryOutside(Reusing((4, 4)))],
)
def test_calls_that_only_training_makes_are_refused_at_conversion(build):
    model, x = build(), torch.randn(2, 4)
    message = "could not train, where it calls its activations in another way"
    with pytest.warns(UserWarning, match=message):
        per_call(build().eval(), x)
    with pytest.raises(ValueError, match=message):
        per_call(model, x)
    replace_activations(model, LearnableTanhExp)(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.filterwarnings("error:replace_activations")
def test_an_example_need_not_suit_training():
    class Detector(Reusing):
        def forward(self, x, targets=None):
            return super().forward(x) - (targets if self.training else 0)

    assert len(per_call(Detector(), torch.ones(2, 4)).relu) == 3
    per_call(Auxiliary((4,), 4), torch.ones(2, 4))(torch.ones(2, 4)).backward()


def test_a_loop_over_one_layer_shares_its_activation_as_it_does_the_weights(x):
    block = Reusing()
    block.layers = nn.ModuleList([block.layers[0]] * 3)
    block = per_call(block, x)
    assert_close(block(x, depth=1), formula(block.layers[0](x), block.relu.alpha, block.relu.a))


def test_another_number_of_calls_is_refused(block, x):
    with pytest.raises(RuntimeError, match="Reusing called one activation 2 times, but 3"):
        block(x, depth=2)
    with pytest.raises(RuntimeError, match="Reusing called one activation 6 times, but 3"):
        block(x, partial(block.relu, x))
    assert block(x, depth=0) is x
    assert_trains_as_typed(block, block, x)


@pytest.mark.parametrize("wrap", ["alone", "nested", "checkpointed"])
def test_compiles_into_one_graph_once(block, x, wrap):
    run = {
        "alone": block,
        "nested": nn.Sequential(block),
        "checkpointed": lambda x: checkpoint(block, x, use_reentrant=False),
    }[wrap]
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_as_typed(compiled, block, x)
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(compiled, x).result(), block.expected(x))


def test_forward_compiles_alone_if_no_other_method_could_be_the_caller(x):
    class Block(nn.Module):
        forward = Reusing.forward

    block = Reusing()
    block.__class__ = Block
    compiled = torch.compile(per_call(block, x).forward, fullgraph=True, backend="eager")
    assert_close([compiled(x), compiled(x)], [Reusing.expected(block, x)] * 2)


def test_graph_breaks_between_the_calls_in_threads(block, x):
    torch.compiler.reset()
    compiled = torch.compile(block, backend="eager")
    barrier, between = threading.Barrier(2, timeout=120), torch.compiler.disable(lambda: None)
    assert_trains_as_typed(lambda x: compiled(x, between), block, x)
    between = torch.compiler.disable(lambda: barrier.wait())
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(compiled, [x] * 2, [between] * 2)), [block.expected(x)] * 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        pytest.param(
            getattr(torch.jit, "trace", None),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"),
        ),
    ],
    ids=["export", "strict export", "fx", "jit"],
)
def test_captured_graphs(block, x, capture):
    captured = capture(nn.Sequential(block), x)
    other = torch.randn_like(x)
    assert_close(captured(other), block.expected(other))
    assert_close(block(other), block.expected(other))


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.relu = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()

    def decode(self, x, skip=False):
        x = self.linear(x)
        if not skip:
            x = self.relu(x)
        x = self.norm(x)
        x = self.relu(x)
        return self.relu(self.linear(x))

    def forward(self, x):
        return self.decode(x)


@pytest.mark.parametrize("prepare", [copy.deepcopy, fuse])
def test_a_direct_call_that_skips_an_activation_raises_in_that_run(prepare, x):
    model = replace_activations(Skipping().to(x.device), LazyLearnableTanhExp, example_inputs=x)
    model = prepare(scatter_coefficients(model))
    with pytest.raises(RuntimeError, match="from another line of decode"):
        model.decode(x, skip=True)
    assert_close(model.decode(x), model(x))
