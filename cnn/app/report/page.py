"""A run as one HTML page. Every picture is inside it, and every name from the data is escaped."""

import base64
import io
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from cnn.core.arrays import Array
from cnn.models.sequential import Sequential
from cnn.nn import Conv2d, Layer
from cnn.training.history import History
from cnn.training.metrics import (
    MAX_MATRIX_CLASSES,
    MISTAKES_SHOWN,
    Evaluation,
    commonest_confusions,
)

MAX_FILTERS = 32
BLUE, ORANGE = "#2563b0", "#d9730d"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232b; max-width: 1120px; margin: 24px auto;
  padding: 0 20px; }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 17px; margin: 20px 0 2px; }
p { margin: 2px 0 8px; color: #525c68; }
.problem { background: #fff4e0; border-left: 4px solid #d9730d; padding: 8px 12px; color: inherit; }
.row, .tiles { display: flex; flex-wrap: wrap; }
.row { gap: 0 32px; } .row > section { flex: 1 1 440px; min-width: 0; overflow-x: auto; }
.row > section:has(table, pre) { min-width: fit-content; }
.chart { flex: 1 1 300px; min-width: 0; }
.tiles { gap: 8px; }
figure { margin: 0; width: 68px; font-size: 12px; text-align: center; overflow-wrap: anywhere; }
figure img { width: 68px; height: 68px; object-fit: contain; image-rendering: pixelated;
  display: block; }
.wrong { color: #b3261e; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
td, th { padding: 3px 7px; text-align: right; }
.upright th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; }
pre { font-size: 12px; overflow-x: auto; }
"""


def render(
    title: str,
    model: Sequential,
    history: History,
    evaluation: Evaluation | None,
    config: str | None,
) -> str:
    """The page. Without an `evaluation` it has only what needs no images."""
    lead = evaluation.headline() if evaluation else "Pass --data to see the mistakes as well."
    kept = f"Weights of epoch {history.best_epoch} of {history.epochs}; {history.seconds:.1f} s."
    parts = [f"<h1>{escape(title)}</h1><p>{escape(lead)}</p><p>{kept}</p>"]
    parts += [f'<p class="problem">{escape(problem)}</p>' for problem in history.problems]
    parts.append(_row(*_curves(history)))
    if evaluation is not None:
        parts.append(_row(_confusion(evaluation), _mistakes(evaluation)))
    parts.append(_row(*_first_layer(model, evaluation)))
    texts = {"Network": model.summary(), "Config": config}
    parts.append(
        _row(*(_section(name, "", f"<pre>{escape(t)}</pre>") for name, t in texts.items() if t))
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{STYLE}</style>{''.join(parts)}</html>\n"
    )


def _curves(history: History) -> list[str]:
    time, losses, rates = history.curve.points()
    epochs = np.arange(1, history.epochs + 1)
    charts: dict[str, list[tuple[Any, Any]]] = {
        "Loss": [(time, losses), (epochs, history.validation_loss)],
        "Accuracy": [(epochs, history.accuracy), (epochs, history.validation_accuracy)],
        "Learning rate": [(time, rates)],
    }
    return [_chart(name, lines) for name, lines in charts.items() if any(len(y) for _, y in lines)]


def _chart(name: str, lines: list[tuple[Any, Any]]) -> str:
    figure = Figure(figsize=(3.8, 2.5), layout="constrained")
    axes = figure.subplots()
    for (x, y), label, colour in zip(
        lines, ("training", "validation"), (BLUE, ORANGE), strict=False
    ):
        if len(y):
            axes.plot(x, y, "o-" if len(y) <= 30 else "-", color=colour, label=label, markersize=4)
    axes.set_title(name, loc="left", fontweight="bold")
    axes.set_xlabel("epoch")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if name == "Accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(lines) > 1:
        axes.legend(frameon=False)
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return f'<img class="chart" alt="{name}" src="{_embed("svg+xml", drawing)}">'


def _confusion(evaluation: Evaluation) -> str:
    names, matrix = [escape(str(name)) for name in evaluation.classes], evaluation.confusion()
    if len(names) > MAX_MATRIX_CLASSES:
        listed = "".join(
            f"<tr><td>{names[i]}<td>{names[j]}<td>{count}"
            for i, j, count in commonest_confusions(matrix)
        )
        shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
        picture = (
            f'<img alt="confusion matrix" width="400" style="image-rendering: pixelated" '
            f'src="{_png(1 - np.sqrt(shares[None]))}">'
        )
        table = f"{picture}<table><tr><th>true<th>predicted<th>count{listed}</table>"
    else:
        worst = max(1, (matrix - np.diag(matrix.diagonal())).max())
        upright = ' class="upright"' if max(map(len, names)) > 4 else ""
        rows = [f"<tr{upright}><th><th>{'<th>'.join(names)}<th>recall"]
        for true, counts in enumerate(matrix.tolist()):
            cells = "".join(
                f'<td style="background: {BLUE}30">{count}'
                if predicted == true
                else f'<td style="background: {ORANGE}{200 * count // worst:02x}">{count or "·"}'
                for predicted, count in enumerate(counts)
            )
            recall = f"{counts[true] / sum(counts):.1%}" if sum(counts) else "-"
            rows.append(f"<tr><th>{names[true]}{cells}<td>{recall}")
        table = f"<table>{''.join(rows)}</table>"
    return _section("Confusion matrix", "Rows are true classes; columns are predictions.", table)


def _mistakes(evaluation: Evaluation) -> str:
    tiles = [
        _tile(
            evaluation.samples.images[mistake["index"]],
            f'{escape(str(mistake["label"]))} <span class="wrong">→ '
            f"{escape(str(mistake['predicted']))}</span>",
            f"image {mistake['index']}",
        )
        for mistake in evaluation.mistakes()
    ]
    note = f"True class → prediction; {MISTAKES_SHOWN} at most." if tiles else "There are none."
    return _section("Mistakes", note, _tiles(tiles))


def _first_layer(model: Sequential, evaluation: Evaluation | None) -> list[str]:
    layers = [leaf for _, leaf in model._leaves()]
    index = next((i for i, layer in enumerate(layers) if "weight" in _matrices(layer)), None)
    if index is None or model.input_shape is None or len(model.input_shape) != 3:
        return []
    filters = _matrices(layers[index])["weight"][:MAX_FILTERS]
    if filters.ndim == 2:  # a Linear layer on the pixels: each unit's weights make an image
        if filters.shape[1] != np.prod(model.input_shape):
            return []
        filters = filters.reshape(-1, *model.input_shape)
    tiles = [
        _tile(0.5 + weights / (2 * np.abs(weights).max() or 1), "", f"filter {number}")
        for number, weights in enumerate(filters)
    ]
    note = "Light is positive, dark is negative."
    sections = [_section("The first layer's filters", note, _tiles(tiles))]
    if evaluation is not None and isinstance(layers[index], Conv2d):
        image = maps = evaluation.samples.images[evaluation.samples.rows[:1]]
        for layer in layers[: index + 1]:
            maps = layer(maps)
        tiles = [
            _tile(_stretched(feature[None]), "", f"feature map {number}")
            for number, feature in enumerate(maps[0, :MAX_FILTERS])
        ]
        tiles.insert(0, _tile(image[0], "", "input"))
        sections.append(
            _section("Feature maps", "An image, then each filter's output.", _tiles(tiles))
        )
    return sections


def _matrices(layer: Layer) -> dict[str, Array]:
    return {key: value for key, value in layer.state_dict().items() if value.ndim in (2, 4)}


def _stretched(values: Array) -> Array:
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))


def _png(image: Array) -> str:
    """A CHW image: pixels, or floats, which are stretched if they leave 0 to 1."""
    if image.dtype != np.uint8:
        inside = image.min() >= 0 and image.max() <= 1
        image = np.rint(255 * (image if inside else _stretched(image))).astype(np.uint8)
    pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(axis=0).astype(np.uint8)
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "png")
    return _embed("png", content)


def _embed(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _tile(image: Array, caption: str, name: str) -> str:
    caption = caption and f"<figcaption>{caption}</figcaption>"
    return f'<figure><img alt="{name}" title="{name}" src="{_png(image)}">{caption}</figure>'


def _tiles(tiles: list[str]) -> str:
    return f'<div class="tiles">{"".join(tiles)}</div>'


def _section(title: str, note: str, body: str) -> str:
    return f"<section><h2>{title}</h2><p>{note}</p>{body}</section>"


def _row(*parts: str) -> str:
    return f'<div class="row">{"".join(parts)}</div>'
