import io
import sys

import pytest
from support.training import command, finish, refusal, save_digits, start

import cnn
from cnn.app import cli
from cnn.app.commands import check
from cnn.models.gradcheck import GradientError


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_is_dispatched(name, capsys):
    with pytest.raises(SystemExit) as stop:
        command(name, "--help")
    assert stop.value.code == 0 and name in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["trian"], ["train", "--epochs", "many"], ["evaluate"]])
def test_a_wrong_command_line_is_one_line(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    assert stop.value.code == 2 and capsys.readouterr().err.count("\n") == 1


def test_info():
    out, _ = finish(start("-m", "cnn.info"))
    assert cnn.__version__ in out and "threads" in out


def test_a_reader_that_leaves_early_causes_no_traceback():
    process = start("-m", "cnn", "info")
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 141


def test_text_that_the_locale_lacks_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    cli.run(lambda argv: print("café"))
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\n"


def test_check_passes_each_layer_and_fails_on_a_wrong_one(tmp_path, capsys, monkeypatch):
    arguments = ["check", "--preset", "minimal", "--data", save_digits(tmp_path / "d.npz", 30, 0)]
    command(*arguments)
    assert capsys.readouterr().out.count("  ok\n") == 5

    def find_fault_with_linear(layer, x, entries):
        if isinstance(layer, cnn.Linear):
            raise GradientError("weight")
        return {"x": 0.0}

    monkeypatch.setattr(check, "check_gradients", find_fault_with_linear)
    assert "wrong in layer 4" in refusal(*arguments)


def test_check_names_the_layer_whose_shape_is_impossible(tmp_path):
    (tmp_path / "c.yaml").write_text("model: [ReLU, {Conv2d: {out_channels: 1, kernel_size: 30}}]")
    data = save_digits(tmp_path / "d.npz", 30, 0)
    assert "layer 1" in refusal("check", "--config", tmp_path / "c.yaml", "--data", data)


def test_version(capsys):
    with pytest.raises(SystemExit):
        command("--version")
    assert capsys.readouterr().out == cnn.__version__ + "\n"
