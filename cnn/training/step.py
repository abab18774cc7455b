"""One training step as one compiled program: forward, loss, backward and update."""

from collections.abc import Callable, Sequence
from typing import Any

from cnn.core.arguments import Shape
from cnn.core.arrays import FLOAT32, Array, as_batch, as_batches, as_port
from cnn.core.parameter import mark_changed
from cnn.nn.base import Layer
from cnn.nn.losses import Loss
from cnn.nn.optim import Optimizer
from cnn.plan.cache import PlanCache
from cnn.run.sessions import start_plan

Exchange = Callable[[list[Array]], None]


class StepSession:
    def __init__(
        self,
        model: Layer,
        optimizer: Optimizer,
        loss: Loss,
        shapes: Sequence[Shape],
        exchange: Exchange | None = None,
    ) -> None:
        graph = model.graph(*(shape[1:] for shape in shapes), training=True)
        ports = [0, *range(2, len(shapes) + 1)]  # the targets have port 1
        plan, _, (y, *_) = start_plan(graph, shapes[0][0], with_loss=True, ports=ports)
        plan.name = type(loss).__name__
        self.meter = loss._lower(plan, y)
        plan.send(y, self.meter.dy)
        plan.add_backward()
        learned = [
            parameter for parameter in model._trainable().values() if parameter in plan.learned
        ]
        if not learned:
            raise ValueError("the model has nothing to train: it has no weights, or all are frozen")
        steps = [*plan.setup, *plan.take_steps()]
        if exchange is not None:
            gradients = [parameter.gradient.reshape(-1) for parameter in learned]
            plan.name = ""
            plan.add_python(lambda _: exchange(gradients), what="exchange")
        update, self.settings = optimizer._lower(plan, learned)
        (self.program,) = plan.compile([*steps, *plan.take_steps(), *update])
        self.bytes, self.changed = plan.bytes, plan.changed + learned


class Stepper:
    """`exchange`, if given, may change the gradients in place before each update."""

    def __init__(
        self, model: Layer, optimizer: Optimizer, loss: Loss, exchange: Exchange | None = None
    ) -> None:
        self.model, self.optimizer, self.loss, self.exchange = model, optimizer, loss, exchange
        self.correct = 0  # how many samples the last step classified right, before its update
        self._sessions: PlanCache[StepSession] = PlanCache()

    def session(self, *shapes: Shape) -> StepSession:
        parts = self.model, self.optimizer, self.loss
        key = shapes, self.optimizer.clip_norm is None
        return self._sessions.get(key, lambda: StepSession(*parts, shapes, self.exchange))

    def __call__(self, x: Any, targets: Any) -> float:
        """Updates the model. Returns the batch's loss before the update."""
        batch, *others = as_batches(self.model._inputs(x)) if type(x) is tuple else (as_batch(x),)
        if not len(batch):
            raise ValueError("a training step needs at least one sample, but x is empty")
        session = self.session(batch.shape, *[other.shape for other in others])
        port = session.meter.prepare(targets)
        session.settings[:] = self.optimizer._settings()
        try:
            session.program.run(
                len(batch),
                as_port(batch, FLOAT32),
                port,
                *[as_port(other, FLOAT32) for other in others],
            )
        finally:
            mark_changed(session.changed)
        loss, correct = session.meter.totals.tolist()
        self.correct = int(correct)
        return float(loss)
