"""Clocks and memory meters. They know nothing of what they measure."""

import collections
import ctypes
import functools
import itertools
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

_MIN_ROUNDS = 5
_MAX_REPLAYS = 15
_PROFILED_RUNS = 5
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Job(NamedTuple):
    """Work to time, how many calls it makes, and its CPU threads if not the usual number."""

    run: Callable[[], object]
    calls: int = 1
    threads: int | None = None


def elapsed(run: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Wall seconds until the device has finished that many runs."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    _synchronize(device)
    return time.perf_counter() - start


def wall_seconds(
    jobs: dict[str, Job], device: torch.device, seconds: float, turn_seconds: float = 0.004
) -> dict[str, float]:
    """Median wall time per call. The jobs take short turns, so that noise hits all alike."""

    def turn(job: Job, repeats: int) -> float:
        with cpu_threads(job.threads):
            job.run()  # refills the caches that the previous job emptied
            return elapsed(job.run, device, repeats) / repeats

    first = {name: turn(job, 1) for name, job in jobs.items()}
    repeats = {name: math.ceil(turn_seconds / first[name]) for name in jobs}
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    deadline = time.perf_counter() + seconds * len(jobs)
    for rounds in itertools.count(1):
        for name, job in jobs.items():
            samples[name].append(turn(job, repeats[name]) / job.calls)
        if rounds >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: statistics.median(times) for name, times in samples.items()}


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


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that `run` holds at once, beyond what existed before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with _profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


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
        torch.cuda.synchronize()
