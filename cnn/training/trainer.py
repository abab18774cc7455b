"""`Trainer`: a model, an optimiser and a loss, trained a step or a whole run at a time."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from numpy.typing import ArrayLike

from cnn.models.sequential import Sequential
from cnn.nn.losses import CrossEntropyLoss, Loss
from cnn.nn.optim import Optimizer
from cnn.training.history import History
from cnn.training.loop import Callback, Loop
from cnn.training.recipe import Augmentation, Recipe, Schedule
from cnn.training.schedules import Constant
from cnn.training.step import Stepper
from cnn.training.task import Task
from cnn.training.team import Team


class Trainer:
    """Trains `model` in place. The loss is softmax cross-entropy unless another is given."""

    def __init__(self, model: Sequential, optimizer: Optimizer, loss: Loss | None = None) -> None:
        loss = CrossEntropyLoss() if loss is None else loss
        for name, value, kind, example in (
            ("model", model, Sequential, "cnn.Sequential(...)"),
            ("optimizer", optimizer, Optimizer, "cnn.SGD(lr=0.01)"),
            ("loss", loss, Loss, "cnn.MSELoss()"),
        ):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be one such as {example}, not {value!r}")
        self.model, self.optimizer, self.loss = model, optimizer, loss
        self.epochs_done = 0
        self._stepper: Stepper | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "optimizer", "loss"):
            self._stepper = None  # it was compiled for the part being replaced
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stepper": None}

    def step(self, x: ArrayLike, y: ArrayLike) -> float:
        """Make one update from a batch, and return its mean loss before the update."""
        if self._stepper is None:
            self._stepper = Stepper(self.model, self.optimizer, self.loss)
        return self._stepper(x, y)

    def fit(
        self,
        images: ArrayLike,
        labels: ArrayLike,
        *,
        classes: Sequence[Any] | None = None,
        epochs: int = 1,
        batch_size: int = 64,
        validation: float | tuple[ArrayLike, ArrayLike] | None = None,
        schedule: Schedule | None = None,
        augment: Sequence[Augmentation] = (),
        average: float | None = None,
        patience: int | None = None,
        callbacks: Sequence[Callback] = (),
        seed: int | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        progress: bool = True,
        communicator: Any = None,
    ) -> History:
        """Train for `epochs`, and leave the model with the weights that did best on validation.

        Args:
            images: NCHW, `uint8` pixels or floats. A memory map is read a block at a time.
            labels: Indices into `classes` if that is given, else any numbers or names. For a loss
                such as `MSELoss` without `classes`, targets shaped like the model's output.
            validation: The share of each class to hold out, or `(images, labels)`.
            schedule: Sets each step's rate from the optimiser's. Constant by default.
            augment: Applied in order to the training images.
            average: Validate and keep the mean of the weights over this last share of the run.
            patience: Stop after this many epochs without a better validation result.
            callbacks: Each is called as `callback(trainer, history)` after every epoch, and stops
                the run by returning True.
            seed: Of the split, the shuffles and the augmentation. By default the model's, or 0.
            out: A folder for the best model and the checkpoint.
            resume: Continue the run in `out`, to the same bits as an unbroken one.
            progress: Show progress, and any problem found, on stderr.
            communicator: An mpi4py communicator, all of whose ranks make this same call.
        """
        if resume and out is None:
            raise ValueError("resume=True needs out, the folder of the run")
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")
        seed = (self.model.seed or 0) if seed is None else seed
        schedule = Constant() if schedule is None else schedule
        recipe = Recipe(epochs, batch_size, schedule, augment, average, patience, seed)
        team = Team()
        if communicator is not None:
            from cnn.training.mpi import MpiTeam

            team = MpiTeam(communicator)
        task = Task(self.model, self.loss, (images, labels), classes, validation, seed)
        loop = Loop(self, task, recipe, team, callbacks, progress)
        with ExitStack() as stack:
            loop.begin(None if out is None else team.open_folder(stack, out, resume))
            return loop.run()
