"""Keeps a layer's graphs and plans, within limits, and runs batches through the right one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from cnn.core import runtime
from cnn.core.arguments import Shape
from cnn.core.arrays import FLOAT32, Array, as_batch, as_batches, as_port, check_size
from cnn.core.parameter import Parameter
from cnn.core.runtime import clock
from cnn.graph.node import Graph
from cnn.plan.cache import PlanCache
from cnn.run.sessions import Inference, Training, largest_inference_batch
from cnn.run.views import LARGE_RESULT, View, empty_beside, view_for

MAX_SHAPES = 32  # of graphs, and of inference plans
SPARE_INFERENCE_BYTES = 128 << 20  # of the plans that are kept beside the newest
MAX_SHORTCUTS = 512


class Traceable(Protocol):
    def graph(self, *shapes: Shape, training: bool = False) -> Graph: ...

    def _trainable(self) -> dict[str, Parameter]: ...


@dataclass
class Outline:
    """A graph, and what need not be worked out from it at each call."""

    graph: Graph
    largest_batch: int
    bytes = 0


@dataclass
class Sessions:
    """Those of one plan. A thread takes one out while it runs, so threads never share one."""

    idle: list[Inference] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(session.bytes for session in self.idle)


@dataclass
class Route:
    """How batches of one `layout` are trained on. An empty batch has no session."""

    layout: list[Any]
    graph: Graph
    session: Training | None
    view: View
    input_shapes: list[Shape]
    output_shapes: list[Shape]


@dataclass
class Pending:
    """A forward pass that waits for its backward pass."""

    route: Route
    follows_another: bool  # that one had no backward pass, and now cannot have one
    answered: bool = False


class Runner:
    def __init__(self) -> None:
        self._graphs: PlanCache[Outline] = PlanCache(MAX_SHAPES)
        self._inference: PlanCache[Sessions] = PlanCache(MAX_SHAPES, SPARE_INFERENCE_BYTES)
        self._training: PlanCache[Training] = PlanCache()
        self._pending: Pending | None = None
        self._packings: object = None  # of the newest plan: they outlive it until the next is made
        self._shortcuts: dict[Hashable, tuple[list[Inference], Shape, View | None]] = {}
        self._structure = clock.structure

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Runner, ()

    def traced(self, layer: Traceable, shapes: Sequence[Shape], training: bool) -> Outline:
        def trace() -> Outline:
            graph = layer.graph(*shapes, training=training)
            return Outline(graph, largest_inference_batch(graph))

        return self._graphs.get((training, *shapes), trace)

    def infer(self, layer: Traceable, inputs: tuple[Any, ...]) -> Any:
        """A shape that was seen before skips every check: small models take microseconds."""
        try:
            (x,) = inputs
            if type(x) is not np.ndarray or self._structure != clock.structure:
                raise LookupError
            idle, shape, view = self._shortcuts[x.shape, x.dtype, x.flags.num]
            session = idle.pop()
        except (LookupError, ValueError):
            pass
        else:
            if session.checked != clock.weights:
                session.refresh()
            if view is None:
                session.program.run(shape[0], x, y := np.empty(shape, FLOAT32))
            else:
                session.program.run(shape[0], view.of(x), view.of(y := empty_beside(x, shape)))
            idle.append(session)
            return y
        return self._infer_anything(layer, as_batches(inputs))

    def _infer_anything(self, layer: Traceable, batches: list[Array]) -> Any:
        traced, count = self.traced(layer, [x.shape[1:] for x in batches], False), len(batches[0])
        graph = traced.graph
        results = [empty_beside(batches[0], check_size((count, *y.shape))) for y in graph.outputs]
        if not count:
            return _packed(results, graph.several)
        view = view_for(graph, batches[0])
        x, *others = inputs = [view.of(batch) for batch in batches]
        # Capacities go up in powers of four, so that any mix of batch sizes needs few plans.
        capacity = min(4 ** (((count - 1).bit_length() + 1) // 2), traced.largest_batch)
        key = capacity, view.key, *(batch.shape[1:] for batch in batches)
        with runtime.lock:
            if self._structure != clock.structure:
                self._shortcuts.clear()
                self._structure = clock.structure
            idle = self._inference.get(key, self._new_sessions).idle
            try:
                session = idle.pop()
            except IndexError:
                session = Inference(view.graph(graph, x), capacity, view.planar)
                self._packings = session.packings
        session.refresh()
        arrays = [*inputs, *map(view.of, results)]
        for start in range(0, count, capacity):
            ports = [as_port(array[start : start + capacity], FLOAT32) for array in arrays]
            session.program.run(len(ports[0]), *ports)
        idle.append(session)
        given, y = batches[0], results[0]
        plain = not others and not graph.several and count <= capacity and given.flags.aligned
        if plain and x.dtype in (FLOAT32, np.uint8) and max(x.ndim, arrays[-1].ndim) <= 4:
            if len(self._shortcuts) >= MAX_SHORTCUTS:
                self._shortcuts.clear()
            direct = x is given and y.size < LARGE_RESULT
            seen = given.shape, given.dtype, given.flags.num
            self._shortcuts[seen] = idle, y.shape, None if direct else view
        return _packed(results, graph.several)

    def _new_sessions(self) -> Sessions:
        self._shortcuts.clear()  # they would keep the plans alive that have just made room
        return Sessions()

    def forward(self, layer: Traceable, inputs: tuple[Any, ...]) -> Any:
        batches, last = as_batches(inputs), self._pending
        layout = [clock.structure, *[(x.shape, x.strides, x.itemsize) for x in batches]]
        follows_another, self._pending = last is not None and not last.answered, None
        route = last.route if last and last.route.layout == layout else None
        del last  # its plan may have to make room for another
        route = route or self._route(layer, batches, layout)
        if route.session:
            found = route.session.forward([*map(route.view.of, batches)])
            results = [*map(route.view.restore, found, route.output_shapes)]
        else:
            results = [np.empty(shape, FLOAT32) for shape in route.output_shapes]
        self._pending = Pending(route, follows_another)
        return _packed(results, route.graph.several)

    def _route(self, layer: Traceable, batches: list[Array], layout: list[Any]) -> Route:
        traced, count = self.traced(layer, [x.shape[1:] for x in batches], True), len(batches[0])
        graph, session, view = traced.graph, None, View()
        if count:
            view = view_for(graph, batches[0])
            x = view.of(batches[0])
            session = self._training.get(
                (view.key, *(batch.shape for batch in batches)),
                lambda: Training(view.graph(graph, x), len(x), planar=view.planar),
            )
        inputs, outputs = (
            [(count, *n.shape) for n in ends] for ends in (graph.inputs, graph.outputs)
        )
        return Route(layout, graph, session, view, inputs, outputs)

    def backward(self, layer: Traceable, given: Any) -> Any:
        if (pending := self._pending) is None:
            name = type(layer).__name__
            raise RuntimeError(f"{name}.backward needs a training pass first: call forward(x)")
        if pending.answered and pending.follows_another:
            raise RuntimeError(
                "only the last of several forward passes is kept, and it has had its backward "
                "pass: call backward after each forward or, to use a layer twice, do so in a "
                "cnn.Module"
            )
        route = pending.route
        gradients, session = _gradients(given, route), route.session
        if session:
            found = session.backward([*map(route.view.of, gradients)])
            results = [*map(route.view.restore, found, route.input_shapes)]
        else:
            results = [np.empty(shape, FLOAT32) for shape in route.input_shapes]
        for parameter in layer._trainable().values():
            if session is None:
                parameter.last_gradient = np.zeros(parameter.shape, FLOAT32)
            elif parameter not in session.learned:
                parameter.last_gradient = None
        pending.answered = True
        return _packed(results, len(results) > 1)


def _gradients(given: Any, route: Route) -> list[Array]:
    """The checked dy of each output. Among several, None stands for zeros."""
    graph = route.graph
    if graph.several and not (isinstance(given, list | tuple) and len(given) == len(graph.outputs)):
        raise ValueError(f"forward returned {len(graph.outputs)} outputs: give a tuple of their dy")
    gradients = []
    for values, shape in zip(given if graph.several else [given], route.output_shapes, strict=True):
        dy = (
            np.zeros(shape, FLOAT32) if values is None and graph.several else as_batch(values, "dy")
        )
        if dy.dtype.kind != "f":
            raise TypeError(f"dy has dtype {dy.dtype}, but a gradient must hold floats")
        if dy.shape != shape:
            raise ValueError(f"dy has shape {dy.shape}, but forward returned {shape}")
        gradients.append(dy)
    return gradients


def _packed(results: list[Array], several: bool) -> Any:
    return tuple(results) if several else results[0]
