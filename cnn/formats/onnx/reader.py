"""A graph as a model. Node by node, each tensor becomes a constant, a flow or a refusal.

A refusal is raised only if it reaches the output: until then, its node may turn out to be unused,
or part of a pattern.
"""

import numpy as np
import onnx

from cnn.core.arguments import Shape, sample_shape
from cnn.formats.onnx import constants, patterns
from cnn.formats.onnx.flow import Flow
from cnn.formats.onnx.node import Node, Value, to_array
from cnn.formats.onnx.operators import OPERATORS
from cnn.models.sequential import Sequential

OLDEST_OPSET = 7
STANDARD = ("", "ai.onnx")
HINTS = {"LogSoftmax": ": export the logits, which train and predict the same"}
# What NumPy and the layers raise for operands that make no sense.
NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)

Values = dict[str, Value | ValueError]


def read(proto: onnx.ModelProto, input_shape: Shape | None) -> Sequential:
    graph = proto.graph
    opset = max((one.version for one in proto.opset_import if one.domain in STANDARD), default=0)
    if 0 < opset < OLDEST_OPSET:
        raise ValueError(f"opset {opset} is not supported: export it at {OLDEST_OPSET} or later")
    source = entry(proto, input_shape)
    values: Values = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    values[_input(graph).name] = source
    makers: dict[str, onnx.NodeProto] = {}
    for index, node in enumerate(graph.node):
        label = f"{'' if node.domain in STANDARD else node.domain + '.'}{node.op_type}"
        label += f" node {node.name!r}" if node.name else f" node {index}"
        for name in node.output[1:]:
            values[name] = ValueError(f"{label}: only its first output is supported, not {name!r}")
        for name in node.output[:1]:
            if node.domain in STANDARD:
                makers[name] = node
            try:
                values[name] = patterns.activation(name, makers, values) or _run(
                    node, values, opset
                )
            except NONSENSE as error:
                values[name] = ValueError(f"{label}: {error}")

    results = [values.get(output.name) for output in graph.output]
    for result in results:
        if isinstance(result, ValueError):
            raise result
    if len(results) != 1:
        raise ValueError(f"it has {len(results)} outputs, and a model has one")
    if not isinstance(results[0], Flow):
        raise ValueError("its output does not depend on its input")
    return Sequential(*results[0].plain().layers, input_shape=source.shape)


def _run(proto: onnx.NodeProto, values: Values, opset: int) -> Value | ValueError:
    inputs: list[Value | None] = []
    for name in proto.input:
        value = values[name] if name else None
        if isinstance(value, ValueError):
            return value
        inputs.append(value)
    node = Node(proto, inputs, opset)
    constant = constants.is_constant(node)
    if proto.domain not in STANDARD or not (constant or node.operator in OPERATORS):
        raise ValueError(f"this operator is not supported{HINTS.get(node.operator, '')}")
    if node.operator == "BatchNormalization" and any(proto.output[1:]):  # so, in every opset
        raise ValueError("training_mode=1 is not supported: call model.eval() before exporting")
    with np.errstate(all="ignore"):
        result = constants.fold(node) if constant else OPERATORS[node.operator](node)
    if node.unread:
        raise ValueError(f"the attribute {min(node.unread)} is not supported")
    return result


def _input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [one for one in graph.input if one.name not in weights]
    if len(inputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs without values, and a model has one")
    return inputs[0]


def entry(proto: onnx.ModelProto, input_shape: Shape | None = None) -> Flow:
    """The graph's input, whose first axis is taken as the batch."""
    tensor = _input(proto.graph).type.tensor_type
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type)
        raise ValueError(f"its input has type {kind}, and only FLOAT (float32) is supported")
    if not tensor.shape.dim:
        raise ValueError("its input has no batch axis")
    batch, *sizes = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )
    if input_shape is None and None in sizes:
        raise ValueError(
            f"its samples have free sizes, {tuple(sizes)}: fix them with "
            "cnn.onnx.load(path, input_shape=(C, H, W))"
        )
    shape = sample_shape("its input's shape", input_shape or sizes)
    if len(shape) != len(sizes) or any(
        a not in (None, b) for a, b in zip(sizes, shape, strict=True)
    ):
        raise ValueError(f"input_shape is {shape}, but its samples have shape {tuple(sizes)}")
    return Flow((), (shape,), shape, batch)
