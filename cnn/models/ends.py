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


def ending(network: Network) -> tuple[Shape, str]:
    """The shape of an output, and the name of its `last_operator`."""

    def find() -> tuple[Shape, str]:
        graph = network.graph()
        return graph.outputs[0].shape, last_operator(graph).op

    return remembered(network, "ending", find)


class _Fact(NamedTuple):
    value: Any
    bytes: int = 0


def remembered(network: Network, key: Hashable, find: Callable[[], T]) -> T:
    """`find()`, kept for as long as a plan would be: a trace takes longer than a small call."""
    facts: PlanCache[Any] = vars(network).setdefault("_facts", PlanCache())
    value: T = facts.get((key, network.input_shape), lambda: _Fact(find())).value
    return value
