"""The cost of a call: wall time per layer on small tensors, through functions and modules.

Fixed forms are to be compared with Mish, and learned ones with PReLU.
"""

from collections.abc import Sequence

from benchmarks.report import with_report
from tanhexp_cuda.bench.cases import FORMS, Case
from tanhexp_cuda.bench.command import kernel_parser, run_cases

_SHAPE = (8, 16)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(kernel_parser(__doc__, ["formula", "mish", "prelu"], ["both"], seconds=0.1))
    cases = [
        Case("plain", form, _SHAPE, "float32", module=module, inference=inference)
        for inference in (False, True)
        for form in FORMS
        for module in (False, True)
    ]
    cases += [Case(op, "fixed", _SHAPE, "float32") for op in ("bias", "gate", "batch_norm")]
    cases += [Case(op, "fixed", _SHAPE, "float32", module=True) for op in ("gate", "batch_norm")]
    run_cases("calls", cases, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
