"""`compare`, and its result. The timing core is imported only when it is used, to keep `import` quick."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._model.undoing import ExampleInputs, check_example, state_restored
from ..modules import check_model


class Comparison:
    """Prints as a table. `rows` has a dict for each of the table's lines."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def __repr__(self) -> str:
        from . import table

        return table.comparison(self.rows)


def compare(
    model: nn.Module,
    example_inputs: ExampleInputs,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    convert: Callable[[nn.Module], object] | None = None,
    tasks: str | Iterable[str] = ("training", "inference"),
    compiled: bool = False,
    autocast: torch.dtype | None = None,
    seconds: float = 1.0,
) -> Comparison:
    """Step time and peak memory of `model`: as it is, with the formula, converted, fused and recomputing.

    It runs copies, so the model, the inputs and the random state stay as they were. A variant that fails or
    runs out of memory becomes a row that says so. The result prints as a table.

    Args:
        example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments, at the real batch size.
        loss: takes the model's output, and returns what to call backward on. By default that is the output's
            `loss` if it has one, and otherwise the sum of its tensors' means.
        convert: converts a copy of the model. By default `replace_activations`, unless the model already
            has TanhExp modules.
        tasks: "training" is forward, loss and backward, with no optimizer. "inference" is forward in eval
            mode under `no_grad`.
        compiled: also time each variant under `torch.compile`. This calls `torch.compiler.reset()`.
        autocast: the dtype for `torch.autocast` around forward and the loss.
        seconds: how long to time each row, which takes nine steps at the least.
    """
    from .results import environment
    from .steps import TASKS, measure_steps
    from .variants import ORIGINAL, Variants, checked_loss

    check_model(model)
    if type(model).__name__ == "OptimizedModule":  # Its rows would be called eager.
        raise TypeError("pass the model as it was before torch.compile, and compiled=True")
    if example_inputs is None:
        raise TypeError("compare needs example_inputs: a tensor, a tuple of arguments or a dict of them")
    check_example(example_inputs)
    chosen = list(tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
    if not chosen or any(task not in TASKS for task in chosen):
        raise ValueError(f"tasks must be 'training', 'inference' or both, got {tasks!r}")
    for name, function in (("loss", loss), ("convert", convert)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function of one argument, got {type(function).__name__}")
    if not isinstance(compiled, bool):
        raise TypeError(f"compiled must be a bool, got {compiled!r}")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast must be None, torch.bfloat16 or torch.float16, got {autocast!r}")
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ValueError(f"seconds must be a number of 0 or more, got {seconds!r}")
    device = _device_of(model)

    rows: list[dict[str, Any]] = []
    machine = environment("compare", device)
    with state_restored(model), torch.inference_mode(False):
        variants = Variants(model, example_inputs, convert)
        for mode, task in itertools.product(["eager", *["compiled"] * compiled], dict.fromkeys(chosen)):
            training, compiling = task == "training", mode == "compiled"
            make = partial(
                variants.step,
                loss=partial(checked_loss, loss) if training else None,
                compile=partial(torch.compile, dynamic=False) if compiling else None,
                autocast=partial(torch.autocast, device.type, autocast) if autocast else nullcontext,
            )
            makers = {name: partial(make, name) for name in variants.names(training, compiling)}
            # If the model cannot take its first step, the arguments are at fault, and a traceback helps most.
            must_run = None if rows else ORIGINAL
            with _room_to_compile(len(makers)) if compiling else nullcontext():
                measured = measure_steps(makers, device, seconds, f"{task}, {mode}", must_run)
            rows += [
                machine | {"task": task, "mode": mode, "variant": name} | measured[name] for name in makers
            ]
    return Comparison(rows)


def _device_of(model: nn.Module) -> torch.device:
    devices = {weight.device for weight in model.parameters()} or {
        buffer.device for buffer in model.buffers()
    }
    if len(devices) != 1 or (device := next(iter(devices))).type not in ("cpu", "cuda"):
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise ValueError(f"compare needs a model with weights on the CPU or on one GPU, found {found}")
    return device


@contextmanager
def _room_to_compile(variants: int) -> Iterator[None]:
    """Variants share their code, and so its limit of compilations, past which it silently runs eagerly."""
    config: Any = torch.compiler.config
    torch.compiler.reset()
    try:
        with config.patch(
            recompile_limit=variants * config.recompile_limit,
            accumulated_recompile_limit=variants * config.accumulated_recompile_limit,
        ):
            yield
    finally:
        torch.compiler.reset()
