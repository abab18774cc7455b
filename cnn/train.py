"""Train, validate and test a network."""

import argparse
import json
import os
import signal
import sys
from contextlib import ExitStack
from typing import Any, NoReturn

from cnn.app.cli import Parser, run
from cnn.app.config import preset_names
from cnn.app.job import Job, final_evaluation
from cnn.core.runtime import set_num_threads
from cnn.training.folder import CONFIG, METRICS, RunFolder, new_run_path, newest_run_path
from cnn.training.loop import Loop
from cnn.training.samples import fingerprint
from cnn.training.team import Team

OVERRIDES = ("data", "seed", "epochs", "batch_size", "lr", "image_size", "init")


def add_config_arguments(parser: Parser) -> None:
    """The options that say which network meets which data; `check` takes them too."""
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--preset", metavar="NAME", help=f"one of {', '.join(preset_names())}")
    source.add_argument("--config", metavar="FILE", help="a YAML file of your own")
    parser.add_argument("--data", metavar="PATH", help="a file or folder (default: mnist)")
    parser.add_argument("--image-size", type=int, metavar="N", help="resize the images to N×N")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(prog="cnn train", description=__doc__)
    add_config_arguments(parser)
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: new, in runs/)")
    parser.add_argument("--seed", type=int, metavar="N", help="of every random draw (default: 0)")
    parser.add_argument("--epochs", type=int, metavar="N")
    parser.add_argument("--batch-size", type=int, metavar="N")
    parser.add_argument("--lr", type=float, metavar="X", help="the peak learning rate")
    parser.add_argument("--threads", type=int, metavar="N", help="(default: the usable cores)")
    parser.add_argument("--init", metavar="MODEL", help="fine-tune this saved model")
    parser.add_argument("--resume", action="store_true", help="continue the same command's run")
    parser.add_argument("--profile", action="store_true", help="time each part of a step instead")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _interrupt))
        team = _join_team(stack)
        if arguments.threads is not None:
            set_num_threads(arguments.threads)
        folder = None
        if arguments.out is not None and not arguments.profile:  # refuse before a long load
            folder = team.open_folder(stack, arguments.out, arguments.resume)
        options = {key: getattr(arguments, key) for key in OVERRIDES}
        job = Job.prepare(arguments.preset, arguments.config, **options)
        loop = Loop(job.trainer, job.task, job.config.make_recipe(), team)
        for note in job.notes:
            loop.progress.say(note)
        if arguments.profile:
            team.from_leader(lambda: _profile(loop))
            return
        if arguments.out is None:
            path = team.from_leader(lambda: _choose_folder(job, arguments.resume))
            folder = team.open_folder(stack, path, arguments.resume)
        try:
            _train(job, loop, folder)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("interrupted: add --resume to the command to go on") from None


def _train(job: Job, loop: Loop, folder: RunFolder | None) -> None:
    model, test, say = job.trainer.model, job.data.test, loop.progress.say
    test_data = test and fingerprint(test.images, test.labels)
    loop.begin(folder, test_data=test_data, picture=job.config.picture, init=job.config.init)
    if folder is not None:
        if not (folder.has(CONFIG) and loop.position.finished):
            folder.write(CONFIG, job.config.to_yaml().encode())
        print(f"{model.summary()}\n\n{job.describe_data()}\n", flush=True)
        if loop.position.finished:
            say(f"{folder.path} has finished training")
        elif loop.steps_done:
            say(f"resuming {folder.path} in epoch {loop.history.epochs + 1}")
        else:
            say(f"starting {folder.path}")
    history = loop.run()
    evaluation = final_evaluation(model, job.data, job.config, loop.team)
    if folder is not None:
        if not folder.has(METRICS):
            timing = {"train_seconds": history.seconds}
            metrics = timing | evaluation.as_dict() | {"history": history.as_dict()}
            lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items())
            folder.write(METRICS, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
        print(f"\n{evaluation}\n")
        print(
            f"Trained in {history.seconds:.1f} s. The model of epoch {history.best_epoch} is in "
            f"{folder.path}"
        )


def _join_team(stack: ExitStack) -> Team:
    """The ranks that mpiexec started, if it did."""
    sizes = (os.environ.get(name, "1") for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))
    if all(size == "1" for size in sizes) and "PMIX_RANK" not in os.environ:
        return Team()
    from cnn.training.mpi import MpiTeam

    team = MpiTeam.world()
    stack.enter_context(team.failing_together())
    set_num_threads(team.threads_each())
    return team


def _choose_folder(job: Job, resume: bool) -> str:
    found = newest_run_path(job.config.to_yaml()) if resume else None
    if resume and found is None:
        print("no run in runs/ has these settings, so there is nothing to resume", file=sys.stderr)
    return found or new_run_path()


def _profile(loop: Loop) -> None:
    from cnn.training.profiling import profile

    chunk = next(loop.batches.chunks(0))
    x, y = chunk.images[: chunk.edges[1]], loop.task.for_loss(chunk.targets[: chunk.edges[1]])
    print(profile(loop.model, x, y, optimizer=loop.optimizer, loss=loop.task.loss))


def _interrupt(number: int, frame: Any) -> NoReturn:
    raise KeyboardInterrupt


if __name__ == "__main__":
    run(main)
