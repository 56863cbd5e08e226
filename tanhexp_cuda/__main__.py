"""Say which kernels are in use, hold them to the documented accuracy, and time them briefly.

Exits with 1 if a result is out of bounds, a device has no kernels, torch.compile does not reach them,
or this release of torch lacks something that the package needs.

`python -m tanhexp_cuda bench` times shapes of your own; see its --help.
"""

import argparse
import sys
from collections.abc import Sequence

import torch

from . import _torch_compat, backend
from ._native import loader
from ._self_check import compiling, derivatives, every_input, speed
from ._self_check.calls import DTYPES, Finding
from .bench import kernels
from .bench.timing import NOISE_WARNING

_FAILURES_SHOWN = 20


def devices() -> list[torch.device]:
    """The CPU, and one GPU of each model."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    by_model = {torch.cuda.get_device_name(index): index for index in reversed(range(count))}
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in sorted(by_model.values()))]


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.get_num_threads()} thread(s)"
    assert loader.extension is not None
    binary, ptx = loader.extension.cuda_code(device.index)
    code = f"machine code for sm_{binary}"
    if ptx != binary:
        code = f"PTX for compute_{ptx}, which the driver compiled. A build for sm_{binary} may be faster."
    return f"{torch.cuda.get_device_name(device)}, running {code}"


def check(device: torch.device) -> list[str]:
    """Prints one device's tables, and returns its failures."""
    if backend(device) == "reference":
        return [f"{device} has no kernels, so it runs slower PyTorch ops"]
    print(f"\n{device}: {describe(device)}", flush=True)
    findings = [finding for dtype in DTYPES for finding in every_input.findings(device, dtype)]
    findings += derivatives.findings(device)
    _print_worst(findings)
    failures = [
        f"{device}, {_name(found.dtype)}, {found.where}: {found.row}: {found.error:.3g} is over {found.bound}"
        for found in findings
        if found.error > found.bound
    ]

    problem = compiling.problem(device)
    print(f"\n  torch.compile: {'FAILED' if problem else 'ok'}")
    if problem:
        failures.insert(0, f"{device}, torch.compile: {problem}")

    _print_speed(device)
    return failures


def _print_speed(device: torch.device) -> None:
    title = f"forward + backward, float32 {'x'.join(map(str, speed.SHAPES[device.type]))}"
    print(f"\n  {title:<42}{'tanhexp':>10}{'formula':>10}{'speed-up':>10}")
    any_noisy = False
    for form, ours, typed in speed.timings(device):
        noisy = ours.noisy or typed.noisy
        any_noisy |= noisy
        ratio = "noisy" if noisy else f"{typed.seconds / ours.seconds:.1f}x"
        print(f"  {form:<42}{ours.seconds * 1e3:7.3f} ms{typed.seconds * 1e3:7.3f} ms{ratio:>10}", flush=True)
    if any_noisy:
        print(f"  Some timings are {NOISE_WARNING}")


def _print_worst(findings: list[Finding]) -> None:
    print(f"\n  {'worst error':<42}" + "".join(f"{_name(dtype):>10}" for dtype in DTYPES))
    for row in dict.fromkeys(found.row for found in findings):
        ours = [found for found in findings if found.row == row]
        cells = [max(found.error for found in ours if found.dtype == dtype) for dtype in DTYPES]
        verdict = "FAILED" if any(found.error > found.bound for found in ours) else "ok"
        print(f"  {row:<42}" + "".join(f"{cell:10.3g}" for cell in cells) + f"  {verdict}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        "python -m tanhexp_cuda", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="?", choices=["bench"], help="leave it out for the self-check")
    # The rest of the arguments are the command's own.
    if parser.parse_args(arguments[:1]).command:
        kernels.main(arguments[1:])
        return 0
    print(f"torch {torch.__version__}")
    present = devices()
    for device in present:
        print(f"{device} backend: {backend(device)}", flush=True)
    if len(present) == 1:
        print(f"cuda backend: {'compiled, but there is ' if 'cuda' in loader.KERNEL_DEVICES else ''}no GPU")
    if loader.extension is not None:
        print(f"binary: {loader.extension.__file__}")

    failures = [f"torch {torch.__version__} lacks {name}" for name in _torch_compat.MISSING]
    for device in present:
        failures += check(device)
    print(f"\n{len(failures)} check(s) FAILED:" if failures else "\nEvery check passed.")
    for failure in failures[:_FAILURES_SHOWN]:
        print(f"  {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
