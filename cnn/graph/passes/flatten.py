"""Leaves out the copies that turn an image into a row, where its reader can do without."""

from dataclasses import replace

from cnn.graph.node import Graph, Node


def _flattens(node: Node | None) -> bool:
    return node is not None and node.op == "reshape" and len(node.shape) == 1


def flatten_inputs(graph: Graph) -> Graph:
    """An input that is only ever flattened is read as a row. It keeps its shape as an argument."""
    users = graph.users()

    def rule(old: Node, node: Node) -> Node:
        if node.op == "input" and users[old] and all(map(_flattens, users[old])):
            return replace(node, shape=(node.size,), arguments={"shape": node.shape})
        return node.inputs[0] if _flattens(node) and node.inputs[0].shape == node.shape else node

    return graph.rewritten(rule)


def fuse_flatten(graph: Graph) -> Graph:
    """A linear layer takes over the flatten before it, since it may reorder its weights instead."""
    users = graph.users()

    def rule(old: Node, node: Node) -> Node:
        if node.op == "linear" and _flattens(old.inputs[0]) and len(users[old.inputs[0]]) == 1:
            node.inputs, node.arguments = node.inputs[0].inputs, node.arguments | {"flattens": True}
        return node

    return graph.rewritten(rule)
