"""Takes apart a short stack of images that is only weighed and added up, as in split attention.

Its first axis lies in the lanes, and would leave nearly all of them idle.
"""

from dataclasses import replace
from functools import reduce

from cnn.graph.node import Graph, Node
from cnn.graph.shapes import BINARY, UNARY, make

TALLEST = 8


def unstack(graph: Graph) -> Graph:
    stacks: dict[Node, list[Node]] = {}  # each image, without the first axis

    def images_of(node: Node, count: int) -> list[Node]:
        images = stacks.get(node) or [
            make("reshape", part, shape=node.shape[1:]) for part in _cut(node, node.shape[0])
        ]
        return images * (count // len(images))

    def taken_apart(node: Node) -> list[Node]:
        first, count = node.inputs[0], node.shape[0]
        if node.op == "reshape" and first.shape == (count * node.shape[1], *node.shape[2:]):
            return _cut(first, count)
        if not any(source in stacks for source in node.inputs):
            return []
        if node.op == "cat" and node.arguments["axis"] == 0:
            return [image for source in node.inputs for image in images_of(source, source.shape[0])]
        if node.op == "sum" and node.arguments["axes"] == (0,):
            return [reduce(lambda a, b: make("add", a, b), stacks[first])]
        if node.op in UNARY or node.op in BINARY:
            operands = zip(*(images_of(source, count) for source in node.inputs), strict=True)
            return [replace(node, inputs=each, shape=node.shape[1:]) for each in operands]
        return []

    def rule(old: Node, node: Node) -> Node:
        images = stacks.get(node.inputs[0], []) if node.op == "reshape" else []
        if len(images) == 1 and images[0].shape == node.shape:
            return images[0]
        short = node.inputs and len(node.shape) == 4 and node.shape[0] <= TALLEST
        if short and (images := taken_apart(node)):
            stacks[node] = images
        return node

    return graph.rewritten(rule)


def _cut(node: Node, count: int) -> list[Node]:
    size = node.shape[0] // count
    starts = range(0, node.shape[0], size)
    parts = [make("slice", node, axis=0, start=i, stop=i + size, step=1) for i in starts]
    return parts if count > 1 else [node]
