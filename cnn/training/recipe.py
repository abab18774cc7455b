"""How a run trains, apart from its model, optimiser and data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cnn.core.arguments import flag, number, whole_number
from cnn.core.arrays import Array

Augmentation = Callable[[Array, Any], Array]  # (images, a NumPy Generator) -> images
Schedule = Callable[[float, Array, int], Array]  # (the optimiser's rate, time, epochs) -> rates


def share(name: str, value: object) -> None:
    """Refuse anything but a proper fraction."""
    if number(name, value) >= 1:
        raise ValueError(f"{name} must be a share below 1, such as 0.1, not {value}")


@dataclass(frozen=True)
class Recipe:
    """The settings of `Trainer.fit` that a config also holds, checked."""

    epochs: int
    batch_size: int
    schedule: Schedule
    augment: Sequence[Augmentation]
    average: float | None
    patience: int | None
    seed: int
    balance: bool = False
    monitor: str | None = None

    def __post_init__(self) -> None:
        whole_number("epochs", self.epochs)
        whole_number("batch_size", self.batch_size)
        whole_number("seed", self.seed, 0, 2**64 - 1)
        flag("balance", self.balance)
        if not isinstance(self.monitor, str | None):
            raise TypeError(f'monitor must be a name such as "loss", not {self.monitor!r}')
        if self.average is not None:
            share("average", self.average)
        if self.patience is not None:
            whole_number("patience", self.patience)
        if not _is_instance_to_call(self.schedule):
            raise TypeError(f"schedule must be one such as cnn.Cosine(), not {self.schedule!r}")
        if not isinstance(self.augment, Sequence) or not all(
            map(_is_instance_to_call, self.augment)
        ):
            raise TypeError(f"augment must be a list such as [cnn.Shift(2)], not {self.augment!r}")


def _is_instance_to_call(value: object) -> bool:
    return callable(value) and not isinstance(value, type)
