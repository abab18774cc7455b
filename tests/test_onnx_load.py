"""ONNX in, from graphs written by hand: their geometry, their files, and damage to them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import spliced
from support.interop import SHAPE, assert_close, batch, layers

import cnn

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("load") / "net.onnx"


def write(path, body, shape="N, 2, 6, 5", rank=4, opset=20, **weights):
    """A file from ONNX's text notation, with input `x` and output `y`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]>'
    free = ", ".join("?" * rank)
    proto = onnx.parser.parse_model(
        f"{header} g (float[{shape}] x) => (float[{free}] y) {{{body}}}"
    )
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(proto, path)
    return path


def assert_as_onnx_runtime(model, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    x = 4 * batch(3, model.input_shape)
    assert_close(model(x), session.run(None, {"x": x})[0])


def sizes(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


PADS = sizes(4, 0, 1) | sizes(2, 0, 1).map(lambda pads: 2 * pads)


@settings(max_examples=5 * settings().max_examples)
@given(
    st.sampled_from(["Conv", "MaxPool", "AveragePool"]),
    sizes(2, 2, 4),
    sizes(2, 1, 2),
    PADS | st.sampled_from(["VALID", "SAME_UPPER", "SAME_LOWER"]),
    st.none() | PADS,
    sizes(2, 0, 1),
)
def test_padded_windows_are_exact_or_refused(path, operator, kernel, strides, pads, pad, flags):
    attributes = f"kernel_shape={kernel}, strides={strides}, "
    attributes += f'auto_pad="{pads}"' if isinstance(pads, str) else f"pads={pads}"
    if operator != "Conv" and not isinstance(pads, str):
        attributes += f", ceil_mode={flags[0]}"
    if operator == "AveragePool":
        attributes += f", count_include_pad={flags[1]}"
    top, left, bottom, right = pad or [0] * 4
    operands = "b, w" if operator == "Conv" else "b"
    body = f"a = Relu(x) b = Pad(a, p) y = {operator}<{attributes}>({operands})"
    write(path, body, p=[0, 0, top, left, 0, 0, bottom, right], w=batch(3, (2, *kernel)), opset=22)
    try:
        model = cnn.load(path)
    except ValueError as error:
        assert f"{operator} node 2: " in str(error)
        assert pad or isinstance(pads, str) or pads[:2] != pads[2:], "even padding is supported"
    else:
        assert_as_onnx_runtime(model, path)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Max(x, zero) y = Min(six, a)", "ReLU6()"),
        ("a = Min(x, six) y = Max(a, zero)", "ReLU6()"),
        ("a = Relu(x) y = Clip(a, , six)", "ReLU6()"),
        ("y = Clip(x, zero)", "ReLU()"),
        ("a = Sigmoid(x) y = Mul(a, x)", "SiLU()"),
        ("a = Sub(x, c) y = Div(a, six)", "Normalize((2.0, -3.0), 6.0)"),
        ("y = Mul(c, x)", "BatchNorm2d(2, eps=0.0)"),
        ("a = Conv(x, w) y = Add(c, a)", "Conv2d(2, 2, 3)"),
        (
            "a = Pad(x, p) y = Conv<strides=[2, 1]>(a, w)",
            "Conv2d(2, 2, 3, stride=(2, 1), padding='same', bias=False)",
        ),
        ("a = Tanh(x) y = Sum(x, a)", "Residual(body=Sequential(Tanh()), shortcut=None)"),
        ("y = ReduceMean(x, three)", "AdaptiveAvgPool2d((None, 1))"),
        ("y = ReduceMax(x, three)", "MaxPool2d((1, 5), stride=(1, 5))"),
        ("unused = Elu(x) a, mask = Dropout(x) y = Cast<to=1>(a)", "Dropout()"),
    ],
)
def test_spelled_out_forms_become_single_layers(path, body, expected):
    constants = {"zero": 0.0, "six": 6.0, "three": [3], "c": [[[2.0]], [[-3.0]]]}
    write(path, body, **constants, w=batch(2, (2, 3, 3)), p=[0, 0, 0, 1, 0, 0, 1, 1])
    model = cnn.load(path)
    assert repr(model) == f"Sequential({expected})"
    assert_as_onnx_runtime(model, path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = other.Relu(x)", "other.Relu node 0: this operator"),
        ("a = other.Sigmoid(x) y = Mul(x, a)", "other.Sigmoid"),
        ("a = Pad(x, p) y = MaxPool<kernel_shape=[3, 3]>(a)", "MaxPool .* constant_value=0"),
        ("a = Pad(x, p) y = Relu(a)", "a Pad is supported only"),
        ("y = Conv(x, x)", "Conv .* must not depend"),
        ("y = Conv(x, w)", "Conv .* expects 3 channels"),
        ("a = GlobalAveragePool(x) y = Add(x, a)", "Add .* broadcasting"),
        ("y = Identity(w)", "does not depend on its input"),
        ("a = ConstantOfShape(vast) y = Add(x, a)", "ConstantOfShape .* at most"),
        ('a = Constant<value_strings=["a"]>() y = Add(x, a)', "attribute value_strings"),
    ],
)
def test_refusals_name_their_cause(path, body, message):
    write(path, body, w=batch(2, (3, 1, 1)), p=[0, 0, 1, 1] * 2, vast=[2**20, 2**20])
    with pytest.raises(ValueError, match=f"net.onnx: .*{message}"):
        cnn.load(path)


def test_an_old_softmax_spans_the_later_axes_too(path):
    with pytest.raises(ValueError, match=r"Softmax .* axis=1"):
        cnn.load(write(path, "y = Softmax<axis=1>(x)", opset=11))


def test_free_image_sizes_are_given_by_the_caller(path):
    write(path, "y = GlobalMaxPool(x)", shape="N, 2, H, W")
    with pytest.raises(ValueError, match="input_shape="):
        cnn.load(path)
    with pytest.raises(ValueError, match=r"input_shape is \(3, 4, 4\)"):
        cnn.onnx.load(path, input_shape=(3, 4, 4))
    assert_as_onnx_runtime(cnn.onnx.load(path, input_shape=(2, 7, 4)), path)


def test_another_programs_metadata_is_passed_over(path):
    proto = onnx.load(write(path, "y = Relu(x)"))
    onnx.helper.set_model_props(proto, {"classes": "cat, dog"})
    onnx.save(proto, path)
    assert cnn.load(path).classes is None


def test_external_data_is_read_from_beside_the_file(tmp_path):
    path = write(tmp_path / "net.onnx", "y = Conv(x, w)", w=batch(4, (2, 3, 3)))
    data = tmp_path / "net.onnx.data"
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location=data.name, size_threshold=0
    )
    assert_as_onnx_runtime(cnn.load(path), path)
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"net\.onnx.* damaged"):
        cnn.load(path)
    data.unlink()
    with pytest.raises(ValueError, match=r"net\.onnx\.data"):
        cnn.load(path)


@pytest.mark.parametrize(
    "content", [b"", b"<!doctype html>", b"version https://git-lfs", b"PK\3\4"]
)
def test_another_kind_of_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"net\.onnx is damaged, incomplete or not an ONNX file"):
        cnn.load(path)


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        cnn.load(tmp_path / "net.onnx")


@pytest.fixture(scope="module")
def exported(path):
    parts = layers(cnn, cnn.Residual)
    parts[9] = cnn.AdaptiveAvgPool2d(1)  # so that the graph loads without its metadata too
    parts[11] = cnn.Linear(None, 9)
    cnn.onnx.export(cnn.Sequential(*parts, input_shape=SHAPE, seed=0), path)
    return path.read_bytes()


@settings(max_examples=5 * settings().max_examples)
@given(st.data())
def test_a_damaged_file_loads_or_gets_one_line(exported, path, data):
    if data.draw(st.integers(0, 4)):  # most changes of length break the whole file
        damaged = bytearray(exported)
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    else:
        damaged = data.draw(spliced(exported, st.binary(max_size=3)))
    path.write_bytes(damaged)
    try:
        model = cnn.load(path)
    except ValueError as error:
        assert str(error).startswith(str(path))
        assert "\n" not in str(error)
    else:
        assert len(model(batch(2, model.input_shape))) == 2
