"""Inference of exported models on the CPU: with their own activation, the typed formula and ours.

  aotinductor  torch.export, compiled ahead of time
  onnxruntime  torch.onnx.export, in float32
  int8         the same after onnxruntime's default static quantisation

Each float32 export is first checked against its network in float64. `error` is an output's distance from
that, over its norm. For eager and compiled inference, see `benchmarks.models --task inference`.
"""

import argparse
import copy
import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import torch._inductor
from onnxruntime import quantization
from torch import Tensor, nn

from benchmarks.report import EXPORTED_KEYS, with_report
from benchmarks.support.networks import NETWORKS
from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, fuse, replace_activations
from tanhexp_cuda.bench import timing
from tanhexp_cuda.bench.check import check_close
from tanhexp_cuda.bench.command import positive, recording, timing_parser
from tanhexp_cuda.bench.contenders import with_typed_formula
from tanhexp_cuda.bench.results import Row

RUNTIMES = ("aotinductor", "onnxruntime", "int8")

_FORMS = {"fixed": TanhExp, "per_channel": LazyLearnableTanhExp}
_COLUMNS = (*EXPORTED_KEYS, "version", "error", "milliseconds", "noisy")
_CALIBRATION_BATCHES = 4


def networks(name: str, form: str, x: Tensor) -> dict[str, nn.Module]:
    """The network as it comes, with the formula, and converted and fused. All have the same weights."""
    native = NETWORKS[name].make()
    ours = replace_activations(copy.deepcopy(native), _FORMS[form], example_inputs=x)
    for module in ours.modules():
        if isinstance(module, LearnableTanhExp):
            # An exporter would fold an alpha of 1 and an a of 0 away.
            for parameter in module.parameters():
                parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    for model in (native, ours):
        # With the initial running statistics, the activations would shrink to nothing in a few layers.
        torch.optim.swa_utils.update_bn([torch.randn(8, *x.shape[1:])], model)
        model.eval()
    return {"native": native, "formula": with_typed_formula(copy.deepcopy(ours)), "ours": fuse(ours)}


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, x: Tensor) -> None:
        self.batches = ({"x": torch.randn_like(x).numpy()} for _ in range(_CALIBRATION_BATCHES))

    def get_next(self) -> dict[str, Any] | None:
        return next(self.batches, None)


def exported(model: nn.Module, x: Tensor, runtime: str, path: Path) -> Callable[[], object]:
    """Exports the model to files named after `path`, and returns a function that runs it on `x`."""
    if runtime == "aotinductor":
        program = torch.export.export(model, (x,))
        package = torch._inductor.aoti_compile_and_package(program, package_path=f"{path}.pt2")
        loaded = torch._inductor.aoti_load_package(package)
        return lambda: loaded(x)

    file = f"{path}.onnx"
    torch.onnx.export(model, (x,), file, input_names=["x"], external_data=False, verbose=False)
    if runtime == "int8":
        prepared, file = f"{path}-prepared.onnx", f"{path}-int8.onnx"
        quantization.quant_pre_process(f"{path}.onnx", prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, file, _Calibration(x))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Each session has its own threads, which would otherwise spin through the others' turns.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, settings, ["CPUExecutionProvider"])
    inputs = {"x": x.numpy()}
    return lambda: session.run(None, inputs)[0]


@torch.no_grad()
def measure(name: str, runtime: str, form: str, options: argparse.Namespace) -> list[Row]:
    torch.manual_seed(0)
    x = torch.randn(options.batch_size, *NETWORKS[name].example_shape)
    models = networks(name, form, x)
    jobs, errors = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for variant, model in models.items():
            jobs[variant] = timing.Job(exported(model, x, runtime, Path(folder, variant)))
            output = torch.as_tensor(jobs[variant].run())
            exact = copy.deepcopy(models["formula"] if variant == "ours" else model).double()(x.double())
            if runtime != "int8":
                check_close(f"the output of {name} ({runtime}, {form}, {variant})", output, exact)
            errors[variant] = ((output - exact).norm() / exact.norm()).item()
        times = timing.wall_times(jobs, x.device, options.seconds)
    return [
        {
            "variant": variant,
            "version": str(torch.__version__) if runtime == "aotinductor" else onnxruntime.__version__,
            "error": float(f"{errors[variant]:.3g}"),
            "milliseconds": round(time.seconds * 1e3, 3),
            "noisy": time.noisy,
        }
        for variant, time in times.items()
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(timing_parser(__doc__, seconds=1, devices=["cpu"]))
    add = parser.add_argument
    add("--model", nargs="+", choices=NETWORKS, default=["resnet18", "mobilenet_v2"])
    add("--runtime", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    add("--form", nargs="+", choices=_FORMS, default=["fixed"])
    add("--batch-size", type=positive, default=1)
    options = parser.parse_args(arguments)
    with recording("exported", _COLUMNS, options) as results:
        for name, runtime, form in itertools.product(options.model, options.runtime, options.form):
            run = {"model": name, "batch": options.batch_size, "runtime": runtime, "form": form}
            if not results.has(**run):
                results.add([run | row for row in measure(name, runtime, form, options)])


if __name__ == "__main__":
    main()
