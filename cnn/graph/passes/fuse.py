"""Lets an operator do the work of the nodes after it, as its epilogue."""

from dataclasses import replace

from cnn.graph.node import Graph, Node
from cnn.graph.windows import halves


def pool_before_relu(graph: Graph) -> Graph:
    """ReLU commutes with taking a maximum, and has less to do after it."""
    users = graph.users()

    def rule(old: Node, node: Node) -> Node:
        if node.op != "max_pool" or max(node.arguments["dilation"]) > 1:
            return node
        (relu,) = node.inputs
        if relu.op != "relu" or len(users[old.inputs[0]]) > 1:
            return node
        return replace(relu, inputs=(replace(node, inputs=relu.inputs),), shape=node.shape)

    return graph.rewritten(rule)


def _takes(first: Node, node: Node, training: bool) -> bool:
    """Whether `first` can do `node` too. A convolution's order is batch norm, pool, ReLU."""
    done = [one.op for one in first.fused]
    if "relu" in done:
        return False
    if node.op == "relu":
        return first.op in ("conv", "linear", "batch_norm", "max_pool", "add")
    if first.op != "conv":
        return False
    if node.op == "batch_norm":
        return not training and not done
    return halves(node) and first.arguments["groups"] == 1 and "max_pool" not in done


def fuse_epilogues(graph: Graph) -> Graph:
    users = graph.users()

    def rule(old: Node, node: Node) -> Node:
        if len(node.inputs) != 1 or len(users[old.inputs[0]]) > 1:
            return node
        (first,) = node.inputs
        if not _takes(first, node, graph.training):
            return node
        first.fused, first.shape = (*first.fused, old), node.shape
        return first

    return graph.rewritten(rule)
