"""The graph: what tracing makes of a network, and all that fusion, lowering and export see."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from cnn.core.arguments import Shape
from cnn.core.parameter import Parameter
from cnn.core.size import Size


@dataclass(eq=False)
class Node:
    """One operator, with one result. Shapes and axes are a sample's: axis 0 is the channels."""

    op: str  # a key of shapes.SHAPES
    inputs: tuple["Node", ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Parameter] = field(default_factory=dict)
    shape: Shape = ()
    name: str = ""  # of the layer that it comes from, such as "features.0"
    kind: str = ""  # that layer's class, if it is no container
    symbolic: dict[str, Any] = field(default_factory=dict)  # the arguments that hold Sizes
    fused: tuple["Node", ...] = ()  # the nodes after it whose work it does too, in order

    @property
    def label(self) -> str:
        return f"{self.name} {self.kind or self.op}".strip()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def fused_one(self, op: str) -> "Node | None":
        return next((node for node in self.fused if node.op == op), None)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name!r} {self.shape}>"


@dataclass
class Graph:
    """`nodes` are in the order that they run, and begin with the inputs."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]
    training: bool = False
    several: bool = False  # `forward` returned a tuple
    precision: str = "float32"
    guards: list[Size] = field(default_factory=list)
    batch: int = 1  # of the plan that it is being optimised for

    def users(self) -> dict[Node, list[Node | None]]:
        """Who reads each node's result, once for each reading. None stands for the caller."""
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        for node in self.outputs:
            users[node].append(None)
        return users

    def parameters(self) -> Iterator[Parameter]:
        for node in self.nodes:
            for part in (node, *node.fused):
                yield from part.weights.values()

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> "Graph":
        """A new graph with `rule(old, copy)` in place of each node.

        `copy` is a copy of `old` that reads the new nodes. The rule may change and return it, or
        return any other node, with new nodes before it. What no output needs is left out.
        """
        new: dict[Node, Node] = {}
        for node in self.nodes:
            copy = Node(**vars(node))  # several times as fast as `replace`
            copy.inputs = tuple(new[source] for source in node.inputs)
            new[node] = rule(node, copy)
        inputs, outputs = [new[n] for n in self.inputs], [new[n] for n in self.outputs]
        # As in PyTorch, a batch norm whose result is unused still keeps its statistics.
        kept = [new[node] for node in self.nodes if node.arguments.get("from_batch")]
        needed = set(in_order([*outputs, *kept]))
        nodes = in_order([*inputs, *(node for node in new.values() if node in needed)])
        return replace(self, inputs=inputs, nodes=nodes, outputs=outputs)


def in_order(wanted: list[Node]) -> list[Node]:
    """`wanted` and all that they read, each once and after its inputs."""
    done: dict[Node, None] = {}
    stack = wanted[::-1]
    while stack:
        if missing := [node for node in stack[-1].inputs if node not in done]:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return list(done)
