"""Formulas of sizes: the nodes that they ask about, and their values for others."""

from collections.abc import Iterator, Mapping
from typing import Any

from cnn.core.size import Size
from cnn.graph.node import Node


def leaves(value: Any) -> Iterator[tuple[Node, int]]:
    """The node and axis of each size that a `Size`, or a tuple with some, is worked out from."""
    if isinstance(value, Size) and value.op == "size":
        yield value.operands
    elif isinstance(value, Size | tuple):
        for item in value.operands if isinstance(value, Size) else value:
            yield from leaves(item)


def nodes_in(value: Any) -> list[Node]:
    return [node for node, _ in leaves(value)]


def moved(value: Any, new: Mapping[Node, Node]) -> Any:
    """`value`, worked out from the sizes of the `new` nodes."""
    if isinstance(value, tuple):
        return tuple(moved(item, new) for item in value)
    if not isinstance(value, Size):
        return value
    if value.op == "size":
        return Size("size", (new[value.operands[0]], value.operands[1]))
    return Size.of(value.op, *moved(value.operands, new))
