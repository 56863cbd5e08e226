"""Runs the experiments that a command line selects, skipping the runs that are already finished."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

import torch
from tqdm import tqdm

import tanhexp_cuda

from . import results
from .activations import ACTIVATIONS
from .cuda import side_by_side
from .task import Run, Task
from .training import Recipe, Training


@dataclass(frozen=True)
class Experiment:
    dataset: str
    network: str
    load: Callable[[Path | None, int | None], Task]  # from the data folder and --examples
    recipe: Recipe
    activations: Sequence[str]


Job = tuple[str, tuple[Run, ...]]  # an activation, and the runs that one model holds


def _measurements(training: Training, task: Task) -> list[results.Record]:
    """What a finished training says about each of its runs."""
    on_train = training.evaluate(training.split.train)
    columns = {f"train_{name}": scores.tolist() for name, scores in on_train.items()}
    for name in on_train:
        curves = torch.stack([epoch[name] for epoch in training.validation], dim=1)
        columns |= {name: curves[:, -1].tolist(), f"{name}_curve": curves.tolist()}
    learned = {
        f"mean_abs_{name}": torch.stack(layers).mean().item()
        for name in ("alpha", "a")
        if (
            layers := [
                p.abs().mean() for path, p in training.model.named_parameters() if path.endswith(f".{name}")
            ]
        )
    }
    return [
        {name: column[position] for name, column in columns.items()} | learned | findings
        for position, findings in enumerate(task.findings_after(training.model, training.split))
    ]


def run_experiment(experiment: Experiment, options: argparse.Namespace) -> None:
    device = torch.device(options.device)
    task = experiment.load(options.data, options.examples)
    recipe = replace(
        experiment.recipe, epochs=options.epochs or experiment.recipe.epochs, bfloat16=options.bfloat16
    )
    setting = {
        "dataset": experiment.dataset,
        "network": experiment.network,
        "examples": task.examples,
        "epochs": recipe.epochs,
        "dtype": "bfloat16" if recipe.bfloat16 else "float32",
    }

    def identity(activation: str, run: Run) -> results.Record:
        return setting | {"activation": activation} | run._asdict()

    finished = results.load(options.out)
    runs = [Run(seed, fold) for seed in dict.fromkeys(options.seeds) for fold in dict.fromkeys(options.folds)]
    jobs: list[Job] = [
        (activation, pending)
        for together in ([runs] if task.stacks_runs else [[run] for run in runs])
        for activation in dict.fromkeys(options.activations or experiment.activations)
        if (
            pending := tuple(
                run for run in together if results.key(identity(activation, run)) not in finished
            )
        )
    ]
    split_for = lru_cache(maxsize=1)(task.split)

    def train(group: Sequence[Job]) -> list[results.Record]:
        trainings, records = [], []
        for name, held in group:
            torch.manual_seed(held[0].own_seed)
            activation, split = ACTIVATIONS[name], split_for(held, device)
            model = task.model(activation.alternate(), held, device)
            # A stacked run must not depend on which others are in its stack.
            order_seed = 0 if task.stacks_runs else held[0].own_seed
            trainings.append(Training(model, activation.parameter_groups(model), split, recipe, order_seed))
            before = task.findings_before(model, split)
            records.append([identity(name, run) | found for run, found in zip(held, before, strict=True)])
        loops = [training.steps() for training in trainings]
        seeds = [training.seed for training in trainings]
        steps = side_by_side(loops, seeds) if device.type == "cuda" else chain(*loops)
        total = recipe.epochs * sum(training.steps_per_epoch for training in trainings)
        for _ in tqdm(steps, " ".join(name for name, _ in group), total, leave=False, unit="step"):
            pass
        return [
            record | measured | {"backend": tanhexp_cuda.backend(device), "torch": torch.__version__}
            for training, before in zip(trainings, records, strict=True)
            for record, measured in zip(before, _measurements(training, task), strict=True)
        ]

    width = options.streams if device.type == "cuda" else 1
    for start in tqdm(
        range(0, len(jobs), width), f"{experiment.dataset}, {experiment.network}", unit="group"
    ):
        results.save(options.out, train(jobs[start : start + width]))
