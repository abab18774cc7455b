"""What a run has measured."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.core.extras import require
from cnn.tasks.base import spoken

CURVE_POINTS = 200


@dataclass
class Curve:
    """The training loss and rate within epochs, as sums over equal stretches of the run."""

    samples: list[float] = field(default_factory=list)
    time_sum: list[float] = field(default_factory=list)
    loss_sum: list[float] = field(default_factory=list)
    lr_sum: list[float] = field(default_factory=list)

    def add(self, time: Array, epochs: int, sizes: Array, losses: Array, rates: Array) -> None:
        stretch = (time * CURVE_POINTS / epochs).astype(np.intp)
        for name, values in zip(vars(self), (1, time, losses, rates), strict=True):
            sums = np.bincount(stretch, sizes * values, CURVE_POINTS)
            setattr(self, name, (sums + (getattr(self, name) or 0)).tolist())

    def points(self) -> tuple[Array, Array, Array]:
        """The mean time in epochs, loss and rate of each stretch that has been run."""
        sums = np.array(list(vars(self).values()))
        samples, time, loss, lr = sums[:, sums[0] > 0]
        return time / samples, loss / samples, lr / samples


@dataclass
class History:
    """One value an epoch in each list; a list that does not apply to the run stays empty."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    validation: dict[str, list[float]] = field(default_factory=dict)  # each measure, and "loss"
    lr: list[float] = field(default_factory=list)  # at the epoch's last step
    monitor: str | None = None  # the measure that chooses the epoch
    best_epoch: int = 0  # whose weights are kept, counted from 1
    seconds: float = 0.0
    problems: list[str] = field(default_factory=list)
    curve: Curve = field(default_factory=Curve, repr=False)

    @property
    def epochs(self) -> int:
        return len(self.loss)

    @property
    def validation_loss(self) -> list[float]:
        return self.validation.get("loss", [])

    @property
    def validation_accuracy(self) -> list[float]:
        return self.validation.get("accuracy", [])

    def as_dict(self) -> dict[str, Any]:
        """The values of each epoch, for metrics.json."""
        lists: dict[str, Any] = {"loss": [], "accuracy": []} | self.validation
        own = {
            key: value for key, value in vars(self).items() if key not in ("curve", "validation")
        }
        return own | {f"validation_{name}": values for name, values in lists.items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "History":
        """The reverse of `as_dict`, with the curve's sums under "curve"."""
        prefix = "validation_"
        measured = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
        own = {key: value for key, value in values.items() if not key.startswith(prefix)}
        validation = {name: measures for name, measures in measured.items() if measures}
        own.update(validation=validation, curve=Curve(**values["curve"]))
        return cls(**own)

    def merits(self) -> Array:
        """The monitored measure of each epoch, signed so that more is better."""
        assert self.monitor is not None
        name = self.monitor.removeprefix("-")
        falls = name != self.monitor or name.endswith(("loss", "error"))
        merits = np.array(self.validation[name]) * (-1 if falls else 1)
        return np.where(np.isnan(merits), -np.inf, merits)

    def record_epoch(self) -> int:
        """The first epoch with the best merit. Validation loss breaks ties."""
        if self.monitor is None:
            return self.epochs
        return int(np.lexsort((np.array(self.validation_loss), -self.merits()))[0]) + 1

    def charts(self) -> dict[str, list[tuple[str, Array, Array]]]:
        """The lines (label, epochs, values) of each chart that has any, by its title."""
        time, losses, rates = self.curve.points()
        epochs = np.arange(1, self.epochs + 1)
        lines: dict[str, list[tuple[str, Array, Any]]] = {
            "loss": [("training", time, losses)],
            "accuracy": [("training", epochs, self.accuracy)] * bool(self.accuracy),
        }
        for name, values in self.validation.items():  # a resumed run of format 1 gains measures
            lines.setdefault(name, []).append(("validation", epochs[-len(values) :], values))
        lines["learning rate"] = [("training", time, rates)]
        return {
            spoken(name)[0].upper() + spoken(name)[1:]: [(a, x, np.array(y)) for a, x, y in chart]
            for name, chart in lines.items()
            if chart
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of the charts, which is also saved to `path` if that is given."""
        pyplot, charts = require("matplotlib.pyplot", extra="plot"), self.charts()
        columns = len(charts) if len(charts) <= 4 else 3
        rows = -(-len(charts) // columns)
        figure = pyplot.figure(figsize=(3.8 * columns, 2.8 * rows), layout="constrained")
        for index, (title, lines) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, columns, index, title=title, xlabel="epoch")
            for label, x, y in lines:
                style = "o-" if len(y) <= 30 else "-"
                axes.plot(x, y, style, color=f"C{label != 'training':d}", label=label, markersize=4)
            if len(lines) > 1 or lines[0][0] != "training":
                axes.legend(frameon=False)
            axes.set_xlim(left=0)
            axes.grid(alpha=0.25)
        if path is not None:
            figure.savefig(os.path.expanduser(path))
        if path is not None or "inline" in pyplot.get_backend():  # or a notebook shows it twice
            pyplot.close(figure)
        return figure
