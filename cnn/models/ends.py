"""How a network ends, read from its graph. Of several outputs, the first is the answer."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from cnn.core.arguments import Shape
from cnn.graph.node import Graph, Node
from cnn.models.network import Network
from cnn.plan.cache import PlanCache

T = TypeVar("T")

_MOVES = ("reshape", "dropout")
AVERAGES = ("mean", "adaptive_avg_pool", "interpolate")


def last_operator(graph: Graph, also_past: tuple[str, ...] = ()) -> Node:
    """The node that computes the output's values."""
    node = graph.outputs[0]
    while node.op in _MOVES or node.op in also_past:
        node = node.inputs[0]
    return node


def last_layer(graph: Graph) -> Node | None:
    """The last convolution or linear layer. Its `name` is its path in the model."""
    layers = (n for n in reversed(graph.nodes) if n.op in ("conv", "conv_transpose", "linear"))
    return next(layers, None)


def output_shape(graph: Graph) -> Shape:
    """With its axis of outputs, even where the network has squeezed out one of size 1."""
    shape, last = graph.outputs[0].shape, last_layer(graph)
    squeezed = not shape or (len(shape) == 2 and last is not None and last.shape == (1, *shape))
    return (1, *shape) if squeezed else shape


class Ending(NamedTuple):
    shape: Shape  # its `output_shape`
    operator: str  # its `last_operator`
    squeezed: bool


def ending(network: Network) -> Ending:
    def find() -> Ending:
        shape = output_shape(graph := network._inference_graph())
        return Ending(shape, last_operator(graph, ("permute",)).op, shape != graph.outputs[0].shape)

    return remembered(network, "ending", find)


class _Fact(NamedTuple):
    value: Any
    bytes: int = 0


def remembered(network: Network, key: Hashable, find: Callable[[], T]) -> T:
    """`find()`, kept for as long as a plan would be: a trace takes longer than a small call."""
    facts: PlanCache[Any] = vars(network).setdefault("_facts", PlanCache())
    value: T = facts.get((key, network.input_shape), lambda: _Fact(find())).value
    return value
