"""Which sizes of a graph may differ from those that it was traced at."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from cnn.core.size import Size, value_of
from cnn.formats.onnx.sizes import leaves, moved
from cnn.graph.node import Graph, Node
from cnn.graph.shapes import REDUCTIONS, shape_of

# The arguments that ONNX takes as tensors. Any other is an attribute, which cannot vary.
COMPUTED = {
    "constant": ("value",),
    "reshape": ("shape",),
    "expand": ("shape",),
    "slice": ("start", "stop", "step"),
    "pad": ("padding",),
    "interpolate": ("size",),
    "adaptive_avg_pool": ("output_size",),
    "adaptive_max_pool": ("output_size",),
}


def covers_image(node: Node) -> bool:
    """Whether it is a pool whose one window is the image, as in `avg_pool2d(x, x.shape[2:])`."""
    given, kernel = node.arguments, node.symbolic.get("kernel_size", ())
    own = [(node.inputs[0], axis + 1) for axis in range(len(kernel))]
    is_plain = kernel and not (any(given["padding"]) or given.get("divisor_override"))
    return bool(is_plain) and [getattr(size, "operands", None) for size in kernel] == own


def conditions(graph: Graph) -> list[Size]:
    """The sizes that must keep their values for the written graph to be right."""

    def sizes_in(value: Any) -> list[Size]:
        if isinstance(value, tuple):
            return [size for item in value for size in sizes_in(item)]
        return [value] if isinstance(value, Size) else []

    attributes = [
        value
        for node in graph.nodes
        for name, value in node.symbolic.items()
        if name not in COMPUTED.get(node.op, ()) and not covers_image(node)
    ]
    return [*graph.guards, *sizes_in(tuple(attributes))]


def free_axes(graph: Graph) -> list[int]:
    """The axes of a sample that the graph also takes at twice the size, in all its inputs."""
    rank = max(len(node.shape) for node in graph.inputs)
    free = [axis for axis in range(1, rank) if _takes_doubled(graph, [axis])]
    if rank == 3 and not free and _takes_doubled(graph, [1, 2]):  # it takes only squares
        return [1, 2]
    sizes = graph.inputs[0].shape
    if rank - 1 not in free and sizes[:1] > sizes[-1:] and _takes_doubled(graph, [0]):
        return [0, *free]  # the channels come last
    return free


def _takes_doubled(graph: Graph, axes: list[int]) -> bool:
    new: dict[Node, Node] = {}
    try:
        for node in graph.nodes:
            sizes = {name: value_of(moved(value, new)) for name, value in node.symbolic.items()}
            inputs = tuple(new[source] for source in node.inputs)
            new[node] = copy = replace(node, inputs=inputs, arguments=node.arguments | sizes)
            if node.op != "input":
                copy.shape = shape_of(copy)
            elif len(node.shape) > 1:
                copy.shape = tuple(n * (1 + (axis in axes)) for axis, n in enumerate(node.shape))
        return all(moved(size, new).value == size.value for size in conditions(graph))
    except (ValueError, ArithmeticError):
        return False


class Freedom:
    """For each node, the axes whose size may follow from the inputs' free `axes`."""

    def __init__(self, graph: Graph, axes: Collection[int]) -> None:
        self.axes: dict[Node, set[int]] = {}
        for node in graph.nodes:
            found = self._find(node) if node.op != "input" else axes if node.shape[1:] else ()
            self.axes[node] = {axis for axis in found if axis < len(node.shape)}

    def varies(self, value: Any) -> bool:
        return any(axis in self.axes[node] for node, axis in leaves(value))

    def _find(self, node: Node) -> Collection[int]:
        given, free = node.arguments | node.symbolic, set[int]()
        free.update(*(self.axes[source] for source in node.inputs))

        def computed(sizes: Any, first: int = 0) -> set[int]:
            return {axis for axis, size in enumerate(sizes, first) if self.varies(size)}

        match node.op:
            case "reshape":
                sized = computed(given["shape"])
                rest = {axis for axis, size in enumerate(node.arguments["shape"]) if size == -1}
                return sized | rest if free or sized else ()
            case "expand":
                return computed(given["shape"])
            case "permute":
                return {axis for axis, source in enumerate(given["axes"]) if source in free}
            case "slice" if self.varies(tuple(node.symbolic.values())):
                return free | {given["axis"]}
            case "pad":
                return free | computed(given["padding"])
            case "interpolate" if given["size"]:
                return free & {0} | computed(given["size"], 1)
            case "adaptive_avg_pool" | "adaptive_max_pool":
                kept = {axis for axis, size in enumerate(given["output_size"], 1) if size is None}
                return free & {0, *kept} | computed(given["output_size"], 1)
            case "conv" | "conv_transpose":
                return free - {0}
            case "linear":
                return free - {given["axis"]}
        return free - set(given["axes"]) if node.op in REDUCTIONS else free
