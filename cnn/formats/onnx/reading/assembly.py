"""Packs the nodes that a file was traced into as a model.

Wherever one tensor carries all that the rest needs, the nodes are cut, and the pieces become the
layers of a `Sequential`. A piece is one of our layers, a `Residual`, or else a `Traced` block.
"""

from collections.abc import Iterable
from typing import Any

import cnn.nn as nn
from cnn.formats.onnx.sizes import moved, nodes_in
from cnn.graph import trace
from cnn.graph.node import Graph, Node
from cnn.graph.tensor import Tensor
from cnn.models.module import Module, Traced
from cnn.models.sequential import Sequential

MAX_DEPTH = 8  # of Residuals within Residuals; what lies deeper is one flat block


def assemble(graph: Graph) -> Module:
    steps = _steps(graph)
    if len(graph.inputs) > 1 or len(graph.outputs) > 1:
        return _block(steps, graph.inputs, graph.outputs, "Graph")
    (source,), (result,) = graph.inputs, graph.outputs
    return Sequential(*_chain(steps, source, result, 0), input_shape=source.shape)


def _reads(step: Node) -> list[Node]:
    """The nodes whose values or sizes it needs."""
    return [*step.inputs, *nodes_in(tuple(step.symbolic.values()))]


def _needed(ends: Iterable[Node], among: Iterable[Node]) -> set[Node]:
    candidates, found, wanted = set(among), set(), list(ends)
    for node in wanted:
        if node in candidates and node not in found:
            found.add(node)
            wanted += _reads(node)
    return found


def _steps(graph: Graph) -> list[Node]:
    """The nodes that are used, with a "guard" node after the last that each guard asks about."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    guards = [Node("guard", symbolic={"size": size}) for size in graph.guards]
    order = places | {guard: max(map(places.__getitem__, _reads(guard))) + 0.5 for guard in guards}
    needed = _needed([*graph.outputs, *guards], order.keys() - graph.inputs)
    return sorted((node for node in order if node in needed), key=order.__getitem__)


def _chain(steps: list[Node], source: Node, result: Node, depth: int) -> list[nn.Layer]:
    last_use = {node: place for place, step in enumerate(steps) for node in _reads(step)}
    last_use[result] = len(steps)
    layers, start, busy_until = [], 0, last_use.get(source, 0)
    for place, step in enumerate(steps):
        is_last = place == len(steps) - 1
        if is_last or (busy_until <= place and _reads(step) and step.op != "guard"):
            end = result if is_last else step
            layers.append(_piece(steps[start : place + 1], source, end, depth))
            start, source = place + 1, step
        busy_until = max(busy_until, last_use.get(step, 0))
    return layers


def _piece(steps: list[Node], source: Node, result: Node, depth: int) -> nn.Layer:
    if steps == [result] and result.op == "layer":
        return result.arguments["layer"]  # type: ignore[no-any-return]
    if result.op == "add" and depth < MAX_DEPTH and len({x.shape for x in result.inputs}) == 1:
        first, second = branches = [_needed([end], steps) for end in result.inputs]
        are_batches = all(step.op == "guard" or _reads(step) for step in steps)
        if are_batches and not first & second and len(first) + len(second) + 1 == len(steps):
            chains = [
                _chain([step for step in steps if step in branch], source, end, depth + 1)
                for branch, end in zip(branches, result.inputs, strict=True)
            ]
            body, shortcut = sorted(chains, key=len, reverse=True)
            return nn.Residual(Sequential(*body), Sequential(*shortcut) if shortcut else None)
    ops = [step.op for step in steps if step.op not in ("guard", "constant", "weight")]
    is_lone = len(ops) == 1 and ops != ["layer"]
    return _block(steps, [source], [result], ops[0].title() if is_lone else "Block")


def _block(steps: list[Node], inputs: list[Node], outputs: list[Node], kind: str) -> Traced:
    return Traced.of(Replay(steps, inputs, outputs, kind), *(node.shape for node in inputs))


class Replay(Module):
    """Makes the same nodes again, for inputs of any size."""

    def __init__(
        self, steps: list[Node], inputs: list[Node], outputs: list[Node], kind: str
    ) -> None:
        super().__init__()
        self._graph, self._title = Graph(inputs, steps, outputs), kind
        for step in steps:
            if step.op == "layer":
                self.add_module(str(len(self._children)), step.arguments["layer"])
            for constant in step.weights.values():
                setattr(self, f"constant{len(self._parameters)}", constant)

    @property
    def _kind(self) -> str:
        return self._title

    def forward(self, *inputs: Tensor) -> Any:
        new = {old: x.node for old, x in zip(self._graph.inputs, inputs, strict=True)}
        for step in self._graph.nodes:
            sources = [new[node] for node in step.inputs]
            sizes = {name: moved(value, new) for name, value in step.symbolic.items()}
            if step.op == "guard":
                sizes["size"].fixed()
            elif step.op == "layer":
                new[step] = step.arguments["layer"](Tensor(sources[0])).node
            else:
                new[step] = trace.active().emit(
                    step.op, sources, step.weights, step.arguments | sizes
                )
        outputs = tuple(Tensor(new[node]) for node in self._graph.outputs)
        return outputs if len(outputs) > 1 else outputs[0]
