import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import fuzzing
from support.training import assert_same_weights

import cnn
from cnn.data.pictures import Picture
from cnn.models import modelfile

X = np.random.default_rng(0).standard_normal((3, 1, 8, 8)).astype(np.float32)


class Scale(cnn.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def compute(self, x):
        return x * self.factor


def varied_model():
    body = cnn.Sequential(cnn.Conv2d(2, 4, (3, 1), padding="same"), cnn.BatchNorm2d(4))
    model = cnn.Sequential(
        cnn.Normalize([0.1], [0.3]),
        cnn.Sequential(cnn.Conv2d(1, 2, 3, bias=False), cnn.LeakyReLU(0.2)),
        cnn.Residual(body, cnn.Conv2d(2, 4, 1)),
        cnn.Residual(cnn.Tanh()),
        cnn.MaxPool2d(2), cnn.Dropout(0.1), cnn.Flatten(), cnn.Linear(None, 2),
        input_shape=(1, 8, 8), seed=0,
    )  # fmt: skip
    model.forward(X)
    model[1].frozen = body[1].frozen = True
    model.classes, model.input_range = ["cat", "Ünï"], (-1.0, 2.5)
    model.picture = Picture("crop", (1, 8, 8), "dark")
    model.task, model.precision = "multilabel", "auto"
    return model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "model.safetensors"


def test_everything_comes_back(path):
    model = varied_model()
    model.save(path)
    loaded = cnn.load(path)
    np.testing.assert_array_equal(loaded(X), model(X))
    assert_same_weights(loaded, model)
    for name in ("classes", "picture", "input_range", "input_shape", "task", "precision"):
        assert getattr(loaded, name) == getattr(model, name)
    loaded.backward(loaded.forward(X))
    assert {key.rpartition(".")[0] for key in loaded.grads} == {"2.body.0", "2.shortcut", "7"}


def test_it_is_plain_safetensors_and_equal_models_give_equal_bytes(path):
    varied_model().save(path)
    first = path.read_bytes()
    cnn.load(path).save(path)
    assert path.read_bytes() == first
    np.testing.assert_equal(safetensors.numpy.load_file(path), varied_model().state_dict())
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["cnn"])["format_version"] == 2


def test_own_layers_come_back_only_when_named(path):
    cnn.Sequential(cnn.Sequential(Scale(3)), cnn.ReLU()).save(path)
    with pytest.raises(ValueError, match=r"layers=\[Scale\]"):
        cnn.load(path)
    np.testing.assert_array_equal(cnn.load(path, layers=[Scale])(X), np.maximum(3 * X, 0))


def flip_last_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-5], "cut short"),
        (lambda data: b"<!doctype html><title>Not found</title>", "not a model file"),
        (flip_last_bit, "checksum"),
        (lambda data: data.replace(b"cat", b"dog"), "checksum"),
        (lambda data: data.replace(b'version\\": 2', b'version\\": 3'), "format version 3"),
        (lambda data: pickle.dumps([1]), "never read"),
        (lambda data: safetensors.numpy.save({"0.weight": X}), "no architecture"),
    ],
)
def test_damage_is_named(path, damage, message):
    varied_model().save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message) as failure:
        cnn.load(path)
    assert str(path) in str(failure.value)


def test_sizes_that_the_tensors_do_not_bear_out_are_refused_before_allocating(path):
    huge = {"Linear": {"in_features": 10**6, "out_features": 10**6}}
    description = {"layers": [huge], "input_shape": [10**6]}
    tensors = cnn.Sequential(cnn.Linear(2, 2), input_shape=(2,)).state_dict()
    path.write_bytes(modelfile.encode(description, tensors))
    with pytest.raises(ValueError, match=r"0\.weight"):
        cnn.load(path)


@fuzzing.quick
@given(st.data())
def test_fuzzed_bytes_are_refused_or_harmless(path, data):
    model = varied_model()
    content = modelfile.encode(modelfile.describe(model), model.state_dict())
    path.write_bytes(data.draw(fuzzing.spliced(content, st.binary(max_size=4))))
    try:
        loaded = cnn.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        np.testing.assert_array_equal(loaded(X), model(X))


@fuzzing.quick
@given(st.data())
def test_fuzzed_descriptions_with_a_right_checksum_load_or_are_refused(path, data):
    model = varied_model()
    description = data.draw(fuzzing.altered(modelfile.describe(model)))
    path.write_bytes(modelfile.encode(description, model.state_dict()))
    try:
        loaded = cnn.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert_same_weights(loaded, model)
