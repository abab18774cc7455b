"""One training step as one compiled program: forward, loss, backward and update."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from cnn.core.arguments import Shape
from cnn.core.arrays import FLOAT32, Array, as_batch, as_port
from cnn.core.parameter import mark_changed
from cnn.nn.base import Layer
from cnn.nn.losses import Loss
from cnn.nn.optim import Optimizer
from cnn.plan.runner import PlanCache
from cnn.plan.sessions import start_plan

Exchange = Callable[[list[Array]], None]


class StepSession:
    def __init__(
        self,
        model: Layer,
        optimizer: Optimizer,
        loss: Loss,
        shape: Shape,
        exchange: Exchange | None = None,
    ) -> None:
        plan, x, y = start_plan(model, shape, training=True, with_loss=True)
        plan.name = type(loss).__name__
        self.meter = loss._lower(plan, y)
        plan.add_backward(y, self.meter.dy, x)
        learned = list(model._trainable().values())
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

    def session(self, shape: Shape) -> StepSession:
        parts = self.model, self.optimizer, self.loss
        key = shape, self.optimizer.clip_norm is None
        return self._sessions.get(key, lambda: StepSession(*parts, shape, self.exchange))

    def __call__(self, x: ArrayLike, targets: ArrayLike) -> float:
        """Updates the model. Returns the batch's loss before the update."""
        batch = as_batch(x)
        if not len(batch):
            raise ValueError("a training step needs at least one sample, but x is empty")
        session = self.session(batch.shape)
        port = session.meter.prepare(targets)
        session.settings[:] = self.optimizer._settings()
        try:
            session.program.run(len(batch), as_port(batch, FLOAT32), port)
        finally:
            mark_changed(session.changed)
        loss, correct = session.meter.totals.tolist()
        self.correct = int(correct)
        return float(loss)
