"""Keeps a GPU busy with networks this small: each step is a CUDA graph, and each model has a stream."""

import gc
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_EAGER_STEPS = 3  # in which the optimizer and the libraries allocate what they keep
_APART_FROM_WEIGHTS = 2**32  # the seed itself drew the initial weights


def graphed(step: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Wraps a training step that is always called on the same stream, not the default one."""
    graph = torch.cuda.CUDAGraph()
    static_rows = torch.empty(0)
    calls = 0

    def replay(rows: Tensor) -> None:
        nonlocal static_rows, calls
        calls += 1
        if calls <= _EAGER_STEPS:
            return step(rows)
        if calls == _EAGER_STEPS + 1:
            static_rows = torch.empty_like(rows)
            # torch.cuda.graph would wait for every other stream and empty the allocator's cache.
            graph.capture_begin()
            step(static_rows)
            graph.capture_end()
        static_rows.copy_(rows)
        graph.replay()

    return replay


def side_by_side(loops: Sequence[Iterator[None]], seeds: Sequence[int]) -> Iterator[None]:
    """Advances the loops in turn, each with its own stream and random state."""
    gc.collect()  # an old graph must not be destroyed while a new one is being captured
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    original = default.graphsafe_get_state()
    lanes = [
        (loop, torch.cuda.Stream(), torch.Generator("cuda").manual_seed(seed + _APART_FROM_WEIGHTS))
        for loop, seed in zip(loops, seeds, strict=True)
    ]
    try:
        while lanes:
            for lane in list(lanes):
                loop, stream, generator = lane
                default.graphsafe_set_state(generator)
                with torch.cuda.stream(stream):
                    running = next(loop, False) is None
                if running:
                    yield
                else:
                    lanes.remove(lane)
    finally:
        default.graphsafe_set_state(original)
        torch.cuda.synchronize()
