"""The train command, and the commands that read its runs."""

import html
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support.training import ENVIRONMENT, command, digits, finish, refusal, save_digits, start

import cnn
from cnn.app import config


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def save_folders(root, classes, count, colour=False, offset=0):
    """`count` digits of each class, which maps a folder's name to a digit."""
    images, labels = digits(1000, offset)
    for name, digit in classes.items():
        (root / name).mkdir(parents=True)
        for number, (image,) in enumerate(images[labels == digit][:count]):
            pixels = np.stack([image, image // 2, 255 - image], axis=2) if colour else image
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """A real run of the preset quick on all of MNIST, and what it printed."""
    run = tmp_path_factory.mktemp("quick")
    return run, *finish(start("-m", "cnn.train", "--preset", "quick", "--out", run))


@pytest.fixture
def data(tmp_path):
    return save_digits(tmp_path / "digits.npz")


def test_quick_trains_tests_and_reports(quick):
    run, out, err = quick
    result, test = metrics(run), cnn.load_dataset("mnist").test
    predicted = cnn.load(run / "model.safetensors").predict(test.images)
    assert result["test_accuracy"] == np.mean(predicted == test.labels) > 0.985
    assert result["confusion_matrix"][4][9] == np.sum((test.labels == 4) & (predicted == 9))
    assert result["train_seconds"] > 0 and len(result["history"]["loss"]) == 1
    assert f"Test accuracy: {result['test_accuracy']:.2%}" in out
    for part in ("Conv2d", "Confusion matrix", "Recall per class", "First 20 mistakes"):
        assert part in out
    assert re.search(r"^epoch 1/1  loss .* lr .* images/s .* left$", err, re.MULTILINE)
    assert "\r" not in err and "warning" not in err


def test_evaluate_repeats_the_runs_report(quick, capsys):
    command("evaluate", quick[0] / "model.safetensors")
    assert capsys.readouterr().out in quick[1]


def test_evaluate_matches_classes_by_name(quick, tmp_path, capsys):
    command("evaluate", quick[0], "--data", save_folders(tmp_path / "a", {"3": 3, "7": 7}, 5))
    assert re.match(r"Accuracy: .*\((9|10) of 10\).*no test split", capsys.readouterr().out)
    other = save_folders(tmp_path / "b", {"3": 3, "cat": 7}, 2)
    assert "label 'cat'" in refusal("evaluate", quick[0], "--data", other)


def test_evaluate_refuses_a_model_that_is_no_classifier(data, tmp_path):
    cnn.Sequential(cnn.ReLU()).save(tmp_path / "model.safetensors")
    assert "the model's output" in refusal("evaluate", tmp_path, "--data", data)


def test_the_saved_config_repeats_the_run(data, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    options = ["--epochs", 2, "--seed", 7, "--lr", 0.003, "--batch-size", 50]
    command("train", "--data", data, *options, "--out", first)
    saved = config.read(first / "config.yaml")
    assert (saved.epochs, saved.seed, saved.make_optimizer().lr, saved.batch_size) == (
        2,
        7,
        0.003,
        50,
    )
    command("train", "--config", first / "config.yaml", "--out", second)
    for name in ("model.safetensors", "config.yaml"):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_a_small_set_trains_for_longer(data, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: [Flatten, {Linear: {out_features: classes}}]\nepochs: 1\nmin_steps: 18"
    )
    command("train", "--config", tmp_path / "c.yaml", "--data", data, "--out", tmp_path / "run")
    assert len(metrics(tmp_path / "run")["history"]["loss"]) == 4  # five steps each


def test_colour_folders_get_photos_and_a_figure_from_validation(tmp_path, capsys):
    folders = save_folders(tmp_path / "data", {"one": 1, "zero": 0}, 20, colour=True)
    command("train", "--data", folders, "--epochs", 2, "--out", tmp_path / "run")
    assert config.read(tmp_path / "run/config.yaml").model == config.preset("photos").model
    assert re.search(r"Validation accuracy: .* of 6\).*no test split", capsys.readouterr().out)
    result = metrics(tmp_path / "run")
    assert (result["test_accuracy"], result["evaluated_on"]) == (None, "validation")
    assert result["accuracy"] == max(result["history"]["validation_accuracy"])


def test_a_val_folder_is_honoured(tmp_path, capsys):
    for split, count in (("train", 10), ("val", 3)):
        save_folders(tmp_path / "data" / split, {"a": 1, "b": 0}, count, offset=100 * count)
    command("train", "--data", tmp_path / "data", "--epochs", 1, "--out", tmp_path / "run")
    assert "20 training, 6 validation images" in capsys.readouterr().out


@pytest.mark.parametrize("names", ["0123456789", "abcdefghij", "xy"])
def test_init_keeps_the_last_layer_only_for_the_same_classes(quick, tmp_path, names):
    folders = save_folders(tmp_path / "data", {name: i for i, name in enumerate(names)}, 3)
    source, run = quick[0] / "model.safetensors", tmp_path / "run"
    command("train", "--data", folders, "--init", source, "--lr", 0, "--epochs", 1, "--out", run)
    old, new = cnn.load(source).state_dict(), cnn.load(run / "model.safetensors").state_dict()
    np.testing.assert_array_equal(new["9.weight"], old["9.weight"])
    assert np.array_equal(new["12.weight"], old["12.weight"]) == names.isdigit()
    assert len(new["12.weight"]) == len(names)
    command("train", "--config", run / "config.yaml", "--out", tmp_path / "again")
    np.testing.assert_equal(cnn.load(tmp_path / "again/model.safetensors").state_dict(), new)


def test_arrays_are_resized_to_what_a_saved_model_trained_on(data, tmp_path, capsys):
    small = tmp_path / "small"
    command("train", "--data", data, "--image-size", 14, "--epochs", 1, "--out", small)
    trained = capsys.readouterr().out
    command("evaluate", small, "--data", data)
    assert capsys.readouterr().out in trained
    options = ["--init", small / "model.safetensors", "--epochs", 1, "--out", tmp_path / "tuned"]
    command("train", "--data", data, *options)
    assert "images of 1×14×14" in capsys.readouterr().out
    assert config.read(tmp_path / "tuned/config.yaml").make_optimizer().lr == pytest.approx(
        config.preset("default").make_optimizer().lr / 10
    )


def test_a_terminal_gets_a_bar(data, tmp_path):
    reader, terminal = pty.openpty()
    pytest.importorskip("termios").tcsetwinsize(terminal, (24, 100))
    subprocess.run(
        [sys.executable, "-m", "cnn.train", "--data", data, "--epochs", "2"],
        env=ENVIRONMENT, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=terminal, check=True,
    )  # fmt: skip
    shown = os.read(reader, 10_000).decode(errors="replace")
    os.close(reader)
    os.close(terminal)
    assert re.search(r"100%\|.*\| epoch 2/2  loss .* left", shown)


def test_profile_times_a_step_and_writes_nothing(data, tmp_path, capsys):
    command("train", "--preset", "minimal", "--data", data, "--profile", "--out", tmp_path / "run")
    assert "GFLOP/s" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--preset", "quik"], "did you mean quick"),
        (["--config", "nowhere.yaml"], "nowhere.yaml: No such file"),
        (["--init", "nowhere"], "nowhere: No such file"),
        (["--batch-size", 1], "one value per channel"),
        (["--epochs", 0], "epochs"),
        (["--lr", -1], "lr"),
        (["--threads", 0], "thread"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_folder(data, tmp_path, options, message):
    assert message in refusal("train", "--data", data, "--out", tmp_path / "run", *options)
    assert not (tmp_path / "run").exists()


def test_a_preset_for_other_data_asks_for_it(data, tmp_path):
    arguments = ["train", "--preset", "fashion", "--epochs", 1, "--out", tmp_path / "run"]
    assert re.search("for fashion-mnist.* --data", refusal(*arguments))
    assert not (tmp_path / "run").exists()
    command(*arguments, "--data", data)
    assert config.read(tmp_path / "run/config.yaml").data == str(data)


def test_report_is_one_page_in_which_names_stay_text(tmp_path):
    pytest.importorskip("matplotlib")
    folders = save_folders(tmp_path / "data", {"<script>": 1, "b&w": 0}, 20)
    run = tmp_path / "run"
    options = ["--preset", "minimal", "--epochs", 1, "--lr", 0]
    command("train", "--data", folders, *options, "--out", run)
    command("report", run)
    page = (run / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(source.startswith("data:image/") for source in re.findall('src="([^"]*)"', page))
    names = list(dict.fromkeys(re.findall('alt="([^"]*)"', page)))  # a heat map repeats its own
    mistakes = [html.escape(mistake["file"]) for mistake in metrics(run)["mistakes"]]
    assert mistakes and names[: 3 + len(mistakes)] == [
        "Loss",
        "Accuracy",
        "Learning rate",
        *mistakes,
    ]
    assert {"filter 7", "feature map 7"} <= set(names)
    assert "has no model.safetensors" in refusal("report", tmp_path)
