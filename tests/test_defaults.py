"""With no options, the commands must not mislead."""

import json
import re

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.training import command, digits, refusal

import cnn
from cnn.app import config
from cnn.app.job import Job

ESCAPE = "\x1b[2J"


def train(data, *options):
    """The metrics of a run beside `data`."""
    command("train", "--data", data, "--out", data.parent / "run", *options)
    return json.loads((data.parent / "run/metrics.json").read_text())


def save_set(root, draw, size, counts=(60, 40)):
    """Colour noise in two classes, on which `draw(pen, label, rng)` puts the evidence."""
    rng = np.random.default_rng(0)
    for split, count in zip(("train", "test"), counts, strict=True):
        for number in range(count):
            picture = Image.fromarray(rng.integers(0, 120, (*size[::-1], 3), np.uint8))
            draw(ImageDraw.Draw(picture), number % 2, rng)
            (folder := root / split / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"{number}.png")
    return root


def arrow(pen, rightwards, rng):
    x, y, step = *rng.integers(11, 21, 2).tolist(), 8 if rightwards else -8
    pen.line([(x - step, y), (x, y)], "yellow", 3)
    pen.polygon([(x, y - 6), (x, y + 6), (x + step, y)], "yellow")


def mark_at_the_side(pen, label, rng):
    x, y = int(rng.choice([4, 134])), int(rng.integers(5, 60))
    pen.ellipse((x, y, x + 22, y + 22), "cyan" if label else "red")


def test_left_and_right_are_told_apart(tmp_path):
    assert train(save_set(tmp_path / "data", arrow, (32, 32)), "--epochs", 60)["accuracy"] >= 0.9


@pytest.mark.parametrize("name", sorted({*config.preset_names()} - {"fashion"}))
def test_no_general_preset_flips(name):
    augment = config.preset(name).make_recipe().augment
    assert not any(isinstance(change, cnn.Flip | cnn.Turn) for change in augment)


@pytest.mark.parametrize("options", [["--epochs", 1], ["--preset", "photos", "--epochs", 20]])
def test_the_whole_of_a_wide_picture_is_seen(tmp_path, options):
    data = save_set(tmp_path / "data", mark_at_the_side, (160, 90), (30, 20))
    metrics = train(data, *options)
    assert metrics["accuracy"] >= 0.9
    assert not metrics["history"]["validation_loss"]  # three images would judge nothing


def test_a_rare_class_is_found(tmp_path):
    images, labels = digits(30_000)
    fours, nines = np.flatnonzero(labels == 4), np.flatnonzero(labels == 9)
    rows = np.r_[fours[:2000], nines[:15]]
    np.savez(tmp_path / "data.npz", x=images[rows], y=labels[rows])
    history = train(tmp_path / "data.npz")["history"]
    model = cnn.load(tmp_path / "run")
    assert np.mean(model.predict(images[nines[-500:]]) == 9) >= 0.8
    assert np.mean(model.predict(images[fours[-500:]]) == 4) >= 0.98
    assert history["monitor"] == "balanced_accuracy"


def test_copies_do_not_flatter_validation(tmp_path):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (120, 12, 12), np.uint8), np.arange(120) % 2
    np.savez(tmp_path / "data.npz", x=images.repeat(3, axis=0), y=labels.repeat(3))
    metrics = train(tmp_path / "data.npz", "--preset", "mlp", "--validation", 0.3)
    assert metrics["history"]["accuracy"][-1] == 1 and metrics["accuracy"] < 0.75


def test_copies_unreadable_files_and_mistakes_are_named_as_plain_text(tmp_path, capsys):
    data = save_set(tmp_path / "data", arrow, (32, 32), (10, 4))
    original = (data / "train/a/0.png").read_bytes()
    (data / f"test/b/leak{ESCAPE}.png").write_bytes(original)
    (data / "test/a/leak.png").write_bytes(original)  # so that one of the two is a mistake
    (data / "train/b/twin.png").write_bytes(original)
    (data / f"train/a/cut{ESCAPE}.png").write_bytes(original[:100])
    mistakes = [mistake["file"] for mistake in train(data, "--epochs", 1)["mistakes"]]
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err
    assert re.search(r"skipped .*cut\\x1b\[2J.png", err)
    assert re.search("other labels.*twin.png", err) and re.search("copies of training.*leak", err)
    assert any("leak" in name for name in mistakes)
    assert all(name.replace("\x1b", "\\x1b") in out for name in mistakes)


@pytest.mark.parametrize("arguments", [["train", "--data"], ["train", "--config"], ["evaluate"]])
def test_an_error_cannot_command_the_terminal(arguments):
    assert "\\x1b[2J" in refusal(*arguments, ESCAPE)


def test_thousands_of_classes_take_little_room(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (6000, 4, 4), np.uint8)
    np.savez(tmp_path / "data.npz", x=images, y=np.arange(6000) % 3000)
    assert len(train(tmp_path / "data.npz", "--preset", "mlp", "--epochs", 1)["recall"]) == 3000
    pytest.importorskip("matplotlib")
    command("report", tmp_path / "run")
    for name in "metrics.json", "report.html":
        assert (tmp_path / "run" / name).stat().st_size < 500_000


def test_only_the_bundled_digits_get_upstrokes(tmp_path):
    digits = cnn.load_dataset("mnist").test
    np.savez(tmp_path / "other.npz", x_train=digits.images[:200], y_train=digits.labels[:200])
    for data in "mnist", str(tmp_path / "other.npz"):
        augment = Job.prepare(None, None, {"data": data}).config.augment
        assert ("Upstroke" in augment) == (data == "mnist")
