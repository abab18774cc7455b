"""A run as one HTML page. Every picture is inside it, and every name from the data is escaped."""

import math
import warnings

import numpy as np
from matplotlib.ticker import PercentFormatter

from cnn.app.job import Job
from cnn.app.report import drawing, markup
from cnn.app.report.views import view_of
from cnn.core.arrays import Array
from cnn.models.module import Module
from cnn.training.evaluation import Evaluation
from cnn.training.history import History

MAX_FILTERS = 32
MAX_NOTES = 20
SEARCHED_VALUES = 1 << 30  # of the training inputs, for wrong labels: about 7,000 photos


def render(
    title: str,
    model: Module,
    history: History,
    evaluation: Evaluation | None,
    config: str | None,
    job: Job | None = None,
) -> str:
    """Without an `evaluation` the page has only what needs no data. The run's `job` adds more."""
    lead = evaluation.headline() if evaluation else "Pass --data to see the mistakes as well."
    kept = f"Weights of epoch {history.best_epoch} of {history.epochs}; {history.seconds:.1f} s."
    problems = [*history.problems, *(job.notes[:MAX_NOTES] if job else ())]
    parts = [markup.paragraph(lead), markup.paragraph(kept)]
    parts += [markup.paragraph(problem, "problem") for problem in problems]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # of a name in a chart's title
        parts.append(markup.row(_curves(history)))
        if evaluation is not None:
            view = view_of(model, evaluation)
            parts += [markup.row(view.figures()), view.mistakes()]
    if job is not None:
        searched = job.problem.subset(SEARCHED_VALUES // math.prod(model.input_shape)).training
        parts.append(view_of(model, Evaluation.of(model, searched, "training")).suspects())
    parts.append(markup.row(_first_layer(model, evaluation)))
    texts = {"Network": model.summary(), "Config": config}
    parts.append(
        markup.row(markup.section(k, "", markup.listing(t)) for k, t in texts.items() if t)
    )
    return markup.document(title, parts)


def _curves(history: History) -> list[str]:
    charts = []
    for title, lines in history.charts().items():
        axes = markup.new_chart(title, "epoch")
        for label, x, y in lines:
            colour = markup.BLUE if label == "training" else markup.ORANGE
            axes.plot(x, y, "o-" if len(y) <= 30 else "-", color=colour, label=label, markersize=4)
        axes.set_xlim(left=0)
        if title.lower().endswith("accuracy"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if title != "Learning rate":
            axes.legend(frameon=False)
        charts.append(markup.chart(axes))
    return charts


def _first_layer(model: Module, evaluation: Evaluation | None) -> list[str]:
    graph = model.graph()
    first = next((node for node in graph.nodes if node.op in ("conv", "linear")), None)
    if first is None or len(graph.inputs) > 1 or len(shape := graph.inputs[0].shape) != 3:
        return []
    filters = first.weights["weight"].value[:MAX_FILTERS]
    if filters.shape[1:] == (math.prod(shape),):  # on the pixels, each unit's weights are an image
        filters = filters.reshape(-1, *shape)
    if filters.ndim != 4:
        return []
    centred = [0.5 + weights / (2 * np.abs(weights).max() or 1) for weights in filters]
    note = "Light is positive, dark is negative."
    sections = [markup.section("The first layer's filters", note, _planes(centred, "filter"))]
    if evaluation is not None and first.op == "conv" and first.name:
        maps = model.activations(evaluation.samples.read([0])[0], first.name)[0, :MAX_FILTERS]
        planes = _planes([drawing.stretched(plane[None]) for plane in maps], "feature map")
        sections.append(
            markup.section("Feature maps", "Each filter's output for an image.", planes)
        )
    return sections


def _planes(images: list[Array], name: str) -> str:
    pictures = enumerate(drawing.small(drawing.shades(image)) for image in images)
    return markup.tiles((markup.tile([picture], f"{name} {n}") for n, picture in pictures), 52)
