"""Measure a saved model on labelled data, and name its mistakes."""

import os
import sys

from cnn.app import config as configs
from cnn.app.cli import Parser
from cnn.app.datasets import read_to_evaluate
from cnn.data.names import printable
from cnn.formats.foreign import load_for_files
from cnn.models.module import Module
from cnn.training.evaluation import Evaluation, evaluate
from cnn.training.folder import CONFIG, LAST, MODEL


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn evaluate", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, or a run's folder")
    add("--data", metavar="PATH", help="(default: the run's data, or else mnist)")
    add("--target", nargs="+", action="extend", metavar="COLUMN", help="(default: the run's)")
    arguments = parser.parse_args(argv)
    model, config = load_for_files(arguments.model), _config_of(os.path.expanduser(arguments.model))
    if (source := arguments.data) is None:
        source = config.data
        print(f"evaluating on {printable(source)}; --data names other data", file=sys.stderr)
    print(evaluate_on(model, source, arguments.target, config.columns()))


def evaluate_on(
    model: Module, source: str, target: list[str] | None, usual: list[str]
) -> Evaluation:
    """On the test split of `source`, else its validation split, else all of it."""
    data = read_to_evaluate(model, source, target, usual)
    for note in data.notes:
        print(note, file=sys.stderr)
    return evaluate(model, data)


def _config_of(model_path: str) -> configs.Config:
    """What the model was trained with, if it is still in its run's folder."""
    folder, name = os.path.split(model_path)
    path = os.path.join(folder if name in (MODEL, LAST) else model_path, CONFIG)
    return configs.read(path) if os.path.exists(path) else configs.Config()
