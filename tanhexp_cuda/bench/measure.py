"""Check one case, then time it beside its peers.

Large first-order CUDA cases are timed on the device, by replaying a graph that rotates over several sets of
inputs, so that none is found in L2. Everything else is timed by the wall clock, on one set that
stays in cache if it fits. Small cases run as a chain of layers, which spreads the fixed cost of
starting a backward pass as a network does.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor

from .._native import loader
from .._torch_compat import without_donated_buffers
from . import timing
from .cases import Case, Tensors, make_tensors
from .check import check
from .contenders import Layer, build
from .higher_order import higher_order_run
from .results import Row
from .timing import Job, Timing

_CHAIN_LENGTH = 10
_MAX_SETS = 16


def measure(
    case: Case,
    device: torch.device,
    peers: Sequence[str],
    phases: Sequence[str],
    seconds: float,
    profile: bool,
) -> list[Row]:
    """One row for each contender and phase. Raises WrongResult before timing a wrong result.

    A peer that fails gets a row with a note in place of its time.
    With `profile`, each of our kernels gets a row too, as the contender of its own name.
    """
    contenders = _contenders(case, device, peers)
    replayed = device.type == "cuda" and case.first_order and not case.small
    chained = case.small and case.first_order and not case.compiled and case.op != "packed_gate"

    @functools.cache
    def input_sets(variant: Case) -> list[Tensors]:
        count = _rotation(variant) if replayed else _CHAIN_LENGTH if chained else 1
        return [make_tensors(variant, device) for _ in range(count)]

    def job(name: str, phase: str, set_count: int | None = None) -> Job:
        variant = contenders[name]
        sets = input_sets(variant)[:set_count]
        if name == "floor":
            return Job(_floor(case.passes(phase), sets), len(sets))
        builder = "ours" if name in ("one_thread", "tenth") else name
        threads = 1 if name == "one_thread" else None
        if not case.first_order:
            return Job(higher_order_run(builder, variant, sets[0]), threads=threads)
        layers = [build(builder, variant, tensors) for tensors in sets]
        length = len(sets) if chained else 1
        runs = [
            chained_run(layers[start : start + length], sets[start], phase)
            for start in range(0, len(sets), length)
        ]
        return Job(_in_turn(runs), len(sets), threads)

    def timed_rows(phase: str) -> Iterator[Row]:
        jobs: dict[str, Job] = {}
        times: dict[str, Timing] = {}
        peaks: dict[str, int] = {}
        for name in list(contenders):
            try:
                once = job(name, phase, set_count=1).run
                once()  # compiles
                peaks[name] = timing.peak_bytes(once, device)
                if replayed:
                    times[name] = Timing(timing.replay_seconds(job(name, phase), seconds))
                else:
                    jobs[name] = job(name, phase)
            except Exception as error:
                if name == "ours":
                    raise
                del contenders[name]
                yield {"contender": name, "note": timing.failure_note(error)}
        for name, time in (times or timing.wall_times(jobs, device, seconds)).items():
            moved = sum(case.passes(phase)) * contenders[name].nbytes
            yield {
                "contender": name,
                "clock": "device" if replayed else "wall",
                "microseconds": round(time.seconds * 1e6, 3),
                "gb_per_s": round(moved / time.seconds / 1e9, 3) if case.first_order else None,
                "peak_bytes": peaks[name],
                "noisy": time.noisy,
            }
        if profile and (phase != "both" or len(phases) == 1):
            for name, kernel_time in timing.kernel_seconds(job("ours", phase), device).items():
                yield {"contender": name, "clock": "profiler", "microseconds": round(kernel_time * 1e6, 3)}

    phases = ["inference"] if case.inference else phases if case.first_order else ["both"]
    with _session(case, device, peers):
        check(case, input_sets(case)[0])
        return [{"phase": phase} | row for phase in phases for row in timed_rows(phase)]


def compile_case(case: Case, device: torch.device, peers: Sequence[str]) -> None:
    """Run the case's compiled contenders once, which leaves them in torch.compile's disk cache."""
    with _session(case, device, peers):
        for name in _contenders(case, device, peers):
            if name == "compiled" or (name == "ours" and case.compiled):
                tensors = make_tensors(case, device)
                phase = "inference" if case.inference else "both"
                chained_run([build(name, case, tensors)], tensors, phase)()


@contextmanager
def _session(case: Case, device: torch.device, peers: Sequence[str]) -> Iterator[None]:
    torch.manual_seed(0)
    if case.compiled or "compiled" in peers:
        torch.compiler.reset()  # all cases share a few code objects, and so one recompile limit
    without_kernels = mock.patch.multiple(loader, extension=None, KERNEL_DEVICES=frozenset())
    # Timing backward alone repeats it on one graph, which donated buffers forbid.
    with (
        without_donated_buffers(),
        torch.set_grad_enabled(not case.inference),
        timing.capturable(device),
        without_kernels if case.use == "no_kernels" else nullcontext(),
    ):
        yield


def _contenders(case: Case, device: torch.device, peers: Sequence[str]) -> dict[str, Case]:
    """The contenders that apply, and the case that each one runs."""
    if case.use != "first":  # torch.compile has no double backward, and the floor counts first-order passes
        peers = [peer for peer in peers if peer in ("formula", "one_thread", "tenth")]
    if case.compiled:  # compiled code is compared with compiled code
        peers = ["compiled", *({"floor"} & set(peers))]
    contenders = dict.fromkeys(["ours", *peers], case)
    if "floor" in contenders:
        contenders["floor"] = Case("plain", "fixed", case.shape, case.dtype)
    if device.type == "cuda" or torch.get_num_threads() == 1:
        contenders.pop("one_thread", None)
    if contenders.pop("tenth", None):
        shape = list(case.shape)
        # A tenth of a GroupNorm's channels may not divide into its groups.
        dims = [dim for dim in range(len(shape)) if not (case.grouped and dim == case.channel_dim)]
        longest = max(dims, key=shape.__getitem__)
        if shape[longest] >= 100 and not case.small:  # so that rounding down changes little
            shape[longest] //= 10
            contenders["tenth"] = replace(case, shape=tuple(shape))
    return contenders


def _rotation(case: Case) -> int:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(_MAX_SETS, math.ceil(4 * l2_bytes / case.nbytes))


def chained_run(layers: Sequence[Layer], tensors: Tensors, phase: str) -> Callable[[], object]:
    """A function that runs one phase of the layers, each feeding the next."""
    x, grad = tensors["x"], tensors["grad"]
    leaves = [x, *(leaf for layer in layers for leaf in layer.leaves.values())]

    def forward() -> Tensor:
        y = x
        for layer in layers:
            y = layer.call(y)
        return y

    if phase == "both":
        return lambda: torch.autograd.grad(forward(), leaves, grad)
    if phase == "backward":
        output = forward()
        return lambda: torch.autograd.grad(output, leaves, grad, retain_graph=True)
    return forward


def _floor(passes: Sequence[int], sets: Sequence[Tensors]) -> Callable[[], object]:
    """That many passes over dense tensors, as clones (two passes each) and adds (three)."""
    runs: list[Callable[[], object]] = []
    for tensors in sets:
        x, grad = tensors["x"].detach(), tensors["grad"]
        for count in passes:
            adds = count % 2
            runs += [x.clone] * ((count - 3 * adds) // 2) + [functools.partial(x.add, grad)] * adds
    return _in_turn(runs)


def _in_turn(runs: Sequence[Callable[[], object]]) -> Callable[[], None]:
    def run_all() -> None:
        for run in runs:
            run()

    return run_all
