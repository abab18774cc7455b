"""Carrying out a job in a run's folder, and opening such a folder again."""

import contextlib
import json
import os
import sys
import time
from typing import Any

from cnn.app import config as configs
from cnn.app import datasets, finetuning
from cnn.app.adapt import is_per_pixel
from cnn.app.job import Job, problem_of
from cnn.data.names import printable
from cnn.formats.loading import load
from cnn.models.module import Module
from cnn.plan.precision import precision_used
from cnn.training.checkpoint import UNCONFIRMED, Checkpoint
from cnn.training.evaluation import Evaluation
from cnn.training.folder import CONFIG, LAST, METRICS, RunFolder
from cnn.training.loop import Loop
from cnn.training.sources import fingerprint
from cnn.training.team import Team


def train_on(
    data: str | os.PathLike[str],
    *,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    **keys: Any,
) -> Module:
    """Do what `cnn train --data DATA` does, and return the model. `keys` are a config's, or `lr`.

    Nothing is written unless `out` names a folder for the run.
    """
    if resume and out is None:
        raise ValueError("resume=True needs out, the folder of the run")
    if preset is not None and config is not None:
        raise ValueError("give a preset or a config, not both")
    options = {key: _plain(value) for key, value in (keys | {"data": data}).items()}
    with contextlib.ExitStack() as stack:
        team = Team()
        folder = None if out is None else team.open_folder(stack, out, resume)
        job = job_in(folder, team, preset, _plain(config), options)
        loop = job.make_loop(team, progress)
        for line in (*job.notes, job.describe_data()):
            loop.progress.say(printable(line))
        begin(job, loop, folder)
        evaluation = finish(job, loop, folder)
    loop.progress.say(evaluation.headline())
    return job.model


def job_in(
    folder: RunFolder | None,
    team: Team,
    preset: str | None,
    path: str | None,
    options: dict[str, Any],
) -> Job:
    """The job to do in `folder`. A run of format 1 goes on by its own config, not a preset."""

    def of_format_1() -> str | None:
        if folder is None or not (folder.has(LAST) and folder.has(CONFIG)):
            return None
        return folder.path if Checkpoint.read(folder.file(LAST)).position.from_format_1 else None

    if (started := team.from_leader(of_format_1)) is None:
        return Job.prepare(preset, path, options)
    config = configs.read(os.path.join(started, CONFIG))
    kept = {key: value for key, value in options.items() if key != "init"}  # its weights are in
    return Job.of_format_1(config.overridden(kept), load(os.path.join(started, LAST)))


def begin(job: Job, loop: Loop, folder: RunFolder | None) -> None:
    """Take up the checkpoint in `folder`, or else make the new run's first."""

    def fit_head() -> None:  # on the leader, from whose weights all ranks start
        if folder is None or not folder.has(LAST):
            start = time.monotonic()
            loop.progress.say("fitting the last layer to the frozen network's features")
            finetuning.fit_head(job.model, job.problem, job.config)
            loop.history.seconds += time.monotonic() - start

    if job.has_new_head and not is_per_pixel(job.data):
        loop.team.from_leader(fit_head)
    config, test = job.config, job.data.test
    settings = {"test_data": test and fingerprint(test.images, test.labels)}
    more = {key: getattr(config, key) for key in ("picture", "init", "freeze", "epoch_steps")}
    loop.begin(folder, **settings | more, freeze_statistics=config.freeze_statistics)
    if folder is not None and not (folder.has(CONFIG) and (loop.steps_done > 0)):
        folder.write(CONFIG, config.to_yaml().encode())


def finish(job: Job, loop: Loop, folder: RunFolder | None) -> Evaluation:
    """Train to the end, and measure the result."""
    history = loop.run()
    evaluation = job.evaluate(loop.team)
    if folder is not None and not folder.has(METRICS):
        about = {"train_seconds": history.seconds, "precision": precision_used(loop.precision)}
        metrics = about | evaluation.as_dict() | {"notes": job.notes, "history": history.as_dict()}
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items())
        folder.write(METRICS, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
    return evaluation


def reopen(model: Module, config: configs.Config, checkpoint: Checkpoint) -> Job:
    """A run's job with its trained `model`, on the run's own split of the data."""
    old, init = checkpoint.position.from_format_1, config.init
    pretrained = init is not None and finetuning.is_pretrained(init)
    if old:
        data = datasets.read_for_format_1(model, config.data)
    else:
        data = datasets.read(config, model if init else None, pretrained=pretrained)
    changed = ValueError(f"{config.data} has changed since the run: name data with --data")
    if (data.classes or None) != model.classes:
        raise changed
    problem = problem_of(model, data, config)
    if old:
        problem.split(by_content=False)
    # From other images, the split would hold out some that the model trained on.
    if not (data.test or data.validation) and problem.fingerprint() != checkpoint.settings["data"]:
        if not old:
            raise changed
        print(UNCONFIRMED, file=sys.stderr)
    return Job(config, data, model, problem, data.notes)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, tuple) else value
