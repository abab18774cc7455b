"""ONNX in, with the channels last, as Keras's converter writes it."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.interop import assert_close
from support.onnx_files import assert_as_onnx_runtime, assert_same, runtime

import cnn
from cnn.predict import main as predict
from cnn.train import main as train

FOLDER = Path(__file__).parent / "keras"


@pytest.mark.parametrize("name", ["digits", "mobile", "unet", "unet_free", "audio"])
def test_a_keras_model_gives_its_answers_trains_and_goes_out_again(name, tmp_path):
    model = cnn.load(FOLDER / f"{name}.onnx")
    with np.load(FOLDER / "answers.npz") as answers:
        x, y = answers[f"{name}_x"], answers[f"{name}_y"]
    assert_close(model(x), y)

    trainer = cnn.Trainer(model, cnn.Adam(lr=0.003), cnn.MSELoss())
    losses = [trainer.step(x, y[..., ::-1]) for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]
    cnn.onnx.export(model, tmp_path / "out.onnx")
    assert_same(model, runtime(tmp_path / "out.onnx"), x)


def test_free_sizes_stay_free():
    path = FOLDER / "unet_free.onnx"
    assert_as_onnx_runtime(cnn.load(path), path, (16, 20, 3), (28, 4, 3))


def test_dense_layers_on_an_image_keep_their_biases():
    layers = [one for one in cnn.load(FOLDER / "mobile.onnx").modules() if type(one) is cnn.Linear]
    assert list(map(repr, layers)) == ["Linear(8, 12)", "Linear(12, 8)", "Linear(12, 5)"]


@pytest.mark.parametrize("name", ["digits", "unet"])
def test_with_its_channels_first_it_takes_image_files(name, tmp_path):
    model = cnn.load(FOLDER / f"{name}.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (1, *model.input_shape), np.uint8)
    Image.fromarray(pixels.squeeze()).save(tmp_path / "a.png")
    moved = cnn.onnx.channels_first(model)
    assert cnn.onnx.channels_first(moved) is moved
    moved.task = "segmentation" if name == "unet" else None
    assert_close(moved.predict_proba(tmp_path / "a.png"), np.moveaxis(model(pixels), -1, 1))


def test_a_model_that_was_fitted_to_arrays_keeps_their_layout_and_scale():
    model = cnn.load(FOLDER / "digits.onnx")
    model.input_rule = cnn.InputRule(model.input_shape, scale=(1000,))
    assert cnn.onnx.channels_first(model) is model


def test_the_commands_give_it_image_files(tmp_path, capsys):
    for index in range(16):
        (folder := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (12, 12), 15 * index).save(file := folder / f"{index}.png")
    predict([model := str(FOLDER / "digits.onnx"), str(file)])
    assert capsys.readouterr().out.startswith(f"{file}\t")
    run = ["--out", str(tmp_path / "run"), "--epochs", "1"]
    train(["--data", str(folder.parent), "--init", model, *run])
    assert cnn.load(tmp_path / "run").predict(file)[0] in ("a", "b")
