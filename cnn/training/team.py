"""The processes that train one model. `Team` is a single one; `MpiTeam` shares out the work."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.models.network import Network
from cnn.nn.losses import CompiledLoss, Loss
from cnn.nn.optim import Optimizer
from cnn.training.folder import RunFolder
from cnn.training.step import Exchange, Stepper

T = TypeVar("T")


def stepper_for(
    model: Network,
    optimizer: Optimizer,
    loss: Loss,
    precision: str | None,
    exchange: Exchange | None = None,
) -> Stepper:
    """One that takes the targets of the first output alone."""
    graph = model.graph(training=True)
    if not (graph.several and isinstance(loss, CompiledLoss)):
        return Stepper(model, optimizer, loss, precision, exchange)
    if (count := len(model.graph().outputs)) > 1:
        raise ValueError(
            f"the model has {count} outputs, and fit has targets for one: train with a cnn.Loss of "
            "your own, which gets them all, or give Trainer.step a tuple of targets"
        )
    stepper = _FirstOutput(model, optimizer, loss, precision, exchange)
    stepper.others = (None,) * (len(graph.outputs) - 1)
    return stepper


class _FirstOutput(Stepper):
    others: tuple[None, ...]  # for auxiliary heads

    def __call__(self, x: Any, targets: Any) -> float:
        return super().__call__(x, (targets, *self.others))


class Team:
    """One process, which does all of everything."""

    rank = 0
    size = 1

    def stepper(
        self, model: Network, optimizer: Optimizer, loss: Loss, precision: str | None
    ) -> Any:
        """Something like `Stepper`, whose loss and `correct` add up over the team."""
        return stepper_for(model, optimizer, loss, precision)

    def total(self, values: Array) -> Array:
        """The sum of every member's `values`."""
        return values

    def gather(self, items: list[T]) -> list[T]:
        """Every member's `items`, in the order of their ranks."""
        return items

    def agrees(self, value: object) -> bool:
        """Whether every member has the same `value`."""
        return all(other == value for other in self.gather([value]))

    def share_statistics(self, statistics: list[Parameter]) -> None:
        """Give every member the same batch-norm statistics."""

    def from_leader(self, work: Callable[[], T]) -> T:
        """Have rank 0 alone do `work`; everyone gets its result or its error."""
        return work()

    def open_folder(
        self, stack: ExitStack, path: str | os.PathLike[str], resume: bool
    ) -> RunFolder | None:
        """The locked folder on rank 0, until `stack` closes, and None on the others."""
        opened = []
        self.from_leader(lambda: opened.append(stack.enter_context(RunFolder(path, resume))))
        return opened[0] if opened else None
