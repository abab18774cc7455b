import numpy as np
import pytest
from support.training import command, digits, refusal, save_digits

import cnn


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    data = save_digits(folder / "data.npz", 100, 37)
    command("train", "--preset", "minimal", "--data", data, "--out", folder / "run")
    return folder / "run"


@pytest.mark.parametrize("name", ["", "model.safetensors", "last.safetensors"])
def test_a_run_is_evaluated_on_its_own_data_by_default(run, name, capsys):
    command("evaluate", run / name)
    out, err = capsys.readouterr()
    assert " of 37)" in out and "data.npz" in err


def test_any_other_model_is_evaluated_on_mnist(run, capsys):
    cnn.load(run).save(run / "other.safetensors")
    command("evaluate", run / "other.safetensors")
    assert " of 10000)" in capsys.readouterr().out


def test_data_on_another_scale_is_refused(run, tmp_path):
    images, labels = digits(20)
    np.savez(tmp_path / "raw.npz", x=images * 0.999, y=labels)
    assert "divide by 255" in refusal("evaluate", run, "--data", tmp_path / "raw.npz")


def test_a_model_of_undivided_pixels_gets_them_undivided(run, tmp_path, capsys):
    command("evaluate", run)
    expected, trained = capsys.readouterr().out, cnn.load(run)
    model = cnn.Sequential(cnn.Normalize(0, 255), trained, input_shape=(1, 28, 28))
    model.input_range = (0, 255)
    model.save(tmp_path / "model.safetensors")
    command("evaluate", tmp_path, "--data", run.parent / "data.npz")
    assert capsys.readouterr().out == expected
