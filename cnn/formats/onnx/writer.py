"""Layers as ONNX nodes. Weights keep their `state_dict` keys; all other names have a slash."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

import cnn
from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.nn.norm import BatchNorm
from cnn.nn.pooling import Pool

OPSET, IR_VERSION = 20, 10
OPSET_OF_CEIL_RULE = 22  # the first to drop a pooling window that would start in the padding


def write(model: cnn.Sequential) -> onnx.ModelProto:
    shape = model.input_shape
    if shape is None:
        raise ValueError("ONNX needs the shape of a sample: call model.build((C, H, W)) first")
    model.build(shape)
    graph = Graph()
    if graph.layer(model, "", "input", shape) == "input":
        graph.node("Identity", "input")
    graph.nodes[-1].output[0] = "output"
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sizes])]
        for name, sizes in (("input", shape), ("output", model.output_shape(shape)))
    )
    return helper.make_model(
        helper.make_graph(graph.nodes, "cnn", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", graph.opset)],
        ir_version=IR_VERSION,
        producer_name="cnn",
        producer_version=cnn.__version__,
    )


class Graph:
    """Each method takes the names of tensors, adds nodes, and returns the name of the result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.opset = OPSET

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: ArrayLike, name: str = "") -> str:
        name = name or f"constant/{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def layer(self, layer: cnn.Layer, prefix: str, x: str, shape: Shape) -> str:
        """`x` holds samples of `shape`, and `prefix` starts the keys of the layer's weights."""
        if isinstance(layer, cnn.Sequential):
            for index, child in enumerate(layer):
                x = self.layer(child, f"{prefix}{index}.", x, shape)
                shape = child.output_shape(shape)
            return x
        if isinstance(layer, cnn.Residual):
            body = self.layer(layer.body, f"{prefix}body.", x, shape)
            if layer.shortcut is not None:
                x = self.layer(layer.shortcut, f"{prefix}shortcut.", x, shape)
            return self.node("Add", body, x)
        if type(layer) not in cnn.nn.BUILT_IN.values():
            raise ValueError(
                f"layer {prefix[:-1]}, {type(layer).__name__}, is your own, and only built-in "
                "layers have an ONNX form: export the layers before it, or use model.save"
            )
        weights = [
            self.constant(value, prefix + key)
            for key, value in layer.state_dict().items()
            if value.ndim  # not a batch norm's count
        ]
        return self._leaf(layer, x, shape, weights)

    def _leaf(self, layer: cnn.Layer, x: str, shape: Shape, weights: list[str]) -> str:
        match layer:
            case cnn.Conv2d():
                axes = [layer._axis(index, size) for index, size in enumerate(shape[1:])]
                before = [axis.before for axis in axes]
                reached = [(a.outputs - 1) * a.stride + (a.kernel - 1) * a.dilation for a in axes]
                after = [
                    max(last + 1 - axis.inputs - axis.before, axis.before)
                    for axis, last in zip(axes, reached, strict=True)
                ]
                window = _window(layer) | {"dilations": layer.dilation, "pads": before + after}
                return self.node("Conv", x, *weights, group=layer.groups, **window)
            case cnn.Linear():
                return self.node("Gemm", x, *weights, transB=1)
            case BatchNorm():
                if not layer.affine:
                    weights = [*(self.constant([v] * shape[0]) for v in (1, 0)), *weights]
                return self.node("BatchNormalization", x, *weights, epsilon=layer.eps)
            case cnn.Normalize():
                per_channel = (-1, *[1] * (len(shape) - 1))
                x = self.node("Sub", x, self.constant(np.reshape(layer.mean, per_channel)))
                return self.node("Div", x, self.constant(np.reshape(layer.std, per_channel)))
            case cnn.MaxPool2d() | cnn.AvgPool2d():
                return self._sliding_pool(layer, x, shape)
            case cnn.AdaptiveAvgPool2d():
                return self._adaptive_pool(layer, x, shape)
            case cnn.Dropout():
                return x
            case cnn.ReLU():
                return self.node("Relu", x)
            case cnn.ReLU6():
                return self.node("Clip", x, self.constant(0), self.constant(6))
            case cnn.LeakyReLU():
                return self.node("LeakyRelu", x, alpha=layer.negative_slope)
            case cnn.SiLU():
                return self.node("Mul", x, self.node("Sigmoid", x))
            case cnn.GELU():
                return self.node("Gelu", x, approximate=layer.approximate)
            case cnn.Softmax() | cnn.Flatten():
                return self.node(type(layer).__name__, x, axis=1)
            case cnn.Sigmoid() | cnn.Tanh():
                return self.node(type(layer).__name__, x)
        raise ValueError(f"{type(layer).__name__} has no ONNX form")

    def _sliding_pool(self, layer: cnn.MaxPool2d | cnn.AvgPool2d, x: str, shape: Shape) -> str:
        window = _window(layer) | {"pads": 2 * layer.padding, "ceil_mode": int(layer.ceil_mode)}
        for axis, size in enumerate(shape[1:]):
            end = (layer._count(axis, size) - 1) * layer.stride[axis] + layer._reach(axis)
            if layer.ceil_mode and end < size + 2 * layer.padding[axis]:
                self.opset = OPSET_OF_CEIL_RULE
        if isinstance(layer, cnn.MaxPool2d):
            return self.node("MaxPool", x, dilations=layer.dilation, **window)
        if not layer.divisor_override:
            counted = int(layer.count_include_pad)
            return self.node("AveragePool", x, count_include_pad=counted, **window)
        sizes = np.outer(*(members.sum(axis=1) for members in _members(layer, shape)))
        means = self.node("AveragePool", x, **window)
        return self.node("Mul", means, self.constant(sizes / layer.divisor_override))

    def _adaptive_pool(self, layer: cnn.AdaptiveAvgPool2d, x: str, shape: Shape) -> str:
        if layer.output_size == (1, 1):
            return self.node("GlobalAveragePool", x)
        kernel, rest = np.divmod(shape[1:], layer.output_shape(shape)[1:])
        if not rest.any():
            window = kernel.tolist()
            return self.node("AveragePool", x, kernel_shape=window, strides=window)
        # ONNX has no pool of uneven windows, but along each axis their means are a matrix.
        rows, columns = (m / m.sum(axis=1, keepdims=True) for m in _members(layer, shape))
        x = self.node("MatMul", x, self.constant(columns.T))
        return self.node("MatMul", self.constant(rows), x)


def _window(layer: cnn.Conv2d | cnn.MaxPool2d | cnn.AvgPool2d) -> dict[str, Any]:
    return {"kernel_shape": layer.kernel_size, "strides": layer.stride}


def _members(layer: Pool, shape: Shape) -> list[Array]:
    """For the height and the width, whether each pixel is in each window: [windows, pixels]."""
    members = []
    for axis, size in enumerate(shape[1:]):
        start, stop, *_ = layer._windows(axis, size)
        members.append((start[:, None] <= np.arange(size)) & (np.arange(size) < stop[:, None]))
    return members
