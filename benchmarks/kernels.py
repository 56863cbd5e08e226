"""`python -m tanhexp_cuda bench`, with every peer and phase by default, and with --plot."""

from collections.abc import Sequence

from benchmarks.report import with_report
from tanhexp_cuda.bench import kernels
from tanhexp_cuda.bench.cases import NATIVE_PEERS, PHASES


def main(arguments: Sequence[str] | None = None) -> None:
    parser = kernels.make_parser(["floor", "formula", "compiled", *NATIVE_PEERS], PHASES)
    kernels.run(with_report(parser), arguments)


if __name__ == "__main__":
    main()
