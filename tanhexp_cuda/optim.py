"""Optimiser settings for the learned values."""

from numbers import Real
from typing import Any

from torch import Tensor, nn

from .modules import TanhExpBase, check_model


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Two groups for an optimiser: all else with `weight_decay`, then `alpha` and `a` with none.

    Decay pulls alpha toward 0, where the function is linear.
    """
    check_model(model)
    # Optimisers check their own argument, but not the values in a group.
    if not isinstance(weight_decay, Real | Tensor):
        raise TypeError(f"weight_decay must be a number, got {type(weight_decay).__name__}")
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay must be at least 0, got {weight_decay}")
    learned = {
        parameter
        for module in model.modules()
        if isinstance(module, TanhExpBase)
        for parameter in module.parameters()
    }
    parameters = list(model.parameters())
    return [
        {"params": [p for p in parameters if p not in learned], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p in learned], "weight_decay": 0.0},
    ]
