import pytest
from support.training import command, refusal, save_digits

pytest.importorskip("matplotlib")


def test_validation_is_not_drawn_again_from_changed_data(tmp_path):
    data, run = save_digits(tmp_path / "data.npz", 100, 0), tmp_path / "run"
    command("train", "--preset", "minimal", "--epochs", 1, "--data", data, "--out", run)
    save_digits(data, 99, 0, start=1)
    assert "has changed since the run" in refusal("report", run)
