"""What a release wrote must open in every later one. Never make these files again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.training import command

import cnn
from cnn.training.checkpoint import Checkpoint

RUN = Path(__file__).parent / "stored" / "format-1"
RULES = RUN / "rules"


def test_a_model_of_format_1_gives_the_outputs_that_it_gave():
    data, model = np.load(RUN / "shapes.npz"), cnn.load(RUN / "model.safetensors")
    assert model.classes == [3, 5, 8]
    np.testing.assert_allclose(
        model(data["x_test"][:, None]), np.load(RUN / "logits.npy"), atol=1e-4
    )


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(
    "file",
    [f"{name}.safetensors" for name in ("glyph", "crop", "undivided", "signed", "untrained")]
    + ["crop.onnx"],
)
def test_a_model_of_format_1_keeps_its_rule_for_files_and_arrays(file, saved_again, tmp_path):
    if file.endswith(".onnx"):
        pytest.importorskip("onnx")
    model, answers, name = cnn.load(RULES / file), np.load(RULES / "answers.npz"), Path(file).stem
    if saved_again:
        model.save(tmp_path / "model.safetensors")
        model = cnn.load(tmp_path / "model.safetensors")
    for kind, given in (("file", RULES / "page.png"), ("array", answers[f"{name}_x"])):
        np.testing.assert_allclose(model.predict_proba(given), answers[f"{name}_{kind}"], atol=1e-4)
    assert model.classes == (None if name == "untrained" else ["a", "b", "c"])


def test_a_run_of_format_1_resumes_from_its_config_and_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUN, tmp_path / "run"))
    Path("model.safetensors").unlink()
    command("train", "--config", "config.yaml", "--out", ".", "--resume")
    np.testing.assert_equal(cnn.load(".").state_dict(), cnn.load(RUN).state_dict())


def test_an_unfinished_run_of_format_1_ends_where_it_would_have(tmp_path, monkeypatch):
    """Its photos are wide, its classes uneven and some of its images copies."""
    monkeypatch.chdir(shutil.copytree(RUN / "unfinished", tmp_path / "unfinished"))
    command("train", "--config", "run/config.yaml", "--out", "run", "--resume")
    weights = cnn.load("run/last.safetensors").state_dict()
    # Batch norm cancels the bias before it, so Adam moves that by rounding errors alone.
    for key in ("0.weight", "1.weight", "1.running_var", "5.weight", "5.bias"):
        np.testing.assert_allclose(weights[key], np.load("final_weights.npz")[key], atol=1e-4)
    assert cnn.load("run").picture.mode == "crop"
    for lines in Checkpoint.read("run/last.safetensors").history.charts().values():
        assert all(len(epochs) == len(values) for _, epochs, values in lines)


def test_a_run_of_format_1_opens_though_its_files_are_now_read_otherwise(
    tmp_path, monkeypatch, capsys
):
    """As deep files and glyphs are. The table would outrank the folders in a new run."""
    monkeypatch.chdir(shutil.copytree(RUN / "unfinished", tmp_path / "unfinished"))
    Image.open(path := "photos/dark/0.png").point(lambda level: level + 1).save(path)
    rows = [f"{file.relative_to('photos')},{file.stem}" for file in Path("photos").glob("*/*")]
    Path("photos/labels.csv").write_text("\n".join(["file,label", *rows]))
    pytest.importorskip("matplotlib")
    for words in "report run", "train --config run/config.yaml --out run --resume":
        command(*words.split())
        assert "may not be the data" in capsys.readouterr().err
    assert cnn.load("run").classes == ["dark", "light"]


def test_an_unfinished_fit_of_format_1_ends_where_it_would_have(tmp_path):
    out = shutil.copytree(RUN / "unfinished" / "numbers", tmp_path / "numbers")
    x = np.load(RUN / "unfinished" / "numbers_x.npy")
    model = cnn.Sequential(cnn.Linear(2, 1), seed=0)
    cnn.Trainer(model, cnn.SGD(lr=0.05), cnn.MSELoss()).fit(
        x, 100 + 20 * x[:, 0], epochs=4, batch_size=5, validation=0.2, out=out, resume=True
    )
    np.testing.assert_allclose(model[0].weight, [[1.4509158, 2.4111519]], rtol=1e-4)
    np.testing.assert_allclose(model[0].bias, [80.988], rtol=1e-4)


def test_a_fit_of_format_1_goes_on_ignoring_the_same_label(tmp_path):
    """It ignored place 1 among the labels 3, 5 and 8."""
    out = shutil.copytree(RUN / "unfinished" / "ignoring", tmp_path / "ignoring")
    x, model = (
        np.load(RUN / "unfinished" / "numbers_x.npy"),
        cnn.Sequential(cnn.Linear(2, 3), seed=0),
    )
    trainer = cnn.Trainer(model, cnn.SGD(lr=0.05), cnn.CrossEntropyLoss(ignore_index=5))
    trainer.fit(x, np.resize([3, 5, 8], len(x)), epochs=4, batch_size=5, out=out, resume=True)
    np.testing.assert_allclose(model[0].bias, [0.155382, -0.248789, 0.093407], rtol=1e-4)
