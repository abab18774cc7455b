"""Measure a saved model: accuracy, confusion matrix, recall per class and the first mistakes."""

import os

from cnn import modelfile
from cnn.cli import Parser, run
from cnn.training.folder import MODEL
from cnn.training.job import evaluate_saved


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn evaluate", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a model file, or a run's folder")
    parser.add_argument("--data", metavar="PATH", default="mnist", help="(default: mnist)")
    arguments = parser.parse_args(argv)
    path = arguments.model
    model = modelfile.load(os.path.join(path, MODEL) if os.path.isdir(path) else path)
    print(evaluate_saved(model, arguments.data))


if __name__ == "__main__":
    run(main)
