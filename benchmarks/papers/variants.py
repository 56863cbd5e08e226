"""The experiments of Mercioni and Holban (2020).

"Novel Activation Functions Based on TanhExp Activation Function in Deep Learning"
"""

from functools import partial

from .activations import ALPHA_STUDY, VARIANTS
from .anomalies import AnomalyTask
from .command import Paper
from .images import ImageTask
from .networks import alexnet, fifteen_layers, lenet5
from .runner import Experiment
from .training import Recipe, adam, rmsprop, sgd
from .variants_report import report

USUAL = [*VARIANTS]
WITH_STUDY = [*VARIANTS, *ALPHA_STUDY]  # where the paper's learnable alpha collapses

EXPERIMENTS = [
    *(
        Experiment(dataset, name, partial(ImageTask, dataset, network, augment=augment), recipe, activations)
        for dataset, name, network, augment, recipe, activations in [
            ("mnist", "15-layer", fifteen_layers, False, Recipe(10, 64, sgd, 1e-2), USUAL),
            ("fashion-mnist", "15-layer", fifteen_layers, False, Recipe(20, 64, sgd, 1e-2), WITH_STUDY),
            ("cifar-10", "lenet-5", lenet5, True, Recipe(20, 128, adam, 1e-3), WITH_STUDY),
            ("cifar-100", "lenet-5", lenet5, True, Recipe(20, 128, adam, 1e-3), USUAL),
            ("cifar-10", "alexnet", alexnet, True, Recipe(20, 128, rmsprop, 1e-3), USUAL),
            ("cifar-100", "alexnet", alexnet, True, Recipe(20, 128, rmsprop, 1e-3), USUAL),
        ]
    ),
    Experiment("nab", "autoencoder", AnomalyTask, Recipe(50, 128, adam, 1e-3), USUAL),
]

PAPER = Paper("variants", EXPERIMENTS, WITH_STUDY, seeds=3, cross_validates=False, report=report)

if __name__ == "__main__":
    PAPER.main()
