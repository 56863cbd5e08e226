"""The example in docs/memory.md."""

import pytest
from manual import code_blocks


@pytest.mark.not_emulated
def test_the_example_gives_every_parameter_a_gradient(device):
    (code,) = code_blocks("memory.md")
    page = {}
    exec(code, page)
    assert all(parameter.grad.isfinite().all() for parameter in page["model"].parameters())
