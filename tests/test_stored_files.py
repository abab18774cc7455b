"""What a release wrote must open in every later one. Never make these files again."""

import shutil
from pathlib import Path

import numpy as np

import cnn
from cnn import train

RUN = Path(__file__).parent / "stored" / "format-1"


def test_a_model_of_format_1_gives_the_outputs_that_it_gave():
    data, model = np.load(RUN / "shapes.npz"), cnn.load(RUN / "model.safetensors")
    assert model.classes == [3, 5, 8]
    np.testing.assert_allclose(
        model(data["x_test"][:, None]), np.load(RUN / "logits.npy"), atol=1e-4
    )


def test_a_run_of_format_1_resumes_from_its_config_and_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUN, tmp_path / "run"))
    Path("model.safetensors").unlink()
    train.main(["--config", "config.yaml", "--out", ".", "--resume"])
    np.testing.assert_equal(cnn.load(".").state_dict(), cnn.load(RUN).state_dict())
