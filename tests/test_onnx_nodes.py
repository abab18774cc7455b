"""The onnx package's own node tests: each case matches, or is refused by name."""

import importlib
import re
import warnings

import numpy as np
import pytest
from support.onnx_files import onnx

import cnn
from cnn.formats.onnx.reading import constants
from cnn.formats.onnx.reading.interpreter import OPERATORS
from cnn.formats.onnx.reading.node import File, Node

MODULES = {
    "And": "and_", "BatchNormalization": "batch_normalization", "Not": "not_", "Or": "or_",
    "GreaterOrEqual": "greater_or_equal", "InstanceNormalization": "instance_normalization",
    "LessOrEqual": "less_or_equal", "Range": "rangeop",
}  # fmt: skip
# So that refusing most cases does not pass. Each other operator matches one at least.
MATCHING = {
    "AveragePool": 13, "Cast": 0, "CastLike": 0, "Clip": 9, "Concat": 12, "Conv": 6,
    "ConvTranspose": 10, "Flatten": 9, "Gather": 4, "GatherND": 0, "Gemm": 11,
    "LayerNormalization": 19, "LogSoftmax": 7, "MaxPool": 12, "Pad": 3, "ReduceL2": 8,
    "ReduceMax": 8, "ReduceMean": 8, "ReduceMin": 8, "ReduceSum": 10, "Reshape": 9, "Resize": 6,
    "Slice": 7, "Softmax": 7, "Split": 14, "Transpose": 7, "Unsqueeze": 7,
}  # fmt: skip


def cases(operator):
    """Importing a module of cases computes them, which takes too long to do for every operator."""
    package = importlib.import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"{package.__name__}.{MODULES.get(operator, operator.lower())}")
    for case in package._NodeTestCases:
        if [node.op_type for node in case.model.graph.node] == [operator]:
            inputs, outputs = case.data_sets[0]
            if all(isinstance(one, np.ndarray | np.generic | onnx.TensorProto) for one in inputs):
                yield case, [*map(as_array, inputs)], [*map(as_array, outputs)]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def forms(case, inputs):
    """Files of the case, each with its inputs.

    The first input, or all, are batches and the rest weights. Or the first is one whole sample,
    which leaves the node free to work along its first axis.
    """
    for count, is_sample in {(1, False), (len(inputs), False), (1, True)}:
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        graph = proto.graph
        for declared, weight in zip(graph.input[count:], inputs[count:], strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(weight, declared.name))
        if graph.node[0].op_type == "LayerNormalization":
            del graph.output[1:]  # the statistics, which are for a backward pass
        if is_sample:
            name, kind = graph.input[0].name, graph.input[0].type.tensor_type.elem_type
            graph.input[0].CopyFrom(
                onnx.helper.make_tensor_value_info("one", kind, (1, *inputs[0].shape))
            )
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "zero"))
            graph.node.insert(0, onnx.helper.make_node("Gather", ["one", "zero"], [name]))
        yield proto, [inputs[0][None]] if is_sample else inputs[:count]


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_operator_on_batches(operator, tmp_path):
    matched = set()
    for case, inputs, outputs in cases(operator):
        for proto, batches in forms(case, inputs):
            onnx.save(proto, tmp_path / "case.onnx")
            try:
                model = cnn.load(tmp_path / "case.onnx")
            except ValueError as error:
                named = (
                    rf"{operator} node|(each size in )?its input|its output '\w+' must|opset \d is"
                )
                assert re.match(named, str(error).partition("case.onnx: ")[2]), (case.name, error)
                continue
            found = model(*batches)
            for ours, expected in zip(
                found if type(found) is tuple else [found], outputs, strict=False
            ):
                # A model's output always has a batch axis, which may be one that the file lacks.
                assert ours.shape in (expected.shape, (1, *expected.shape)), case.name
                tolerance = {"rtol": case.rtol, "atol": 2e-6, "err_msg": case.name}
                np.testing.assert_allclose(ours.reshape(expected.shape), expected, **tolerance)
            matched.add(case.name)
    assert len(matched) >= MATCHING.get(operator, 1)


@pytest.mark.parametrize("operator", sorted(constants.FOLDS))
def test_operator_on_constants(operator):
    matched = 0
    for case, inputs, outputs in cases(operator):
        (proto,), remaining = case.model.graph.node, iter(inputs)
        operands = [next(remaining) if name else None for name in proto.input]
        node = Node(proto, operands, File(case.model.opset_import[0].version, 1, True, 2**20))
        try:
            with np.errstate(all="ignore"):
                results = constants.fold(node)
        except ValueError as error:
            assert re.match("(to|batch_dims)=.* is not supported", str(error)), case.name
            continue
        if not node.unread:
            for result, expected in zip(results, outputs, strict=True):
                np.testing.assert_allclose(
                    result, expected, case.rtol, err_msg=case.name, strict=True
                )
            matched += 1
    assert matched
