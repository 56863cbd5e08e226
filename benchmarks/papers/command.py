"""The command line that both papers share."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch

import tanhexp_cuda

from . import results
from .files import DataError
from .runner import Experiment, run_experiment
from .task import FOLDS


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return integer


@dataclass(frozen=True)
class Paper:
    name: str
    experiments: Sequence[Experiment]
    activations: Sequence[str]
    seeds: int
    cross_validates: bool
    report: Callable[[pd.DataFrame, Path, Path | None], None]  # from the runs, --out and --data

    def parser(self) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            f"python -m benchmarks.papers.{self.name}",
            description="Runs the paper's experiments, by default in full, skipping those already in --out.",
        )
        add = parser.add_argument
        add(
            "--data", type=Path, help="the folder of data files (default: download them to torch.hub's cache)"
        )
        add("--out", type=Path, default=Path("build/papers") / self.name, help="default: %(default)s")
        for option, names in [
            ("--datasets", [experiment.dataset for experiment in self.experiments]),
            ("--networks", [experiment.network for experiment in self.experiments]),
            ("--activations", self.activations),
        ]:
            add(option, nargs="+", choices=list(dict.fromkeys(names)), metavar="NAME", help="of %(choices)s")
        add(
            "--seeds",
            nargs="+",
            type=_at_least(0),
            default=list(range(self.seeds)),
            help="default: %(default)s",
        )
        if self.cross_validates:
            add(
                "--folds",
                nargs="+",
                type=int,
                choices=range(FOLDS),
                default=range(FOLDS),
                help="default: all",
            )
        else:
            parser.set_defaults(folds=[None])
        add("--epochs", type=_at_least(1), help="default: the paper's")
        add(
            "--examples",
            type=_at_least(2 * FOLDS),
            help="use only this many, for training and validation together",
        )
        add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
        add("--bfloat16", action="store_true", help="train under autocast")
        add(
            "--streams",
            type=int,
            choices=range(1, 33),
            default=8,
            metavar="N",
            help="models on a GPU at once",
        )
        add("--report-only", action="store_true", help="train nothing; write the tables and plots from --out")
        return parser

    def selected(self, options: argparse.Namespace) -> list[Experiment]:
        return [
            experiment
            for experiment in self.experiments
            if experiment.dataset in (options.datasets or [experiment.dataset])
            and experiment.network in (options.networks or [experiment.network])
        ]

    def main(self, arguments: Sequence[str] | None = None) -> None:
        parser = self.parser()
        options = parser.parse_args(arguments)
        experiments = self.selected(options)
        if not experiments:
            parser.error("the paper runs none of these data sets on any of these networks")
        if options.device == "cuda" and not torch.cuda.is_available():
            parser.error("--device cuda, but PyTorch sees no GPU")
        try:
            if not options.report_only:
                print(f"TanhExp backend: {tanhexp_cuda.backend(options.device)}")
                for experiment in experiments:
                    run_experiment(experiment, options)
            runs = [
                run for run in results.load(options.out).values() if run["activation"] in self.activations
            ]
            if not runs:
                parser.error(f"{options.out} holds no finished run of this paper")
            self.report(pd.DataFrame(runs), options.out, options.data)
        except DataError as error:
            parser.exit(1, f"error: {error}\n")
        except KeyboardInterrupt:
            parser.exit(130, "Interrupted. The same command resumes after the last finished run.\n")
        print(f"Tables and plots are in {options.out}")
