"""Losses. Calling one returns the loss and its gradient with respect to the output."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arguments import Shape, choice, number, numbers, whole_number
from cnn.core.arrays import FLOAT32, Array, as_batch, as_port
from cnn.nn.numpy_bridge import fill
from cnn.plan.builder import Plan, Value
from cnn.plan.runner import PlanCache

TARGET_PORT = 1
Weights = Sequence[float] | Array | float | None


class Meter(NamedTuple):
    """A loss's place in a plan."""

    dy: Value
    prepare: Callable[[ArrayLike], Array]  # checks a batch's targets, and returns their port
    totals: Array  # after a run: the loss, and how many samples were classified right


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

    def _lower(self, plan: Plan, y: Value) -> Meter:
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

    def __init__(self, loss: Loss, shape: Shape) -> None:
        plan = Plan(runtime.kernels_for(), FLOAT32, shape[0], training=True)
        self.meter = loss._lower(plan, plan.read(plan.value(shape[1:]), 0))
        plan.write(self.meter.dy, 2)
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

    def _add(
        self, plan: Plan, y: Value, kernel: Any, *arguments: Any
    ) -> tuple[Value, Array, Array]:
        """Adds the kernel. Returns dy, the scale to set before each run, and the totals."""
        dy, scale, results = plan.value(y.shape), np.ones(1), np.zeros((plan.batch, 2))
        weights, totals = _per_channel("weight", self.weight, y), np.zeros(2)
        plan.name = type(self).__name__
        plan.add(kernel(*arguments, y, dy, scale, results, weights))
        plan.add_last(plan.kernels.LossTotal(scale, results, totals), "")
        return dy, scale, totals


def _per_channel(name: str, weights: tuple[float, ...] | None, y: Value) -> Array:
    if weights is not None and len(weights) not in (1, y.channels):
        raise ValueError(f"{name} has {len(weights)} entries, but the output has {y.channels}")
    return np.full(y.channels, weights or 1, np.float64)


class CrossEntropyLoss(CompiledLoss):
    """Softmax and negative log-likelihood, of logits (N, classes) and class indices (N,)."""

    takes_labels = True

    def __init__(
        self,
        weight: Weights = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction)
        self.ignore_index = whole_number("ignore_index", ignore_index, -(2**31))
        self.label_smoothing = number("label_smoothing", label_smoothing, 0, 1)

    def _lower(self, plan: Plan, y: Value) -> Meter:
        if len(y.shape) != 1:
            raise ValueError(
                f"CrossEntropyLoss takes logits of shape (N, classes), not {(plan.batch, *y.shape)}"
            )
        if self.weight is not None and len(self.weight) != y.channels:
            raise ValueError(f"weight has {len(self.weight)} entries for {y.channels} classes")
        arguments = TARGET_PORT, self.label_smoothing, self.ignore_index
        dy, scale, totals = self._add(plan, y, plan.kernels.CrossEntropy, *arguments)
        batch, classes, ignored = plan.batch, y.channels, self.ignore_index
        weights = None if self.weight is None else np.array(self.weight)

        def prepare(target: ArrayLike) -> Array:
            labels = counted = _as_labels(target, batch)
            # As unsigned numbers, negative labels are the largest of all.
            if 0 <= ignored < classes or not 0 <= labels[labels.view(np.uint64).argmax()] < classes:
                counted = labels[labels != ignored]
                if (wrong := counted[(counted < 0) | (counted >= classes)]).size:
                    raise ValueError(
                        f"label {wrong[0]} is out of range: with {classes} outputs, labels run "
                        f"from 0 to {classes - 1}"
                    )
            if self.reduction == "mean":
                total = len(counted) if weights is None else weights[counted].sum()
                scale[0] = 1 / total if total else math.nan
            return labels

        return Meter(dy, prepare, totals)


def _as_labels(target: ArrayLike, batch: int) -> Array:
    labels = np.asarray(target)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be class indices of an integer type, not {labels.dtype}")
    if labels.shape != (batch,):
        raise ValueError(f"{batch} samples need labels of shape ({batch},), not {labels.shape}")
    return labels.astype(np.int64)


class PointwiseLoss(CompiledLoss):
    """Compares each output with a target of its own."""

    _kind: ClassVar[str]  # a constant of loss.pyx
    pos_weight: tuple[float, ...] | None = None

    def _lower(self, plan: Plan, y: Value) -> Meter:
        name, shape, kind = type(self).__name__, (plan.batch, *y.shape), self._kind
        arguments = (
            getattr(plan.kernels, kind),
            plan.read(plan.value(y.shape), TARGET_PORT),
            _per_channel("pos_weight", self.pos_weight, y),
        )
        if len(y.shape) > 1 and max(len(self.weight or ()), len(self.pos_weight or ())) > 1:
            raise ValueError(f"{name} takes a weight for each output only for (N, outputs)")
        dy, scale, totals = self._add(plan, y, plan.kernels.PointwiseLoss, *arguments)
        scale[0] = 1 / math.prod(shape) if self.reduction == "mean" else 1

        def prepare(target: ArrayLike) -> Array:
            values = np.asarray(target)
            if values.dtype.kind not in "fiub":
                raise TypeError(f"{name}'s targets must be numbers, not {values.dtype}")
            if values.shape != shape:
                raise ValueError(f"{name} needs targets of shape {shape}, not {values.shape}")
            if values.dtype != np.uint8 or values.ndim < 4:  # only images of uint8 are pixels
                values = values.astype(FLOAT32, copy=False)
                if kind == "BINARY_ENTROPY":
                    _check_probabilities(values, "targets")
            return as_port(values, FLOAT32)

        return Meter(dy, prepare, totals)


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


class BCELoss(PointwiseLoss):
    """Binary cross-entropy of probabilities."""

    _kind = "BINARY_ENTROPY"

    def __init__(self, weight: Weights = None, *, reduction: str = "mean") -> None:
        super().__init__(weight, reduction)

    def _lower(self, plan: Plan, y: Value) -> Meter:
        dtype = plan.dtype
        plan.add_python(lambda samples: _check_probabilities(y.view(samples, dtype), "outputs"), y)
        return super()._lower(plan, y)


class BCEWithLogitsLoss(PointwiseLoss):
    """Sigmoid and binary cross-entropy in one, which is stable for any logit."""

    _kind = "BINARY_ENTROPY_OF_LOGITS"

    def __init__(
        self, weight: Weights = None, *, reduction: str = "mean", pos_weight: Weights = None
    ) -> None:
        super().__init__(weight, reduction)
        self.pos_weight = None if pos_weight is None else numbers("pos_weight", pos_weight, 0)
