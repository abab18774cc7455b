"""What a run has measured."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cnn.core.arrays import Array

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
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)  # at the epoch's last step
    best_epoch: int = 0  # whose weights are kept, counted from 1
    seconds: float = 0.0
    problems: list[str] = field(default_factory=list)
    curve: Curve = field(default_factory=Curve, repr=False)

    @property
    def epochs(self) -> int:
        return len(self.loss)

    def as_dict(self) -> dict[str, Any]:
        """The values of each epoch, for metrics.json."""
        return {key: value for key, value in vars(self).items() if key != "curve"}

    def last_is_best(self) -> bool:
        """Validation accuracy decides, then validation loss; with neither, the latest wins."""
        if not self.best_epoch or not self.validation_loss:
            return True
        last, best = (
            (self.validation_accuracy[i : i + 1], -self.validation_loss[i])
            for i in (self.epochs - 1, self.best_epoch - 1)
        )
        return last > best
