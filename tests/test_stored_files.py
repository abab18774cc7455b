"""What a release wrote must open in every later one. Never make these files again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.training import command

import cnn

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


def test_an_unfinished_fit_of_format_1_ends_where_it_would_have(tmp_path):
    out = shutil.copytree(RUN / "unfinished" / "numbers", tmp_path / "numbers")
    x = np.load(RUN / "unfinished" / "numbers_x.npy")
    model = cnn.Sequential(cnn.Linear(2, 1), seed=0)
    cnn.Trainer(model, cnn.SGD(lr=0.05), cnn.MSELoss()).fit(
        x, 100 + 20 * x[:, 0], epochs=4, batch_size=5, validation=0.2, out=out, resume=True
    )
    np.testing.assert_allclose(model[0].weight, [[1.4509158, 2.4111519]], rtol=1e-4)
    np.testing.assert_allclose(model[0].bias, [80.988], rtol=1e-4)
