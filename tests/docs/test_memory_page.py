"""The example in docs/memory.md."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "memory.md"


@pytest.mark.not_emulated
def test_the_example_gives_every_parameter_a_gradient(device):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    page = {}
    exec(code, page)
    assert all(parameter.grad.isfinite().all() for parameter in page["model"].parameters())
