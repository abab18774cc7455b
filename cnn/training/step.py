"""One training step as one compiled program: forward, loss, backward and update."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import FLOAT32, Array, as_batch, as_batches, as_port, fill
from cnn.core.parameter import mark_changed
from cnn.nn.base import Layer
from cnn.nn.losses import CompiledLoss, Loss, Meter
from cnn.nn.optim import Optimizer
from cnn.plan.builder import Plan, Value
from cnn.plan.cache import PlanCache
from cnn.run.sessions import start_plan

Exchange = Callable[[list[Array]], None]


class StepSession:
    """Its program takes the inputs, and then what each of `meters` prepares.

    `judged` says which of several outputs have targets of their own.
    """

    def __init__(
        self,
        stepper: "Stepper",
        shapes: Sequence[Shape],
        judged: tuple[bool, ...] | None,
    ) -> None:
        model, loss, exchange = stepper.model, stepper.loss, stepper.exchange
        graph = model.graph(*(shape[1:] for shape in shapes), training=True)
        graph = replace(graph, precision=stepper.precision or graph.precision)
        plan, _, outputs = start_plan(graph, shapes[0][0], with_loss=True)
        plan.name, self.takes_tuple = type(loss).__name__, False
        if graph.several and not isinstance(loss, CompiledLoss):
            self.meters = [_judge_together(plan, loss, outputs)]
        else:
            if graph.several:
                outputs, self.takes_tuple = _chosen(outputs, judged), True
            self.meters = [
                loss._lower(plan, y, port) for port, y in enumerate(outputs, len(shapes))
            ]
            for y, meter in zip(outputs, self.meters, strict=True):
                plan.send(y, meter.dy)
        plan.add_backward()
        learned = [weight for weight in model._trainable().values() if weight in plan.learned]
        if not learned:
            raise ValueError("the model has nothing to train: it has no weights, or all are frozen")
        needs_gradients = exchange is not None or stepper.optimizer.clip_norm is not None
        updaters = {} if needs_gradients else plan.take_updaters()
        steps = [*plan.setup, *plan.take_steps()]
        if exchange is not None:
            gradients = [parameter.gradient.reshape(-1) for parameter in learned]
            plan.name = ""
            plan.add_python(lambda _: exchange(gradients), what="exchange")
        update, self.settings = stepper.optimizer._lower(plan, learned, updaters)
        (self.program,) = plan.compile([*steps, *plan.take_steps(), *update])
        self.bytes, self.changed = plan.bytes, plan.changed + learned


def _chosen(outputs: list[Value], judged: tuple[bool, ...] | None) -> list[Value]:
    if judged is None or len(judged) != len(outputs) or not any(judged):
        raise ValueError(
            f"the model has {len(outputs)} outputs in training: give a tuple with the targets of "
            "each (None to leave one out), or a cnn.Loss of your own, which gets them all"
        )
    return [y for y, wanted in zip(outputs, judged, strict=True) if wanted]


def _judge_together(plan: Plan, loss: Loss, outputs: list[Value]) -> Meter:
    """A user's loss of several outputs. It returns a gradient, or None, for each."""
    dys, totals, held = [plan.value(y.shape) for y in outputs], np.zeros(2), [None]

    def prepare(targets: Any) -> Array:
        held[0] = targets
        return totals  # any array: no kernel reads this port

    def run(samples: int) -> None:
        arrays: Any = tuple(np.array(y.view(samples, FLOAT32), order="C") for y in outputs)
        targets: Any = held[0]
        totals[0], gradients = loss.compute(arrays, targets)
        if loss.takes_labels:
            totals[1] = np.count_nonzero(arrays[0].argmax(axis=1) == targets)
        if not isinstance(gradients, list | tuple) or len(gradients) != len(dys):
            raise ValueError(f"{type(loss).__name__} must return a tuple of {len(dys)} gradients")
        for dy, array, gradient in zip(dys, arrays, gradients, strict=True):
            given = np.zeros_like(array) if gradient is None else gradient
            fill(dy.view(samples, FLOAT32), given, f"a gradient from {type(loss).__name__}")

    plan.add_python(run, *outputs, *dys)
    for y, dy in zip(outputs, dys, strict=True):
        plan.send(y, dy)
    return Meter(dys[0], prepare, totals)


class Stepper:
    """`exchange` may change the gradients before each update. `precision` overrides the model's."""

    def __init__(
        self,
        model: Layer,
        optimizer: Optimizer,
        loss: Loss,
        precision: str | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        self.precision = precision
        self.model, self.optimizer, self.loss, self.exchange = model, optimizer, loss, exchange
        self.correct = 0  # how many samples the last step classified right, before its update
        self._sessions: PlanCache[StepSession] = PlanCache()

    def session(self, batches: Sequence[Array], targets: Any) -> StepSession:
        shapes = [batch.shape for batch in batches]
        judged = tuple(one is not None for one in targets) if type(targets) is tuple else None
        key = *shapes, judged, self.optimizer.clip_norm is None
        return self._sessions.get(key, lambda: StepSession(self, shapes, judged))

    def __call__(self, x: Any, targets: Any) -> float:
        """Updates the model. Returns the batch's loss before the update."""
        batches = as_batches(self.model._inputs(x)) if type(x) is tuple else [as_batch(x)]
        if not (count := len(batches[0])):
            raise ValueError("a training step needs at least one sample, but x is empty")
        session = self.session(batches, targets)
        first, *others = session.meters
        ports = [as_port(batch, FLOAT32) for batch in batches]
        if session.takes_tuple:
            given = (one for one in targets if one is not None)
            ports += [meter.prepare(one) for meter, one in zip(session.meters, given, strict=True)]
        else:
            ports.append(first.prepare(targets))
        session.settings[:] = self.optimizer._settings()
        try:
            session.program.run(count, *ports)
        finally:
            mark_changed(session.changed)
        loss, correct = first.totals.tolist()
        for meter in others:
            loss += meter.totals[0]
        self.correct = int(correct)
        return float(loss)
