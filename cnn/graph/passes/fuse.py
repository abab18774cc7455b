"""Lets an operator do the work of the nodes after it, as its epilogue."""

import math
from dataclasses import replace

from cnn.graph.node import Graph, Node
from cnn.graph.shapes import UNARY
from cnn.graph.windows import conv_padding, halves

AFTER_NORM = ("relu", "hardtanh", "silu", "hardswish")  # those that norm_passes.pyx has loops for
FOLD_CYCLES = 12  # what a batch norm's own passes would take for a vector
FOLD_FROM_VALUES = 2**18  # a smaller batch stays in cache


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


def _is_convolution(node: Node) -> bool:
    """Or lowered as one."""
    return node.op in ("conv", "conv_transpose") or (node.op == "linear" and len(node.shape) > 1)


def _widens(node: Node, batch: int) -> bool:
    """Whether it is a 1×1 convolution whose batch statistics are cheaper to find from its input."""
    if node.op != "conv" or "bias" in node.weights or node.shape[1:] != node.inputs[0].shape[1:]:
        return False
    (inputs, *_), (outputs, *sides) = node.inputs[0].shape, node.shape
    pixels = batch * math.prod(sides)
    plain = node.weights["weight"].size == inputs * outputs and node.arguments["groups"] == 1
    unmoved = not any(map(any, conv_padding(node)))
    extra = inputs**2 * (1 / outputs + 8 / pixels)  # cycles, for each vector of the result
    wide = inputs >= 8 and outputs >= 2 * inputs and pixels * outputs >= FOLD_FROM_VALUES
    return plain and unmoved and wide and extra <= FOLD_CYCLES


def _takes(first: Node, node: Node, graph: Graph) -> bool:
    """Whether `first` can do `node` too.

    A convolution's order is batch norm, then a pool or a residual sum, then an activation.
    """
    done = {one.op for one in first.fused}
    if done & UNARY.keys():
        return False
    if first.op in ("batch_norm", "group_norm"):
        return node.op in AFTER_NORM
    if node.op == "relu":
        return _is_convolution(first) or first.op in ("linear", "max_pool", "add")
    if not _is_convolution(first) or "max_pool" in done:
        return False
    if node.op == "add":
        return "add" not in done and all(one.shape == node.shape for one in node.inputs)
    if node.op in UNARY:
        return node.op != "pow"
    if first.op == "linear" or "add" in done:
        return False
    if node.op == "batch_norm":
        if node.arguments["from_batch"]:
            return not done and graph.training and _widens(first, graph.batch)
        learns = graph.training and any(weight.trainable for weight in node.weights.values())
        return not (done or learns)
    return first.op == "conv" and halves(node) and first.arguments["groups"] == 1


def fuse_epilogues(graph: Graph) -> Graph:
    """A convolution that takes a sum over gets the other term as its second input."""
    users, places = graph.users(), {node: place for place, node in enumerate(graph.nodes)}

    def rule(old: Node, node: Node) -> Node:
        if not node.inputs:
            return node
        last = max(range(len(old.inputs)), key=lambda i: places[old.inputs[i]])
        first, others = node.inputs[last], node.inputs[:last] + node.inputs[last + 1 :]
        if len(users[old.inputs[last]]) > 1 or not _takes(first, node, graph):
            return node
        if node.arguments.get("from_batch") and places[old] > places[old.inputs[0]] + 1:
            return node  # what lies between may use the same running statistics
        first.inputs += others
        first.fused, first.shape = (*first.fused, old), node.shape
        return first

    return graph.rewritten(rule)
