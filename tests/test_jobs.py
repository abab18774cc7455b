"""Every command, for every task."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.training import command, finish, refusal, start

import cnn
from cnn.app import config
from cnn.training.loop import Loop
from examples import toy_data

# How to make the data, the options, and the first measure.
JOBS = {
    "classes": (lambda at: toy_data.class_folders(at, 30, (32, 24)), [], "accuracy"),
    "labels": (lambda at: toy_data.table_of_labels(at, 30), [], "macro_f1"),
    "numbers": (
        lambda at: toy_data.table_of_sizes(at, 30), ["--target", "width"], "mean_absolute_error"
    ),
    "masks": (lambda at: toy_data.images_and_masks(at, 10, (21, 14)), [], "mean_iou"),
    "images": (
        lambda at: toy_data.images_and_masks(at, 10, (21, 14)), ["--task", "regression"],
        "mean_absolute_error",
    ),
    "signals": (lambda at: toy_data.waves(at / "waves.csv", 30), [], "accuracy"),
}  # fmt: skip


class Run:
    """Two short epochs of the preset that the job gets."""

    def __init__(self, name, root):
        make, options, self.measure = JOBS[name]
        self.name, self.data, self.folder = name, root / "data", root / "run"
        self.data.mkdir()
        make(self.data)
        options = options + ["--preset", "signals"] * (name == "signals")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cnn.app.adapt.passes_per_epoch", self.passes)
            command("train", "--data", self.data, *options, "--epochs", 2, "--out", self.folder)
        self.metrics = json.loads((self.folder / "metrics.json").read_text())
        self.inputs = self.data / "images" if (self.data / "images").exists() else self.data
        self.inputs = self.data / "waves.csv" if name == "signals" else self.inputs

    @staticmethod
    def passes(config, samples):
        return 1

    def again(self, path):
        """The command that repeats the run, without the passes that would lengthen its epochs."""
        text = re.sub("epoch_steps.*\n", "", (self.folder / "config.yaml").read_text())
        (path / "config.yaml").write_text(text)
        return "train", "--config", path / "config.yaml", "--out", path / "run"


@pytest.fixture(scope="module", params=JOBS)
def run(request, tmp_path_factory):
    return Run(request.param, tmp_path_factory.mktemp(request.param))


def test_the_run_is_measured_as_its_task_asks(run):
    history = run.metrics["history"]
    assert history["monitor"] == run.measure
    kept = history[f"validation_{run.measure}"][history["best_epoch"] - 1]
    assert run.metrics[run.measure] == pytest.approx(kept)


def test_evaluate_needs_only_the_model_and_the_data(run, tmp_path, capsys):
    command("evaluate", run.folder)
    in_place = capsys.readouterr().out
    command("evaluate", shutil.copy(run.folder / "model.safetensors", tmp_path), "--data", run.data)
    assert capsys.readouterr().out == in_place and "no test split" in in_place


def test_predict_gives_what_python_does(run, capsys):
    command("predict", run.folder, run.inputs, "--json")
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    model = cnn.load(run.folder)
    answers = model.predict(run.inputs)
    assert len(records) == len(answers)
    for record, answer in zip(records, answers, strict=True):
        match record:
            case {"label": label}:
                assert label == answer
            case {"labels": labels}:
                assert labels == np.array(model.classes)[answer].tolist()
            case {"shares": shares}:
                assert shares["255"] == pytest.approx(np.mean(answer == 255), abs=1e-5)
            case _:
                assert record.get("value", record.get("mean")) == pytest.approx(answer.mean())


def test_predict_saves_masks_under_their_inputs_names(run, tmp_path):
    if run.name not in ("masks", "images"):
        assert "--out is for masks" in refusal("predict", run.folder, run.inputs, "--out", tmp_path)
        return
    toy_data.images_and_masks(tmp_path / "new", 1, (37, 50))
    command("predict", run.folder, tmp_path / "new", "--out", tmp_path / "out")
    saved = np.asarray(Image.open(tmp_path / "out/images/0.png"))
    (answer,) = cnn.load(run.folder).predict(tmp_path / "new/images/0.png")
    assert saved.shape == (50, 37)
    np.testing.assert_allclose(saved, np.clip(answer, 0, 255).reshape(50, 37), atol=0.5)


def test_an_export_answers_as_the_model_does(run, tmp_path):
    pytest.importorskip("onnx")
    command("export", run.folder, tmp_path / "model.onnx")
    model, exported = cnn.load(run.folder), cnn.load(tmp_path / "model.onnx")
    assert (exported.task, exported.classes) == (model.task, model.classes)
    assert exported.predict(run.inputs).ravel().tolist() == pytest.approx(
        model.predict(run.inputs).ravel().tolist(), abs=1e-2
    )


def test_the_report_has_the_tasks_own_sections(run, monkeypatch):
    monkeypatch.setattr("cnn.app.report.views.SUSPECTS", 30)  # so that some are answered rightly
    pytest.importorskip("matplotlib")
    command("report", run.folder)
    page = (run.folder / "report.html").read_text()
    own = {"labels": "Each label", "numbers": "Predicted against", "masks": "Overlap per class"}
    assert (own | {"images": "Worst"}).get(run.name, "Confusion matrix") in page
    assert "Most likely to be mislabelled" in page
    assert not re.search(r'>([^<>]+) <span class="wrong">→ \1<', page)
    assert all(f'alt="{m["file"]}"' in page for m in run.metrics["mistakes"] if "file" in m)


def test_an_interrupted_run_resumes_to_the_same_bits(run, tmp_path, monkeypatch):
    train_epoch = Loop._train_epoch

    def interrupt(loop):
        train_epoch(loop)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Loop, "_train_epoch", interrupt)
        command(*run.again(tmp_path))
    command(*run.again(tmp_path), "--resume")
    np.testing.assert_equal(
        cnn.load(tmp_path / "run").state_dict(), cnn.load(run.folder).state_dict()
    )


def test_two_ranks_measure_what_one_would(run, tmp_path):
    pytest.importorskip("mpi4py")
    if (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)) is None:
        pytest.skip("needs mpiexec")
    finish(start("-m", "cnn", *run.again(tmp_path), launcher=[mpiexec, "-n", "2"]))
    together = json.loads((tmp_path / "run/metrics.json").read_text())[run.measure]
    (tmp_path / "run/metrics.json").unlink()
    command(*run.again(tmp_path), "--resume")
    alone = json.loads((tmp_path / "run/metrics.json").read_text())[run.measure]
    assert together == pytest.approx(alone, rel=1e-4)


def test_a_number_is_learnt_without_moving_the_image(run):
    moves = config.read(run.folder / "config.yaml").augment is not None
    assert moves == (run.name not in ("numbers", "signals"))


def test_data_for_another_task_is_refused_as_that(tmp_path):
    toy_data.class_folders(tmp_path / "data", 6, (32, 24))
    model = cnn.Sequential(cnn.Conv2d(3, 2, 1))
    images = np.zeros((2, 3, 8, 8), np.uint8)
    cnn.Trainer(model, cnn.SGD(0.1)).fit(images, np.indices((2, 8, 8))[0], out=tmp_path / "run")
    assert "not a mask" in refusal("evaluate", tmp_path / "run", "--data", tmp_path / "data")
