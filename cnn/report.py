"""Draw a run as one self-contained HTML page, report.html in its folder."""

import os

from cnn.app import config as configs
from cnn.app.cli import Parser, run
from cnn.app.job import evaluate_saved, final_evaluation, load_data
from cnn.core.extras import require
from cnn.core.files import write_atomically
from cnn.models import modelfile
from cnn.training.checkpoint import Checkpoint
from cnn.training.folder import CONFIG, LAST, MODEL
from cnn.training.samples import fingerprint
from cnn.training.team import Team


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn report", description=__doc__)
    parser.add_argument("folder", metavar="DIR", help="a run's folder, finished or not")
    parser.add_argument("--data", metavar="PATH", help="evaluate on this, not the run's own data")
    arguments = parser.parse_args(argv)
    model_path, last_path, config_path, page_path = (
        os.path.join(arguments.folder, name) for name in (MODEL, LAST, CONFIG, "report.html")
    )
    if not os.path.exists(model_path):
        raise ValueError(
            f"{arguments.folder} has no {MODEL}: name the folder of a run with a finished epoch"
        )
    require("matplotlib", extra="plot")
    from cnn.app.page import render

    model, checkpoint = modelfile.load(model_path), Checkpoint.read(last_path)
    config = configs.read(config_path) if os.path.exists(config_path) else None
    evaluation = None
    if arguments.data is not None:
        evaluation = evaluate_saved(model, arguments.data)
    elif config is not None:  # `fit` writes none, as it does not know where its arrays came from
        data = load_data(config, model if config.init else None)
        # From other images, the split would hold out some that the model trained on.
        other_split = not (data.test or data.validation) and (
            fingerprint(data.train.images, data.train.labels) != checkpoint.settings.get("data")
        )
        if other_split or data.classes != model.classes:
            raise ValueError(f"{config.data} has changed since the run: name data with --data")
        evaluation = final_evaluation(model, data, config, Team())
    title = os.path.basename(os.path.abspath(arguments.folder))
    page = render(
        title, model, checkpoint.history, evaluation, config.to_yaml() if config else None
    )
    write_atomically(page_path, page.encode(errors="replace"))
    print(page_path)


if __name__ == "__main__":
    run(main)
