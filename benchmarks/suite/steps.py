"""The steps of the suite, most valuable first, and the command line of each."""

import argparse
import math
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace

_BOTH = ("cuda", "cpu")
_GPU = ("cuda",)

# What one process holds on the GPU, in GiB, given the GPU's own size. Each figure is worked out from the
# process's largest tensors, and includes its CUDA context.
Footprint = Callable[[float], float]


def _fixed(gib: float) -> Footprint:
    return lambda gpu_gib: gib


_NOTHING = _fixed(0)


def _of_a_model(gpu_gib: float) -> float:
    """`models` fits its batch to the GPU, up to 256, and a compiled step takes up to a third of it."""
    return 1 + min(gpu_gib, 44) / 3


def _of_a_sweep(gpu_gib: float) -> float:
    return 1 + min(gpu_gib, 36) / 3


@dataclass(frozen=True)
class Step:
    """One run of Python. `arguments` are followed by those for the device; a later option wins."""

    name: str
    stage: int
    arguments: str
    cuda: str = ""
    cpu: str = ""
    tiny: str = ""
    devices: tuple[str, ...] = _BOTH  # where it runs without being asked for by name
    timed: bool = True  # it writes a CSV file, and has the machine to itself
    alone: bool = True  # neighbouring steps that are not alone run together, as far as they fit the GPU
    resumes: bool = True
    sanitizer_tool: str = ""
    must_print: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    most_workers: int = 1
    worker_gib: Footprint = _NOTHING
    most_elements: float = 0
    bytes_per_element: int = 1
    least_gpu_gib: float = 0  # on a smaller GPU the step is left out

    def workers(self, gpu_gib: float) -> int:
        """The value of `{workers}`: as many processes as the GPU and the CPU have room for."""
        wanted = range(1, min(self.most_workers, os.cpu_count() or 1) + 1)
        return max((count for count in wanted if count * self.worker_gib(gpu_gib) <= gpu_gib), default=1)

    def gib(self, gpu_gib: float) -> float:
        """The GPU memory that the step's processes hold together."""
        return self.workers(gpu_gib) * self.worker_gib(gpu_gib)

    def elements(self, gpu_gib: float) -> int:
        """The value of `{elements}`: the size of the step's largest case."""
        return math.floor(min(self.most_elements, gpu_gib * 2**30 / self.bytes_per_element))

    def words(self, options: argparse.Namespace) -> list[str]:
        """Python's arguments. A tiny run passes those of both devices, so that all of them are parsed."""
        extra = f"{self.cpu} {self.cuda} {self.tiny}" if options.tiny else getattr(self, options.device)
        words = shlex.split(f"{self.arguments} {extra}")
        sizes = {"workers": self.workers(options.gpu_gib), "elements": self.elements(options.gpu_gib)}
        return [word.format_map(vars(options) | sizes) for word in words]


def _timing(name: str, stage: int, module: str, shared: str = "", **settings: object) -> Step:
    step = Step(name, stage, f"-m benchmarks.{module} --device {{device}} {shared}")
    return replace(step, **settings)  # type: ignore[arg-type]


def _compiling_for(step: Step, most_workers: int, worker_gib: Footprint) -> Step:
    """Fills torch.compile's cache for a timing, while nothing is being timed."""
    return replace(
        step,
        name=f"compile-{step.name}",
        cuda=f"{step.cuda} --precompile {{workers}}",
        cpu=f"{step.cpu} --precompile 2",
        tiny=f"{step.tiny} --precompile 1",
        timed=False,
        alone=False,
        most_workers=most_workers,
        worker_gib=worker_gib,
    )


def _tests(name: str, stage: int, arguments: str, most_workers: int, tool: str = "") -> Step:
    # One pass is required, since a run in which every test was skipped also exits with 0.
    must_print = [r"\b[1-9]\d* passed\b"]
    environment = {"OMP_NUM_THREADS": "1"}
    if tool:
        must_print.append(r"(ERROR|RACECHECK) SUMMARY: 0 (errors|hazards)")
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or an overrun would stay inside torch's pool
    return Step(
        name,
        stage,
        f"-m pytest -q -p no:cacheprovider -m '' {arguments}",
        cuda="-n {workers}",
        tiny="-n 0 tests/ops/test_layouts.py -k '{device} and bits_repeat and odd_planes and per_channel'",
        devices=_GPU,
        timed=False,
        alone=False,
        sanitizer_tool=tool,
        must_print=tuple(must_print),
        environment=environment,
        most_workers=most_workers,
        worker_gib=_fixed(1.5 if tool else 3.5),  # the sanitizers' tests have small tensors and no oracle
    )


_KERNEL_TESTS = ("tests/ops/test_cuda.py", "tests/ops/test_layouts.py", "tests/ops/test_accuracy.py")
_HUGE_TEST = "two_to_the_31"
_REPEATS = "tests/ops/test_layouts.py -k 'bits_repeat and {device}"

_QUICK = "--seconds 0 --compile-backend aot_eager"
_TINY_KERNELS = f"{_QUICK} --shape 2x32x9x9 --op batch_norm --form per_channel --dtype bfloat16"
_TINY_SWEEP = f"{_QUICK} --seed 0 --count 2 --min-elements 100 --max-elements 1e4"
_TINY_MODELS = f"{_QUICK} --model lenet --variant native fused --layout channels_last --batch-size 2"

BUILD = Step(
    "build",
    1,
    '-c \'import sys, tanhexp_cuda; sys.exit(tanhexp_cuda.backend("{device}") == "reference")\'',
    timed=False,
)
SELF_CHECK = Step("self-check", 1, "-m tanhexp_cuda", timed=False)
_KERNELS = _timing(
    "kernels",
    1,
    "kernels",
    "--phases both --keep-going",
    cuda="--peers floor formula compiled relu silu --seconds 0.02",
    cpu="--peers floor formula compiled relu gelu silu --threads 1",
    tiny=_TINY_KERNELS,
)
_RESNET_COMPILED = _timing(
    "resnet-compiled",
    1,
    "models",
    "--model resnet50 --mode compiled",
    cuda="--variant native fused per_channel",
    cpu="--variant native formula fused --threads 2",
    tiny=_TINY_MODELS,
)
_SWEEP = _timing(
    "sweep",
    2,
    "sweep",
    "--seed {seed} --keep-going",
    cuda="--count 80 --max-elements {elements}",
    cpu="--count 60 --max-elements 1e7 --threads 2",
    tiny=_TINY_SWEEP,
    most_elements=3e8,
    bytes_per_element=128,
)
# Sizes at which the kernels decide the time, not the cost of a call.
_SWEEP_LARGE = _timing(
    "sweep-large",
    2,
    "sweep",
    "--seed {seed} --keep-going --use first",
    cuda="--count 40 --min-elements 16e6 --max-elements {elements} --dense --compiled-share 0",
    cpu="--count 20 --min-elements 65536 --max-elements 4e6 --dtype float32 bfloat16 --threads 2",
    tiny=_TINY_SWEEP,
    most_elements=2e8,
    bytes_per_element=128,
)
_MODELS_COMPILED = _timing(
    "models-compiled",
    2,
    "models",
    "--mode compiled",
    cuda="--model llama unet lenet mobilenet_v3 --variant native formula fused",
    cpu="--model llama unet lenet --variant native formula fused --threads 2",
    tiny=_TINY_MODELS,
)
_MEMORY = _timing(
    "memory",
    2,
    "models",
    "--model resnet50 densenet121 efficientnet_b0 unet vit llama --layout channels_last "
    "--variant native fused recomputing checkpointed budget",
    cpu="--threads 2",
    tiny=_TINY_MODELS,
)
_INFERENCE = _timing(
    "inference",
    2,
    "models",
    "--model resnet18 mobilenet_v2 --task inference --variant native formula fused",
    cpu="--threads 2",
    tiny=_TINY_MODELS,
)

STEPS = (
    BUILD,
    SELF_CHECK,
    _tests("tests", 1, f"{' '.join(_KERNEL_TESTS)} -k '{{device}} and not {_HUGE_TEST}'", 5),
    _tests("memcheck", 1, f"{_REPEATS}'", 3, tool="memcheck"),
    _tests("racecheck", 1, f"{_REPEATS} and per_channel'", 3, tool="racecheck"),
    _compiling_for(_KERNELS, 3, _fixed(3)),
    _compiling_for(_RESNET_COMPILED, 6, _of_a_model),
    _timing(
        "passes",
        1,
        "kernels",
        "--peers floor --phases forward backward both --profile --keep-going --seconds 0.02",
        tiny=_TINY_KERNELS,
        devices=_GPU,
    ),
    _KERNELS,
    _timing("resnet", 1, "models", "--model resnet50 --mode eager", cpu="--threads 2", tiny=_TINY_MODELS),
    _RESNET_COMPILED,
    _timing(
        "mnist",
        2,
        "mnist",
        "{data} --min-accuracy 98",
        cpu="--threads 2",
        tiny="--min-accuracy 0",
        resumes=False,
    ),
    _timing("uses", 2, "uses", "--keep-going", cpu="--threads 1", tiny=f"{_QUICK} --shape 2x32x3x3"),
    _timing("pinn", 2, "pinn", cpu="--threads 1", tiny="--points 32 --steps 3", resumes=False),
    _timing("calls", 2, "calls", cpu="--threads 2", tiny=_QUICK),
    _timing(
        "host",
        2,
        "models",
        "--model tiny_bottlenecks tiny_linears --mode eager --task training inference "
        "--variant native ours fused --layout contiguous",
        cpu="--threads 1",
        tiny=f"{_QUICK} --model tiny_linears",
    ),
    _compiling_for(_SWEEP_LARGE, 5, _of_a_sweep),
    _compiling_for(_SWEEP, 5, _of_a_sweep),
    _SWEEP_LARGE,
    _SWEEP,
    _timing(
        "models",
        2,
        "models",
        "--model llama unet lenet mobilenet_v3 --mode eager",
        cpu="--threads 2",
        tiny=_TINY_MODELS,
    ),
    _compiling_for(_MODELS_COMPILED, 4, _of_a_model),
    _compiling_for(_MEMORY, 4, _of_a_model),
    _compiling_for(_INFERENCE, 4, _of_a_model),
    _MODELS_COMPILED,
    _MEMORY,
    _INFERENCE,
    _timing(
        "exported",
        2,
        "exported",
        "--threads 1",
        tiny="--seconds 0 --model lenet --form per_channel --runtime onnxruntime",
        devices=("cpu",),
    ),
    _timing(
        "largest",
        2,
        "kernels",
        "--op plain --form fixed --dtype bfloat16 --phases both --peers formula tenth",
        cuda="--shape {elements}",
        cpu="--shape 300000000 --threads 2",
        tiny=f"{_QUICK} --shape 5000",
        most_elements=2.2e9,
        bytes_per_element=20,  # the formula and its inputs take 16
    ),
    replace(
        _tests("huge-test", 2, f"tests/ops/test_cuda.py -k {_HUGE_TEST}", 1), alone=True, least_gpu_gib=38
    ),
    _tests(
        "other-tests",
        2,
        f"-k {{device}} {' '.join(f'--ignore {path}' for path in _KERNEL_TESTS)}",
        8,
    ),
)
