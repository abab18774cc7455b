"""`Trainer`: a model, an optimiser and a loss, trained a step or a whole run at a time."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cnn.models import ends
from cnn.models.module import Module
from cnn.nn.losses import CrossEntropyLoss, Loss
from cnn.nn.optim import Optimizer
from cnn.tasks import Survey, choose_task
from cnn.tasks.base import Lesson
from cnn.training.evaluation import Evaluation, Metrics, evaluate
from cnn.training.history import History
from cnn.training.loop import Loop
from cnn.training.problem import Problem
from cnn.training.recipe import Augmentation, Recipe, Schedule
from cnn.training.schedules import Constant
from cnn.training.step import Stepper
from cnn.training.team import Team

Callback = Callable[["Trainer", History], object]


class Trainer:
    """Trains `model` in place. Without a `loss`, `fit` takes the task's; until then, it is
    softmax cross-entropy.

    `history` is that of the latest `fit`, even one that was interrupted.
    """

    def __init__(self, model: Module, optimizer: Optimizer, loss: Loss | None = None) -> None:
        given, loss = loss is not None, CrossEntropyLoss() if loss is None else loss
        for name, value, kind, example in (
            ("model", model, Module, "cnn.Sequential(...)"),
            ("optimizer", optimizer, Optimizer, "cnn.SGD(lr=0.01)"),
            ("loss", loss, Loss, "cnn.MSELoss()"),
        ):
            if not isinstance(value, kind):
                origin = type(value).__module__.partition(".")[0]
                whose = "PyTorch's " * (origin == "torch")
                raise TypeError(f"{name} must be one such as {example}, not {whose}{value!r}")
        self.model, self.optimizer, self.loss = model, optimizer, loss
        self.epochs_done = 0
        self.history: History | None = None
        self._default_loss = None if given else loss
        self._stepper: Stepper | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "optimizer", "loss"):
            self._stepper = None  # it was compiled for the part being replaced
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stepper": None}

    def step(self, x: Any, y: Any) -> float:
        """Make one update from a batch, and return its mean loss before the update."""
        is_first = self._stepper is None
        stepper = self._stepper or Stepper(self.model, self.optimizer, self.loss)
        if not self.loss.takes_labels and getattr(y, "dtype", None) == np.uint8 and y.ndim > 3:
            loss = stepper(x, y / np.float32(255) if y.max(initial=0) > 1 else y)
        else:
            loss = stepper(x, y)
        if is_first:
            self._stepper = stepper
            self._name_task(y)
        return loss

    def _name_task(self, targets: Any) -> None:
        """So that `predict` gives the right kind of answer after steps alone."""
        if self.model.task is None and self.model.classes is None:
            with contextlib.suppress(ValueError, TypeError):  # a user's loss may take anything
                survey = Survey().add(np.asarray(targets))
                lesson = Lesson(survey, ends.ending(self.model)[0], self.loss)
                self.model.set_task(choose_task(lesson).unnamed(lesson))

    def fit(
        self,
        images: Any,
        labels: Any = None,
        *,
        classes: Sequence[Any] | None = None,
        task: str | None = None,
        epochs: int = 1,
        batch_size: int = 64,
        validation: Any = None,
        schedule: Schedule | None = None,
        augment: Sequence[Augmentation] | None = None,
        balance: bool = False,
        average: float | None = None,
        metrics: Metrics = (),
        monitor: str | None = None,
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
            images: An array, lazy or not, or a tuple of them for several inputs. Or, without
                `labels`: what `load_dataset` gives, a PyTorch-style data set, or an iterable.
            labels: Classes, rows of 0 and 1, numbers, masks or images. With `classes`, integer
                classes are indices into it.
            task: By default it is worked out from the loss and the labels.
            validation: The share of each class to hold out, `(images, labels)`, or a data set.
            schedule: Sets each step's rate from the optimiser's. Constant by default.
            augment: Applied in order to the training images, and to targets that are images.
            balance: Where the classes are uneven, draw each equally often.
            average: Validate and keep the mean of the weights over this last share of the run.
            metrics: Functions `(true, predicted) -> float`, measured on the validation data.
            monitor: The measure that chooses the best epoch. After a "-", less is better.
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
        augment = () if augment is None else augment
        recipe = Recipe(
            epochs, batch_size, schedule, augment, average, patience, seed, balance, monitor
        )
        team = Team()
        if communicator is not None:
            from cnn.training.mpi import MpiTeam

            team = MpiTeam(communicator)
        # Further rows may look like classes by chance, so a loss that was chosen for others stays.
        stays = self.history and self.model.task in ("multilabel", "regression") and not task
        loss = None if self.loss is self._default_loss and not stays else self.loss
        problem = Problem(
            self.model, loss, images, labels,
            classes=classes, task=task, validation=validation, seed=seed,
        )  # fmt: skip
        loop = Loop(
            self.model, self.optimizer, problem, recipe, team, progress,
            callbacks=[functools.partial(callback, self) for callback in callbacks],
            metrics=metrics, first_epoch=self.epochs_done,
        )  # fmt: skip
        if loss is None:
            self.loss = self._default_loss = problem.loss
        for note in problem.copy_notes() if progress else ():
            loop.progress.say(note)
        with contextlib.ExitStack() as stack:
            loop.begin(None if out is None else team.open_folder(stack, out, resume))
            self.history = loop.history
            loop.run()
        self.epochs_done = loop.position.first_epoch + loop.history.epochs
        return loop.history

    def evaluate(
        self,
        images: Any,
        labels: Any = None,
        *,
        classes: Sequence[Any] | None = None,
        metrics: Metrics = (),
    ) -> Evaluation:
        """The task's measures and the loss, on data in any form that `fit` takes."""
        if self.loss is self._default_loss and self.model.task is not None:
            shape = ends.ending(self.model)[0]
            self.loss = self._default_loss = self.model.get_task().default_loss(shape)
        return evaluate(
            self.model, images, labels, classes=classes, loss=self.loss, metrics=metrics
        )
