"""ONNX out: the checker and ONNX Runtime judge the files, and they load back."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support.interop import SHAPE, assert_close, batch, layers, trained

import cnn
from cnn.app import cli
from cnn.data.pictures import Picture

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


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


def check_export(model, path):
    cnn.onnx.export(model, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for size in (1, 5):
        x = batch(size, model.input_shape)
        assert_close(session.run(["output"], {"input": x})[0], model(x))
    assert repr(cnn.load(path)) == repr(model)
    return session


def test_every_built_in_layer_runs_in_onnx_runtime(model, path):
    metadata = check_export(model, path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == model.classes
    assert json.loads(metadata["preprocessing"])["input_range"] == [-3, 3]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


KERNEL, STEP, FLAG = pairs(1, 5), pairs(1, 3), st.booleans()
WINDOWS = st.one_of(
    st.tuples(
        st.just("Conv2d"),
        *(st.none(), st.just(4), KERNEL, STEP, pairs(0, 3) | st.sampled_from(["same", "valid"])),
    ),
    st.tuples(st.just("MaxPool2d"), KERNEL, STEP, pairs(0, 2), pairs(1, 2), st.just(False), FLAG),
    st.tuples(st.just("AvgPool2d"), KERNEL, STEP, pairs(0, 2), FLAG, FLAG, st.none() | st.just(3)),
    st.tuples(st.just("AdaptiveAvgPool2d"), st.tuples(*[st.none() | st.integers(1, 6)] * 2)),
)


@settings(max_examples=3 * settings().max_examples)
@given(WINDOWS, pairs(3, 11))
@example(("MaxPool2d", 2, 2, 1, 1, False, True), (5, 6))  # a last window is dropped
@example(("AvgPool2d", (2, 3), 2, 1, True, True), (5, 6))
@example(("AdaptiveAvgPool2d", 1), (5, 6))
def test_windows_of_any_geometry(path, spec, size):
    try:
        model = cnn.Sequential(getattr(cnn, spec[0])(*spec[1:]), input_shape=(2, *size), seed=0)
    except ValueError:
        assume(False)
    check_export(model, path)


@pytest.mark.parametrize(
    ("parts", "shape"),
    [
        ([], (3,)),
        ([cnn.Dropout()], (3,)),
        ([cnn.Tanh(), cnn.Dropout()], (3,)),
        ([cnn.Normalize([1, 2, 3], 2), cnn.BatchNorm1d(3, momentum=None)], (3, 5)),
        ([cnn.Softmax(1)], (3, 4, 5)),
        ([cnn.Residual(cnn.Sequential())], (3,)),
    ],
)
def test_odd_models(path, parts, shape):
    check_export(cnn.Sequential(*parts, input_shape=shape), path)


def test_a_file_loads_back_as_the_same_model(model, path, tmp_path):
    model[1].frozen = True
    cnn.onnx.export(model, path)
    model.save(tmp_path / "before")
    cnn.load(path).save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_an_edited_graph_counts_for_more_than_the_metadata(path):
    model = cnn.Sequential(cnn.Linear(3, 2), cnn.Tanh(), input_shape=(3,), seed=0)
    model.classes = ["no", "yes"]
    cnn.onnx.export(model, path)
    proto = onnx.load(path)
    proto.graph.node[-1].op_type = "Relu"
    onnx.save(proto, path)
    loaded, x = cnn.load(path), batch(9, (3,))
    assert_close(loaded(x), np.maximum(model[0](x), 0))
    assert loaded.classes == ["no", "yes"]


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
    assert list(cnn.load(tmp_path / "a.onnx").predict(batch(6))) == list(model.predict(batch(6)))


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
