"""No run is lost: from Python, and with real signals and a real write failure on the command."""

import json
import os
import resource
import signal
import subprocess
import time

import numpy as np
import pytest
from support.training import (
    assert_same_weights,
    command,
    digits,
    discs,
    fitted,
    pixel_model,
    refusal,
    save_digits,
    snapshot,
    start,
    stateful_trainer,
    wait_for_line,
)

import cnn
from cnn.data import rows
from cnn.training import checkpoint
from cnn.training.checkpoint import Checkpoint
from cnn.training.folder import RunFolder

CONFIG = """
model:
  - Conv2d: {out_channels: 4, kernel_size: 5, stride: 2}
  - BatchNorm2d
  - ReLU
  - Dropout: {p: 0.2}
  - Flatten
  - Linear: {out_features: classes}
schedule: OneCycle
augment: [Shift]
average: 0.5
epochs: 40
"""


class Crash:
    """An augmentation that interrupts the run at its given call."""

    def __init__(self, at=None):
        self.left = at

    def __call__(self, images, rng):
        if self.left is not None:
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt
        return images


def fit(trainer, out, crash=None, count=200, **changes):
    options = {"epochs": 3, "batch_size": 32, "validation": 0.1, "average": 0.6, "resume": True}
    return trainer.fit(
        *digits(count), schedule=cnn.OneCycle(), augment=[cnn.Shift(1), Crash(crash)], out=out,
        progress=False, **options | changes,
    )  # fmt: skip


@pytest.mark.parametrize("same_trainer", [False, True])
@pytest.mark.parametrize("crash", [1, 2, 4, 6, 11])
@pytest.mark.parametrize("checkpoint_seconds", [0, 60])
def test_fit_resumes_to_the_same_bits(
    tmp_path, monkeypatch, checkpoint_seconds, crash, same_trainer
):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 64 * 800)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", checkpoint_seconds)
    unbroken, broken = stateful_trainer(), stateful_trainer()
    expected = fit(unbroken, None, resume=False)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, tmp_path, crash)
    if crash == 2:
        step = Checkpoint.read(str(tmp_path / "last.safetensors")).position.step
        assert step == (0 if checkpoint_seconds else 2)
    resumed = broken if same_trainer else stateful_trainer()
    history = fit(resumed, tmp_path)
    assert_same_weights(resumed.model, unbroken.model)
    assert_same_weights(cnn.load(tmp_path / "model.safetensors"), unbroken.model)
    history.seconds = expected.seconds
    assert history == expected


def test_a_finished_fit_is_loaded_and_left_alone(tmp_path):
    first, second = stateful_trainer(), stateful_trainer()
    history, before = fit(first, tmp_path), snapshot(tmp_path)
    assert fit(second, tmp_path).loss == history.loss
    assert_same_weights(second.model, first.model)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"epochs": 4}, r"other settings \(epochs\)"),
        ({"count": 201}, r"other settings \(data"),
        ({"seed": 5}, r"other settings \(seed\)"),
    ],
)
def test_a_changed_fit_is_refused(tmp_path, change, message):
    fit(stateful_trainer(), tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        fit(stateful_trainer(), tmp_path, **change)
    assert snapshot(tmp_path) == before


def test_a_model_without_its_checkpoint_is_never_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    with pytest.raises(ValueError, match=r"no last\.safetensors"):
        fit(stateful_trainer(), tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "precious"


def test_a_renamed_run_never_writes_to_the_one_that_took_its_place(tmp_path):
    old, new, before = tmp_path / "run", tmp_path / "moved", {}

    def replace(trainer, history):
        if history.epochs == 1:
            old.rename(new)
            fit(stateful_trainer(seed=1), old)
            before.update(snapshot(old))

    first = stateful_trainer()
    fit(first, old, callbacks=[replace])
    assert snapshot(old) == before
    assert_same_weights(cnn.load(new), first.model)


def test_a_finished_runs_damaged_model_is_restored(tmp_path):
    fit(stateful_trainer(), tmp_path)
    whole = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-100])
    fit(stateful_trainer(), tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == whole


def test_the_home_folder_and_private_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    trainer, file = stateful_trainer(), tmp_path / "home/run/model.safetensors"
    fit(trainer, "~/run", callbacks=[lambda _, history: history.epochs == 2 and file.chmod(0o600)])
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o640)
    trainer.model.save("~/run/model.safetensors")
    assert file.stat().st_mode & 0o777 == 0o640 and os.listdir() == ["home"]


KILLED_WITH_A_CHILD = """
import os, sys
from cnn.training.folder import RunFolder
folder, (done, tell) = RunFolder(sys.argv[1], resume=False), os.pipe()
if os.fork():
    os.read(done, 1)
    os._exit(0)
os.write(tell, b"!")
sys.stdin.read()
"""


def test_a_forked_child_does_not_keep_the_folder_locked(tmp_path):
    with start("-c", KILLED_WITH_A_CHILD, tmp_path, stdin=subprocess.PIPE) as process:
        assert process.wait(timeout=60) == 0
        assert fit(stateful_trainer(), tmp_path).epochs == 3


@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation"])
def test_every_task_resumes_to_the_same_bits(task, tmp_path):
    images, masks = discs(40)
    targets = {
        "multilabel": masks[:, 8, 7:9],
        "regression": 500 + masks[:, 8:, 8:10].sum(axis=1) * [10.0, 0.1],
        "segmentation": masks * np.uint8(255),
    }[task]

    def run(crash=None, **options):
        rest = [] if task == "segmentation" else [cnn.Flatten(), cnn.Linear(None, 2)]
        model = cnn.Sequential(pixel_model(2), *rest, seed=0)
        options |= {"augment": [Crash(crash)], "validation": 0.2, "average": 0.5, "epochs": 5}
        return fitted(model, images, targets, task=task, lr=0.003, **options)

    with pytest.raises(KeyboardInterrupt):
        run(4, out=tmp_path)
    resumed, unbroken = run(out=tmp_path, resume=True), run()
    assert_same_weights(resumed.model, unbroken.model)
    assert resumed.history.validation == unbroken.history.validation
    assert cnn.load(tmp_path).task == task


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A command's arguments, and the folder that it leaves when nothing goes wrong."""
    folder = tmp_path_factory.mktemp("reference")
    (folder / "net.yaml").write_text(CONFIG)
    arguments = ["train", "--config", folder / "net.yaml", "--data", save_digits(folder / "d.npz")]
    command(*arguments, "--out", folder / "run")
    return arguments, folder / "run"


def assert_same_run(folder, expected):
    assert sorted(snapshot(folder)) == sorted(snapshot(expected))
    for name in ("model.safetensors", "config.yaml"):
        assert (folder / name).read_bytes() == (expected / name).read_bytes()
    assert_same_weights(*(cnn.load(run / "last.safetensors") for run in (folder, expected)))
    metrics = [json.loads((run / "metrics.json").read_text()) for run in (folder, expected)]
    for each in metrics:
        del each["train_seconds"], each["history"]["seconds"]
    assert metrics[0] == metrics[1]


def test_real_kills(reference, tmp_path):
    arguments, expected = reference
    arguments = [*arguments, "--out", tmp_path, "--resume"]
    kills = [signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL]
    for turn, number in enumerate(kills):
        process = start(
            "-m", "cnn", *arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )
        wait_for_line(process, "epoch" if turn else "starting")
        time.sleep(0.002 * turn)  # an epoch's line is followed by its writes
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
        if (tmp_path / "metrics.json").exists():  # on a busy machine the signal can come too late
            break
        if number == signal.SIGKILL:
            assert process.returncode == -signal.SIGKILL
        else:
            assert "--resume" in errors and "Traceback" not in errors
        for path in tmp_path.glob("[!.]*.safetensors"):
            assert cnn.load(path).classes == list(range(10))
    command(*arguments)
    assert_same_run(tmp_path, expected)


def test_a_full_disk(reference, tmp_path):
    arguments, expected = reference
    room = (expected / "last.safetensors").stat().st_size * 9 // 10  # until averaging begins
    process = start(
        "-m", "cnn", *arguments, "--out", tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )  # fmt: skip
    errors = process.communicate(timeout=300)[1]
    assert errors.splitlines()[-1] == f"error: {tmp_path}/last.safetensors: File too large"
    assert Checkpoint.read(str(tmp_path / "last.safetensors")).history.epochs == 20
    (tmp_path / ".last.safetensors.123.tmp").write_text("what a kill leaves")
    command(*arguments, "--out", tmp_path, "--resume")
    assert_same_run(tmp_path, expected)


def test_a_finished_run_is_only_ever_read(reference, tmp_path, capsys):
    arguments, run = reference
    arguments, before = [*arguments, "--out", run], snapshot(run)
    command(*arguments, "--resume")
    assert "Test accuracy" in capsys.readouterr().out
    assert "already holds a run" in refusal(*arguments)
    assert "(optimizer)" in refusal(*arguments, "--resume", "--lr", 0.5)
    other = save_digits(tmp_path / "other.npz", start=1)
    assert "(data)" in refusal(*arguments, "--resume", "--data", other)
    other = save_digits(tmp_path / "other.npz", test=99)
    assert "(test_data)" in refusal(*arguments, "--resume", "--data", other)
    with RunFolder(run, resume=True):
        assert "another run is writing" in refusal(*arguments, "--resume")
    assert snapshot(run) == before


def test_resume_without_out_takes_the_newest_matching_run(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = [*reference[0], "--epochs", 1]
    command(*arguments, "--resume")
    assert "nothing to resume" in capsys.readouterr().err
    time.sleep(0.02)
    command(*arguments)
    newest = capsys.readouterr().out.split()[-1]
    command(*arguments, "--seed", 1)
    command(*arguments, "--resume")
    assert f"{newest} has finished" in capsys.readouterr().err
    assert len(list((tmp_path / "runs").iterdir())) == 3


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_whose_callback_freezes_or_thaws_layers_resumes(tmp_path, frozen):
    def run(stop=None, **options):
        def switch(trainer, history):
            trainer.model[:2].frozen = frozen == (history.epochs < 2)
            if history.epochs == stop:
                raise KeyboardInterrupt

        trainer = stateful_trainer()
        trainer.model[:2].frozen = frozen
        trainer.fit(*digits(100), epochs=5, callbacks=[switch], progress=False, **options)
        return trainer.model

    with pytest.raises(KeyboardInterrupt):
        run(4, out=tmp_path)
    assert_same_weights(run(out=tmp_path, resume=True), run())


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_config_of_the_users_in_the_folder_is_not_taken_for_a_run(tmp_path, resume):
    (path := tmp_path / "config.yaml").write_text(text := "# mine\n" + CONFIG)
    message = refusal("train", "--config", path, "--out", tmp_path, "--epochs", 1, *resume)
    assert "config.yaml, but no last.safetensors" in message and path.read_text() == text
