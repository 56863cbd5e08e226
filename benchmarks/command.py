import argparse

import pandas as pd

from benchmarks.report import with_report
from tanhexp_cuda.bench import command
from tanhexp_cuda.bench.command import positive, recording  # noqa: F401
from tanhexp_cuda.bench.results import Results


def device_parser(description: str | None) -> argparse.ArgumentParser:
    return with_report(command.device_parser(description))


Results.frame = lambda self: pd.DataFrame(self.rows)  # type: ignore[attr-defined]
