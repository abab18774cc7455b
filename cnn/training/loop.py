"""One call of `fit`: epochs of steps, validation, and the checkpoints between them."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.models import modelfile
from cnn.models.description import describe_network, plain
from cnn.models.modelfile import Tensors
from cnn.models.module import Module
from cnn.models.tiling import Tiler
from cnn.nn.optim import Optimizer
from cnn.training import diagnosis
from cnn.training.batches import Batches, Chunk
from cnn.training.checkpoint import UNCONFIRMED, Checkpoint, Position, Saver, identify
from cnn.training.evaluation import Evaluation, Metrics, named_metrics, weighed_loss
from cnn.training.features import Learner
from cnn.training.folder import MODEL, RunFolder
from cnn.training.history import History
from cnn.training.problem import Problem
from cnn.training.progress import Progress
from cnn.training.recipe import Recipe
from cnn.training.samples import Inputs
from cnn.training.statistics import Statistics
from cnn.training.team import Team
from cnn.training.units import Units
from cnn.training.weights import Snapshots, update_mean


class Loop:
    """Creating one checks its arguments; `begin` checks the folder; `run` trains."""

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        problem: Problem,
        recipe: Recipe,
        team: Team,
        progress: bool = True,
        *,
        callbacks: Sequence[Callable[[History], object]] = (),
        metrics: Metrics = (),
        first_epoch: int = 0,
        precision: str | None = None,
    ) -> None:
        """`precision` is that of the steps, if not the model's."""
        self._precision = precision
        self.model, self.optimizer, self.problem = model, optimizer, problem
        self.recipe, self.team, self.callbacks = recipe, team, callbacks
        self.metrics = named_metrics(metrics)
        needs = {"patience": recipe.patience, "monitor": recipe.monitor, "metrics": metrics}
        for name in filter(needs.__getitem__, needs if problem.validation is None else ()):
            raise ValueError(f"{name} needs validation data: give validation a share such as 0.1")
        self._use(Learner(model, problem.training, problem.validation))
        self.progress = Progress(recipe.epochs, progress and team.rank == 0)
        self.position = Position(optimizer.lr, first_epoch)
        self.history = History(monitor=self._checked_monitor())
        self.best: Tensors = {}
        self.mean: Tensors = {}
        self.settings: dict[str, Any] = {}
        self._saver = Saver(None, team, model, self._checkpoint)
        self._units: Units | None = None
        self._weights = Snapshots(model)
        self._clock = time.monotonic()

    @property
    def precision(self) -> str:
        return self._precision or self.model.precision

    @property
    def steps_done(self) -> int:
        return self.history.epochs * self.batches.steps + self.position.step

    def first_batch(self) -> tuple[Inputs, Array]:
        inputs, encoded = next(next(self.batches.chunks(0)).batches())
        return inputs, self.problem.for_loss(encoded)

    def begin(self, folder: RunFolder | None, **other_settings: Any) -> None:
        """Continue from the checkpoint in `folder`, or write the first. Only rank 0 has one."""
        model, problem, team = self.model, self.problem, self.team
        self._saver.folder = folder
        saved = self._saver.read()
        if saved is not None and saved.position.from_format_1:
            problem.split(by_content=False)
            self._use(Learner(model, problem.training, problem.validation))
        if folder is not None or team.size > 1:
            self.settings = self._settings() | other_settings
        if not team.agrees(self.settings):
            raise ValueError("the ranks have different data or settings: give all the same")
        if saved is not None and self._saver.refuse_changes(saved, self.settings):
            self.progress.say(UNCONFIRMED)
        problem.describe(model)
        start = saved or team.from_leader(self._start)
        if start is not None:
            self._restore(start)
        if (scale := self.position.target_scale) is not None:
            self._units = Units.of(model.graph(), *map(np.array, scale))
        self._saver.write_start(self.best, self.position.finished)

    def run(self) -> History:
        """Train to the end, and leave the model with its best weights."""
        lr, self._clock = self.optimizer.lr, time.monotonic()
        try:
            if not self.position.finished:
                self._skip_frozen_body()
                self.progress.start(self.batches.steps, self.steps_done)
            while not self.position.finished:
                self._train_epoch()
        except diagnosis.DivergenceError:
            self._weights.load(self.best)
            self._saver.write_best(self.best)
            raise
        finally:
            self.optimizer.lr = lr
            self.progress.close()
        self._weights.load(self.best)
        for problem in self.history.problems:
            self.progress.say(f"warning: {problem}")
        return self.history

    def _use(self, learner: Learner) -> None:
        problem, model = self.problem, learner.model
        strata = problem.strata() if self.recipe.balance and problem.uneven else None
        self._learner = learner
        self.batches = Batches(
            learner.training, self.recipe, model.min_batch(model.input_shape), strata
        )
        self._stepper = self.team.stepper(model, self.optimizer, problem.loss, self._precision)
        self._statistics = Statistics(model.graph(training=True))

    def _skip_frozen_body(self) -> None:
        if self.recipe.augment or self.recipe.epochs == 1:
            return
        whole = Learner(self.model, self.problem.training, self.problem.validation)
        if (body := whole.frozen_body()) != self._learner.body:
            self._use(whole if body is None else whole.after(body))

    def _train_epoch(self) -> None:
        position, saver = self.position, self._saver
        for chunk in self.batches.chunks(position.first_epoch + self.history.epochs, position.step):
            self._train_chunk(chunk)
            # An iterable would shuffle anew, so it can be taken up again only at its start.
            if position.step < self.batches.steps and self.problem.training.source.shuffled_by_us:
                saver.write_if_overdue(self.best)
        self._end_epoch()
        saver.write_epoch(self.best, position.finished)

    def _train_chunk(self, chunk: Chunk) -> None:
        position, recipe, optimizer = self.position, self.recipe, self.optimizer
        problem, stepper, units, done = self.problem, self._stepper, self._units, self.steps_done
        times = (done + 0.5 + np.arange(chunk.steps)) / self.batches.steps
        rates = np.broadcast_to(recipe.schedule(position.lr, times, recipe.epochs), times.shape)
        counted = np.add.reduceat(problem.task.counted(chunk.targets), chunk.edges[:-1]).tolist()
        targets = problem.for_loss(units.standardise(chunk.targets) if units else chunk.targets)
        steps = zip(chunk._replace(targets=targets).batches(), rates.tolist(), counted, strict=True)
        optimizer.lr, optimizer.lr = rates.min(), rates.max()  # checked here, and not in each step
        results, correct, settings = [], 0, vars(optimizer)
        with units.standardised() if units else contextlib.nullcontext():
            for batch, lr, count in steps:
                settings["lr"] = lr
                results.append(stepper(*batch) if count else 0)  # or its mean would be 0 / 0
                correct += count and stepper.correct

        totals = self.team.total(np.array([*results, correct], np.float64))
        sizes = np.diff(chunk.edges)
        losses = totals[:-1] / (sizes if problem.loss_is_a_sum else 1)
        losses *= units.loss_factor(problem.loss) if units else 1
        if not np.isfinite(losses).all():
            raise self._divergence("loss", done + int(np.isfinite(losses).argmin()))
        self.team.share_statistics(self._statistics.parameters)
        loss_sum = float((losses * sizes).sum())
        position.step += chunk.steps
        position.loss_sum += loss_sum
        position.correct += int(totals[-1])
        position.counted += sum(counted)
        self.history.curve.add(times, recipe.epochs, sizes, losses, rates)
        if recipe.average and times[-1] > (1 - recipe.average) * recipe.epochs:
            position.averaged_steps += chunk.steps
            update_mean(self.mean, self._weights.take(), chunk.steps / position.averaged_steps)
        self.progress.advance(chunk.steps, len(targets), loss_sum / len(targets), optimizer.lr)

    def _end_epoch(self) -> None:
        position, history, recipe = self.position, self.history, self.recipe
        weights, noise = self._judge()
        history.loss.append(position.loss_sum / len(self.problem.training))
        if self.problem.loss.takes_labels:
            history.accuracy.append(position.correct / max(position.counted, 1))
        history.lr.append(self.optimizer.lr)
        position.step, position.loss_sum, position.correct, position.counted = 0, 0.0, 0, 0
        record = history.record_epoch()
        if record == history.epochs or np.ptp(history.merits()[[record - 1, -1]]) < noise:
            history.best_epoch, self.best = history.epochs, weights
        self._count_time()
        self.progress.epoch(history)

        self.optimizer.lr = position.lr
        votes = [bool(callback(history)) for callback in self.callbacks]
        position.lr = self.optimizer.lr
        stop = bool(self.team.total(np.array([sum(votes)]))[0])
        if history.epochs - record == recipe.patience:
            stop = True
            self.progress.say(f"stopping: no better on validation since epoch {record}")
        position.finished = stop or history.epochs == recipe.epochs
        if position.finished:
            balanced = self.batches.strata is not None
            history.problems = diagnosis.diagnose(history, self.problem, position.lr, balanced)
        elif self.callbacks:  # one may have frozen or thawed a layer
            self._statistics = Statistics(self._learner.model.graph(training=True))
            self._skip_frozen_body()

    def _judge(self) -> tuple[Tensors, float]:
        """The epoch's weights, and by how much they may fall short of the record by chance."""
        position, history, held = self.position, self.history, self._learner.validation
        is_last = history.epochs + 1 == self.recipe.epochs
        is_used = is_last or held or self.callbacks or self.settings  # kept for files and ranks
        with self._weights.trying(self.mean):
            if is_used and (self.mean or self._statistics.lag(self.batches.steps)):
                chunks = self.batches.chunks(position.first_epoch + history.epochs)
                self._statistics.measure(self._learner.model, chunks)
            weights = self._weights.take()
            if not self._weights.finite:
                raise self._divergence("weights", self.steps_done)
            if held is None:
                return weights, 0
            result = self._evaluate(held)
        if not math.isfinite(result["loss"]):
            raise self._divergence("validation loss", self.steps_done)
        for name, value in result.items():
            history.validation.setdefault(name, []).append(value)
        history.monitor = history.monitor or next(iter(result))
        if self.recipe.monitor or position.from_format_1 or not result.task.are_few(result.records):
            return weights, 0
        return weights, result.task.noise(result.records)

    def _evaluate(self, samples: Any) -> Evaluation:
        problem, units = self.problem, self._units
        plain_loss = weighed_loss(problem.loss, problem.task, self.model)

        def loss(outputs: Any, encoded: Array) -> Array:
            if units is None:
                return plain_loss(outputs, encoded)
            first = outputs[0] if isinstance(outputs, tuple) else outputs
            standard = plain_loss(units.standardise(first), units.standardise(encoded))
            return standard * [units.loss_factor(problem.loss), 1]

        parts: dict[str, Any] = {"task": problem.task, "loss": loss, "metrics": self.metrics}
        return Evaluation.of(self._learner.model, samples, "validation", self.team, **parts)

    def _checked_monitor(self) -> str | None:
        if (monitor := self.recipe.monitor) is None:
            return None
        names = [*self.problem.task.measure_names, "loss", *self.metrics]
        if (name := monitor.removeprefix("-").removeprefix("validation_")) not in names:
            raise ValueError(f"monitor must be one of {', '.join(names)}, not {monitor!r}")
        if name == "balanced_accuracy":
            self.problem.report_balanced_accuracy()
        return "-" * monitor.startswith("-") + name

    def _divergence(self, what: str, steps_done: int) -> diagnosis.DivergenceError:
        cause = diagnosis.divergence_cause(self.problem, self.position.lr, steps_done)
        kept = f" in {self._saver.folder.file(MODEL)}" if self._saver.folder else ""
        best = f". The weights of epoch {self.history.best_epoch} are kept{kept}"
        return diagnosis.DivergenceError(
            f"the {what} stopped being finite in epoch {self.history.epochs + 1}, after "
            f"{steps_done} steps; {cause}{best if self.best else ''}"
        )

    def _count_time(self) -> None:
        now = time.monotonic()
        self.history.seconds += now - self._clock
        self._clock = now

    def _settings(self) -> dict[str, Any]:
        problem = self.problem
        settings = vars(self.recipe) | {
            "schedule": identify(self.recipe.schedule),
            "augment": [identify(part) for part in self.recipe.augment],
            "model": describe_network(self.model)["network"],
            "precision": self.precision,
            "optimizer": identify(self.optimizer),
            "loss": identify(problem.given_loss),
            "metrics": list(self.metrics),
            "data": problem.fingerprint(),
            "task": problem.task.name,
            "classes": problem.task.classes,
            "validation": len(problem.validation or ()),
        }
        return dict(plain(settings))

    def _start(self) -> Checkpoint | None:
        """Prepare a new run. In a team, all start from the state that this returns."""
        problem = self.problem
        scale = problem.task.target_scale(problem.targets, problem.loss)
        if scale is not None and (units := Units.of(self.model.graph(), *scale)) is not None:
            inputs, targets = problem.training.read(slice(0, None, self.batches.steps))
            units.adopt(Tiler(self.model)(inputs), targets)
            self.position.target_scale = plain(scale)
        return self._checkpoint() if self.team.size > 1 else None

    def _checkpoint(self) -> Checkpoint:
        self._count_time()
        groups = {
            "optimizer": self.optimizer.state_dict(self.model),
            "random": self.model.random_state(),
            "best": self.best,
            "mean": self.mean,
        }
        if self.callbacks:  # one may have frozen or thawed a layer
            flags = [parameter.frozen for parameter in self.model._named_parameters().values()]
            groups["frozen"] = {"flags": np.array(flags)}
        about = modelfile.annotations(self.model)
        weights = self._weights.take()
        return Checkpoint(self.settings, self.position, self.history, weights, groups, about)

    def _restore(self, saved: Checkpoint) -> None:
        self.position, self.history = saved.position, saved.history
        self.model.load_state_dict(saved.weights)
        self.model.load_random_state(saved.groups.get("random", {}))
        if frozen := saved.groups.get("frozen"):
            parameters = self.model._named_parameters().values()
            for parameter, flag in zip(parameters, frozen["flags"], strict=True):
                parameter.frozen = flag
            self._use(self._learner)
        self.optimizer.load_state_dict(self.model, saved.groups.get("optimizer", {}))
        self.best, self.mean = saved.groups.get("best", {}), saved.groups.get("mean", {})
        self.model.input_rule = modelfile.input_rule_in(saved.description)
