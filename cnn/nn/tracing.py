"""Runs a layer's `forward` on symbolic tensors, which gives its graph."""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from cnn.core.arguments import Shape
from cnn.graph.node import Graph, Node
from cnn.graph.tensor import Tensor
from cnn.graph.trace import Call, Trace, TraceError, users_line
from cnn.nn.tree import Tree

MAX_DEPTH = 100  # of layers within layers
NOT_HELD = (
    "is not held by the model, so it would be neither trained nor saved: make it in __init__, and "
    "keep it in an attribute or a cnn.ModuleList"
)


def trace_layer(
    layer: Any, shapes: Sequence[Shape], training: bool, closed: frozenset[int] | None = None
) -> tuple[Graph, Trace]:
    """It changes nothing: `Trace.sized` has the sizes that were open."""
    for _ in range(3):
        before, started = _random_states(), time.perf_counter()
        graph, trace = _trace(layer, shapes, training, closed)
        if (after := _random_states()) == before or not any(map(_is_users, layer.modules())):
            return graph, trace
        time.sleep(2 * (time.perf_counter() - started))
        if _random_states() != after:  # it is another thread that draws
            return graph, trace
    raise TraceError(
        f"a forward in {layer._kind} draws random numbers, and would do so only once: use "
        "F.dropout, cnn.StochasticDepth or an augmentation"
    )


def _is_users(layer: Any) -> bool:
    return bool(layer._has_users_forward and not type(layer).__module__.startswith("cnn."))


def _random_states() -> object:
    pythons, numpys = sys.modules.get("random"), sys.modules.get("numpy.random")
    return pythons and pythons.getstate(), numpys and numpys.get_state()[2:]


def _trace(
    layer: Any, shapes: Sequence[Shape], training: bool, closed: frozenset[int] | None
) -> tuple[Graph, Trace]:
    names: dict[int, str] = {}
    for name, part in layer.named_modules():
        names.setdefault(id(part), name)
        part._note_traced()
    trace = Trace(training, names, closed)
    trace.nodes += (inputs := [Node("input", shape=tuple(shape)) for shape in shapes])
    with trace.active():
        try:
            result = layer(*map(Tensor, inputs))
            outputs = [_output(layer, one).node for one in results_of(result)]
        except ValueError as error:
            place = f"layer {error.__dict__['layer']}: " if error.__dict__.get("layer") else ""
            line = users_line(list(traceback.walk_tb(error.__traceback__)))
            error.args = (f"{place}{error}{line}",)
            raise
    several = isinstance(result, list | tuple)
    graph = Graph(inputs, trace.nodes, outputs, training, several, layer._precision, trace.guards)
    held = {*layer._named_parameters().values()}
    held.update(p for _, _, parameters in trace.sized.values() for p in parameters.values())
    if any(parameter.learned and parameter not in held for parameter in graph.parameters()):
        raise TraceError(f"{type(layer).__name__}'s forward uses a Parameter that {NOT_HELD}")
    return graph, trace


def results_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) and result else [result]


def _output(layer: Tree, result: Any) -> Tensor:
    if not isinstance(result, Tensor) or not result.batched:
        raise TraceError(
            f"{type(layer).__name__}'s forward must return a batch or a tuple of batches, "
            f"not {result!r}"
        )
    return result


def call_layer(
    trace: Trace,
    layer: Any,
    forward: Callable[..., Any],
    inputs: Any,
    options: dict[str, Any],
    *,
    may_close: bool = True,
) -> Any:
    """`forward`, which is `layer`'s, within a trace. The nodes that it makes get its name."""
    if (name := trace.names.get(id(layer))) is None:
        if layer._has_weights():
            raise TraceError(f"{layer!r} {NOT_HELD}")
        return forward(layer, *inputs, **options)
    if trace.scopes and trace.scopes[-1].layer is layer:  # as in super().forward(x)
        return forward(layer, *inputs, **options)
    if len(trace.scopes) >= MAX_DEPTH:
        raise TraceError(f"layers may nest {MAX_DEPTH} deep at most")
    tensors = [x for x in inputs if isinstance(x, Tensor) and x.batched]
    call = Call(name, layer, [x.node for x in tensors], len(tensors) == len(inputs) and not options)
    start, guards, kind, asked_mode = (
        len(trace.nodes),
        len(trace.guards),
        trace.kind,
        trace.asked_mode,
    )
    trace.calls.append(call)
    if trace.scopes:
        trace.scopes[-1].inner.append(call)
    trace.scopes.append(call)
    trace.kind = "" if layer._is_container else type(layer).__name__
    try:
        result = forward(layer, *inputs, **options)
    except ValueError as error:
        error.__dict__.setdefault("layer", name)
        raise
    finally:
        trace.scopes.pop()
        trace.kind = kind
    if may_close and id(layer) in (trace.closed or ()) and call.plain and len(inputs) == 1:
        (x,), (source,) = tensors, call.inputs
        # An input that was changed in place on the way needs the node that changed it.
        if x is result or x._node is source:
            node = Node("layer", (source,), {}, {}, result.node.shape, name)
            trace.nodes[start:], trace.guards[guards:], trace.asked_mode = [node], [], asked_mode
            result, call.closed = result.renamed(node, twin=x is result and x.node is source), True
    call.outputs = [x._node for x in results_of(result) if isinstance(x, Tensor)]
    call.nodes = range(start, len(trace.nodes))
    return result
