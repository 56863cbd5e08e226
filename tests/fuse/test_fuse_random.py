"""Random `forward` methods against their unfused twins. `FUSE_SEEDS=20000` makes a long run."""

import os
import re

import torch
from forwards import defined
from random_forwards import Writer
from torch.testing import assert_close
from twins import Twins, step

from tanhexp_cuda._layers.observing import observed
from tanhexp_cuda.fuse import chain

SEEDS = int(os.environ.get("FUSE_SEEDS", 100))


def outcome(model, x, mode):
    with mode():
        return step(model, x)


def test_random_forwards(device, monkeypatch):
    compared, fusions = 0, set()
    for seed in range(SEEDS):
        monkeypatch.setattr(chain, "_SEPARATE_BIAS_DEVICES", {device} if seed % 2 else set())
        torch.manual_seed(seed)
        source, x = Writer(seed).source(), torch.randn(3, 4, 4, device=device, dtype=torch.float64)
        twins = Twins(defined(source)["Block"](), device)
        for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.enable_grad):
            twins.train(seed % 4 != 0)
            try:
                expected = outcome(twins.plain, x, mode)
            except RuntimeError as error:  # The code overwrites what its own backward needs.
                assert re.search("in-?place|single memory location", str(error)), source
                break
            try:
                with observed() as calls:
                    assert_close(
                        outcome(twins.fused, x, mode), expected, rtol=1e-6, atol=1e-6, equal_nan=True
                    )
            except Exception as error:
                raise AssertionError(f"seed {seed}, {mode.__name__}:\n{source}") from error
            compared += mode is torch.enable_grad
            fusions.update(call.fused_with for call in calls)
    assert compared > SEEDS / 4
    assert fusions == {(), ("norm",), ("norm", "residual"), ("gate",), ("bias",)}
