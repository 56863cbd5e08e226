"""The shared pair of ranks reports a failure of either rank, and goes on after it."""

import pytest
import torch
import torch.distributed as dist

pytestmark = [pytest.mark.not_emulated, pytest.mark.slow]


def add_the_ranks(fails=False):
    if dist.get_rank() == 1 and fails:
        raise ValueError("rank 1 gave up")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    assert total == 3


def test_one_ranks_error_fails_that_scenario_alone(two_ranks):
    with pytest.raises(ValueError, match="rank 1 gave up"):
        two_ranks.run(add_the_ranks, True)
    two_ranks.run(add_the_ranks)
