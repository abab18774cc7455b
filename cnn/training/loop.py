"""One call of `fit`: epochs of steps, validation, and the checkpoints between them."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cnn.data.pictures import infer_picture
from cnn.models import modelfile, specs
from cnn.models.modelfile import Tensors
from cnn.training import averaging, diagnosis, metrics, statistics
from cnn.training.batches import Batches, Chunk
from cnn.training.checkpoint import Checkpoint, Position, identify, refuse_changes
from cnn.training.folder import LAST, MODEL, RunFolder
from cnn.training.history import History
from cnn.training.progress import Progress
from cnn.training.recipe import Recipe
from cnn.training.samples import fingerprint
from cnn.training.task import Task
from cnn.training.team import Team

if TYPE_CHECKING:
    from cnn.training.trainer import Trainer

Callback = Callable[["Trainer", History], object]

CHECKPOINT_SECONDS = 60.0  # within a long epoch


class Loop:
    """Creating one checks its arguments; `begin` checks the folder; `run` trains."""

    def __init__(
        self,
        trainer: "Trainer",
        task: Task,
        recipe: Recipe,
        team: Team,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
    ) -> None:
        if recipe.patience is not None and task.validation is None:
            raise ValueError("patience needs validation data: give validation a share such as 0.1")
        self.trainer, self.task, self.recipe, self.team = trainer, task, recipe, team
        self.model, self.optimizer = trainer.model, trainer.optimizer
        self.callbacks = callbacks
        self.batches = Batches(task.training, recipe, self.model.min_batch(task.input_shape))
        self.progress = Progress(recipe.epochs, self.batches.steps, progress and team.rank == 0)
        self.position = Position(self.optimizer.lr, trainer.epochs_done)
        self.history = History()
        self.best: Tensors = {}
        self.mean: Tensors = {}
        self.folder: RunFolder | None = None
        self.settings: dict[str, Any] = {}
        self._clock = self._saved_at = time.monotonic()

    @property
    def steps_done(self) -> int:
        return self.history.epochs * self.batches.steps + self.position.step

    def begin(self, folder: RunFolder | None, **other_settings: Any) -> None:
        """Continue from the checkpoint in `folder`, or write the first. Only rank 0 has one."""
        model, task = self.model, self.task
        self.folder = folder
        if folder is not None or self.team.size > 1:
            self.settings = self._settings() | other_settings
        leaders = self.team.from_leader(lambda: self.settings)
        if self.team.total(np.array([int(self.settings != leaders)])).any():
            raise ValueError("the ranks have different data or settings: give all the same")
        start = self.team.from_leader(self._starting_point)
        if start is not None:
            self._restore(start)
        model.classes, model.input_range = task.classes, task.input_range
        if model.picture is None or model.picture.shape != task.input_shape:
            model.picture = infer_picture(task.training.images)
        self.team.from_leader(self._write_start)

    def run(self) -> History:
        """Train to the end, and leave the model with its best weights."""
        position, history = self.position, self.history
        stepper = self.team.stepper(self.model, self.optimizer, self.task.loss)
        lr = self.optimizer.lr
        self._clock = time.monotonic()
        try:
            if not position.finished:
                self.progress.start(self.steps_done)
            while not position.finished:
                self._train_epoch(stepper)
        except diagnosis.DivergenceError:
            self._keep_best()
            raise
        finally:
            self.optimizer.lr = lr
            self.progress.close()
        self._keep_best()
        self.trainer.epochs_done = position.first_epoch + history.epochs
        for problem in history.problems:
            self.progress.say(f"warning: {problem}")
        return history

    def _train_epoch(self, stepper: Any) -> None:
        position, history = self.position, self.history
        for chunk in self.batches.chunks(position.first_epoch + history.epochs, position.step):
            self._train_chunk(stepper, chunk)
            if position.step < self.batches.steps:
                self.team.from_leader(self._write_if_overdue)
        self._end_epoch()
        self.team.from_leader(self._write_epoch)

    def _train_chunk(self, stepper: Any, chunk: Chunk) -> None:
        position, recipe, optimizer = self.position, self.recipe, self.optimizer
        done = self.steps_done
        times = (done + 0.5 + np.arange(chunk.steps)) / self.batches.steps
        rates = np.broadcast_to(recipe.schedule(position.lr, times, recipe.epochs), times.shape)
        images, targets = chunk.images, self.task.for_loss(chunk.targets)
        results, correct = [], 0
        for (start, stop), lr in zip(itertools.pairwise(chunk.edges), rates.tolist(), strict=True):
            optimizer.lr = lr
            results.append(stepper(images[start:stop], targets[start:stop]))
            correct += stepper.correct

        totals = self.team.total(np.array([*results, correct], np.float64))
        sizes = np.diff(chunk.edges)
        losses = self.task.per_sample(totals[:-1], sizes)
        if not np.isfinite(losses).all():
            raise self._divergence("loss", done + int(np.isfinite(losses).argmin()))
        self.team.share_statistics(self.model)
        loss_sum = float((losses * sizes).sum())
        position.step += chunk.steps
        position.loss_sum += loss_sum
        position.correct += int(totals[-1])
        self.history.curve.add(times, recipe.epochs, sizes, losses, rates)
        if recipe.average and times[-1] > (1 - recipe.average) * recipe.epochs:
            position.averaged_steps += chunk.steps
            share = chunk.steps / position.averaged_steps
            averaging.update_mean(self.mean, self.model.state_dict(), share)
        self.progress.advance(chunk.steps, len(images), loss_sum / len(images), optimizer.lr)

    def _end_epoch(self) -> None:
        position, history, recipe = self.position, self.history, self.recipe
        candidate = averaging.averaged_model(self.model, self.mean) if self.mean else self.model
        if self.mean or statistics.lag(candidate, self.batches.steps):
            statistics.measure(candidate, self.batches, position.first_epoch + history.epochs)
        weights = candidate.state_dict()
        if not all(np.isfinite(tensor).all() for tensor in weights.values()):
            raise self._divergence("weights", self.steps_done)
        self._validate(candidate)
        count = len(self.task.training)
        history.loss.append(position.loss_sum / count)
        if self.task.loss.takes_labels:
            history.accuracy.append(position.correct / count)
        history.lr.append(self.optimizer.lr)
        position.step, position.loss_sum, position.correct = 0, 0.0, 0
        if history.last_is_best():
            history.best_epoch, self.best = history.epochs, weights
        self._count_time()
        self.progress.epoch(history)

        self.optimizer.lr = position.lr
        votes = [bool(callback(self.trainer, history)) for callback in self.callbacks]
        position.lr = self.optimizer.lr
        stop = bool(self.team.total(np.array([sum(votes)]))[0])
        if history.epochs - history.best_epoch == recipe.patience:
            stop = True
            self.progress.say(f"stopping: no better on validation since epoch {history.best_epoch}")
        position.finished = stop or history.epochs == recipe.epochs
        if position.finished:
            history.problems = diagnosis.diagnose(history, self.task, position.lr)

    def _validate(self, model: Any) -> None:
        task, samples = self.task, self.task.validation
        if samples is None:
            return
        sums = np.zeros(2)
        for positions, output in metrics.outputs(model, samples, self.team):
            targets = samples.targets[samples.rows[positions]]
            loss, _ = task.loss(output, task.for_loss(targets))
            sums[0] += task.per_sample(loss, len(targets)) * len(targets)
            if task.classes is not None:
                sums[1] += np.sum(output.argmax(axis=1) == targets)
        loss, accuracy = (self.team.total(sums) / len(samples)).tolist()
        if not math.isfinite(loss):
            raise self._divergence("validation loss", self.steps_done)
        self.history.validation_loss.append(loss)
        if task.classes is not None:
            self.history.validation_accuracy.append(accuracy)

    def _divergence(self, what: str, steps_done: int) -> diagnosis.DivergenceError:
        cause = diagnosis.divergence_cause(self.task, self.position.lr, steps_done)
        kept = f" in {self.folder.file(MODEL)}" if self.folder else ""
        best = f". The weights of epoch {self.history.best_epoch} are kept{kept}"
        return diagnosis.DivergenceError(
            f"the {what} stopped being finite in epoch {self.history.epochs + 1}, after "
            f"{steps_done} steps; {cause}{best if self.best else ''}"
        )

    def _count_time(self) -> None:
        now = time.monotonic()
        self.history.seconds += now - self._clock
        self._clock = now

    def _keep_best(self) -> None:
        if self.best:
            self.model.load_state_dict(self.best)

    def _settings(self) -> dict[str, Any]:
        task, held = self.task, self.task.validation
        arrays = [task.training.images, task.training.targets]
        if held is not None and held.images is not task.training.images:
            arrays += [held.images, held.targets]
        settings: dict[str, Any] = specs.plain(
            vars(self.recipe)
            | {
                "schedule": identify(self.recipe.schedule),
                "augment": [identify(part) for part in self.recipe.augment],
                "model": specs.describe_layer(self.model),
                "optimizer": identify(self.optimizer),
                "loss": identify(task.loss),
                "data": fingerprint(*arrays),
                "classes": task.classes,
                "validation": 0 if held is None else len(held),
            }
        )
        return settings

    def _starting_point(self) -> Checkpoint | None:
        """The saved checkpoint; else, in a team, the leader's state for all to start from."""
        if self.folder is None or not self.folder.has(LAST):
            return self._checkpoint() if self.team.size > 1 else None
        saved = Checkpoint.read(self.folder.file(LAST))
        refuse_changes(saved.settings, self.settings, self.folder.path)
        return saved

    def _checkpoint(self) -> Checkpoint:
        groups = {
            "optimizer": self.optimizer.state_dict(self.model),
            "random": self.model.random_state(),
            "best": self.best,
            "mean": self.mean,
        }
        weights = self.model.state_dict()
        return Checkpoint(self.settings, self.position, self.history, weights, groups)

    def _restore(self, saved: Checkpoint) -> None:
        self.position, self.history = saved.position, saved.history
        self.model.load_state_dict(saved.weights)
        self.model.load_random_state(saved.groups.get("random", {}))
        self.optimizer.load_state_dict(self.model, saved.groups.get("optimizer", {}))
        self.best, self.mean = saved.groups.get("best", {}), saved.groups.get("mean", {})

    def _write_start(self) -> None:
        if self.folder is None:
            return
        if not self.folder.has(LAST):
            self._write_checkpoint(self.folder)
        elif self.best and not (self.position.finished and self.folder.has(MODEL)):
            self._write_best(self.folder)  # a kill may have left it an epoch ahead

    def _write_if_overdue(self) -> None:
        if self.folder is not None and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._write_checkpoint(self.folder)

    def _write_epoch(self) -> None:
        if self.folder is not None:
            if self.history.best_epoch == self.history.epochs:
                self._write_best(self.folder)
            self._write_checkpoint(self.folder)

    def _write_best(self, folder: RunFolder) -> None:
        folder.write(MODEL, modelfile.encode(modelfile.describe(self.model), self.best))

    def _write_checkpoint(self, folder: RunFolder) -> None:
        self._count_time()
        folder.write(LAST, self._checkpoint().encode(modelfile.describe(self.model)))
        self._saved_at = time.monotonic()
