"""Learning-rate schedules.

A schedule is `schedule(lr, time, epochs) -> rates`. `lr` is the optimiser's rate, and `time` is an
array that holds the middle of each step, in epochs since the start.
"""

from dataclasses import dataclass

import numpy as np

from cnn.core.arguments import number, whole_number
from cnn.core.arrays import Array
from cnn.training.recipe import Schedule, share


@dataclass(frozen=True)
class Constant:
    """The optimiser's rate throughout."""

    def __call__(self, lr: float, time: Array, epochs: int) -> Array:
        return np.full(time.shape, lr)


@dataclass(frozen=True)
class Step:
    """The rate is multiplied by `gamma` after every `step_size` epochs."""

    step_size: int = 2
    gamma: float = 0.5

    def __post_init__(self) -> None:
        whole_number("step_size", self.step_size)
        number("gamma", self.gamma)

    def __call__(self, lr: float, time: Array, epochs: int) -> Array:
        return np.asarray(lr * self.gamma ** (time // self.step_size))


@dataclass(frozen=True)
class Cosine:
    """Half a cosine wave from the optimiser's rate to `final_lr`."""

    final_lr: float = 0.0

    def __post_init__(self) -> None:
        number("final_lr", self.final_lr)

    def __call__(self, lr: float, time: Array, epochs: int) -> Array:
        height = (1 + np.cos(np.pi * time / epochs)) / 2
        return np.asarray(self.final_lr + (lr - self.final_lr) * height)


@dataclass(frozen=True)
class OneCycle:
    """A line up to the optimiser's rate over the share `rise` of the run, then one down to 0."""

    rise: float = 0.15

    def __post_init__(self) -> None:
        share("rise", self.rise)

    def __call__(self, lr: float, time: Array, epochs: int) -> Array:
        return np.asarray(np.interp(time / epochs, [0, self.rise, 1], [0, lr, 0]))


SCHEDULES: dict[str, type[Schedule]] = {
    cls.__name__: cls for cls in (Constant, Step, Cosine, OneCycle)
}
