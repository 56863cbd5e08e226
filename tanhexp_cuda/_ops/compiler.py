"""What torch.compile must know of an op besides its schema and its fake kernel."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .._torch_compat import add_to_compile_cache_keys, lower_in_one_layout

# The kernels take any strides, and the fake kernels say which strides the results then have. Without
# `flexible_layout`, Inductor would copy each input back to the input's layout in eager mode.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)


def announcing(name: str, fake: Callable[..., Any], full_size: Sequence[int]) -> Callable[..., Any]:
    """The op's fake kernel, which first prepares the compiler for the op.

    The compiler cannot be prepared on import: it takes seconds to load, and its settings are per thread.
    But the compiler always runs the fake kernel before it looks a graph up in its caches, or lowers the op.

    Args:
        full_size: The positions of x, and then of the other full-size tensors, in the op's arguments.
    """

    def run(*flat: Any) -> Any:
        # The caches on disk know an op by its name alone, and not by its tags, strides or backward.
        add_to_compile_cache_keys("tanhexp_cuda", _digest_of_definitions())
        lower_in_one_layout(getattr(torch.ops.tanhexp_cuda, name).default, full_size)
        return fake(*flat)

    return run


@cache
def _digest_of_definitions() -> str:
    """Changes with the version, which `__init__.py` holds, and with any Python source that defines an op."""
    folder = Path(__file__).parent
    paths = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
