"""Runs a file's nodes on traced tensors. Each tensor becomes a constant, a batch or a refusal.

A refusal is raised only if it reaches an output: until then, its node may turn out to be unused,
or part of a pattern.
"""

import contextvars
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from cnn.core.arguments import Shape, sample_shape
from cnn.core.arrays import Array
from cnn.core.parameter import ROW_MULTIPLE
from cnn.core.size import Size
from cnn.formats.onnx.reading import constants, movement, pointwise, resize, weighted, windows
from cnn.formats.onnx.reading.assembly import assemble
from cnn.formats.onnx.reading.batch import Batch
from cnn.formats.onnx.reading.gathers import Gathers
from cnn.formats.onnx.reading.node import File, Node, Operator, fixed, to_array
from cnn.formats.onnx.reading.patterns import SWAP, activation, dilated_convolution
from cnn.graph import node as graphs
from cnn.graph.tensor import Tensor
from cnn.graph.trace import Trace
from cnn.models.module import Module

OPERATORS = {
    name: operator
    for part in (movement, pointwise, resize, weighted, windows)
    for name, operator in part.OPERATORS.items()
}
OLDEST_OPSET = 7
STANDARD = ("", "ai.onnx")
FREE_SIZES = (224, 2**14)  # tried in turn where a size is free: a photo, then a recording
# The bytes of constants that nodes may read or make: so many, and so many for each in the file.
ALLOWANCE, USES = 2**27, 16
# What NumPy and the layers raise for operands that make no sense.
NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)


def read(proto: onnx.ModelProto, size: int, shapes: Sequence[Shape] | None = None) -> Module:
    """`size` is the file's, in bytes. `shapes` are a sample's, for each input."""
    opset = max((one.version for one in proto.opset_import if one.domain in STANDARD), default=0)
    if opset < OLDEST_OPSET:
        raise ValueError(f"opset {opset} is not supported: export it at {OLDEST_OPSET} or later")
    weights = {tensor.name: to_array(tensor) for tensor in proto.graph.initializer}
    inputs = [one for one in proto.graph.input if one.name not in weights]
    declared = [_declared_shape(one) for one in inputs]
    if len(batches := {shape[0] for shape in declared}) != 1:
        raise ValueError(f"its inputs must share a batch axis, and have shapes {declared}")
    samples = [shape[1:] for shape in declared]
    is_fixed = all(None not in shape for shape in samples)
    file = File(opset, batches.pop(), is_fixed, ALLOWANCE + USES * size)

    def read_at(shapes: Sequence[Any]) -> Module:
        given = [sample_shape("its input's shape", shape) for shape in shapes]
        sources = {one.name: shape for one, shape in zip(inputs, given, strict=True)}
        return assemble(Interpreter(replace(file), weights).graph(proto.graph, sources))

    if shapes is not None:
        if len(shapes) != len(samples) or not all(map(_fits, shapes, samples)):
            given, wanted = (" and ".join(map(str, one)) for one in (shapes, samples))
            raise ValueError(f"input_shape is {given}, but its samples have shape {wanted}")
        return read_at(shapes)
    if is_fixed:
        return read_at(samples)
    errors = []
    for guess in FREE_SIZES:
        try:
            return read_at([[guess if n is None else n for n in shape] for shape in samples])
        except ValueError as error:
            errors.append(str(error))
    if len(set(errors)) == 1:  # the size is not the cause
        raise ValueError(errors[0])
    raise ValueError(
        f"{errors[0]} (with {FREE_SIZES[0]} for the free sizes of its samples; to give others, "
        "use cnn.onnx.load(path, input_shape=(C, H, W)))"
    )


def _declared_shape(value: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    tensor = value.type.tensor_type
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type)
        raise ValueError(f"its input has type {kind}, and only FLOAT (float32) is supported")
    if not tensor.shape.dim:
        raise ValueError("its input has no batch axis")
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )


def _fits(shape: Shape, declared: tuple[int | None, ...]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(a in (None, b) for a, b in pairs)


def _as_weight(array: Array) -> int:
    """The most bytes that it takes as a Parameter, which pads one of these axes."""
    padded = array.shape[:2] + array.shape[-1:] * (array.ndim != 4)
    return array.nbytes * -(-ROW_MULTIPLE // max(min(padded, default=1), 1))


def _on_weights(node: Node) -> Any:
    """The operator's result for a constant, from a model that takes it as its one sample."""
    value, trace = node.weights(0), Trace(False, {})
    trace.nodes.append(source := graphs.Node("input", shape=sample_shape("its input", value.shape)))
    with trace.active():
        node.inputs[0] = Batch(Tensor(source), None, whole=True).settled()
        y = OPERATORS[node.operator](node)
        graph, shape = graphs.Graph([source], trace.nodes, [y.tensor.node]), y.shape
    node.file.spend(64 * sum(step.size for step in trace.nodes))
    # The file's own trace is still active here, and would take the call for a part of itself.
    return contextvars.Context().run(lambda: assemble(graph)(value[None])).reshape(shape)


class Interpreter:
    def __init__(self, file: File, weights: dict[str, Any]) -> None:
        self.file, self.trace = file, Trace(False, {})
        self.values = dict(weights)
        self.makers: dict[str, onnx.NodeProto] = {}
        # For each tensor, those that it was worked out from, and the sizes that were fixed for it.
        self.needs: dict[str, tuple[Sequence[str], list[Size]]] = {}
        self.checker = onnx.checker.C.CheckerContext()
        self.checker.ir_version = onnx.IR_VERSION
        self.checker.opset_imports = dict.fromkeys(STANDARD, min(file.opset, 2**31 - 1))

    def graph(self, proto: onnx.GraphProto, shapes: dict[str, Shape]) -> graphs.Graph:
        """Its nodes are operators and, as "layer" nodes, our layers. Some may be unused."""
        inputs = [graphs.Node("input", shape=shape) for shape in shapes.values()]
        self.trace.nodes += inputs
        with self.trace.active(), np.errstate(all="ignore"):
            for name, node in zip(shapes, inputs, strict=True):
                self.values[name] = Batch(Tensor(node), None if self.file.batch == 1 else 0)
            self._run_all(proto)
            outputs = [self._output(one.name) for one in proto.output]
        guards, wanted = [], [one.name for one in proto.output]
        for name in wanted:
            sources, noted = self.needs.pop(name, ((), []))
            wanted += sources
            guards += noted
        return graphs.Graph(inputs, self.trace.nodes, outputs, guards=guards)

    def _value(self, name: str) -> Any:
        if name not in self.values:
            raise ValueError(f"no node before it makes the tensor {name!r}")
        return self.values[name]

    def _output(self, name: str) -> graphs.Node:
        if isinstance(x := self._value(name), ValueError):
            raise x
        if not isinstance(x, Batch):
            raise ValueError(f"its output {name!r} does not depend on its input")
        if x.whole and x.axis is not None:
            raise ValueError(f"its output {name!r} must have the batch first, and is {x}")
        return x.tensor.node

    def _run_all(self, graph: onnx.GraphProto) -> None:
        for index, node in enumerate(graph.node):
            label = f"{'' if node.domain in STANDARD else node.domain + '.'}{node.op_type}"
            label += f" node {node.name!r}" if node.name else f" node {index}"
            if repeated := [name for name in node.output if name in self.values and name]:
                raise ValueError(f"{label}: the tensor {repeated[0]!r} is made twice")
            start = len(self.trace.guards)
            try:
                sources, results = self._run(node)
            except NONSENSE as error:
                sources, results = [], [ValueError(f"{label}: {error}")] * len(node.output)
            for name in node.output[len(results) :]:
                results.append(ValueError(f"{label}: its output {name!r} is not supported"))
            for name, result in zip(node.output, results, strict=False):
                self.values[name] = result
                self.needs[name] = sources, self.trace.guards[start:]

    def _run(self, proto: onnx.NodeProto) -> tuple[Sequence[str], list[Any]]:
        """The names of the tensors that the node's results come from, and those results."""
        if proto.domain in STANDARD and (dilated := dilated_convolution(proto, self.makers)):
            sources, (y,) = self._run(dilated)
            return sources, [y.permuted(SWAP) if isinstance(y, Batch) else y]
        inputs = [self._value(name) if name else None for name in proto.input]
        if proto.domain in STANDARD and (found := self._pattern(proto)):
            return found[:1], [self.values[found[0]].then(found[1])]
        if refusals := [value for value in inputs if isinstance(value, ValueError)]:
            return [], refusals[:1] * len(proto.output)
        node = Node(proto, inputs, self.file)
        if proto.domain in STANDARD and node.operator == "If":
            return self._branch(node, proto.input[0])
        run: Operator | None = OPERATORS.get(node.operator)
        if constants.is_constant(node):
            run = constants.fold if node.operator in constants.FOLDS else run and _on_weights
        if proto.domain not in STANDARD or run is None:
            raise ValueError("this operator is not supported")
        try:
            if node.operator != "Constant":  # which the checker would copy
                onnx.checker.check_node(proto, self.checker)
        except onnx.checker.ValidationError as error:
            raise ValueError(str(error).partition("==>")[0]) from None
        arrays = [value for value in inputs if isinstance(value, np.ndarray)]
        self.file.spend(sum(a.nbytes if run is constants.fold else _as_weight(a) for a in arrays))
        results = run(node)
        if node.unread:
            raise ValueError(f"the attribute {min(node.unread)} is not supported")
        return proto.input, results if isinstance(results, list) else [results]

    def _pattern(self, proto: onnx.NodeProto) -> tuple[str, Any] | None:
        name = proto.output[0]
        if proto.op_type == "Identity":
            if proto.input[0] in self.makers:
                self.makers[name] = self.makers[proto.input[0]]
            return None
        self.makers[name] = proto
        known = self.makers, self.values
        start = len(self.trace.guards)
        found = activation(name, *known) or Gathers(*known, self.file).layer(name)
        del self.trace.guards[start:]  # what the search fixed is no condition of the layer
        return found

    def _branch(self, node: Node, condition: str) -> tuple[list[str], list[Any]]:
        """Exporters ask so whether a size is 1, before they squeeze its axis."""
        graph = node.get("then_branch" if fixed(node.array(0)).item() else "else_branch")
        self.values |= {tensor.name: to_array(tensor) for tensor in graph.initializer}
        self._run_all(graph)
        names = [one.name for one in graph.output]
        return [condition, *names], [*map(self._value, names)]
