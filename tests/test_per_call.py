"""A module that is called several times: each call must reach its own parameters, whatever happens."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from networks import Reusing, scatter_coefficients
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from tanhexp_cuda import LazyLearnableTanhExp, replace_activations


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
        torch.jit.trace,
    ],
    ids=["export", "strict export", "fx", "jit"],
)
def test_captured_graphs(block, x, capture):
    captured = capture(nn.Sequential(block), x)
    other = torch.randn_like(x)
    assert_close(captured(other), block.expected(other))
    assert_close(block(other), block.expected(other))
