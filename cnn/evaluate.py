"""Measure a saved model: accuracy, confusion matrix, recall per class and the first mistakes."""

import os
import sys

from cnn.app import config
from cnn.app.cli import Parser, run
from cnn.app.job import evaluate_saved
from cnn.models import modelfile
from cnn.training.folder import CONFIG, LAST, MODEL


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn evaluate", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a model file, or a run's folder")
    parser.add_argument("--data", metavar="PATH", help="(default: the run's data, or else mnist)")
    arguments = parser.parse_args(argv)
    model, data = modelfile.load(arguments.model), arguments.data
    if data is None:
        data = _data_of_run(arguments.model)
        print(f"evaluating on {data}; --data names other data", file=sys.stderr)
    print(evaluate_saved(model, data))


def _data_of_run(model_path: str) -> str:
    """What the model was trained on, if it is still in its run's folder."""
    folder, name = os.path.split(model_path)
    path = os.path.join(folder if name in (MODEL, LAST) else model_path, CONFIG)
    return config.read(path).data if os.path.exists(path) else "mnist"


if __name__ == "__main__":
    run(main)
