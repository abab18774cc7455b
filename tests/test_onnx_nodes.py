"""The onnx package's own node tests: each case matches, or is refused by name."""

import importlib
import re
import warnings

import numpy as np
import pytest

import cnn

onnx = pytest.importorskip("onnx")

from cnn.formats.onnx import constants  # noqa: E402
from cnn.formats.onnx.node import Node  # noqa: E402
from cnn.formats.onnx.operators import OPERATORS  # noqa: E402

# So that refusing everything does not pass. No layer does any case of the other operators.
MATCHING = {
    "AveragePool": 8, "BatchNormalization": 2, "Clip": 2, "Conv": 6, "Dropout": 4, "Flatten": 3,
    "Gelu": 4, "Gemm": 8, "GlobalAveragePool": 2, "GlobalMaxPool": 2, "Identity": 1, "LeakyRelu": 3,
    "MatMul": 1, "MaxPool": 8, "Relu": 1, "Reshape": 1, "Sigmoid": 2, "Softmax": 3, "Sum": 1,
    "Swish": 1, "Tanh": 2,
}  # fmt: skip


def cases(operator):
    """Importing a module of cases computes them, which takes too long to do for every operator."""
    package = importlib.import_module("onnx.backend.test.case.node")
    name = {"BatchNormalization": "batch_normalization"}.get(operator, operator.lower())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            importlib.import_module(f"{package.__name__}.{name}")
        except ModuleNotFoundError:
            pytest.skip(f"this version of onnx has no cases for {operator}")
    for case in package._NodeTestCases:
        if [node.op_type for node in case.model.graph.node] == [operator]:
            inputs, outputs = case.data_sets[0]
            if all(isinstance(one, np.ndarray | np.generic | onnx.TensorProto) for one in inputs):
                yield case, [*map(as_array, inputs)], as_array(outputs[0])


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_operator_as_a_layer(operator, tmp_path):
    matched = 0
    for case, (x, *weights), expected in cases(operator):
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        for declared, weight in zip(proto.graph.input[1:], weights, strict=True):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, declared.name))
        onnx.save(proto, tmp_path / "case.onnx")
        try:
            model = cnn.load(tmp_path / "case.onnx")
        except ValueError as error:
            named = rf"{operator}\b|its input has (type [A-Z]|no batch axis)|its input's shape"
            assert re.search(named, str(error).partition("case.onnx: ")[2]), case.name
        else:
            tolerance = {"rtol": case.rtol, "atol": 1e-6, "err_msg": case.name}
            np.testing.assert_allclose(model(x), expected, strict=True, **tolerance)
            matched += 1
    assert matched >= MATCHING.get(operator, 0)


@pytest.mark.parametrize("operator", sorted(constants.FOLDS))
def test_operator_on_constants(operator):
    matched = 0
    for case, inputs, expected in cases(operator):
        (proto,), remaining = case.model.graph.node, iter(inputs)
        operands = [next(remaining) if name else None for name in proto.input]
        node = Node(proto, operands, case.model.opset_import[0].version)
        try:
            with np.errstate(all="ignore"):
                result = constants.fold(node)
        except ValueError as error:
            assert operator.startswith("Cast") and "to=" in str(error), case.name
        else:
            np.testing.assert_allclose(result, expected, case.rtol, err_msg=case.name, strict=True)
            assert not node.unread, case.name
            matched += 1
    assert matched
