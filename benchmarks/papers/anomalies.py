"""Anomaly detection on the Numenta Anomaly Benchmark (NAB), by an autoencoder's reconstruction error."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from .activations import Layer
from .files import check_shape, data_file
from .networks import autoencoder, initialised
from .task import Examples, Findings, Run, Split, Task

_ADDRESS = "https://raw.githubusercontent.com/numenta/NAB/master/"
_NORMAL = "artificialNoAnomaly/art_daily_small_noise.csv"
_ANOMALOUS = "artificialWithAnomaly/art_daily_jumpsdown.csv"
DAY = 288  # rows


def _read_series(folder: Path | None, name: str) -> pd.Series:
    with data_file(folder, f"nab/{Path(name).name}", f"{_ADDRESS}data/{name}") as path:
        frame = pd.read_csv(path)
        series = frame["value"].astype(float).set_axis(pd.to_datetime(frame["timestamp"])).dropna()
        check_shape(series.shape, (14 * DAY,))
        return series


def read_anomalous(folder: Path | None) -> tuple[pd.Series, np.ndarray]:
    """The test series, and for each row whether it lies in NAB's labelled window."""
    series = _read_series(folder, _ANOMALOUS)
    with data_file(folder, "nab/combined_windows.json", f"{_ADDRESS}labels/combined_windows.json") as path:
        [(start, end)] = json.loads(path.read_text())[_ANOMALOUS]
        return series, (series.index >= start) & (series.index <= end)


def flagged_rows(anomalous_windows: np.ndarray) -> np.ndarray:
    """The rows that lie in a full day's count of windows, all of them anomalous."""
    return np.flatnonzero(np.convolve(anomalous_windows, np.ones(DAY)) == DAY)


@torch.no_grad()
def _errors(model: nn.Module, windows: Tensor) -> Tensor:
    windows = windows.to(next(model.parameters()).device)
    return torch.cat([(model(part) - part).abs().mean((1, 2)) for part in windows.split(128)]).cpu()


class AnomalyTask(Task):
    def __init__(self, folder: Path | None, examples: int | None) -> None:
        normal = _read_series(folder, _NORMAL)
        anomalous, self.labelled = read_anomalous(folder)

        def windows(series: pd.Series) -> Tensor:
            values = torch.tensor(((series - normal.mean()) / normal.std()).to_numpy(), dtype=torch.float32)
            return values.unfold(0, DAY, 1).unsqueeze(1)

        self.normal, self.anomalous = windows(normal)[:examples], windows(anomalous)
        self.examples = len(self.normal)

    def split(self, runs: tuple[Run, ...], device: torch.device) -> Split:
        parts = [self.normal[rows].to(device) for rows in runs[0].rows(self.examples)]
        return Split(*(Examples(part, part) for part in parts))

    def model(self, act: Layer, runs: tuple[Run, ...], device: torch.device) -> nn.Sequential:
        return initialised(autoencoder(act)).to(device)

    def findings_after(self, model: nn.Sequential, split: Split) -> Findings:
        threshold = _errors(model, self.normal).max()
        rows = flagged_rows((_errors(model, self.anomalous) > threshold).numpy())
        inside = int(self.labelled[rows].sum())
        return [
            {
                "threshold": threshold.item(),
                "flagged_rows": rows.tolist(),
                "flagged_inside": inside,
                "flagged_outside": len(rows) - inside,
            }
        ]
