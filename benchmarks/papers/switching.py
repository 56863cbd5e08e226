"""The experiments of Vinod, Mathur and Saha.

"An Empirical Study on Switching Activation Functions in Shallow and Deep Neural Networks"
"""

from functools import partial

from .activations import PAIRS
from .command import Paper
from .images import ImageTask
from .networks import eight_convolutions, two_convolutions, vgg16
from .runner import Experiment
from .switching_report import report
from .tabular import TABLES, TableTask
from .training import Recipe, adam

RATE_DECAY = 0.95
# The tables get both orders of every pair; the images get the paper's order, and TanhExp first.
ONE_ORDER = ["SS", "TT", "RR", "EE", "ST", "RS", "RT", "ES", "ET", "ER"]

EXPERIMENTS = [
    *(
        Experiment(
            dataset, "mlp", partial(TableTask, dataset), Recipe(50, 32, adam, 1e-2, RATE_DECAY), [*PAIRS]
        )
        for dataset in TABLES
    ),
    *(
        Experiment(
            dataset,
            name,
            partial(ImageTask, dataset, network),
            Recipe(25, batch, adam, rate, RATE_DECAY),
            ONE_ORDER,
        )
        for dataset, name, network, batch, rate in [
            ("mnist", "cnn-2", two_convolutions, 128, 1e-3),
            ("fashion-mnist", "cnn-2", two_convolutions, 128, 1e-3),
            ("beans", "cnn-2", two_convolutions, 32, 1e-3),
            ("cifar-10", "cnn-8", eight_convolutions, 128, 1e-3),
            ("mnist", "vgg16", vgg16, 128, 1e-4),
        ]
    ),
]

PAPER = Paper("switching", EXPERIMENTS, [*PAIRS], seeds=10, cross_validates=True, report=report)

if __name__ == "__main__":
    PAPER.main()
