"""Real ranks, started by the real mpiexec on this machine."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support.training import ENVIRONMENT, command, finish, save_digits, snapshot, start

import cnn

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")

RANKS_OF_FIT = """
import sys
import numpy as np
from mpi4py import MPI
import cnn

world, x = MPI.COMM_WORLD, np.random.default_rng(0).standard_normal((34, 4))
y = (x[:, 0] > 0).astype(int)

def fit(communicator, loss, *layers, seed=0):
    model = cnn.Sequential(*layers, cnn.Linear(4, 2), seed=seed)
    history = cnn.Trainer(model, cnn.SGD(lr=0.05, clip_norm=1), loss).fit(
        x, y, epochs=2, batch_size=16, seed=0, communicator=communicator, progress=False
    )
    return history, model.state_dict()

# Shares of 5, 5 and 6, then a last batch with fewer samples than there are ranks.
for loss in (None, cnn.CrossEntropyLoss(weight=[1, 9]), cnn.CrossEntropyLoss(reduction="sum")):
    (alone, _), (together, _) = fit(None, loss), fit(world, loss)
    np.testing.assert_allclose(together.loss, alone.loss, rtol=1e-5)
    assert together.accuracy == alone.accuracy

_, state = fit(world, None, cnn.BatchNorm1d(4), cnn.Dropout(0.3), seed=world.rank)
for other in world.allgather(state):
    np.testing.assert_equal(other, state)

images = np.random.default_rng(0).random((14, 1, 6, 6), np.float32)
masks = np.where(images[:, 0] < 0.3, -100, images[:, 0] > 0.6)
flat = lambda: [cnn.Flatten(), cnn.Linear(None, 2)]
for layers, loss, targets in (
    (lambda: [cnn.Conv2d(1, 2, 1)], cnn.CrossEntropyLoss(weight=[1, 3]), masks),
    (flat, cnn.MSELoss(), 100 + 30 * images[:, 0, 0, :2]),
    (flat, cnn.BCEWithLogitsLoss(), images[:, 0, 0, :2] > 0.5),
):
    alone, together = (
        cnn.Trainer(cnn.Sequential(*layers(), seed=0), cnn.SGD(lr=0.02), loss).fit(
            images, targets, epochs=2, batch_size=7, validation=0.15, communicator=ranks,
            progress=False,
        )
        for ranks in (None, world)
    )
    np.testing.assert_allclose(together.loss, alone.loss, rtol=1e-4)
    for name, values in alone.validation.items():
        np.testing.assert_allclose(together.validation[name], values, rtol=1e-4)
print("agreed")
"""

ONE_RANK_IS_KILLED = """
import os, signal
from cnn.app import cli
from cnn.training.loop import Loop

def train_chunk(loop, *arguments, original=Loop._train_chunk):
    if loop.team.rank == 1 and loop.history.epochs == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    original(loop, *arguments)

Loop._train_chunk = train_chunk
cli.main()
"""

ONE_RANK_FAILS = """
import os
from mpi4py import MPI
from cnn.app import cli
if MPI.COMM_WORLD.rank == 1:
    os.chdir("elsewhere")
cli.main(["train", "--data", "d.npz", "--out", "run"])
"""


def ranks(count, *arguments, **options):
    return start(*arguments, launcher=[MPIEXEC, "-n", str(count)], **options)


def test_three_ranks_follow_one_process_and_agree():
    assert finish(ranks(3, "-m", "mpi4py", "-c", RANKS_OF_FIT))[0].count("agreed") == 3


def test_the_command_matches_one_process_and_resumes_after_a_rank_dies(tmp_path):
    data = save_digits(tmp_path / "d.npz", count=301)
    arguments = ["train", "--preset", "classic", "--data", data, "--epochs", 3, "--out"]
    command(*arguments, tmp_path / "alone")
    out, _ = finish(ranks(2, "-m", "cnn", *arguments, tmp_path / "pair"))
    assert out.count("Test accuracy") == 1
    alone, pair = (
        json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("alone", "pair")
    )
    for key in ("loss", "validation_loss"):
        np.testing.assert_allclose(pair["history"][key], alone["history"][key], rtol=1e-4)

    job = ranks(2, "-c", ONE_RANK_IS_KILLED, *arguments, tmp_path / "killed")
    job.communicate(timeout=60)
    assert job.returncode != 0
    _, errors = finish(ranks(2, "-m", "cnn", *arguments, tmp_path / "killed", "--resume"))
    assert "in epoch 2" in errors
    resumed, unbroken = snapshot(tmp_path / "killed"), snapshot(tmp_path / "pair")
    assert resumed.keys() == unbroken.keys()
    assert resumed["model.safetensors"][1] == unbroken["model.safetensors"][1]
    assert cnn.load(tmp_path / "killed/model.safetensors").classes == list(range(10))


def test_a_mistake_that_all_ranks_meet_is_one_line():
    job = ranks(2, "-m", "cnn.train", "--preset", "nonesuch")
    errors = job.communicate(timeout=60)[1]
    assert job.returncode != 0 and errors.count("unknown preset") == 1


def test_an_error_on_one_rank_ends_the_job(tmp_path):
    save_digits(tmp_path / "d.npz")
    (tmp_path / "elsewhere").mkdir()
    job = ranks(2, "-c", ONE_RANK_FAILS, cwd=tmp_path)
    errors = job.communicate(timeout=60)[1]
    assert job.returncode != 0 and "error on rank 1" in errors and "d.npz" in errors


LAUNCHED = """
import contextlib, sys
if sys.argv[1:]:
    sys.modules["mpi4py"] = None
import cnn
from cnn.training.mpi import launched_team
print(launched_team(contextlib.ExitStack()).size, cnn.get_num_threads())
"""


def test_the_mpiexec_of_another_mpi_is_refused(monkeypatch):
    from mpi4py import MPI

    foreign = "PMI_SIZE" if "Open MPI" in MPI.Get_library_version() else "OMPI_COMM_WORLD_SIZE"
    monkeypatch.setitem(ENVIRONMENT, foreign, "2")
    job = start("-c", LAUNCHED)
    assert "the same MPI" in job.communicate(timeout=60)[1] and job.returncode != 0


def test_a_lone_pmix_rank_needs_no_mpi4py(monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "PMIX_RANK", "0")
    assert finish(start("-c", LAUNCHED, "without"))[0].split()[0] == "1"


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinities")
def test_ranks_share_the_usable_cores_and_not_the_hosts():
    two = "import os; os.cpu_count = lambda: 64; os.sched_getaffinity = lambda _: {0, 1}"
    out = finish(ranks(2, "-c", f"{two}; import cnn; cnn.set_num_threads(2){LAUNCHED}"))[0]
    assert sorted("".join(out.split())) == [*"1122"]
