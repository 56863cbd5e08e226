"""Clocks and memory meters. They know nothing of what they measure."""

import collections
import ctypes
import functools
import itertools
import math
import os
import platform
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch

Kept = TypeVar("Kept")

NOISE_WARNING = "too noisy to mean anything. Run again when the machine is idle."
OUT_OF_MEMORY = "out of memory"

_MIN_ROUNDS = 5
_MAX_SPREAD = 0.25  # between the quartiles of a job's times, over their median
_MIN_RUNNING_SHARE = 0.75  # of the wall time, in which the timing thread had a core
_CACHE_MATTERS_BELOW = 0.1  # seconds for each run
_MARK = "tanhexp_cuda::held"
_LONGEST_NOTE = 200
_MAX_REPLAYS = 15
_PROFILED_RUNS = 5
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Job(NamedTuple):
    """Work to time, how many calls it makes, and its CPU threads if not the usual number."""

    run: Callable[[], object]
    calls: int = 1
    threads: int | None = None


class Timing(NamedTuple):
    """The median time of a call, and whether other work on the machine disturbed it."""

    seconds: float
    noisy: bool = False


class MemoryUse(NamedTuple):
    """Bytes of tensors, beyond those that existed before."""

    held: int
    peak: int


def elapsed(run: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Wall seconds until the device has finished that many runs."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    _synchronize(device)
    return time.perf_counter() - start


def wall_times(
    jobs: dict[str, Job], device: torch.device, seconds: float, turn_seconds: float = 0.004
) -> dict[str, Timing]:
    """Wall time per call, over about `seconds` for each job. The jobs take turns, so noise hits all alike."""

    def turn(job: Job, repeats: int, warm_up: bool) -> float:
        with cpu_threads(job.threads):
            if warm_up:  # refills the caches that the previous job emptied
                job.run()
            return elapsed(job.run, device, repeats) / repeats

    first = {name: turn(job, 1, warm_up=True) for name, job in jobs.items()}
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    start, running_at_start = time.perf_counter(), time.thread_time()
    for rounds in itertools.count(1):
        for name, job in jobs.items():
            repeats = math.ceil(turn_seconds / first[name])
            samples[name].append(turn(job, repeats, first[name] < _CACHE_MATTERS_BELOW) / job.calls)
        wall = time.perf_counter() - start
        if rounds >= _MIN_ROUNDS and wall >= seconds * len(jobs):
            break
    # A core that is shared can slow every sample alike. On a GPU the thread waits for backward anyway.
    shared_core = device.type == "cpu" and time.thread_time() - running_at_start < _MIN_RUNNING_SHARE * wall
    timings = {}
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, method="inclusive")
        timings[name] = Timing(median, shared_core or high - low > _MAX_SPREAD * median)
    return timings


def replay_seconds(job: Job, seconds: float) -> float:
    """Median device time per call, from replays of a CUDA graph. Call under `capturable`."""
    job.run()  # compiling, tuning and lazy loading cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        job.run()

    def replay(count: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]

    times = replay(1)
    if times[0] < seconds:
        times = replay(min(_MAX_REPLAYS, max(3, int(seconds / times[0]))))
    return statistics.median(times) / job.calls


def kernel_seconds(job: Job, device: torch.device) -> dict[str, float]:
    """The profiler's time per call in each CUDA kernel, or in each op on the CPU."""
    job.run()
    with _profile(use_device="cuda" if device.type == "cuda" else None) as profile:
        elapsed(job.run, device, _PROFILED_RUNS)
    times: collections.Counter[str] = collections.Counter()
    for event in profile.function_events:
        if event.device_type.name.lower() == device.type:
            times[event.name] += (
                event.device_time_total if device.type == "cuda" else event.self_cpu_time_total
            )
    return {name: time / 1e6 / _PROFILED_RUNS / job.calls for name, time in times.items()}


def capturable(device: torch.device) -> AbstractContextManager[object]:
    """Work on one side stream, since backward returns to the stream that ran forward."""
    return torch.cuda.stream(_side_stream()) if device.type == "cuda" else nullcontext()


def memory_use(first: Callable[[], Kept], then: Callable[[Kept], object], device: torch.device) -> MemoryUse:
    """What is held once `first` has returned, and the most that is held during `then(first())`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        kept = first()
        held = torch.cuda.memory_allocated(device) - before
        then(kept)
        return MemoryUse(held, torch.cuda.max_memory_allocated(device) - before)
    with _profile(profile_memory=True) as profile:
        kept = first()
        with torch.profiler.record_function(_MARK):
            then(kept)
        del kept  # The profiler remembers a block until it sees the block freed.
    events = [event for event in profile.kineto_results.events() if event.name() in ("[memory]", _MARK)]
    events.sort(key=lambda event: event.start_ns())
    totals = list(itertools.accumulate(event.nbytes() for event in events))
    return MemoryUse(totals[[event.name() for event in events].index(_MARK)], max(totals))


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that `run` holds at once, beyond what existed before it."""
    return memory_use(run, lambda _: None, device).peak


def failure_note(error: Exception) -> str:
    """One line on why something was not timed."""
    # The CPU's allocator and CUDA's libraries raise plain RuntimeErrors.
    signs = ("out of memory", "DefaultCPUAllocator", "ALLOC_FAILED")
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs):
        return OUT_OF_MEMORY
    return textwrap.shorten(f"failed: {type(error).__name__}: {error}", _LONGEST_NOTE)


@contextmanager
def cpu_threads(count: int | None) -> Iterator[None]:
    """Run on this many threads; None changes nothing."""
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system, for every contender alike.

    Otherwise a tensor of a few megabytes may be mapped afresh on each call, depending on what
    was freed before it, and its page faults cost more than the arithmetic. This favours the
    contenders that allocate most, which are the peers.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


def _profile(**options: Any) -> Any:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    return torch.autograd.profiler.profile(use_kineto=True, **options)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
