"""Functions from graph to graph, which run before lowering. None changes what a graph computes."""

from collections.abc import Callable

from cnn.graph.node import Graph
from cnn.graph.passes.axes import move_permutes
from cnn.graph.passes.flatten import flatten_inputs, fuse_flatten
from cnn.graph.passes.fuse import fuse_epilogues, pool_before_relu
from cnn.graph.passes.pools import separate_pools
from cnn.graph.passes.stacks import unstack

Pass = Callable[[Graph], Graph]

REQUIRED: list[Pass] = [move_permutes]
FUSIONS: list[Pass] = [
    unstack, flatten_inputs, pool_before_relu, separate_pools, fuse_flatten, fuse_epilogues,
]  # fmt: skip


def optimise(graph: Graph) -> Graph:
    for rewrite in (*REQUIRED, *FUSIONS):
        graph = rewrite(graph)
    return graph
