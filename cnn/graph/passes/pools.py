"""Pools whose large windows overlap, as in YOLO's pyramid, go along the rows and then down."""

from dataclasses import replace

from cnn.graph.node import Graph, Node
from cnn.graph.shapes import shape_of

PASS_TAPS = 5  # one more pass over the image costs as much as this many taps
NO_POOL = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}


def _along(pool: Node, x: Node, axis: int) -> Node:
    arguments = pool.arguments | {
        name: tuple(size if i == axis else idle for i, size in enumerate(pool.arguments[name]))
        for name, idle in NO_POOL.items()
        if name in pool.arguments
    }
    node = replace(pool, inputs=(x,), arguments=arguments)
    node.shape = shape_of(node)
    return node


def _repays(node: Node) -> bool:
    if node.op not in ("max_pool", "avg_pool") or len(node.shape) != 3:
        return False
    given = node.arguments
    (tall, wide), down = given["kernel_size"], given["stride"][0]
    return not given.get("divisor_override") and tall * wide > wide * down + tall + PASS_TAPS


def separate_pools(graph: Graph) -> Graph:
    """In that order, the first of equal values still wins."""

    def rule(_: Node, node: Node) -> Node:
        return _along(node, _along(node, node.inputs[0], 1), 0) if _repays(node) else node

    return graph.rewritten(rule) if any(map(_repays, graph.nodes)) else graph
