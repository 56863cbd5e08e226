"""Random `forward` methods against their unfused twins. `FUSE_SEEDS=20000` makes a long run."""

import os
import re

import pytest
import torch
from forwards import defined
from random_forwards import Writer
from torch.testing import assert_close
from twins import Twins, convolution_bias_fused, step

from tanhexp_cuda._layers.observing import observed

SEEDS = int(os.environ.get("FUSE_SEEDS", 150))
MODES = (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.enable_grad)


def compared_backward_passes(seed, device, modes, longest=4, prepare=lambda model: model):
    """Compares the twins in each mode, and counts the passes in which the input got a gradient."""
    torch.manual_seed(seed)
    source, x = Writer(seed, longest).source(), torch.randn(3, 4, 4, device=device, dtype=torch.float64)
    twins, count = Twins(defined(source)["Block"](), device), 0
    fused = prepare(twins.fused)
    for mode in modes:
        twins.train(seed % 4 != 0)
        with mode(), convolution_bias_fused(device, seed % 2 == 1):
            try:
                expected = step(twins.plain, x)
            except RuntimeError as error:  # The code overwrites what its own backward needs.
                assert re.search("in-?place|single memory location", str(error)), source
                break
            try:
                assert_close(step(fused, x), expected, rtol=1e-6, atol=1e-6, equal_nan=True)
            except Exception as error:
                raise AssertionError(f"seed {seed}, {mode.__name__}:\n{source}") from error
        count += expected["gradients"][0] is not None
    return count


@pytest.mark.slow
def test_random_forwards(device):
    with observed() as calls:
        passes = sum(compared_backward_passes(seed, device, MODES, 2 + seed % 3) for seed in range(SEEDS))
    assert passes >= 100
    assert {call.fused_with for call in calls} == {(), ("norm",), ("norm", "residual"), ("gate",), ("bias",)}


@pytest.mark.slow
def test_random_forwards_compiled(device, compiled_as_large):
    fused_ops = []

    def backend(graph, _):
        fused_ops.extend(node for node in graph.graph.nodes if "tanhexp_cuda" in str(node.target))
        return graph

    def compiled(model):
        torch.compiler.reset()
        return torch.compile(model, backend=backend)

    seeds = range(SEEDS // 10)
    passes = sum(compared_backward_passes(seed, device, [torch.enable_grad], 1, compiled) for seed in seeds)
    assert passes >= len(seeds) // 3 and fused_ops
