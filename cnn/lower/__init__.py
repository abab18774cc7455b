"""Turns a graph into a plan's operations: a file for each operator, forward beside backward.

Each file has a table LOWERINGS, from an operator's name to `function(plan, node, *inputs)`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence

from cnn.graph.node import Graph
from cnn.plan.builder import Plan, Value


@functools.cache
def lowerings() -> dict[str, Callable[..., Value]]:
    files = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {op: rule for file in files for op, rule in getattr(file, "LOWERINGS", {}).items()}


def lower(graph: Graph, plan: Plan, inputs: Sequence[Value]) -> list[Value]:
    """Adds the forward operations, and the rules for the backward ones. Returns the outputs."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    plan.weight_bytes = plan.dtype.itemsize * sum(p.size for p in set(graph.parameters()))
    for node in graph.nodes[len(inputs) :]:
        plan.name = node.label
        values[node] = lowerings()[node.op](plan, node, *(values[x] for x in node.inputs))
    return [values[node] for node in graph.outputs]
