"""ONNX out: the checker and ONNX Runtime judge the files, and they load back."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support.interop import SHAPE, assert_close, batch, layers, trained
from support.onnx_files import assert_same, onnx, onnxruntime, runtime, without_metadata
from support.porting import expression, module, source

import cnn
from cnn.app import cli
from cnn.data.pictures import Picture
from cnn.formats.onnx.writing.operators import WRITERS
from cnn.graph.shapes import SHAPES

STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("export") / "model.onnx"


@pytest.fixture
def model():
    first = cnn.Normalize([0.1, 0.2, 0.3], [0.5, 1, 2])
    model = trained(cnn.Sequential(first, *layers(cnn, cnn.Residual), input_shape=SHAPE, seed=0))
    model.classes, model.input_range = ["cat", "dög", 3, "犬"], (-3.0, 3.0)
    model.picture = Picture("crop", SHAPE, "dark")
    return model


def check_export(model, path, *others, **options):
    """The file gives the model's outputs at its own size and at `others`. So does its graph."""
    cnn.onnx.export(model, path, **options)
    onnx.checker.check_model(path, full_check=True)
    run = runtime(path, optimised=True)
    for shape in (model.input_shape, *others):
        assert_same(model, run, batch(3, shape))
    assert cnn.load(path).summary() == model.summary()
    bare = cnn.onnx.load(without_metadata(path), model.input_shape)
    assert_same(bare, run, batch(2, model.input_shape))


def declared(path):
    graph = onnx.load(path).graph
    return [
        [size.dim_param or size.dim_value for size in one.type.tensor_type.shape.dim]
        for one in (*graph.input, *graph.output)
    ]


def test_a_model_runs_in_onnx_runtime_at_other_sizes(model, path):
    check_export(model, path, (3, 30, 9))
    assert declared(path) == [["batch", 3, "height", "width"], ["batch", 4]]
    assert json.loads(onnx.load(path).metadata_props[1].value) == model.classes
    check_export(model, path, free_size=False)
    assert declared(path) == [["batch", *SHAPE], ["batch", 4]]


def test_every_operator_has_an_onnx_form():
    assert SHAPES.keys() - WRITERS.keys() == {"dropout", "numpy"}


MEMBERS = {
    "p": "nn.Parameter(torch.randn(4, 1, 1))",
    "group": "nn.GroupNorm(2, 4)",
    "instance": "nn.InstanceNorm2d(4, affine=True)",
    "layer": "nn.LayerNorm(4)",
    "linear": "nn.Linear(4, 3)",
    "prelu": "nn.PReLU(4)",
    "conv1d": "nn.Conv1d(4, 2, 3, padding=1, padding_mode='reflect')",
}


@pytest.mark.parametrize(
    "text",
    [
        "F.gelu(x) + F.gelu(x, 'tanh') * F.silu(x) - F.mish(x) / (F.softplus(x) + 1)",
        "F.hardswish(x) + F.hardsigmoid(x) + F.elu(x, 0.3) + F.leaky_relu(x, 0.2) + F.hardtanh(x)",
        "(-x).abs().sqrt() + x.exp().log() + (x * x + 1).rsqrt() + x.pow(3) + x.clamp(min=0.2)",
        "torch.maximum(x.tanh(), x.sigmoid()) + torch.minimum(x.relu(), self.p).detach()",
        "x.softmax(2) + x.log_softmax(1) + x.sum(1, True) + x.amax((2, 3), True) + x.mean(3, True)",
        "self.group(x) + self.instance(x) + self.prelu(x)",
        "self.linear(self.layer(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)",
        "F.max_pool1d(self.conv1d(x.flatten(2)), 3, 2, 1, ceil_mode=True)",
        "F.interpolate(F.adaptive_avg_pool1d(x.flatten(2), 5), scale_factor=3, mode='linear')",
        "torch.cat([x, self.p.expand(x.size(0), 4, x.size(2), 1)], 3)",
        "F.channel_shuffle(torch.cat(x.chunk(2, 1)[::-1], 1), 2)",
        "F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2)",
        "x[:, 1:, x.size(2) // 3 : -1, ::2] / x.size(3)",
        "x * (x.size(2) ** 0.5 % 2 + round(x.size(3) / 4) - -x.size(2) // 2)",
        "x * (x.size(2) / 2 // 1.5)",
        "F.pad(x, (1, x.size(2) - x.size(3), 0, x.size(2) % 4), value=2)",
        "F.pad(x, (1, 2, 2, 0), 'replicate') + F.pad(x, (2, 1, 1, 1), 'circular')",
        "F.interpolate(x, scale_factor=2) + F.interpolate(x, scale_factor=2, mode='nearest-exact')",
        "F.interpolate(x, scale_factor=1.5) + F.interpolate(x, scale_factor=1.5, mode='bilinear')",
        "F.interpolate(x, scale_factor=0.7, mode='bilinear', align_corners=True)",
        "F.interpolate(x[:, :, :2], (82, 3)) + F.interpolate(x, (82, 3), mode='nearest-exact')",
        "F.interpolate(F.max_pool2d(x, 2), x.shape[2:], mode='bilinear') + x",
        "F.interpolate(F.max_pool2d(x, 2), x.shape[2:]) + x",
        "F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, x.shape[2:])",
        "F.adaptive_max_pool2d(x, (x.size(2) // 2, 4))",
    ],
)
def test_operators_at_any_size(path, text):
    model = expression(text, **{name: MEMBERS[name] for name in re.findall(r"self\.(\w+)", text)})
    weights = model.state_dict().items()
    model.load_state_dict({k: v + batch(v.size, ()).reshape(v.shape) for k, v in weights})
    model.build((4, 9, 7))
    check_export(model, path, (4, 6, 8), (4, 12, 12))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


KERNEL, STEP, FLAG = pairs(1, 5), pairs(1, 3), st.booleans()
PADDING = pairs(0, 3) | st.tuples(pairs(0, 2), pairs(0, 2))
WINDOWS = st.one_of(
    st.tuples(
        st.just("Conv2d"),
        *(st.just(2), st.just(4), KERNEL, STEP, PADDING | st.just("same"), pairs(1, 2)),
    ),
    st.tuples(
        st.just("ConvTranspose2d"),
        *(st.just(2), st.just(4), KERNEL, STEP, PADDING, pairs(0, 1), st.integers(1, 2), FLAG),
        pairs(1, 2),
    ),
    st.tuples(st.just("MaxPool2d"), KERNEL, STEP, pairs(0, 2), pairs(1, 2), st.just(False), FLAG),
    st.tuples(st.just("AvgPool2d"), KERNEL, STEP, pairs(0, 2), FLAG, FLAG, st.none() | st.just(3)),
    st.tuples(
        st.sampled_from(["AdaptiveAvgPool2d", "AdaptiveMaxPool2d"]),
        st.tuples(*[st.none() | st.integers(1, 6)] * 2),
    ),
)


@settings(max_examples=3 * settings().max_examples)
@given(WINDOWS, pairs(3, 11), FLAG)
@example(("MaxPool2d", 2, 2, 1, 1, False, True), (5, 6), True)  # a last window is dropped
@example(("MaxPool2d", 2, 3, 1, 2, False, True), (5, 6), True)
@example(("AvgPool2d", (2, 3), 2, 1, True, True), (5, 6), True)
@example(("Conv2d", 2, 4, 2, 3, "same"), (5, 6), True)
@example(("ConvTranspose2d", 2, 4, 3, 1, 0, 1, 1, True, 2), (5, 6), True)
@example(("AdaptiveAvgPool2d", 1), (5, 6), True)
def test_windows_of_any_geometry(path, spec, size, free):
    try:
        model = cnn.Sequential(getattr(cnn, spec[0])(*spec[1:]), input_shape=(2, *size), seed=0)
    except ValueError:
        assume(False)
    others = [(2, size[0] + more, size[1] + more) for more in (1, 2)] * free
    check_export(model, path, *others, free_size=free)
    assert all(a.name != "ceil_mode" for node in onnx.load(path).graph.node for a in node.attribute)


@pytest.mark.parametrize(
    ("parts", "shape"),
    [
        ([], (3,)),
        ([cnn.Dropout()], (3,)),
        ([cnn.Tanh(), cnn.Dropout()], ()),
        ([cnn.Normalize([1, 2, 3], 2), cnn.BatchNorm1d(3, momentum=None)], (3, 5)),
        ([cnn.GroupNorm(2, 4)], (4,)),
        ([cnn.LayerNorm((4, 5))], (3, 4, 5)),
        ([cnn.Residual(cnn.Sequential())], (3,)),
    ],
)
def test_odd_models(path, parts, shape):
    check_export(cnn.Sequential(*parts, input_shape=shape), path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("self.linear(F.max_pool2d(x, 6).flatten(1))", [4, 8, 8]),
        ("self.linear(x[:, :, :, :4])", [4, "height", "width"]),
        ("self.linear(F.max_pool2d(x, 2))", [4, "height", 8]),
        ("F.avg_pool2d(x, x.size(3))", [4, "height", 8]),
        ("x * int(x.size(2))", [4, 8, "width"]),
        ("x + x.transpose(2, 3)", [4, "height", "width"]),
    ],
)
def test_a_size_is_free_only_where_the_network_takes_others(path, text, expected):
    model = expression(text, linear=MEMBERS["linear"])
    model.build((4, 8, 8))
    cnn.onnx.export(model, path)
    assert declared(path)[0] == ["batch", *expected]


def test_a_size_for_which_forward_takes_another_path_fails_in_the_runtime(path):
    model = expression("x.relu() if x.size(2) % 2 == 0 else x.tanh()")
    model.build((1, 4, 4))
    check_export(model, path, (1, 6, 3))
    with pytest.raises(Exception, match="not traced for this input size"):
        runtime(path)(batch(2, (1, 5, 4)))


def test_several_inputs_and_outputs_with_shared_and_unused_weights(path):
    members = ["self.a, self.b = nn.Conv2d(1, 2, 3), nn.Conv2d(1, 2, 3)"]
    forward = ["y = self.a(x) * self.b(z)", "return y, y, x, y.mean((2, 3))"]
    for more in "self.b.weight = self.a.get_parameter('weight')", "self.unused = nn.Linear(1, 1)":
        model = module(source(forward, [*members, more], "x, z"))
        model.build([(1, 5, 5), (1, 5, 5)])
        cnn.onnx.export(model, path)
        onnx.checker.check_model(path, full_check=True)
        loaded, x = cnn.load(path), batch(3, (1, 7, 6))
        assert_same(model, runtime(path), x, x + 1)
        assert_same(loaded, runtime(path), x, x + 1)
        assert loaded.input_shape == model.input_shape
        assert (loaded.summary() == model.summary()) == ("unused" not in more)
    session = onnxruntime.InferenceSession(path)
    assert [one.name for one in session.get_inputs()] == ["input_0", "input_1"]


def test_a_file_loads_back_as_the_same_model(model, path, tmp_path):
    model[1].frozen = True
    cnn.onnx.export(model, path)
    model.save(tmp_path / "before")
    cnn.load(path).save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_a_file_of_format_1_loads_back_as_the_same_model():
    exported, saved = (cnn.load(STORED / f"layers.{kind}") for kind in ("onnx", "safetensors"))
    assert exported.summary() == saved.summary()
    assert exported[1].frozen and isinstance(exported[6], cnn.Dropout2d)
    assert (exported.classes, exported.input_rule) == (saved.classes, saved.input_rule)
    np.testing.assert_equal(exported.state_dict(), saved.state_dict())


@pytest.mark.parametrize("is_format_1", [False, True])
def test_an_edited_graph_counts_for_more_than_the_metadata(model, path, is_format_1):
    cnn.onnx.export(model, path)
    proto = onnx.load(STORED / "layers.onnx" if is_format_1 else path)
    proto.graph.node[-1].op_type = "LogSoftmax"
    onnx.save(proto, path)
    loaded = cnn.load(path)
    assert_same(loaded, runtime(path), batch(3))
    assert (loaded.classes, loaded.input_shape) == (model.classes, SHAPE)


def test_edited_layers_in_the_metadata_are_passed_over(model, path):
    cnn.onnx.export(model, path)
    path.write_bytes(path.read_bytes().replace(b'{"ReLU": {}}', b'{"Tanh": {}}'))
    assert b'"Tanh": {}}, {"MaxPool2d' in path.read_bytes()
    assert_same(cnn.load(path), runtime(path), batch(3))


def test_what_cannot_be_exported_is_named_and_nothing_is_written(tmp_path):
    class Square(cnn.Layer):
        def compute(self, x):
            return x * x

    with pytest.raises(ValueError, match=r"layer 1\.body, Square"):
        own = cnn.Sequential(cnn.ReLU(), cnn.Residual(Square()), input_shape=(3,))
        cnn.onnx.export(own, tmp_path / "a.onnx")
    with pytest.raises(ValueError, match=r"model\.build"):
        cnn.onnx.export(cnn.Sequential(cnn.ReLU()), tmp_path / "a.onnx")
    with pytest.raises(TypeError, match="Sequential"):
        cnn.onnx.export("model.safetensors", tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command_exports_a_runs_folder(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    subprocess.run([sys.executable, "-m", "cnn.export", tmp_path, tmp_path / "a.onnx"], check=True)
    assert_close(cnn.load(tmp_path / "a.onnx")(batch(6)), model(batch(6)))


def test_the_command_never_overwrites_a_model_file(model, tmp_path, capsys):
    model.save(saved := tmp_path / "model.safetensors")
    with pytest.raises(SystemExit):
        cli.main(["export", str(saved), str(saved)])
    assert "must end in .onnx" in capsys.readouterr().err
    assert cnn.load(saved).classes == model.classes


@pytest.mark.parametrize("extra", ["onnx", "sklearn"])
def test_a_missing_extra_gets_its_install_command(extra):
    code = f"import sys, cnn; sys.modules['{extra}'] = None; cnn.{extra}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f'pip install ".[{extra}]"' in result.stderr.splitlines()[-1]
