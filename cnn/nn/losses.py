"""Losses. Calling one returns the loss and its gradient with respect to the output."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arguments import Shape, choice, number, numbers, whole_number
from cnn.core.arrays import FLOAT32, Array, as_batch, as_port, fill
from cnn.lower.losses import Outputs, add_cross_entropy, add_pointwise_loss
from cnn.lower.rearrange import reshape
from cnn.plan.builder import Plan, Value
from cnn.plan.cache import PlanCache

TARGET_PORT = 1
Weights = Sequence[float] | Array | float | None


class Meter(NamedTuple):
    """A loss's place in a plan."""

    dy: Value
    prepare: Callable[[ArrayLike], Array]  # checks a batch's targets, and returns their port
    totals: Array  # after a run: the loss, and how many samples or pixels were classified right


class Loss:
    """The base class. For a loss of your own, define `compute`."""

    takes_labels: ClassVar[bool] = False  # its targets are class indices

    def compute(self, output: Array, target: Array) -> tuple[float, Array]:
        """The batch's loss, and its gradient with respect to `output`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(output, target)")

    def __call__(self, output: ArrayLike, target: ArrayLike) -> tuple[float, Array]:
        loss, dy = self.compute(np.asarray(output), np.asarray(target))
        return float(loss), dy

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, read from attributes of the same names."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.config().items())
        return f"{type(self).__name__}({arguments})"

    def _lower(self, plan: Plan, y: Value, port: int = TARGET_PORT) -> Meter:
        dy, totals, dtype, held = plan.value(y.shape), np.zeros(2), plan.dtype, [np.empty(0)]

        def prepare(target: ArrayLike) -> Array:
            held[0] = np.asarray(target)
            if held[0].shape[:1] != (y.count,):
                raise ValueError(f"{y.count} samples have targets of shape {held[0].shape}")
            return totals  # any array: no kernel reads this port

        def run(samples: int) -> None:
            output = np.array(y.view(samples, dtype), order="C")
            if self.takes_labels:
                totals[1] = np.count_nonzero(output.argmax(axis=1) == held[0])
            totals[0], gradient = self(output, held[0])
            fill(dy.view(samples, dtype), gradient, f"the gradient from {type(self).__name__}")

        plan.add_python(run, y, dy)
        return Meter(dy, prepare, totals)


class _Session:
    """A compiled loss on its own."""

    def __init__(self, loss: "CompiledLoss", shape: Shape) -> None:
        plan = Plan(runtime.kernels_for(), FLOAT32, shape[0], training=True)
        rows = plan.read(plan.value((math.prod(shape[1:]),)), 0, shape[1:])
        self.meter = loss._lower_rows(plan, Outputs(rows, shape[1:], TARGET_PORT))
        plan.write(self.meter.dy, 2, shape[1:])
        (self.program,) = plan.compile(plan.take_steps())
        self.bytes = plan.bytes


class CompiledLoss(Loss):
    def __init__(self, weight: Weights, reduction: str) -> None:
        self.weight = None if weight is None else numbers("weight", weight, 0)
        self.reduction = choice("reduction", reduction, "mean", "sum")
        self._idle: list[PlanCache[_Session]] = []  # one is taken out by each running thread

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__ and {"compute", "__call__"} & vars(cls).keys():
            raise TypeError(f"training would never call {cls.__name__}'s code: subclass cnn.Loss")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"{name} is fixed: make a new {type(self).__name__} instead")
        super().__setattr__(name, value)

    def compute(self, output: Array, target: Array) -> tuple[float, Array]:
        y = as_batch(output, "output")
        dy = np.empty(y.shape, FLOAT32)
        if not len(y) and not target.size:
            return (math.nan if self.reduction == "mean" else 0.0), dy
        if not len(y):
            raise ValueError(f"an empty batch has targets of shape {target.shape}")
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = PlanCache()
        session = cache.get(y.shape, lambda: _Session(self, y.shape))
        port = session.meter.prepare(target)
        session.program.run(len(y), as_port(y, FLOAT32), port, as_port(dy, FLOAT32))
        loss = float(session.meter.totals[0])
        self._idle.append(cache)
        return loss, dy

    def _lower(self, plan: Plan, y: Value, port: int = TARGET_PORT) -> Meter:
        plan.name = type(self).__name__
        rows = y if len(y.shape) == 1 else reshape(plan, y, (math.prod(y.shape),))
        meter = self._lower_rows(plan, Outputs(rows, y.shape, port))
        return meter if rows is y else meter._replace(dy=reshape(plan, meter.dy, y.shape))

    def _lower_rows(self, plan: Plan, y: Outputs) -> Meter:
        raise NotImplementedError

    def _values(self, target: ArrayLike, shape: Shape) -> Array:
        """Targets that must be numbers, shaped like the output."""
        values, name = np.asarray(target), type(self).__name__
        if values.dtype.kind not in "fiub":
            raise TypeError(f"{name}'s targets must be numbers, not {values.dtype}")
        if values.shape != shape:
            raise ValueError(f"{name} needs targets of shape {shape}, not {values.shape}")
        if values.dtype == np.uint8 and values.ndim > 3 and values.max(initial=0) > 1:
            values = values / np.float32(255)  # pixels, as in an input, unless it is a mask
        return values.astype(FLOAT32, copy=False)


class ClassLoss(CompiledLoss):
    """Compares scores (N, classes, ...) with a class for each sample or pixel."""

    takes_labels = True
    _takes_logits: ClassVar[bool]
    label_smoothing = 0.0

    def __init__(self, weight: Weights, ignore_index: int, reduction: str) -> None:
        super().__init__(weight, reduction)
        self.ignore_index = whole_number("ignore_index", ignore_index, -(2**31))

    def _lower_rows(self, plan: Plan, y: Outputs) -> Meter:
        name, batch = type(self).__name__, plan.batch
        if not y.shape:
            raise ValueError(f"{name} takes scores of shape (N, classes, ...), not ({batch},)")
        classes, shape = y.shape[0], (batch, *y.shape[1:])
        if self.weight is not None and len(self.weight) != classes:
            raise ValueError(f"weight has {len(self.weight)} entries for {classes} classes")
        weights, soft = np.full(classes, self.weight or 1, np.float64), np.zeros(1, np.intp)
        dy, scale, totals = add_cross_entropy(
            plan, y, weights, self.label_smoothing, self.ignore_index, soft, self._takes_logits
        )

        def prepare(target: ArrayLike) -> Array:
            given = np.asarray(target)
            if given.dtype.kind == "f" and self._takes_logits and given.ndim > len(shape):
                soft[0], total = True, float(math.prod(shape))
                given = np.ascontiguousarray(self._values(given, (batch, *y.shape)))
            else:
                soft[0], given = False, _as_labels(given, shape)
                total = self._total_weight(given.reshape(-1), weights)
            if self.reduction == "mean":
                scale[0] = 1 / total if total else math.nan
            return given.reshape(batch, -1)

        return Meter(dy, prepare, totals)

    def _total_weight(self, labels: Array, weights: Array) -> float:
        """That of the labels which count. It also checks their range."""
        classes, ignored, count = len(weights), self.ignore_index, len(labels)
        unsigned = labels.view(np.uint64)  # negative labels are then the largest of all
        if 0 <= ignored < classes or unsigned[unsigned.argmax()] >= classes:
            counted = labels != ignored
            if (wrong := counted & (unsigned >= classes)).any():
                raise ValueError(
                    f"label {labels[wrong][0]} is out of range: with {classes} outputs, labels run "
                    f"from 0 to {classes - 1}"
                )
            count = int(np.count_nonzero(counted))
            labels = labels if self.weight is None else labels[counted]
        return count if self.weight is None else float(weights[labels].sum())


def _as_labels(labels: Array, shape: Shape) -> Array:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be class indices of an integer type, not {labels.dtype}")
    if labels.shape != shape:
        raise ValueError(f"{shape[0]} samples need labels of shape {shape}, not {labels.shape}")
    return np.require(labels, np.int64, ["C", "A"]) if labels.ndim > 1 else labels.astype(np.int64)


class CrossEntropyLoss(ClassLoss):
    """Softmax and negative log-likelihood, of logits (N, classes, ...).

    The targets are class indices (N, ...), or probabilities shaped like the logits.
    """

    _takes_logits = True

    def __init__(
        self,
        weight: Weights = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index, reduction)
        self.label_smoothing = number("label_smoothing", label_smoothing, 0, 1)


class NLLLoss(ClassLoss):
    """Negative log-likelihood, of log-probabilities (N, classes, ...) and indices (N, ...)."""

    _takes_logits = False

    def __init__(
        self, weight: Weights = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, ignore_index, reduction)


class PointwiseLoss(CompiledLoss):
    """Compares each output with a target of its own."""

    _kind: ClassVar[str]  # a constant of loss.pyx
    pos_weight: tuple[float, ...] | None = None
    beta: float | None = None

    def _lower_rows(self, plan: Plan, y: Outputs) -> Meter:
        shape = (plan.batch, *y.shape)
        weights, settings = (self._per_output(name, y.shape) for name in ("weight", "pos_weight"))
        settings = settings if self.beta is None else (self.beta,)
        dy, scale, totals = add_pointwise_loss(plan, y, self._kind, weights, settings)
        scale[0] = 1 / math.prod(shape) if self.reduction == "mean" else 1

        def prepare(target: ArrayLike) -> Array:
            values = self._values(target, shape)
            if self._kind == "BINARY_ENTROPY":
                _check_probabilities(values, "targets")
            return as_port(values, FLOAT32)

        return Meter(dy, prepare, totals)

    def _per_output(self, name: str, shape: Shape) -> tuple[float, ...]:
        weights, outputs = getattr(self, name) or (1.0,), (*shape, 1)[0]
        if len(weights) not in (1, outputs):
            raise ValueError(f"{name} has {len(weights)} entries, but the output has {outputs}")
        if len(weights) > 1 and len(shape) > 1:
            raise ValueError(
                f"{type(self).__name__} takes a weight for each output only for (N, outputs)"
            )
        return weights


def _check_probabilities(values: Array, what: str) -> None:
    if values.size and (values.min() < 0 or values.max() > 1):
        raise ValueError(
            f"BCELoss needs {what} from 0 to 1, not {values.min():g} to {values.max():g}"
            + ("; for logits, use BCEWithLogitsLoss" if what == "outputs" else "")
        )


class MSELoss(PointwiseLoss):
    """The mean squared error."""

    _kind = "SQUARED_ERROR"

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(None, reduction)


class L1Loss(PointwiseLoss):
    """The mean absolute error."""

    _kind, beta = "SMOOTH_L1", 0.0

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(None, reduction)


class SmoothL1Loss(PointwiseLoss):
    """error² / (2 beta) within `beta` of the target, and |error| - beta / 2 beyond."""

    _kind = "SMOOTH_L1"

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(None, reduction)
        self.beta = number("beta", beta)


class BCELoss(PointwiseLoss):
    """Binary cross-entropy of probabilities."""

    _kind = "BINARY_ENTROPY"

    def __init__(self, weight: Weights = None, *, reduction: str = "mean") -> None:
        super().__init__(weight, reduction)

    def _lower_rows(self, plan: Plan, y: Outputs) -> Meter:
        rows, dtype = y.rows, plan.dtype
        plan.add_python(
            lambda count: _check_probabilities(rows.view(count, dtype), "outputs"), rows
        )
        return super()._lower_rows(plan, y)


class BCEWithLogitsLoss(PointwiseLoss):
    """Sigmoid and binary cross-entropy in one, which is stable for any logit."""

    _kind = "BINARY_ENTROPY_OF_LOGITS"

    def __init__(
        self, weight: Weights = None, *, reduction: str = "mean", pos_weight: Weights = None
    ) -> None:
        super().__init__(weight, reduction)
        self.pos_weight = None if pos_weight is None else numbers("pos_weight", pos_weight, 0)
