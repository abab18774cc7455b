import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.datafiles import samples, write_image

import cnn
from cnn.data.pictures import Picture
from cnn.predict import main


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A saved glyph model, beside a page with a stroke on it and a blank one."""
    monkeypatch.chdir(tmp_path)
    model = cnn.Sequential(cnn.Flatten(), cnn.Linear(None, 2), input_shape=(1, 28, 28), seed=0)
    model.classes, model.picture = ["tick", "cross"], Picture()
    model.save("model.safetensors")
    page = np.full((90, 120), 220, np.uint8)
    write_image(tmp_path / "blank.png", page)
    page[10:60, 90:96] = 30
    write_image(tmp_path / "mark.png", page)
    return model


def output(capsys, *arguments):
    main(["model.safetensors", *arguments])
    return capsys.readouterr().out.splitlines()


def test_a_line_for_each_input_in_order(model, capsys):
    label, probability = model.predict("mark.png")[0], model.predict_proba("mark.png").max()
    assert output(capsys, "mark.png", "blank.png") == [
        f"mark.png\t{label}\t{probability:.4f}",
        "blank.png\tblank",
    ]
    assert [json.loads(line) for line in output(capsys, "blank.png", "--json", "mark.png")] == [
        {"file": "blank.png", "label": None, "probability": None},
        {"file": "mark.png", "label": label, "probability": pytest.approx(probability, abs=1e-5)},
    ]


def test_a_table_gives_a_line_for_each_row(model, capsys):
    images = samples(3, (1, 28, 28))[0]
    np.savetxt("test.csv", images.reshape(3, -1), "%d", ",")
    records = [json.loads(line) for line in output(capsys, "test.csv", "--json")]
    assert [(record["file"], record["row"], record["label"]) for record in records] == [
        ("test.csv", row, label) for row, label in enumerate(model.predict(images))
    ]
    assert output(capsys, "test.csv")[2].startswith("test.csv[2]\t")


def test_an_odd_name_stays_on_its_line(model, capsys):
    Path("blank.png").rename("two\nlines\x1b.png")
    assert output(capsys, "two\nlines\x1b.png") == ["two\\nlines\\x1b.png\tblank"]


def test_what_the_network_saw_is_saved_and_overwrites_nothing(model, capsys):
    original = Path("mark.png").read_bytes()
    output(capsys, "mark.png", "--save-inputs", ".")
    assert Path("mark.png").read_bytes() == original
    seen = np.asarray(Image.open("mark.2.png"))
    np.testing.assert_allclose(model.predict_proba(seen), model.predict_proba("mark.png"))


def test_a_bad_file_is_one_line_and_a_failure(model):
    Path("broken.jpg").write_bytes(b"not a photo")
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "cnn.predict",
            *map(Path.resolve, map(Path, ["model.safetensors", "broken.jpg"])),
        ],
        cwd=Path(cnn.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "broken.jpg: this is not an image" in line


def test_a_model_without_a_task_is_given_one(model, capsys):
    assert all(
        "value" in line for line in output(capsys, "mark.png", "--task=regression", "--json")
    )
