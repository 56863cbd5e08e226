"""The dispatcher ops, and the choice between them and the reference."""

from . import registration
from .activation import ACTIVATION
from .batch_norm import BATCH_NORM
from .coefficient_gradients import COEFFICIENT_GRADIENTS
from .gate import GATE
from .group_norm import GROUP_NORM

for _op in (ACTIVATION, GATE, COEFFICIENT_GRADIENTS, BATCH_NORM, GROUP_NORM):
    registration.define_op(_op)
