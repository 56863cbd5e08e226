"""What the timing commands share: their options, and the loop over kernel cases."""

import argparse
import functools
import math
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

from . import timing
from .cases import PEERS, PHASES, Case, parse_shape
from .check import WrongResult
from .measure import compile_case, measure
from .results import Results

Item = TypeVar("Item")

KERNEL_KEYS = ("case", "phase", "contender")  # the columns that identify a timing

_CASE_COLUMNS = ("case", *(field.name for field in fields(Case)), "elements", "dense")
_TIME_COLUMNS = ("phase", "contender", "clock", "microseconds", "gb_per_s", "peak_bytes", "noisy", "note")


def positive(text: str) -> int:
    """An argument like 64 or 16e6."""
    return int(_number_from(1, text))


def _number_from(least: float, text: str) -> float:
    with suppress(ValueError):
        if least <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of {least} or more, got {text!r}")


def sizes(text: str) -> tuple[int, ...]:
    """An argument like 256x64x56x56."""
    try:
        return parse_shape(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected sizes like 256x64x56x56, got {text!r}") from None


def _compile_backend(name: str) -> str:
    known = torch.compiler.list_backends(exclude_tags=())
    if name not in known:
        raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (choose from {', '.join(known)})")
    return name


def device_parser(description: str | None, devices: Sequence[str] = ()) -> argparse.ArgumentParser:
    """A parser with the options of every command that runs on a device.

    The command must give it a default for `show(rows, options)`, which prints the results.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    devices = devices or (["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"])
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--threads", type=positive, help="CPU threads (default: PyTorch's)")
    parser.add_argument("--csv", type=Path, help="append each result to this file as it comes")
    parser.set_defaults(resume=False, compile_backend=None)
    return parser


def timing_parser(
    description: str | None, seconds: float, devices: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """A parser with the options of every timing command."""
    parser = device_parser(description, devices)
    add = parser.add_argument
    not_negative = functools.partial(_number_from, 0)
    add("--seconds", type=not_negative, default=seconds, help="per timing (default: %(default)s)")
    add("--resume", action="store_true", help="skip what the --csv file already holds")
    return parser


def compiling_parser(description: str | None, seconds: float) -> argparse.ArgumentParser:
    """A parser with the options of every timing command that uses torch.compile."""
    parser = timing_parser(description, seconds)
    add = parser.add_argument
    add("--compile-backend", type=_compile_backend, help="aot_eager is quick, but its timings mean nothing")
    add("--precompile", type=positive, metavar="PROCESSES", help="only fill torch.compile's cache")
    return parser


def kernel_parser(
    description: str | None, peers: Sequence[str], phases: Sequence[str], seconds: float = 0.05
) -> argparse.ArgumentParser:
    """A parser with the options that `run_cases` reads."""
    parser = compiling_parser(description, seconds)
    add = parser.add_argument
    add("--peers", nargs="*", choices=PEERS, default=peers, help=f"default: {' '.join(peers)}")
    add("--phases", nargs="+", choices=PHASES, default=phases, help=f"default: {' '.join(phases)}")
    add("--profile", action="store_true", help="also time each kernel that our op launches")
    add("--keep-going", action="store_true", help="skip a case that is wrong, and fail at the end")
    return parser


def precompile(work: Callable[[Item], None], items: Sequence[Item], options: argparse.Namespace) -> None:
    """Do the work in parallel processes, for what it leaves in torch.compile's disk cache."""
    context = multiprocessing.get_context("spawn")
    settings = (options.threads or torch.get_num_threads(), options.compile_backend)
    with ProcessPoolExecutor(options.precompile, context, _start_worker, settings) as pool:
        for future in tqdm([pool.submit(_compile, work, item) for item in items], "compiling", disable=None):
            future.result()


def _compile(work: Callable[[Item], None], item: Item) -> None:
    # The processes share one GPU. What does not fit now is compiled when it is timed.
    with suppress(torch.OutOfMemoryError):
        work(item)
    torch.cuda.empty_cache()


def _start_worker(threads: int, compile_backend: str | None) -> None:
    torch.set_num_threads(threads)  # part of the cache's key
    torch.compiler.set_stance(force_backend=compile_backend)


@contextmanager
def recording(benchmark: str, columns: Sequence[str], options: argparse.Namespace) -> Iterator[Results]:
    """Sets the process up for timing, collects the results, and prints their summary at the end."""
    if options.resume and not options.csv:
        raise SystemExit("--resume needs the --csv file to resume from")
    timing.keep_freed_memory()
    with (
        timing.cpu_threads(options.threads),
        torch.compiler.set_stance(force_backend=options.compile_backend),
    ):
        results = Results(benchmark, columns, torch.device(options.device), options.csv, options.resume)
        yield results
    if results.rows:
        options.show(results.rows, options)
        if all(row.get("note") for row in results.rows):
            raise SystemExit("nothing could be timed")


def run_cases(benchmark: str, cases: Sequence[Case], options: argparse.Namespace) -> None:
    """Check and time each case, then print the summary."""
    device = torch.device(options.device)
    if options.precompile:
        compiling = [
            case for case in cases if case.use == "first" and (case.compiled or "compiled" in options.peers)
        ]
        work = functools.partial(compile_case, device=device, peers=options.peers)
        precompile(work, compiling, options)
        return

    failures = 0
    with recording(benchmark, _CASE_COLUMNS + _TIME_COLUMNS, options) as results:
        remaining = [case for case in cases if not results.has(case=str(case))]
        for case in (progress := tqdm(remaining, unit="case", disable=None)):
            progress.set_postfix_str(str(case))
            try:
                rows = measure(case, device, options.peers, options.phases, options.seconds, options.profile)
            except Exception as error:
                if (note := timing.failure_note(error)) != timing.OUT_OF_MEMORY:
                    wrong = isinstance(error, WrongResult)
                    message = str(error) if wrong else f"{case}: {traceback.format_exc()}"
                    if not options.keep_going:
                        raise SystemExit(message) from error
                    tqdm.write(message, sys.stderr)
                    failures += 1
                    continue
                rows = [{"contender": "ours", "note": note}]
            shape = "x".join(map(str, case.shape))
            derived = {"case": str(case), "shape": shape, "elements": case.elements, "dense": case.dense}
            results.add([asdict(case) | derived | row for row in rows])
    if failures:
        raise SystemExit(f"{failures} of {len(cases)} cases failed")
