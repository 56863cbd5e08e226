"""Time and memory of one step of whole models, side by side."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._torch_compat import tree_leaves
from . import timing
from .results import Row

TASKS = ("training", "inference")
STEP_COLUMNS = ("milliseconds", "resident_bytes", "held_bytes", "peak_bytes", "first_loss", "noisy", "note")


@dataclass
class Step:
    """Forward, the loss, backward and the optimizer if there is one. With no loss, forward under no_grad."""

    model: nn.Module
    arguments: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]
    loss: Callable[[Any], Tensor] | None
    compile: Callable[[nn.Module], Callable[..., Any]] | None = None
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    around_forward: Callable[[], AbstractContextManager[object]] = nullcontext
    optimizer: torch.optim.Optimizer | None = None

    def start(self) -> float | None:
        """Takes the first step, which compiles and fills the optimizer's state. Returns its loss."""
        self._call = self.compile(self.model) if self.compile else self.model
        result = self.forward()
        # Backward also reaches tensors that are not the model's, such as a loss's own parameters.
        leaves = {*self.model.parameters(), *_leaves_of(result)} if self.loss else ()
        self._earlier_gradients = [(leaf, leaf.grad) for leaf in leaves]
        self.finish(result)
        return result.item() if self.loss else None

    def forward(self) -> Any:
        args, kwargs = self.arguments()
        with torch.set_grad_enabled(self.loss is not None), self.autocast(), self.around_forward():
            output = self._call(*args, **kwargs)
            return self.loss(output) if self.loss else output

    def finish(self, loss: Tensor) -> None:
        """The rest of a training step. It leaves every `.grad` as it was."""
        if not self.loss:
            return
        for leaf, gradient in self._earlier_gradients:
            if gradient is not None:
                leaf.grad = None
        try:
            loss.backward()
            if self.optimizer:
                self.optimizer.step()
        finally:
            for leaf, gradient in self._earlier_gradients:
                leaf.grad = gradient

    def run(self) -> None:
        self.finish(self.forward())

    def resident_bytes(self) -> int:
        """What stays in memory between steps."""
        state = tree_leaves(list(self.optimizer.state.values())) if self.optimizer else []
        tensors = [*self.model.parameters(), *self.model.buffers(), *state]
        return sum(tensor.nbytes for tensor in tensors if _is_dense(tensor))


def measure_steps(
    makers: Mapping[str, Callable[[], Step]],
    device: torch.device,
    seconds: float,
    title: str,
    must_run: str | None = None,
) -> dict[str, Row]:
    """The `STEP_COLUMNS` of each variant. `held_bytes` and `peak_bytes` include `resident_bytes`.

    A variant that fails has only a note. The variant `must_run` raises instead, unless it ran out of memory.
    """
    steps: dict[str, Step] = {}
    rows: dict[str, Row] = {name: {} for name in makers}

    def attempt(name: str, work: Callable[[str], object]) -> None:
        if "note" in rows[name]:
            return
        try:
            work(name)
        except Exception as error:
            note = timing.failure_note(error)
            if name == must_run and note != timing.OUT_OF_MEMORY:
                raise
            rows[name] = {"note": note}
            steps.pop(name, None)

    def start(name: str) -> None:
        steps[name] = makers[name]()
        loss = steps[name].start()
        rows[name]["first_loss"] = loss and round(loss, 4)

    def run(name: str) -> None:
        steps[name].run()

    def finish(name: str) -> None:
        step = steps[name]
        resident, used = step.resident_bytes(), timing.memory_use(step.forward, step.finish, device)
        rows[name] |= {
            "milliseconds": round(times[name].seconds * 1e3, 4),
            "resident_bytes": resident,
            "held_bytes": resident + used.held,
            "peak_bytes": resident + used.peak,
            "noisy": times[name].noisy,
        }

    with tqdm(desc=title, total=2 * len(makers) + 1, leave=False, disable=None) as progress:
        for name in makers:
            attempt(name, start)
            progress.update()
        jobs = {name: timing.Job(partial(attempt, name, run)) for name in steps}
        # Long turns let the host queue one step while the device runs the last, as in real training.
        times = timing.wall_times(jobs, device, seconds, turn_seconds=0.1 if device.type == "cuda" else 0.02)
        progress.update()
        for name in makers:
            attempt(name, finish)
            progress.update()
    return {name: dict.fromkeys(STEP_COLUMNS) | row for name, row in rows.items()}


def _is_dense(value: object) -> bool:
    """A lazy module that never ran has no size, and a sparse tensor has no `nbytes`."""
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.layout == torch.strided


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward from `loss` adds to."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if node.name() == "torch::autograd::AccumulateGrad":
                yield node.variable
