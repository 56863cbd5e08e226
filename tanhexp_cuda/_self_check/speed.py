"""A brief timing beside the typed formula."""

from collections.abc import Iterator

import torch

from ..bench import timing
from ..bench.cases import FORMS, Case, make_tensors
from ..bench.contenders import build
from ..bench.measure import chained_run
from ..bench.timing import Job, Timing

# Large enough to show the kernels, not the cost of calling them.
SHAPES = {"cpu": (16, 16, 64, 64), "cuda": (512, 16, 64, 64)}
_SECONDS = 0.1


def timings(device: torch.device) -> Iterator[tuple[str, Timing, Timing]]:
    """Each form of the parameters, with our timing and the formula's, forward and backward."""
    timing.keep_freed_memory()
    for form in FORMS:
        case = Case("plain", form, SHAPES[device.type], "float32")
        tensors = make_tensors(case, device)
        layers = {name: build(name, case, tensors) for name in ("ours", "formula")}
        jobs = {name: Job(chained_run([layer], tensors, "both")) for name, layer in layers.items()}
        times = timing.wall_times(jobs, device, _SECONDS)
        yield form.replace("_", " "), times["ours"], times["formula"]
