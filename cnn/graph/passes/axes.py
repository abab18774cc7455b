"""Moves permutes past the operators that do not need them, until most cancel.

The kernels of linear layers, layer norm and softmax work along axis 0, which lies innermost in a
plan. So ConvNeXt's permute, layer norm, linear layers and permute back move no data at all.
"""

from dataclasses import replace
from typing import Any

from cnn.graph.node import Graph, Node
from cnn.graph.shapes import BINARY, REDUCTIONS, UNARY, inverse, shape_of

Axes = tuple[int, ...]

ALONG_FIRST_AXIS = ("linear", "layer_norm", "softmax", "log_softmax")
IN_ANY_ORDER = (*UNARY, *BINARY, *REDUCTIONS, "detach", "slice", "cat", "pad", "expand")


def move_permutes(graph: Graph) -> Graph:
    made: dict[tuple[Node, Axes], Node] = {}

    def permuted(node: Node, axes: Axes) -> Node:
        source, before = _source(node)
        axes = tuple(before[axis] for axis in axes)
        if axes == tuple(sorted(axes)):
            return source
        if source.op == "constant":
            return source
        if (source, axes) not in made:
            shape = tuple(source.shape[axis] for axis in axes)
            made[source, axes] = Node("permute", (source,), {"axes": axes}, {}, shape, node.name)
        return made[source, axes]

    def rule(old: Node, node: Node) -> Node:
        if node.op == "permute":
            return permuted(node.inputs[0], node.arguments["axes"])
        if node.op in ("reshape", "expand") and node.shape == node.inputs[0].shape:
            return node.inputs[0]
        dropping = node.op == "dropout" and node.arguments["per"] != "channel"
        if node.op not in (*ALONG_FIRST_AXIS, *IN_ANY_ORDER) and not dropping:
            return node
        # The node's axes, in the order that its largest input really has them.
        _, axes = _source(max(node.inputs, key=lambda source: source.size))
        order = inverse(axes)
        if node.op in ALONG_FIRST_AXIS:
            order = tuple(sorted(order, key=lambda axis: axis != node.arguments["axis"]))
        if order == tuple(sorted(order)):
            return node
        inputs = tuple(permuted(source, order) for source in node.inputs)
        moved = replace(node, inputs=inputs, arguments=_reordered(node.arguments, order))
        moved.shape = shape_of(moved)
        return permuted(moved, inverse(order))

    return graph.rewritten(rule)


def _source(node: Node) -> tuple[Node, Axes]:
    """What `node` is a permutation of, and which."""
    if node.op == "permute":
        return node.inputs[0], node.arguments["axes"]
    return node, tuple(range(len(node.shape)))


def _reordered(arguments: dict[str, Any], order: Axes) -> dict[str, Any]:
    changed = dict(arguments)
    if "axis" in arguments:
        changed["axis"] = order.index(arguments["axis"])
    if "axes" in arguments:
        changed["axes"] = tuple(sorted(map(order.index, arguments["axes"])))
    for name in {"padding", "shape"} & arguments.keys():
        changed[name] = tuple(arguments[name][axis] for axis in order)
    return changed
