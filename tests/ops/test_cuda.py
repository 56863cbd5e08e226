"""Streams, graphs, synchronisation and sizes that only a GPU has."""

import pytest
import torch
from comparison import assert_repeated_tile_matches_oracle, assert_same_bits, run
from forms import FORMS, Form
from layouts import AWKWARD, Case

from tanhexp_cuda import batch_norm_tanhexp

each_form = pytest.mark.parametrize("form", FORMS, ids=str)
CASES = ["odd_planes", "tidy_channels_last", "every_other"]


def detached(results):
    """Drops the graph, whose nodes remember the stream that they were made on."""
    return {name: result.detach() for name, result in results.items()}


@each_form
def test_runs_on_the_current_stream(cuda, form):
    for name in CASES:
        sources, grad = AWKWARD[name].inputs(form, cuda, torch.float32)
        sources = [t.detach().clone().requires_grad_(t.requires_grad) for t in sources]
        expected = detached(run(form, sources, grad))
        tensors = [torch.zeros_like(t, requires_grad=t.requires_grad) for t in sources]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # A kernel on any other stream would start during the wait, and read zeros.
            torch.cuda._sleep(20_000_000)
            for tensor, source in zip(tensors, sources, strict=True):
                tensor.detach().copy_(source.detach())
            results = detached(run(form, tensors, grad))
        torch.cuda.synchronize()
        assert_same_bits(results, expected, name)


def capture(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


@each_form
def test_graph_replays_on_new_values(cuda, form):
    inputs = [AWKWARD[name].inputs(form, cuda, torch.bfloat16) for name in CASES]

    def step():
        return [detached(run(form, tensors, grad)) for tensors, grad in inputs]

    graph, results = capture(step)
    for _ in range(2):
        for tensors, grad in inputs:
            for tensor in (*tensors, grad):
                tensor.detach().mul_(1.25)
        graph.replay()
        assert_same_bits(results, step())


def test_each_replay_updates_the_running_statistics(cuda):
    x = torch.randn(8, 16, 7, 7, device=cuda) + 3
    ours, theirs = ([x.new_zeros(16), x.new_ones(16)] for _ in range(2))
    graph, _ = capture(lambda: batch_norm_tanhexp(x, *ours, training=True))
    graph.replay()
    graph.replay()
    for _ in range(3):  # the warm-up and two replays
        torch.nn.functional.batch_norm(x, *theirs, training=True)
    torch.testing.assert_close(ours, theirs)


@each_form
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_never_waits_for_the_device(cuda, form):
    inputs = [AWKWARD[name].inputs(form, cuda, torch.float16) for name in CASES]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [run(form, tensors, grad) for tensors, grad in inputs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result["y"].isfinite().all() for result in results)


@each_form
def test_sums_repeat_when_the_device_is_full(cuda, form):
    for shape in [(64, 64, 28, 28), (20_001, 200)]:
        tensors, grad = Case(shape).inputs(form, cuda, torch.float32)
        first = run(form, tensors, grad)
        for _ in range(4):
            again = run(form, tensors, grad)
            assert all(torch.equal(again[name], first[name]) for name in first)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_form
def test_runs_on_the_device_of_the_tensor(cuda, form):
    tensors, grad = AWKWARD["odd_planes"].inputs(form, "cuda:1", torch.float32)
    with torch.cuda.device(1):
        expected = run(form, tensors, grad)
    with torch.cuda.device(0):
        assert_same_bits(run(form, tensors, grad), expected)


def test_more_than_two_to_the_31_elements(cuda):
    """One test, so that parallel workers never hold two such sets of tensors."""
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties(cuda).total_memory < 38 * 2**30:
        pytest.skip("needs a 40 GB GPU")
    ops = ["inplace", "bias", "glu", "glu_packed", "norm_residual"]
    cases = [(Form("plain", kind), (101, 1001), 0) for kind in ("fixed", "learned")]
    cases += [(Form("glu_packed", "fixed", -1), (101, 1000), 0)]
    cases += [(Form(op, "per_channel"), (1, 1, 100_003), 2) for op in ("bias", "norm")]
    cases += [
        (form, shape, 0)
        for form in FORMS
        if form.op in ops and form.parameters == "per_channel"
        for shape in [(101, 1000), (2, 24, 3136)]
    ]
    try:
        for form, shape, dim in cases:
            tile, grad = Case(shape).inputs(form, cuda, torch.bfloat16)
            assert_repeated_tile_matches_oracle(form, tile, grad, 2**31 // grad.numel() + 9, dim)
            torch.cuda.empty_cache()
    finally:
        torch.cuda.empty_cache()
