"""Draw a run as one self-contained HTML page, report.html in its folder."""

import os

from cnn.app import config as configs
from cnn.app import runs
from cnn.app.cli import Parser
from cnn.app.commands.evaluate import evaluate_on
from cnn.core.extras import require
from cnn.core.files import write_atomically
from cnn.data.names import printable
from cnn.formats.loading import load
from cnn.training.checkpoint import Checkpoint
from cnn.training.folder import CONFIG, LAST, MODEL
from cnn.training.team import Team


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn report", description=__doc__)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a run's folder, finished or not")
    add("--data", metavar="PATH", help="evaluate on this, not the run's own data")
    add("--target", nargs="+", action="extend", metavar="COLUMN", help="of that data's table")
    arguments = parser.parse_args(argv)
    folder = os.path.expanduser(arguments.folder)
    model_path, last_path, config_path, page_path = (
        os.path.join(folder, name) for name in (MODEL, LAST, CONFIG, "report.html")
    )
    if not os.path.exists(model_path):
        raise ValueError(f"{folder} has no {MODEL}: name the folder of a run with a finished epoch")
    require("matplotlib", extra="plot")
    from cnn.app.report.page import render

    model, checkpoint = load(model_path), Checkpoint.read(last_path)
    # `fit` writes no config, as it does not know where its arrays came from.
    config = configs.read(config_path) if os.path.exists(config_path) else None
    evaluation, job = None, None
    if arguments.data is not None:
        usual = config.columns() if config else []
        evaluation = evaluate_on(model, arguments.data, arguments.target, usual)
    elif config is not None:
        job = runs.reopen(model, config, checkpoint)
        evaluation = job.evaluate(Team())
    title = os.path.basename(os.path.abspath(folder))
    settings = config.to_yaml() if config else None
    page = render(title, model, checkpoint.history, evaluation, settings, job)
    write_atomically(page_path, page.encode(errors="replace"))
    print(printable(page_path))
