"""A graph as an ONNX model."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from cnn.core import __version__
from cnn.core.parameter import Parameter
from cnn.core.size import Size
from cnn.formats.onnx.sizes import nodes_in
from cnn.formats.onnx.writing.builder import Builder
from cnn.formats.onnx.writing.freedom import Freedom, conditions, free_axes
from cnn.formats.onnx.writing.operators import WRITERS
from cnn.graph.node import Graph, Node

OPSET, IR_VERSION = 20, 10


def write(graph: Graph, keys: Mapping[Parameter, str], *, free_size: bool) -> onnx.ModelProto:
    """`keys` name the weights. A node without a batch, such as a weight, gets a batch of one."""
    for node in graph.nodes:
        if node.op == "numpy":
            raise ValueError(
                f"layer {node.name}, {type(node.arguments['layer']).__name__}, is written in "
                "NumPy, and has no ONNX form: export the layers before it, or use model.save"
            )
    axes = free_axes(graph) if free_size else []
    inputs, outputs = _names("input", len(graph.inputs)), _names("output", len(graph.outputs))
    keys = {weight: key for weight, key in keys.items() if key not in (*inputs, *outputs)}
    out = Builder(Freedom(graph, axes), keys)
    out.names |= zip(graph.inputs, inputs, strict=True)
    checks = [size for size in conditions(graph) if out.freedom.varies(size)]
    batched = set(graph.inputs)

    def with_batch(node: Node) -> str:
        if node in batched:
            return out.names[node]
        batch = out.node("Shape", inputs[0], end=1)
        sizes = out.node("Concat", batch, out.sizes([1] * len(node.shape)), axis=0)
        return out.node("Expand", out.names[node], sizes)

    for node in _used(graph, out.freedom, checks):
        name = with_batch if node.op == "cat" else out.names.__getitem__
        out.names[node] = WRITERS[node.op](out, node, *map(name, node.inputs))
        if node.op == "cat" or batched.intersection(node.inputs):
            batched.add(node)
    for node, output in zip(graph.outputs, outputs, strict=True):
        _name_output(out, _checked(out, with_batch(node), checks), output, len(outputs) == 1)

    def declared(node: Node, name: str) -> onnx.ValueInfoProto:
        sizes = [
            _axis_name(name, axis, axes, len(node.shape)) if axis in out.freedom.axes[node] else n
            for axis, n in enumerate(node.shape)
        ]
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sizes])

    proto = helper.make_model(
        onnx.GraphProto(name="cnn"),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="cnn",
        producer_version=__version__,
    )
    proto.graph.input.extend(map(declared, graph.inputs, inputs))
    proto.graph.output.extend(map(declared, graph.outputs, outputs))
    proto.graph.node.extend(out.nodes)
    proto.graph.initializer.extend(out.constants)
    return proto


def _names(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}_{index}" for index in range(count)]


def _axis_name(tensor: str, axis: int, free: list[int], rank: int) -> str:
    """Runtimes take sizes of one name to be equal, so each tensor has its own."""
    first = 0 if 0 in free else 1
    names = dict(enumerate({2: ["length"], 3: ["height", "width"]}.get(rank, []), first))
    name = names.get(axis, f"axis{axis + 1}")
    return name if tensor == "input" else f"{tensor}_{name}"


def _used(graph: Graph, freedom: Freedom, checks: list[Size]) -> list[Node]:
    """The nodes whose values or free sizes the outputs need."""
    used = {*graph.outputs, *nodes_in(tuple(checks))}
    for node in reversed(graph.nodes):
        if node in used:
            sizes = tuple(value for value in node.symbolic.values() if freedom.varies(value))
            used.update(node.inputs, nodes_in(sizes))
    return [node for node in graph.nodes if node in used and node.op != "input"]


def _checked(out: Builder, x: str, checks: list[Size]) -> str:
    """`x`, through a reshape that fails at a size for which `forward` would have done otherwise."""
    if not checks:
        return x
    found, expected = (
        out.node("Concat", *(out.number(size, np.float32) for size in sizes), axis=0)
        for sizes in (checks, [size.value for size in checks])
    )
    misses = out.node("Not", out.node("Equal", found, expected))
    count = out.node("ReduceSum", out.node("Cast", misses, to=onnx.TensorProto.INT64))
    y = out.node("Reshape", x, out.node("Add", out.node("Shape", x), count))
    out.nodes[-1].name += " (the network was not traced for this input size)"
    return y


def _name_output(out: Builder, x: str, name: str, is_alone: bool) -> None:
    if not (is_alone and out.nodes and out.nodes[-1].output[0] == x):
        out.node("Identity", x)
    out.nodes[-1].output[0] = name
