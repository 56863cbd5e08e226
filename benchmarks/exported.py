"""Export MobileNetV2 to ONNX, with our activation and with the typed formula, and time both in onnxruntime.

Each export is first checked against the formula's network in float64. onnxruntime runs on the CPU.
"""

import argparse
import copy
import functools
from collections.abc import Sequence

import onnxruntime
import torch
import torchvision
from torch import Tensor, nn

from benchmarks.report import with_report
from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, replace_activations
from tanhexp_cuda.bench import timing
from tanhexp_cuda.bench.check import check_close
from tanhexp_cuda.bench.command import positive, recording, timing_parser
from tanhexp_cuda.bench.contenders import Formula
from tanhexp_cuda.bench.results import Row

_FORMS = {"fixed": TanhExp, "per_channel": LazyLearnableTanhExp}
_COLUMNS = ("runtime", "batch", "size", "form", "variant", "nodes", "milliseconds")
_BLOCKS = 18


def networks(form: str, blocks: int, x: Tensor) -> dict[str, nn.Module]:
    """The formula's network and ours, with the same weights."""
    ours = torchvision.models.mobilenet_v2()
    if blocks < _BLOCKS:
        ours = ours.features[: blocks + 1]
    replace_activations(ours, _FORMS[form], example_inputs=x)
    typed = copy.deepcopy(ours)
    for name, module in ours.named_modules():
        if isinstance(module, LearnableTanhExp):
            # An exporter would fold an alpha of 1 and an a of 0 away.
            for parameter in module.parameters():
                parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
            typed.set_submodule(name, Formula(parameter.numel()))
        elif isinstance(module, TanhExp):
            typed.set_submodule(name, Formula())
    # With the initial running statistics, the activations would shrink to nothing in a few layers.
    torch.optim.swa_utils.update_bn([torch.randn(4, *x.shape[1:])], ours)
    typed.load_state_dict(ours.state_dict())
    return {"formula": typed.eval(), "ours": ours.eval()}


def compare(form: str, options: argparse.Namespace) -> list[Row]:
    torch.manual_seed(0)
    x = torch.randn(options.batch_size, 3, options.size, options.size)
    models = networks(form, options.blocks, x)
    exact = copy.deepcopy(models["formula"]).double()(x.double()).detach()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Each session has its own threads, which would otherwise spin through the other's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    jobs, nodes = {}, {}
    for variant, model in models.items():
        program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
        assert program is not None
        proto = program.model_proto
        session = onnxruntime.InferenceSession(proto.SerializeToString(), settings, ["CPUExecutionProvider"])
        run = functools.partial(session.run, None, {"x": x.numpy()})
        check_close(f"the output of the export ({form}, {variant})", torch.from_numpy(run()[0]), exact)
        jobs[variant], nodes[variant] = timing.Job(run), len(proto.graph.node)
    times = timing.wall_times(jobs, x.device, options.seconds)
    runtime = f"onnxruntime {onnxruntime.__version__}"
    shared = {"runtime": runtime, "batch": options.batch_size, "size": options.size, "form": form}
    return [
        shared | {"variant": variant, "nodes": nodes[variant], "milliseconds": round(time.seconds * 1e3, 3)}
        for variant, time in times.items()
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(timing_parser(__doc__, seconds=1, devices=["cpu"]))
    add = parser.add_argument
    add("--form", nargs="+", choices=_FORMS, default=_FORMS)
    add("--batch-size", type=positive, default=1)
    add("--size", type=positive, default=224, help="of the images (default: %(default)s)")
    add("--blocks", type=positive, default=_BLOCKS, help="export only the first so many, to try the command")
    options = parser.parse_args(arguments)
    with recording("exported", _COLUMNS, options) as results:
        for form in options.form:
            if not results.has(form=form, batch=options.batch_size, size=options.size):
                results.add(compare(form, options))


if __name__ == "__main__":
    main()
