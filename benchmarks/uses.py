"""Time and peak memory beside the typed formula, off the path of plain forward and backward.

  second, third  forward, then that many backward passes; the last gives the parameters' gradients too
  jvp            the output and its tangent, by torch.func.jvp
  vmap           the output, by torch.func.vmap over the batch
  vmap_grad      each sample's gradients of the input and the parameters
  no_kernels     forward and backward on the PyTorch ops that stand in where nothing was compiled

benchmarks.pinn and benchmarks.exported time two more uses, on whole models.
"""

from collections.abc import Sequence

from benchmarks.report import with_report
from tanhexp_cuda.bench.cases import DTYPES, FORMS, USES, Case
from tanhexp_cuda.bench.command import kernel_parser, run_cases, sizes

_FUSED_OPS = ("bias", "gate", "batch_norm", "group_norm")
_USES_OF_FUSED_OPS = ("second", "no_kernels")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(kernel_parser(__doc__, ["formula"], ["both"], seconds=0.1))
    add = parser.add_argument_group("cases").add_argument
    add("--use", nargs="+", choices=USES, default=USES)
    add("--form", nargs="+", choices=FORMS, default=("fixed", "per_channel"))
    add("--dtype", choices=DTYPES, default="float32")
    add("--shape", type=sizes, help="default: 256x64x32x32 on CUDA, 8x64x32x32 on the CPU")
    options = parser.parse_args(arguments)
    shape = options.shape or (256 if options.device == "cuda" else 8, 64, 32, 32)
    try:
        cases = [
            Case(op, form, shape, options.dtype, use=use)
            for use in options.use
            for op in ("plain", *(_FUSED_OPS if use in _USES_OF_FUSED_OPS else ()))
            for form in options.form
        ]
    except ValueError as error:
        parser.error(str(error))
    run_cases("uses", cases, options)


if __name__ == "__main__":
    main()
