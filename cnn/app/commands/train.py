"""Train, validate and test a network."""

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from typing import Any, NoReturn

from cnn.app import runs
from cnn.app.cli import Parser
from cnn.app.config import KEYS, preset_names
from cnn.app.job import Job
from cnn.core.runtime import set_num_threads
from cnn.data.names import printable
from cnn.models.network import PRECISIONS
from cnn.tasks import TASKS
from cnn.training.folder import RunFolder, new_run_path, newest_run_path
from cnn.training.loop import Loop
from cnn.training.mpi import launched_team

LONGEST_SUMMARY = 40  # lines; of a longer one, only the totals are shown


def add_config_arguments(parser: Parser) -> None:
    """The options that say which network meets which data; `check` takes them too."""
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument("--preset", metavar="NAME", help=f"one of {', '.join(preset_names())}")
    source.add_argument("--config", metavar="FILE", help="a YAML file of your own")
    add("--data", metavar="PATH", help="a file or folder (default: mnist)")
    add("--target", nargs="+", action="extend", metavar="COLUMN", help="of a table, to learn")
    add("--task", metavar="NAME", help=f"where the data leaves it open: {', '.join(TASKS)}")
    add("--image-size", type=int, metavar="N", help="resize the images to N×N")


def options_in(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that override a config."""
    return {k: v for k, v in vars(arguments).items() if k in (*KEYS, "lr") and v is not None}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(prog="cnn train", description=__doc__)
    add_config_arguments(parser)
    add = parser.add_argument
    add("--init", metavar="MODEL", help="fine-tune a pretrained network, or a model or ONNX file")
    add("--out", metavar="DIR", help="the run's folder (default: new, in runs/)")
    add("--seed", type=int, metavar="N", help="of every random draw (default: 0)")
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N")
    add("--lr", type=float, metavar="X", help="the peak learning rate")
    add("--validation", type=float, metavar="X", help="the share to hold out; 0 trains on all")
    add("--precision", metavar="NAME", help=f"one of {', '.join(PRECISIONS)}")
    add("--threads", type=int, metavar="N", help="(default: the usable cores)")
    add("--resume", action="store_true", help="continue the same command's run")
    add("--profile", action="store_true", help="time each part of a step instead")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _interrupt))
        team = launched_team(stack)
        if arguments.threads is not None:
            set_num_threads(arguments.threads)
        folder = None
        if arguments.out is not None and not arguments.profile:  # refuse before a long load
            folder = team.open_folder(stack, arguments.out, arguments.resume)
        job = runs.job_in(folder, team, arguments.preset, arguments.config, options_in(arguments))
        loop = job.make_loop(team)
        for note in job.notes:
            loop.progress.say(printable(note))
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
    runs.begin(job, loop, folder)
    if folder is not None:
        print(f"{_summary(job)}\n\n{printable(job.describe_data())}\n", flush=True)
        path, say = printable(folder.path), loop.progress.say
        if loop.position.finished:
            say(f"{path} has finished training")
        elif loop.steps_done:
            say(f"resuming {path} in epoch {loop.history.epochs + 1}")
        else:
            say(f"starting {path}")
    evaluation, history = runs.finish(job, loop, folder), loop.history
    if folder is not None:
        print(f"\n{evaluation}\n")
        print(
            f"Trained in {history.seconds:.1f} s. The model of epoch {history.best_epoch} is in "
            f"{printable(folder.path)}"
        )


def _summary(job: Job) -> str:
    lines = job.model.summary().splitlines()
    if len(lines) <= LONGEST_SUMMARY:
        return "\n".join(lines)
    *_, parameters, work = lines[-1].split()
    name = printable(os.path.basename(job.config.init or "The network"))
    return f"{name} has {parameters} parameters, and takes {work} FLOPs for a sample."


def _choose_folder(job: Job, resume: bool) -> str:
    found = newest_run_path(job.config.to_yaml()) if resume else None
    if resume and found is None:
        print("no run in runs/ has these settings, so there is nothing to resume", file=sys.stderr)
    return found or new_run_path()


def _profile(loop: Loop) -> None:
    from cnn.training.profiling import profile

    x, y = loop.first_batch()
    loop.model.precision = loop.precision
    print(profile(loop.model, x, y, optimizer=loop.optimizer, loss=loop.problem.loss))


def _interrupt(number: int, frame: Any) -> NoReturn:
    raise KeyboardInterrupt
