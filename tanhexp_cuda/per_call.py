"""One activation for each call, where a block calls the same attribute several times."""

import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


class PerCall(nn.ModuleList):
    """Stands in for a module like ResNet's `relu`: a block's n-th call goes to the n-th entry."""

    def __init__(self, activations: Iterable[nn.Module]) -> None:
        super().__init__(activations)
        self._turn = threading.local()

    def upcoming(self) -> nn.Module:
        """The activation that this thread's next call goes to."""
        return self[getattr(self._turn, "index", 0) % len(self)]

    def forward(self, x: Tensor) -> Tensor:
        activation = self.upcoming()
        self._turn.index = getattr(self._turn, "index", 0) + 1
        return activation(x)

    def restart(self, block: nn.Module, args: tuple[Any, ...]) -> None:
        """The block's forward pre-hook."""
        self._turn.index = 0

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_turn"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_turn": threading.local()})
