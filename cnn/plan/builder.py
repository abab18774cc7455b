"""The list of operations for one batch shape, which lowering adds to."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from cnn.core import runtime
from cnn.core.arguments import Shape
from cnn.core.arrays import Array, allocate
from cnn.core.parameter import Parameter
from cnn.plan import memory
from cnn.plan.formulas import Formula
from cnn.plan.fusion import Copy, Fusion
from cnn.plan.packing import Packing, packings
from cnn.plan.rearranging import View, Window
from cnn.plan.schedule import Step, schedule
from cnn_ext.engine import MAX_PIECES, Op, Program, PythonOp, Tensor

REMAKE_FROM_VALUES = 2**18  # a smaller tensor stays in cache anyway
REMAKE_FROM_SAMPLES = 16  # with fewer, operations are not chained, and it leaves the cache anyway

T = TypeVar("T")


class Value(Tensor):
    """A batch on its way through a plan. `shape` is that of one sample, channels first."""

    def __init__(self, batch: int, shape: Shape, lanes: int, needs_gradient: bool) -> None:
        channels, height, *rest = (*shape, 1, 1)
        super().__init__(batch, channels, height, math.prod(rest), -(-channels // lanes) * lanes)
        self.shape, self.needs_gradient = shape, needs_gradient
        self.source_view: View | None = None  # if it only rearranges other values
        self.base: Tensor | None = None  # if it even lies as one of them does, in the same memory
        self.fills_lanes = False  # its one channel is in every lane

    def window(self, lanes: int) -> Window:
        """Where a pointwise pass reads it: in its source, if that can be done."""
        return (self.source_view and self.source_view.window(lanes)) or Window.whole(self, lanes)

    def view(self, samples: int, dtype: np.dtype[Any]) -> Array:
        """The first `samples` as an NCHW array, for Python code between two stages."""
        flat = np.frombuffer(self.memory, dtype, samples * self.size)
        pixels = flat.reshape(samples, -1, self.pitch)[..., : self.channels]
        return pixels.swapaxes(1, 2).reshape(samples, *self.shape)


class Plan:
    """Operators add their forward operations, and record a rule that adds the backward ones."""

    def __init__(self, kernels: Any, dtype: np.dtype[Any], batch: int, training: bool) -> None:
        self.kernels, self.dtype, self.batch, self.training = kernels, dtype, batch, training
        self.lanes: int = kernels.lanes
        self.precision = "float32"  # or "bfloat16" or "auto", for the operands of products
        self.padded = True  # whether channels are padded to whole vectors
        self.planar = False  # whether a sample is (1, channels, pixels), for a lone batch norm
        self.name = ""  # of the layer being added, for the profile
        self.learned: dict[Parameter, None] = {}  # those that get a gradient
        self.changed: list[Parameter] = []  # those that running the plan writes
        self.setup = [Step([]), Step([])]  # what depends on the weights alone: tables, then packing
        self.packings: dict[Packing, None] = {}  # the same, where other plans share it
        self.steps: list[Step] = []
        # What ends the backward pass: gradients, their unpacking, the sums for shared weights.
        self.last = [Step([]), Step([]), Step([])]
        self.bytes = 0
        self._tape: list[tuple[str, Value, Callable[[Value], None]]] = []
        self._transferred: list[Value] = []
        self._gradients: dict[Value, Value] = {}
        self._remakes: dict[Value, Callable[[], Value]] = {}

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

    def add_sums(
        self, op: Op, parameter: Parameter, what: str, flops: float = 0, adder: Any = None
    ) -> None:
        """Adds `op`, whose partial sums `adder` adds up to the gradient of `parameter`."""
        self.add(op, what, flops, can_wait=True)
        gradient = self.gradient_of(parameter)
        rows = gradient.reshape(-1, gradient.shape[-1])
        self.add_last((adder or self.kernels.AddSums)(op.sums, rows), what)

    def gradient_of(self, parameter: Parameter) -> Array:
        """An array to overwrite. Those of a weight that is used twice are added up at the end."""
        if parameter not in self.learned:
            self.learned[parameter] = None
            return parameter.gradient
        other = parameter.zeros()
        add = self.kernels.Accumulate(parameter.gradient.reshape(-1), other.reshape(-1))
        self.last[2].ops.append(self.named(add, "shared weight"))
        return other

    def learns(self, parameter: Parameter | None) -> bool:
        return self.training and parameter is not None and parameter.trainable

    def shared(self, key: Hashable, parameters: Iterable[Parameter], make: Callable[[], T]) -> T:
        """`make()`, whose setup operations read `parameters` alone, as packing weights does.

        Inference plans share the result for equal `key` and parameters, whatever their shapes.
        """
        if self.training:
            return make()
        parameters = tuple(parameters)
        key = key, parameters, self.kernels, self.precision
        if (packing := packings.get(key)) is None:
            own, self.setup = self.setup, [Step([]), Step([])]
            packing = Packing(parameters, self.setup, make())
            packings[key], self.setup = packing, own
        self.packings[packing] = None
        result: T = packing.result
        return result

    def read(self, value: Value, port: int, shape: Shape | None = None) -> Value:
        """`shape` is that of a sample at the port, if `value` is such a sample flattened."""
        self._transfer(value, port, shape, outward=False)
        return value

    def write(self, value: Value, port: int, shape: Shape | None = None) -> None:
        self._transfer(value, port, shape, outward=True)

    def _transfer(self, value: Value, port: int, shape: Shape | None, *, outward: bool) -> None:
        image = value if shape is None or shape == value.shape else self.value(shape)
        self.name = "copy out" if outward else "copy in"
        self.add(self.kernels.Transfer(value, image, port, outward))
        self._transferred.append(value)

    def pointwise(
        self, function: str, *operands: Value, arguments: Sequence[float] = (), what: str = ""
    ) -> Value:
        """A function of one or two values of one shape. `compile` joins neighbours."""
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

    def on_backward(self, y: Value, rule: Callable[[Value], None], *, relu: bool = False) -> None:
        """`rule(dy)` will add the backward pass of what made `y`, behind its fused `relu`."""

        def behind_relu(dy: Value) -> None:
            rule(self.pointwise("relu_gradient", y, dy, what="ReLU dx"))

        if y.needs_gradient:
            self._tape.append((self.name, y, behind_relu if relu else rule))

    def remakable(self, make: Callable[[], Value]) -> Value:
        """`make()`, which is so cheap that a large result is made again rather than kept."""
        value = make()
        if value.size * self.batch >= REMAKE_FROM_VALUES and self.batch >= REMAKE_FROM_SAMPLES:
            self._remakes[value] = make
        return value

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
