"""How each task shows a model's results."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from cnn.app.report import drawing, markup
from cnn.app.report.heat import HeatMaps
from cnn.app.report.markup import BLUE, ORANGE, text
from cnn.core.arrays import Array
from cnn.models.module import Module
from cnn.models.tiling import Tiler
from cnn.tasks.classification import MAX_MATRIX_CLASSES, Classification
from cnn.training.evaluation import Evaluation

SUSPECTS = 9
MAX_SCATTERS = 12


class View:
    """For a task with one answer for each sample."""

    shown, side = 20, 98  # how many mistakes, and the width of a picture
    key = "True → predicted. Red shows where the network looked."

    def __init__(self, model: Module, evaluation: Evaluation) -> None:
        self.model, self.evaluation = model, evaluation
        self.task, self.records = evaluation.task, evaluation.records

    def figures(self) -> list[str]:
        """Sections on all the samples together."""
        tables = self.task.tables(self.records)
        return [markup.section(title, "", markup.table(rows)) for title, rows in tables]

    def mistakes(self) -> str:
        positions = [mistake["position"] for mistake in self.evaluation.mistakes(self.shown)]
        if not positions:
            return markup.section("Mistakes", "There are none.", "")
        title = self.task.mistakes_title.format(len(positions))
        figures = (self._tile(position, explained=True) for position in positions)
        return markup.section(title, self.key, markup.tiles(figures, self.side))

    def suspects(self) -> str:
        """For an evaluation on the training samples."""
        doubts = self.doubts()
        positions = np.argsort(-doubts, kind="stable")[:SUSPECTS].tolist()
        note = (
            f"Of {len(doubts):,} training samples, the model fits these the worst. "
            "Check their labels."
        )
        figures = markup.tiles((self._tile(p, explained=False) for p in positions), 108)
        return markup.section("Most likely to be mislabelled", note, figures)

    def doubts(self) -> Array:
        """The more, the less each sample's label agrees with the model."""
        return self.records["error"]

    def caption(self, position: int) -> str:
        mistake = self.task.mistake(self.records, position)
        true, predicted = (text(_listed(mistake[key])) for key in ("label", "predicted"))
        if true == predicted:
            return true
        return f'{true} <span class="wrong">→ {predicted}</span>'

    def pictures(self, position: int, explained: bool) -> list[Image.Image]:
        (seen,), _ = self.evaluation.samples.read([position])
        picture = drawing.sample(self.model.get_input_rule(), seen)
        if not explained or seen.ndim < 2:
            return [picture]
        return [picture, drawing.heated(picture, self.heat(seen, position))]

    def heat(self, seen: Array, position: int) -> Array:
        """For the output that is furthest off, whichever way it was pulled."""
        truth, predicted = (self.records[key][position] for key in ("truth", "predicted"))
        worst = np.abs(np.subtract(truth, predicted, dtype=float)).argmax()
        return np.abs(self.heat_maps(seen, int(worst)))

    @functools.cached_property
    def heat_maps(self) -> HeatMaps:
        return HeatMaps(self.model)

    def _tile(self, position: int, explained: bool) -> str:
        samples = self.evaluation.samples
        name = samples.name(position) or f"sample {samples.rows[position]}"
        caption = f"{self.caption(position)}<small>{text(name)}</small>"
        return markup.tile(self.pictures(position, explained), name, caption)


class Classes(View):
    def figures(self) -> list[str]:
        task = self.task
        assert isinstance(task, Classification)
        if task.outputs > MAX_MATRIX_CLASSES:
            return super().figures()
        names, matrix = list(map(text, task.names(task.outputs))), task.confusion(self.records)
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
        note = "Rows are true classes; columns are predictions."
        return [markup.section("Confusion matrix", note, f"<table>{''.join(rows)}</table>")]

    def doubts(self) -> Array:
        return -self.records["truth_probability"]

    def caption(self, position: int) -> str:
        if self.records["error"][position]:
            return super().caption(position)
        label = self.task.mistake(self.records, position)["label"]
        return f"{text(label)}, {self.records['truth_probability'][position]:.0%} sure"

    def heat(self, seen: Array, position: int) -> Array:
        predicted = int(self.records["predicted"][position])
        if self.model.output_shape(seen.shape)[0] == 1:  # it scores the second of two classes
            return self.heat_maps(seen, 0) * (2 * predicted - 1)
        return self.heat_maps(seen, predicted)


class Labels(View):
    def doubts(self) -> Array:
        return np.asarray(np.abs(self.records["probability"] - self.records["truth"]).max(axis=1))


class Numbers(View):
    shown = 10

    def figures(self) -> list[str]:
        truth, predicted, charts = self.records["truth"].T, self.records["predicted"].T, []
        for name, x, y in zip(
            self.task.names(len(truth))[:MAX_SCATTERS], truth, predicted, strict=False
        ):
            axes = markup.new_chart(str(name), "true", height=3.3)
            axes.set_ylabel("predicted")
            axes.plot([x.min(), x.max()], [x.min(), x.max()], color=ORANGE, linewidth=1)
            axes.plot(x, y, ".", color=BLUE, alpha=0.5, rasterized=True)
            charts.append(markup.chart(axes))
        note = "Right answers lie on the line."
        scatters = markup.section("Predicted against true", note, markup.row(charts))
        return [scatters, *super().figures()]


class Pixels(View):
    """For a task with an answer for each pixel."""

    shown, side = 6, 176
    key = "The input, the target and the prediction."

    def figures(self) -> list[str]:
        if self.task.name != "segmentation":
            return super().figures()
        keys = "".join(
            f'<span class="key" style="background: {drawing.colour(index)}"></span>{text(name)}'
            for index, name in enumerate(self.task.classes or ())
        )
        return [*super().figures(), markup.section("The masks' colours", "", keys)]

    def caption(self, position: int) -> str:
        ((measure, value),) = self.task.mistake(self.records, position).items()
        return f"{measure.replace('mean_iou', 'mean IoU')} {value:.3g}"

    def pictures(self, position: int, explained: bool) -> list[Image.Image]:
        seen, encoded = self.evaluation.samples.read([position])
        picture = drawing.sample(self.model.get_input_rule(), seen[0])
        if not explained:
            return [self._over(picture, encoded[0])]
        predicted = Tiler(self.model)(seen, self.task.decide)
        truth = encoded if encoded.ndim < seen.ndim else self.task.decode(encoded)
        return [picture, self._over(picture, truth[0]), self._over(picture, predicted[0])]

    def _over(self, picture: Image.Image, answer: Array) -> Image.Image:
        if image := answer.dtype.kind == "f" and self.task.picture(answer):
            return drawing.small(image)
        if answer.ndim == len(self.model.input_shape):  # a channel for each label
            answer = np.where(answer.max(axis=0) > 0.5, answer.argmax(axis=0), -1)
        return drawing.masked(picture, np.atleast_2d(answer).astype(np.int64))


def view_of(model: Module, evaluation: Evaluation) -> View:
    kinds = {"classification": Classes, "multilabel": Labels, "regression": Numbers}
    kind = kinds[evaluation.task.name] if "truth" in evaluation.records else Pixels
    return kind(model, evaluation)


def _listed(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_listed, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
