"""The list of operations for one batch shape, which lowering adds to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from cnn.core import runtime
from cnn.core.arguments import Shape
from cnn.core.arrays import Array, allocate
from cnn.core.parameter import Parameter
from cnn.plan import memory
from cnn.plan.formulas import Formula
from cnn.plan.fusion import Copy, Fusion
from cnn.plan.packing import Packing, packings
from cnn.plan.rearranging import View
from cnn.plan.schedule import Step, schedule
from cnn.plan.value import Value as Value
from cnn_ext.engine import MAX_PIECES, Op, Program, PythonOp

if TYPE_CHECKING:
    from cnn_ext.kernels import Kernels

REMAKE_FROM_VALUES = 2**18  # a smaller tensor stays in cache anyway
REMAKE_FROM_SAMPLES = 16  # with fewer, operations are not chained, and it leaves the cache anyway
NARROW_CHANNELS = 3  # a gather has a load for each

T = TypeVar("T")


class Derived(NamedTuple):
    """Takes the place of `Plan.setup` and `Plan.last` for weights that a step computes."""

    setup: list[Step]
    totals: Step


class Plan:
    """Operators add their forward operations, and record a rule that adds the backward ones."""

    def __init__(self, kernels: Kernels, dtype: np.dtype[Any], batch: int, training: bool) -> None:
        self.kernels, self.dtype, self.batch, self.training = kernels, dtype, batch, training
        self.lanes: int = kernels.lanes
        self.bfloat16 = False  # for the operands of products, and for what a batch norm keeps
        self.padded = True  # whether channels are padded to whole vectors
        self.planar = False  # whether a sample is (1, channels, pixels), for a lone norm
        self.weight_bytes = 0  # of the whole network
        self.name = ""  # of the layer being added, for the profile
        self.learned: dict[Parameter, None] = {}  # those that get a gradient
        self.changed: list[Parameter] = []  # those that running the plan writes
        self.setup = [Step([]), Step([])]  # what depends on the weights alone: tables, then packing
        self.packings: dict[Packing, None] = {}  # the same, where other plans share it
        self.steps: list[Step] = []
        # What ends the backward pass: gradients, their unpacking, the sums for shared weights.
        self.last = [Step([]), Step([]), Step([])]
        # Operations among the first of those, which could do their weight's update as they go.
        self.updaters: dict[Parameter, Kernels.LinearWeightGradient] = {}
        self.bytes = 0
        self._tape: list[tuple[str, Value, Callable[[Value], None]]] = []
        self._transferred: list[Value] = []
        self._gradients: dict[Value, Value] = {}
        self._remakes: dict[Value, Callable[[], Value]] = {}
        self._derived: dict[Parameter, Derived] = {}

    def value(self, shape: Shape, needs_gradient: bool = False, *, padded: bool = True) -> Value:
        lanes = self.lanes if padded and self.padded else 1
        return Value(self.batch, shape, lanes, self.training and needs_gradient)

    def zeros(self, *shape: int) -> Array:
        return allocate(shape, self.dtype)

    def named(self, op: Op, what: str, flops: float = 0) -> Op:
        """`flops` is for one sample."""
        op.label, op.flops = f"{self.name} {what}".strip(), flops * self.batch
        return op

    def add(self, op: Op, what: str = "", flops: float = 0, *, can_wait: bool = False) -> None:
        self.steps.append(Step([self.named(op, what, flops)], can_wait))

    def add_python(self, function: Callable[[int], None], *values: Value, what: str = "") -> None:
        self.add(PythonOp(function, values), what)

    def add_setup(self, op: Op, what: str, *, packing: bool = False) -> None:
        self.setup[packing].ops.append(self.named(op, what))

    def add_last(self, op: Op, what: str, flops: float = 0, *, after: bool = False) -> None:
        self.last[after].ops.append(self.named(op, what, flops))

    def add_derived(self, op: Op, what: str, *weights: Parameter) -> None:
        """Adds `op`, which computes `weights`. They are packed right after it."""
        derived = Derived([Step([]), Step([])], Step([]))
        self.add(op, what)
        self.steps += derived.setup
        self._derived |= dict.fromkeys(weights, derived)

    def add_sums(
        self, op: Op, parameter: Parameter, what: str, flops: float = 0, adder: Any = None
    ) -> None:
        """Adds `op`, whose partial sums `adder` adds up to the gradient of `parameter`."""
        self.add(op, what, flops, can_wait=True)
        self.add_total(op, parameter, what, adder)

    def add_total(self, op: Op, parameter: Parameter, what: str, adder: Any = None) -> None:
        """Makes the partial sums of `op`, which is in the plan, the gradient of `parameter`."""
        assert op.sums
        gradient = self.gradient_of(parameter)
        rows = gradient.reshape(-1, gradient.shape[-1])
        alone = op.grain >= self.batch and op.max_parts == 1
        alike = op.sums.channels == op.sums.pitch and op.sums.size == gradient.size
        if alone and alike and not adder:  # one set of sums can be the gradient itself
            op.sums.bind(gradient.reshape(-1).view(np.uint8), 1)
        else:
            step = self._derived[parameter].totals if parameter in self._derived else self.last[0]
            step.ops.append(self.named((adder or self.kernels.AddSums)(op.sums, rows), what))

    def gradient_of(self, parameter: Parameter) -> Array:
        """An array to overwrite. Those of a weight that is used twice are added up at the end."""
        if parameter not in self.learned:
            self.learned[parameter] = None
            return parameter.gradient
        other = parameter.zeros()
        self.updaters.pop(parameter, None)
        add = self.kernels.Accumulate(parameter.gradient.reshape(-1), other.reshape(-1))
        self.last[2].ops.append(self.named(add, "shared weight"))
        return other

    def room_for_gradient(self, parameter: Parameter | None, shape: Shape) -> Array:
        """For a kernel that writes one in any case."""
        learning = parameter and self.learns(parameter)
        return self.gradient_of(parameter) if parameter and learning else self.zeros(*shape)

    def gradient_now(self, derived: Parameter) -> Array:
        """The next step can read it."""
        totals = self._derived[derived].totals.ops
        self.steps.append(Step(totals.copy()))
        totals.clear()
        del self.learned[derived]
        return derived.gradient

    def learns(self, parameter: Parameter | None) -> bool:
        return self.training and parameter is not None and parameter.trainable

    def shared(self, key: Hashable, parameters: Iterable[Parameter], make: Callable[[], T]) -> T:
        """`make()`, whose setup operations read `parameters` alone, as packing weights does.

        Inference plans share the result for equal `key` and parameters, whatever their shapes.
        """
        parameters = tuple(parameters)
        if self.training:
            derived = self._derived.get(parameters[0]) if parameters else None
            return self._with_setup(derived.setup if derived else self.setup, make)
        key = key, parameters, self.kernels, self.bfloat16
        if (packing := packings.get(key)) is None:
            setup = [Step([]), Step([])]
            packing = packings[key] = Packing(parameters, setup, self._with_setup(setup, make))
        self.packings[packing] = None
        result: T = packing.result
        return result

    def _with_setup(self, setup: list[Step], make: Callable[[], T]) -> T:
        own, self.setup = self.setup, setup
        result, self.setup = make(), own
        return result

    def read(self, value: Value, port: int, shape: Shape | None = None) -> Value:
        """`shape` is that of a sample at the port, if `value` is such a sample flattened."""
        self.name = "copy in"
        self.add(Copy(self.transfer(value, port, shape), value))
        if shape in (None, value.shape):
            value.port = port
            if self._pads_vectors(value):
                value.unpadded = self.read(self.value(value.shape, padded=False), port)
        return value

    def write(self, value: Value, port: int, shape: Shape | None = None) -> None:
        """Where `value` is a view, it is not first laid out as the kernels would want it."""
        axes: Sequence[int] = ()
        self.name = "copy out"
        if shape in (None, value.shape) and (view := value.source_view) and not value.base:
            shape, (before, order) = None, value.permuted_from or (value, ())
            if not before.source_view:
                value, axes = before, np.argsort(order).tolist()
            elif self.is_narrow(value.shape):
                value, axes = self.by_rows(view), (len(value.shape) - 1, 0, 1)
            elif self._pads_vectors(value):
                value = self._copied(view)
        self.add(self.transfer(value, port, shape, axes[: len(value.shape)], outward=True))

    def transfer(
        self,
        value: Value,
        port: int,
        shape: Shape | None = None,
        axes: Sequence[int] = (),
        *,
        outward: bool = False,
    ) -> Op:
        """`value` is the array at `port` with its first axes in the order of `axes`."""
        image = value if shape in (None, value.shape) else self.value(shape)
        self._transferred.append(value)
        return self.kernels.Transfer(value, image, port, outward, (*axes, *range(len(axes), 3)))

    def _pads_vectors(self, value: Value) -> bool:
        return self.lanes < value.channels < value.pitch

    def is_narrow(self, shape: Shape) -> bool:
        """Whether most lanes of such a sample are idle, though its rows would fill them."""
        return len(shape) in (2, 3) and shape[0] <= NARROW_CHANNELS and shape[-1] >= self.lanes

    def by_rows(self, view: View) -> Value:
        """A copy with the last axis in the lanes and no padding, which so lies in CHW order."""
        last = len(view.shape) - 1
        return self._copied(view.permuted((last, *range(last))))

    def _copied(self, view: View) -> Value:
        self.add(Copy(view, y := self.value(view.shape, padded=False)))
        return y

    def pointwise(
        self, function: str, *operands: Value, arguments: Sequence[float] = (), what: str = ""
    ) -> Value:
        """A function of up to three values of one shape. `compile` joins neighbours."""
        y, windows = self.value(operands[0].shape), [x.window(self.lanes) for x in operands]
        self.add(Formula(function, windows, arguments, y.window(self.lanes), y), what)
        return y

    def rearranged(self, view: View, shape: Shape | None = None) -> Value:
        """`view` as a new value. It is copied only if it must be. `shape` tells () from (1,)."""
        y = self.value(view.shape if shape is None else shape)
        y.source_view, window = view, view.window(self.lanes)
        if window and window.is_all_of(y, self.lanes):
            y.base = window.source
        else:
            self.add(Copy(view, y))
        return y

    def permuted(self, x: Value, view: View, axes: Sequence[int]) -> Value:
        """`x`, whose view is `view`. A caller's array is read or written in the new order."""
        if len(axes) > 3 or not axes or axes[0] == 0:
            return self.rearranged(view.permuted(axes), tuple(x.shape[a] for a in axes))
        if x.port is None:
            y = self.rearranged(view.permuted(axes))
        else:
            y = self.value(tuple(x.shape[axis] for axis in axes))
            y.source_view = view.permuted(axes)
            self.add(Copy(self.transfer(y, x.port, None, axes), y))
        y.permuted_from = x, axes
        return y

    def on_backward(self, y: Value, rule: Callable[[Value], None]) -> None:
        """`rule(dy)` will add the backward pass of what made `y`."""
        if y.needs_gradient:
            self._tape.append((self.name, y, rule))

    def remakable(self, make: Callable[[], Value]) -> Value:
        """`make()`, which is so cheap that a large result is made again rather than kept."""
        value = make()
        if value.size * self.batch >= REMAKE_FROM_VALUES and self.batch >= REMAKE_FROM_SAMPLES:
            self._remakes[value] = make
        return value

    def is_kept_anyway(self, dy: Value) -> bool:
        """Whether a gradient will be made again, or is still awaited by another value."""
        return dy in self._remakes or dy in self._gradients.values()

    def recall(self, x: Value) -> Value:
        """A value from an earlier stage. Made again, it never has to leave the cache."""
        if x in self._remakes:
            name, self.name = self.name, f"{self.name} input again"
            x, self.name = self._remakes[x](), name
        return x

    def send(self, x: Value, dx: Value) -> None:
        """Hands `x` a gradient. A value that is used twice gets the sum."""
        if x.needs_gradient:
            if x in self._gradients:
                dx = self._sum(self._gradients[x], dx)
            self._gradients[x] = dx

    def take_gradient(self, x: Value) -> Value | None:
        """What `x` has been sent so far, for a caller that adds it to its own as it goes."""
        sent = self._gradients.get(x)  # a view is better added where it lies
        return self._gradients.pop(x) if sent and not sent.source_view else None

    def _sum(self, a: Value, b: Value) -> Value:
        """The gradients of slices that do not overlap only need putting side by side."""
        both = a.source_view and b.source_view and a.source_view.plus(b.source_view)
        if both and len(both.parts) < self.kernels.MAX_SOURCES:
            return self.rearranged(both, a.shape)
        return self.pointwise("add", a, b, what="add")

    def add_backward(self, inputs: Iterable[Value] = ()) -> list[Value | None]:
        """Adds the rules in reverse order. Returns the gradient that each of `inputs` was sent."""
        while self._tape:
            self.name, value, rule = self._tape.pop()
            if value in self._gradients:  # else no output depends on it
                rule(self._gradients.pop(value))
        return [self._gradients.pop(x, None) for x in inputs]

    def take_updaters(self) -> dict[Parameter, Kernels.LinearWeightGradient]:
        """For an optimiser to run instead, if it needs no gradient whole."""
        taken = set(self.updaters.values())
        self.last[0].ops[:] = [op for op in self.last[0].ops if op not in taken]
        return self.updaters

    def take_steps(self) -> list[Step]:
        """All that was added since the last call."""
        steps = [*self.steps, *self.last]
        self.steps, self.last = [], [Step([]) for _ in self.last]
        return steps

    def compile(self, *sections: list[Step]) -> list[Program]:
        """One program for each section. They share memory, and must run in order."""
        fusion = Fusion(self.kernels, self.dtype, sections)
        staged = [schedule(steps, self.batch) for steps in fusion.sections()]
        for value, count in Counter(self._transferred).items():
            value.borrowable = (
                count == 1 and value not in fusion.pinned and memory.can_borrow(value, staged)
            )
        threads = min(runtime.max_threads, MAX_PIECES)
        self.bytes = memory.bind_tensors(staged, self.dtype.itemsize, threads)
        return [Program(stages, self.batch, threads) for stages in staged]
