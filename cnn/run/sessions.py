"""Plans made ready to run, for inference and for training by hand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cnn.core import runtime
from cnn.core.arguments import Shape
from cnn.core.arrays import FLOAT32, Array, as_port
from cnn.core.parameter import mark_changed
from cnn.core.runtime import clock
from cnn.graph.node import Graph, Node
from cnn.graph.passes import optimise
from cnn.graph.shapes import UNARY
from cnn.lower import lower
from cnn.plan import packing
from cnn.plan.builder import Plan, Value
from cnn.plan.precision import USES
from cnn.plan.schedule import Step, power_of_two
from cnn.run.views import empty_beside, lone_node, order_of
from cnn_ext.engine import MAX_PORTS

FEW_CHANNELS = 8  # a convolution splats its input's channels one by one, so these need no padding
INFERENCE_REALS = 2**24  # of the largest value, for all the samples that run at once


def start_plan(
    graph: Graph,
    batch: int,
    *,
    input_gradient: bool = False,
    dtype: np.dtype[Any] = FLOAT32,
    planar: bool = False,
    with_loss: bool = False,
    ports: Sequence[int] = range(MAX_PORTS),
) -> tuple[Plan, list[Value], list[Value]]:
    """A plan that reads its inputs from `ports` and runs `graph`; its inputs and outputs."""
    if len(graph.inputs) + len(graph.outputs) > MAX_PORTS:
        raise ValueError(f"a model may have {MAX_PORTS} inputs and outputs at most")
    if dtype == FLOAT32:
        convolutions = (node for node in graph.nodes if node.op in ("conv", "conv_transpose"))
        kernels = runtime.kernels_for(node.shape[0] for node in convolutions)
    else:
        kernels = runtime.load_kernels("float64")
    plan, lone = Plan(kernels, dtype, batch, graph.training), lone_node(graph)
    plan.bfloat16 = dtype == FLOAT32 and kernels.bfloat16_support() in USES[graph.precision]
    plan.planar = planar
    plan.padded = with_loss or not (planar or (lone and _takes_unpadded(lone, plan.lanes)))
    graph = optimise(replace(graph, batch=batch))
    users = graph.users()

    def read(node: Node, port: int) -> Value:
        padded = not _is_only_splat(node, users) or node.shape[0] >= FEW_CHANNELS
        shape = (1, node.shape[0], node.size // node.shape[0]) if planar else node.shape
        value = plan.value(shape, input_gradient, padded=padded)
        return plan.read(value, port, node.arguments.get("shape"))

    readers = [partial(read, *pair) for pair in zip(graph.inputs, ports, strict=False)]
    # A later `backward` has no x at its port.
    inputs = [reader() if input_gradient else plan.remakable(reader) for reader in readers]
    return plan, inputs, lower(graph, plan, inputs)


def _is_only_splat(node: Node, users: dict[Node, list[Node | None]]) -> bool:
    """Whether only dense convolutions read it, at most with a `Normalize` between."""

    def splats(user: Node | None) -> bool:
        if user is not None and user.op == "normalize":
            return _is_only_splat(user, users)
        dense = user is not None and user.op == "conv" and user.arguments["groups"] == 1
        return dense and user is not None and node not in user.inputs[1:]

    return bool(users[node]) and all(map(splats, users[node]))


def _takes_unpadded(node: Node, lanes: int) -> bool:
    """Whether this node alone can work in place on a channels-last array, or on rows."""
    if node.op == "layer_norm":
        return len(node.shape) <= 3 and bool(node.shape[node.arguments["axis"]] >= lanes)
    channels = node.inputs[0].shape[:1]
    depthwise = node.op == "conv" and channels == node.shape[:1] == (node.arguments["groups"],)
    activation = node.op in UNARY and node.op != "pow" and len(node.shape) == 1
    norm = node.op in ("batch_norm", "group_norm")
    return (depthwise or activation or norm) and channels[0] >= lanes


class Inference:
    """Runs a graph on up to `capacity` samples, for one thread at a time.

    The program takes the inputs, and then arrays for the outputs.
    """

    def __init__(self, graph: Graph, capacity: int, planar: bool = False) -> None:
        plan, inputs, outputs = start_plan(graph, capacity, planar=planar)
        for port, y in enumerate(outputs, len(inputs)):
            plan.write(y, port)
        self.setup, self.program = plan.compile(plan.setup, plan.take_steps())
        self.output_shapes, self.bytes = [y.shape for y in outputs], plan.bytes
        self.packings, self._parameters = plan.packings, list(graph.parameters())
        self._packer = partial(Plan, plan.kernels, plan.dtype, 1, False)
        self._versions: list[int] | None = None
        self.checked = -1

    def refresh(self) -> None:
        """Packs the weights again if any has changed."""
        now, versions = clock.weights, [parameter.version for parameter in self._parameters]
        if versions != self._versions:
            self._versions = None
            with runtime.lock:
                if stale := packing.stale(self.packings):
                    steps = [Step([op for one in stale for op in one.steps[i].ops]) for i in (0, 1)]
                    self._packer().compile(steps)[0].run(1)
                for one, packed in stale.items():
                    one.versions = packed
            self.setup.run(1)
        self._versions, self.checked = versions, now


class Training:
    """A forward pass that keeps what the backward pass needs."""

    def __init__(
        self, graph: Graph, batch: int, dtype: np.dtype[Any] = FLOAT32, planar: bool = False
    ) -> None:
        plan, inputs, outputs = start_plan(
            graph, batch, input_gradient=True, dtype=dtype, planar=planar
        )
        shapes = [x.shape for x in (inputs if planar else graph.inputs)]
        for port, y in enumerate(outputs, len(inputs)):
            plan.write(y, port)
        forward = [*plan.setup, *plan.take_steps()]
        for port, y in enumerate(outputs):
            if y.needs_gradient:
                plan.send(y, plan.remakable(partial(_read_gradient, plan, y.shape, port)))
        self._unused = []  # the inputs that no output depends on
        for index, dx in enumerate(plan.add_backward(inputs)):
            if dx is None:
                self._unused.append(index)
            else:
                plan.write(dx, len(outputs) + index, shapes[index])
        self.programs = plan.compile(forward, plan.take_steps())
        self.input_shapes = [(batch, *shape) for shape in shapes]
        self.output_shapes = [(batch, *y.shape) for y in outputs]
        self.dtype, self.planar, self.bytes = dtype, planar, plan.bytes
        self.learned, self.changed = plan.learned, plan.changed
        self._weights = [parameter for parameter in graph.parameters() if parameter.learned]
        self._versions: list[int] = []

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        self._versions = [weight.version for weight in self._weights]
        try:
            return self._run(0, inputs, self.output_shapes)
        finally:
            mark_changed(self.changed)

    def backward(self, gradients: Sequence[Array]) -> list[Array]:
        if self._versions != [weight.version for weight in self._weights]:
            raise RuntimeError("the weights have changed since forward: call forward(x) again")
        shaped = [dy.reshape(s) for dy, s in zip(gradients, self.output_shapes, strict=True)]
        results = self._run(1, shaped, self.input_shapes)
        for index in self._unused:
            results[index][...] = 0
        for parameter in self.learned:
            parameter.last_gradient = parameter.view(parameter.gradient.copy())
        return results

    def _run(self, section: int, sources: Sequence[Array], shapes: list[Shape]) -> list[Array]:
        order, dtype = order_of(sources[0], self.planar), self.dtype
        results = [
            empty_beside(sources[0], shape, dtype, order if len(shape) == 4 else ())
            for shape in shapes
        ]
        ports = [as_port(array, dtype) for array in (*sources, *results)]
        self.programs[section].run(len(results[0]), *ports)
        return results


def _read_gradient(plan: Plan, shape: Shape, port: int) -> Value:
    return plan.read(plan.value(shape), port)


def largest_inference_batch(graph: Graph) -> int:
    """How many samples run at once. They read the weights once, so large weights earn more room."""
    room = max(INFERENCE_REALS, sum(math.prod(parameter.shape) for parameter in graph.parameters()))
    return power_of_two(min(room // max(node.size for node in graph.nodes), 256))
