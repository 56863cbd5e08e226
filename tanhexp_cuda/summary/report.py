"""The result of `summary`: its rows, its table and its plot."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..functional import tanhexp

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_COLUMNS = 6


@dataclass(frozen=True, eq=False)
class Converted:
    """One of our activations."""

    name: str
    channels: int  # 1 for shared values, 0 for a lazy module that has no size yet
    dim: int | None  # None for shared values
    alpha: Tensor  # a copy: one value, or one for each channel
    a: Tensor
    initial: tuple[float, float] | None  # alpha and a, for a learnable module
    learning: tuple[str, ...]
    frozen: tuple[str, ...]
    calls: int | None  # None without an example
    fused_with: tuple[str, ...]  # a layer's name, "residual" or "gate"
    unfused_because: tuple[str, ...]


@dataclass(frozen=True)
class Left:
    """An activation that is not ours. A functional call has the name of the module that makes it."""

    name: str
    kind: str
    calls: int | None
    reason: str


@dataclass(frozen=True, repr=False)
class Summary:
    converted: list[Converted]
    left: list[Left]
    had_example: bool

    def __repr__(self) -> str:
        ran = self.had_example
        ours = [
            {
                "TanhExp": row.name,
                "channels": row.channels or "unsized",
                "dim": row.dim,
                "alpha": _range(row.alpha),
                "a": _range(row.a),
                "learns": ", ".join([*row.learning, *(f"{name} frozen" for name in row.frozen)]),
                **({"calls": row.calls, "fused with": _fusion(row)} if ran else {}),
            }
            for row in self.converted
        ]
        left = [
            {"left": row.name, "kind": row.kind, **({"calls": row.calls} if ran else {}), "why": row.reason}
            for row in self.left
        ]
        counts = f"{len(self.converted)} TanhExp"
        if ran:
            counts += f" ({sum(bool(row.fused_with) for row in self.converted)} fused"
            counts += f", {sum(row.calls == 0 for row in self.converted)} never ran)"
        counts += f", {len(self.left)} left" + ("" if ran else "; pass example_inputs to see what runs")
        return "\n\n".join([*(_table(rows) for rows in (ours, left) if rows), counts])

    def plot(self) -> "Figure":
        """One panel for each learnable layer, with a curve for each channel and the initial one dashed.

        If no layer is learnable, it draws the fixed ones. It needs matplotlib.
        """
        from matplotlib import pyplot
        from matplotlib.collections import LineCollection

        rows = [row for row in self.converted if row.learning or row.frozen] or self.converted
        if not rows:
            raise ValueError("the model has no TanhExp activation to plot")
        columns = min(len(rows), _PLOT_COLUMNS)
        lines = math.ceil(len(rows) / columns)
        figure = pyplot.figure(figsize=(2.2 * columns, 1.9 * lines), layout="constrained")
        for number, row in enumerate(rows, 1):
            axes = figure.add_subplot(lines, columns, number)
            # The bend lies within a few times 1/alpha of 0.
            reach = 4 / max(abs(row.initial[0] if row.initial else row.alpha.mean().item()), 1)
            x = torch.linspace(-reach, reach / 2, 100, dtype=torch.float64, device="cpu")
            grid = x.expand(max(len(row.alpha), len(row.a)), -1)
            curves = torch.stack([grid, tanhexp(grid, row.alpha, row.a, dim=0)], -1)
            opacity = max(len(curves) ** -0.5, 0.05)
            axes.add_collection(LineCollection([*curves.numpy()], alpha=opacity, linewidths=1, label="now"))
            if row.initial:
                axes.plot(x, tanhexp(x, *row.initial), "k--", linewidth=1, label="initial")
            axes.autoscale()
            axes.set_title(row.name, fontsize=8)
            axes.tick_params(labelsize=7)
        for handle in figure.axes[0].legend(fontsize=7).legend_handles:
            handle.set_alpha(1)
        return figure


def _table(rows: list[Any]) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers="keys", disable_numparse=True)


def _range(values: Tensor) -> str:
    return " to ".join(dict.fromkeys(f"{value.item():.4g}" for value in values.aminmax()))


def _fusion(row: Converted) -> str:
    if row.calls == 0:
        return "never ran"
    return "; ".join(filter(None, [" + ".join(row.fused_with), *(f"no: {r}" for r in row.unfused_because)]))
