"""ONNX in, from graphs written by hand: what they compute, and the layers that they become."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support.interop import assert_close, batch
from support.onnx_files import assert_as_onnx_runtime, assert_same, runtime, write

import cnn

FREE = "N, 2, H, W"
CONSTANTS = {
    "zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0, "root": 2**0.5, "part": 0.7,
    "c": [[[2.0]], [[-3.0]]], "row": [1.0, -2.0, 3.0, 4.0, 5.0], "w": batch(2, (2, 3, 3)),
    "m": batch(5, (4,)), "p": [0, 0, 0, 1, 0, 0, 1, 1], "ones": [1.0], "zeros": [0.0],
    "twice": [1.0, 1.0, 2.0, 2.0], "minus": [-1], "none": 0, "far": [2**62], "past": [-(2**62)],
    **{f"i{number}": [number] for number in range(6)},
}  # fmt: skip


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("load") / "net.onnx"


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
    sizes(3, 0, 1),
)
@example("MaxPool", [3, 2], [2, 2], "VALID", None, [1, 0, 1])
@example("AveragePool", [3, 2], [2, 2], "VALID", None, [1, 1, 0])
@example("AveragePool", [3, 4], [2, 2], [0, 1, 1, 0], None, [1, 1, 1])
def test_any_padding_of_windows_at_any_size(path, operator, kernel, strides, pads, pad, flags):
    attributes = f"kernel_shape={kernel}, strides={strides}, "
    attributes += f'auto_pad="{pads}"' if isinstance(pads, str) else f"pads={pads}"
    if operator != "Conv":
        attributes += f", ceil_mode={flags[0]}"
    if operator == "AveragePool":
        attributes += f", count_include_pad={flags[1]}"
    top, left, bottom, right = pad or [0] * 4
    body = f"a = Pad(x, p) y = {operator}<{attributes}>(a{', w' * (operator == 'Conv')})"
    weights = {"p": [0, 0, top, left, 0, 0, bottom, right], "w": batch(3, (2, *kernel))}
    write(path, body, FREE if flags[2] else "N, 2, 6, 5", opset=22, **weights)
    assert_as_onnx_runtime(cnn.load(path), path, *[(2, 6, 5), (2, 7, 8)][: 1 + flags[2]])


@given(sizes(2, 2, 4), sizes(2, 1, 2), PADS | st.sampled_from(["SAME_UPPER", "SAME_LOWER"]))
def test_any_padding_of_a_transposed_convolution(path, kernel, strides, pads):
    padding = f'auto_pad="{pads}"' if isinstance(pads, str) else f"pads={pads}"
    body = f"y = ConvTranspose<strides={strides}, group=2, {padding}>(x, w)"
    write(path, body, FREE, w=batch(2, (3, *kernel)))
    assert_as_onnx_runtime(cnn.load(path), path, (2, 6, 5), (2, 3, 4))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Max(x, zero) y = Min(six, a)", "ReLU6()"),
        ("a = Min(x, six) y = Max(a, zero)", "ReLU6()"),
        ("a = Relu(x) y = Clip(a, , six)", "ReLU6()"),
        ("y = Clip(x, zero)", "ReLU()"),
        ("a = Sigmoid(x) b = Identity(a) y = Mul(b, x)", "SiLU()"),
        ("a = Div(x, root) b = Erf(a) d = Add(b, one) e = Mul(x, d) y = Mul(e, half)", "GELU()"),
        ("a = Add(x, three) b = Clip(a, zero, six) d = Mul(x, b) y = Div(d, six)", "Hardswish()"),
        ("a = HardSigmoid<alpha=0.1666667>(x) y = Mul(x, a)", "Hardswish()"),
        ("a = Add(x, three) b = Clip(a, zero, six) y = Div(b, six)", "Hardsigmoid()"),
        ("a = Softplus(x) b = Tanh(a) y = Mul(x, b)", "Mish()"),
        ("a = Sub(x, c) y = Div(a, six)", "Normalize((2.0, -3.0), 6.0)"),
        ("y = PRelu(x, c)", "PReLU(num_parameters=2)"),
        ("a = Conv(x, w) y = Add(c, a)", "Conv2d(2, 2, 3)"),
        ("a = MatMul(x, m) y = Add(a, one)", "Linear(5, 4)"),
        ("a = Pad(x, p) y = Conv(a, w)", "Conv2d(2, 2, 3, padding=((0, 1), (1, 1)), bias=False)"),
        (
            "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]>(x)",
            "MaxPool2d(3, stride=2, ceil_mode=True)",
        ),
        ("a = Tanh(x) y = Sum(x, a)", "Residual(body=Sequential(Tanh()), shortcut=None)"),
        ("y = ReduceMean(x, i3)", "AdaptiveAvgPool2d((None, 1))"),
        ("y = GlobalMaxPool(x)", "AdaptiveMaxPool2d(1)"),
        ("y = Resize(x, , twice)", "Upsample(scale_factor=2.0)"),
        ("s = Shape<end=1>(x) t = Concat<axis=0>(s, minus) y = Reshape(x, t)", "Flatten()"),
        ("unused = Sin(x) a, mask = Dropout(x) y = Cast<to=1>(a)", "Dropout()"),
    ],
)
def test_spelled_out_forms_become_single_layers(path, body, expected):
    model = cnn.load(write(path, body, **CONSTANTS))
    assert repr(model) == f"Sequential({expected})"
    assert_as_onnx_runtime(model, path)


HEIGHT = "h = Shape<start=2, end=3>(x)"


@pytest.mark.parametrize(
    "body",
    [
        "y = Mul(c, x)",
        "y = Div(six, x)",
        "t = Concat<axis=0>(minus, i0, i1, minus) y = Gather<axis=3>(x, t)",
        "a = Softmax<axis=0>(c) b = Tanh(one) d = Mul(a, b) y = Mul(x, d)",
        "a = Mul(x, root) b = Sigmoid(a) y = Mul(x, b)",  # near SiLU, but not SiLU
        "a = GlobalAveragePool(x) y = Add(x, a)",
        "a = Relu(x) b = Tanh(a) d = Add(b, x) y = Add(d, a)",  # skips that cross
        "a = Conv(x, w) b = Add(a, c) y = Mul(a, b)",
        "y = Slice(x, minus, past, i1, minus)",
        "y = DepthToSpace<blocksize=1>(x)",
        "a = Transpose<perm=[0, 1, 3, 2]>(x) s = Shape(a) y = Reshape(x, s)",
        "a = Transpose<perm=[3, 0, 2, 1]>(x) b = Softmax<axis=0>(a)"
        " y = Transpose<perm=[1, 0, 2, 3]>(b)",
        "a = GlobalMaxPool(x) s = Shape(x) b = Expand(a, s) y = Concat<axis=3>(x, b)",
        "s = Shape(x) a = ConstantOfShape(s) y = Concat<axis=1>(x, a)",
        f"{HEIGHT} f = Cast<to=1>(h) y = Div(x, f)",
        f"{HEIGHT} a = Sub(i5, h) b = Clip(a, none) t = Concat<axis=0>(b, b) y = Pad(x, t, , i3)",
        f"{HEIGHT} a = Div(h, i2) y = Slice(x, a, far, i2)",
        f"{HEIGHT} a = Sub(h, i5) b = Max(a, i0) d = Mod(h, i3)"
        " t = Concat<axis=0>(b, d) y = Pad(x, t, , i2)",
        f"{HEIGHT} f = Cast<to=1>(h) g = Mul(f, part) k = Floor(g) n = Cast<to=7>(k)"
        ' t = Concat<axis=0>(n, h) y = Resize<mode="linear", axes=[2, 3]>(x, , , t)',
        "t = Concat<axis=0>(i0, i1, minus) a = Reshape(x, t) s = Shape(x)"
        " b = InstanceNormalization(a, ones, zeros) y = Reshape(b, s)",
    ],
)
def test_a_graph_with_free_sizes_runs_at_any_size_and_saves(path, body):
    cnn.load(write(path, body, FREE, **CONSTANTS)).save(saved := path.with_suffix(".safetensors"))
    assert_as_onnx_runtime(cnn.load(saved), path, (2, 6, 5), (2, 3, 8), (2, 10, 10))


def test_a_branch_on_a_size_is_refused_at_sizes_that_take_the_other(path):
    relu, tanh = (f"g () => (float[] z) {{z = {name}(x)}}" for name in ("Relu", "Tanh"))
    body = f"{HEIGHT} b = Greater(h, i4) y = If<then_branch={relu}, else_branch={tanh}>(b)"
    model = cnn.load(write(path, body, FREE, **CONSTANTS))
    assert_as_onnx_runtime(model, path, (2, 5, 5), (2, 9, 3))
    with pytest.raises(ValueError, match=r"\(2, 4, 5\) does not fit"):
        model(batch(1, (2, 4, 5)))
    assert_as_onnx_runtime(cnn.onnx.load(path, (2, 4, 5)), path)


def test_sizes_that_the_exporter_worked_out_are_not_applied_to_another_image(path):
    model = cnn.load(write(path, "y = Reshape(x, s)", s=[-1, 2, 3, 2, 5]))
    with pytest.raises(ValueError, match="does not fit"):
        model(batch(1, (2, 5, 6)))


@st.composite
def movements(draw):
    """Nodes that reshape, permute, reduce and cut a tensor along any axis, the batch's too."""
    count = draw(st.sampled_from([1, 2, 0]))
    shape, body, weights = [count or 2, 2, 3, 4], "", {}
    for step in range(steps := draw(st.integers(1, 4))):
        axis = draw(st.integers(0, len(shape) - 1))
        match draw(st.sampled_from(["Reshape", "Transpose", "Unsqueeze", "Softmax", "Sum", "Cut"])):
            case "Reshape":
                head, rest = int(np.prod(shape[:axis])), int(np.prod(shape[axis:]))
                part = draw(st.sampled_from([n for n in (1, 2, 3, 4) if rest % n == 0]))
                shape = [head, part, rest // part][head == 1 :]
                given = shape.copy()
                given[draw(st.integers(0, len(shape) - 1))] = -1
                node = "Reshape({x}, {k})"
            case "Transpose":
                given = draw(st.permutations(range(len(shape))))
                shape, node = [shape[i] for i in given], f"Transpose<perm={given}>({{x}})"
            case "Unsqueeze":
                shape.insert(axis, 1)
                given, node = [axis], "Unsqueeze({x}, {k})"
            case "Softmax":
                given, node = [0], f"Softmax<axis={axis}>({{x}})"
            case "Sum":
                assume(len(shape) > 1)
                del shape[axis]
                given, node = [axis], "ReduceSum<keepdims=0>({x}, {k})"
            case "Cut":
                shape[axis], given, node = 1, [-1], f"Gather<axis={axis}>({{x}}, {{k}})"
        source, result = f"t{step}" if step else "x", "y" if step == steps - 1 else f"t{step + 1}"
        body += f"{result} = {node.format(x=source, k=f'k{step}')} "
        weights[f"k{step}"] = given
    return count, body, weights


@settings(max_examples=8 * settings().max_examples)
@given(movements())
def test_samples_are_never_mixed(path, case):
    count, body, weights = case
    write(path, body, f"{count or 'N'}, 2, 3, 4", **weights)
    try:
        model = cnn.load(path)
    except ValueError:
        assert count != 1, "a file of one sample has none to mix"
        return
    x, run = batch(count or 2, (2, 3, 4)), runtime(path)
    if count == 1:
        x = batch(3, (2, 3, 4))
        assert_close(model(x).ravel(), np.ravel([run(sample[None])[0] for sample in x]))
    else:
        assert_same(model, run, x)


def test_several_inputs_and_outputs(path):
    body = "d = Conv<pads=[1, 1, 1, 1]>(a, w) y = Mul(d, b) z = GlobalMaxPool(y)"
    model = cnn.load(write(path, body, FREE, inputs="ab", outputs="yzb", **CONSTANTS))
    assert_same(model, runtime(path), batch(3, (2, 4, 5)), 1 - batch(3, (2, 4, 5)))
    model = cnn.onnx.load(path, input_shape=[(2, 4, 5), (2, 1, 1)])
    assert_same(model, runtime(path), batch(3, (2, 4, 5)), batch(3, (2, 1, 1)))


def test_a_graph_is_a_sequential_that_takes_a_new_head(path):
    body = """a = Conv(x, w) g = GlobalAveragePool(a) s = Sigmoid(g) b = Mul(a, s)
        d = Concat<axis=1>(b, a) e = GlobalMaxPool(d) f = Flatten(e) y = Gemm<transB=1>(f, m)"""
    loaded = cnn.load(write(path, body, FREE, **CONSTANTS))
    assert [layer._kind for layer in loaded] == [
        "Conv2d", "Block", "AdaptiveMaxPool2d", "Flatten", "Linear",
    ]  # fmt: skip
    model = cnn.Sequential(*loaded[:-1], cnn.Linear(None, 2), input_shape=(2, 6, 5), seed=0)
    x, trainer = batch(16, (2, 6, 5)), cnn.Trainer(model, cnn.Adam(lr=0.05))
    losses = [trainer.step(x, np.arange(16) % 2) for _ in range(40)]
    assert losses[-1] < losses[0] / 2
    assert (loaded[0].weight != CONSTANTS["w"]).all()


def test_an_old_softmax_spans_the_later_axes_too(path):
    assert_as_onnx_runtime(cnn.load(write(path, "y = Softmax<axis=2>(x)", opset=11)), path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = other.Relu(x)", "other.Relu node 0: this operator"),
        ("a = other.Sigmoid(x) y = Mul(x, a)", "other.Sigmoid"),
        ("y = Erf(x)", "Erf node 0: this operator"),
        ("y = Relu(x, x)", "Relu node 0: .* input size 2"),
        ("y = Relu(nothing)", "no node before it makes the tensor 'nothing'"),
        ("y = Relu(x) y = Tanh(y)", "'y' is made twice"),
        ("y = Conv(x, x)", "Conv .* must not depend"),
        ("a = Concat<axis=1>(x, x) y = Conv(a, w)", "Conv .* expects 2 channels"),
        ("y = MatMul(x, x)", "MatMul .* a constant matrix"),
        ("y = Identity(w)", "does not depend on its input"),
        ("y = Softmax<axis=0>(x)", "Softmax .* would mix the samples"),
        ("y = Slice(x, i0, i2, i0)", "Slice .* would mix the samples"),
        ("y = Reshape(x, minus)", "must have the batch first"),
        ("s = Shape<end=1>(x) f = Cast<to=1>(s) y = Div(x, f)", "arithmetic on the batch size"),
        ('y = Resize<mode="cubic">(x, , twice)', "mode=cubic"),
        ('a = Constant<value_strings=["a"]>() y = Add(x, a)', "attribute value_strings"),
    ],
)
def test_refusals_name_their_cause(path, body, message):
    with pytest.raises(ValueError, match=f"net.onnx: .*{message}"):
        cnn.load(write(path, body, **CONSTANTS))


def test_the_caller_gives_the_sizes_that_the_network_needs(path):
    write(path, "a = Flatten(x) y = MatMul(a, m)", FREE, m=batch(24, (3,)))
    with pytest.raises(ValueError, match=r"expects 24 features.* input_shape="):
        cnn.load(path)
    with pytest.raises(ValueError, match=r"input_shape is \(3, 4, 4\)"):
        cnn.onnx.load(path, input_shape=(3, 4, 4))
    assert_as_onnx_runtime(cnn.onnx.load(path, input_shape=(2, 3, 4)), path)
