"""A network as an ONNX file, written without cnn's exporter."""

from pathlib import Path
from typing import Any

from onnx import TensorProto, helper, numpy_helper

from benchmarks.contenders import CACHE, Case
from benchmarks.networks import Imported, Layer

OPERATORS = {
    "Conv2d": "Conv",
    "Linear": "Gemm",
    "BatchNorm2d": "BatchNormalization",
    "ReLU": "Relu",
    "MaxPool2d": "MaxPool",
    "AdaptiveAvgPool2d": "GlobalAveragePool",
    "Flatten": "Flatten",
    "Residual": "Add",
}


def _attributes(layer: Layer) -> dict[str, Any]:
    options = layer.options
    if "kernel_size" not in options:
        return {"transB": 1} if layer.kind == "Linear" else {}
    window = {"kernel_shape": [options["kernel_size"]] * 2, "strides": [options["stride"]] * 2}
    if layer.kind == "Conv2d":
        return {**window, "pads": [options["padding"]] * 4, "group": options["groups"]}
    return window


def _chain(layers: list[Layer], nodes: list[Any], x: str, prefix: str = "") -> str:
    """Append the nodes that apply `layers` to the tensor named `x`; return the result's name."""
    for index, layer in enumerate(layers):
        key = f"{prefix}{index}."
        inputs = [x, *(key + name for name, shape in layer.weights.items() if shape)]
        if layer.kind == "Residual":
            inputs = [
                _chain(layer.branches.get(name, []), nodes, x, f"{key}{name}.")
                for name in ("body", "shortcut")
            ]
        x = key + "output"
        nodes.append(helper.make_node(OPERATORS[layer.kind], inputs, [x], **_attributes(layer)))
    return x


def exported(network: Imported) -> Path:
    """Where `with_torch.export` leaves it, with a free batch size."""
    return CACHE / f"{network.name}-{'x'.join(map(str, network.input_shape))}.onnx"


def source(case: Case) -> str | bytes:
    """A path, or the file's contents."""
    network = case.network
    if isinstance(network, Imported):
        return str(exported(network))
    nodes: list[Any] = []
    output = _chain(network.layers, nodes, "x")
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [case.batch, *network.input_shape])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, [case.batch, *network.shape])],
        [numpy_helper.from_array(v, key) for key, v in network.state_dict().items() if v.ndim],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())
