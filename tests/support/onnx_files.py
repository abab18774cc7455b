"""ONNX files written by hand, and ONNX Runtime as their judge.

Importing this skips the test module where onnx or ONNX Runtime is missing.
"""

import numpy as np
import pytest
from support.interop import assert_close, batch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def write(path, body, shape="N, 2, 6, 5", opset=20, inputs="x", outputs="y", **weights):
    """A file from ONNX's text notation."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]>'
    takes = ", ".join(f"float[{shape}] {name}" for name in inputs)
    gives = ", ".join(f"float[] {name}" for name in outputs)
    proto = onnx.parser.parse_model(f"{header} g ({takes}) => ({gives}) {{{body}}}")
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(proto, path)
    return path


def runtime(path, optimised=False):
    """A function from the file's inputs to the list of its outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def assert_same(model, run, *inputs):
    found = model(*inputs)
    for ours, theirs in zip(found if type(found) is tuple else [found], run(*inputs), strict=True):
        assert_close(ours, theirs)


def assert_as_onnx_runtime(model, path, *shapes):
    run = runtime(path)
    for shape in shapes or [model.input_shape]:
        assert_same(model, run, 4 * batch(3, shape))


def without_metadata(path):
    """A copy of an export that only its graph can be read from."""
    proto = onnx.load(path)
    del proto.metadata_props[:]
    onnx.save(proto, bare := path.with_name("bare.onnx"))
    return bare
