"""Numbers, or whole images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.nn import losses
from cnn.tasks.base import (
    Encoder,
    Lesson,
    Records,
    Table,
    Task,
    shaped_encoder,
    sigmoid,
    table_rows,
)
from cnn.tasks.survey import Survey

DISTANCES = (losses.MSELoss, losses.L1Loss, losses.SmoothL1Loss)
NEAR_STANDARD = 4  # targets are left as they are within this factor of a deviation of 1


@dataclass(frozen=True)
class Regression(Task):
    """Its records are each sample's mean absolute `error`; for numbers, `truth` and `predicted`.

    With `pixels`, the targets are 8-bit images, which the network learns as 0 to 1. With `logits`,
    its outputs pass through a sigmoid first. `squeezed` targets have no axis for their one output.
    `white` says how to draw images that are not `pixels`, and a PNG file cannot hold `amounts`.
    """

    pixels: bool = False
    logits: bool = False
    squeezed: bool = False
    white: int = 1
    amounts: bool = False

    name = "regression"
    measure_names = ("mean_absolute_error", "root_mean_squared_error")

    @classmethod
    def learn(cls, lesson: Lesson) -> Self:
        targets = lesson.targets
        pixels = targets.dtype == np.uint8 and len(lesson.output_shape) > 2 and lesson.per_pixel
        logits = isinstance(lesson.loss, losses.BCEWithLogitsLoss)
        known = lesson.known if len(lesson.known or ()) == lesson.output_shape[0] else None
        squeezed = len(targets.shape) < len(lesson.output_shape)
        highest = targets.highest if lesson.per_pixel else 1
        white = next((top for top in (1, 255) if highest < 1.3 * top), 65535)  # with overshoot
        amounts = targets.lowest < -0.3 or highest > 65535 or (white > 1 and not targets.whole)
        pixels = pixels and not targets.only(0, 1)
        task = cls(lesson.classes or known, pixels, logits, squeezed, white, amounts)
        task.names(lesson.output_shape[0])
        return task

    @classmethod
    def unnamed(cls, lesson: Lesson) -> Self:
        return cls.learn(lesson)

    def summary(self) -> str:
        return "numbers" if self.classes is None else f"the {', '.join(map(str, self.classes))}"

    def default_loss(self, output_shape: Shape = (2,)) -> losses.Loss:
        return losses.BCEWithLogitsLoss() if self.logits else losses.MSELoss()

    def encoder(self, output_shape: Shape, classes: Sequence[Any] | None = None) -> Encoder:
        shaped = shaped_encoder(self, output_shape, classes)

        def encode(targets: Array) -> Array:
            targets = shaped(targets)
            if self.pixels and targets.dtype.kind != "f":
                return targets / np.float32(255)
            if self.pixels and targets.max(initial=0) > 2:
                raise ValueError(
                    f"float targets run up to {targets.max():g}, but the model learnt 8-bit "
                    "images: pass uint8, or divide them by 255"
                )
            if self.logits and not 0 <= targets.min() <= targets.max() <= 1:
                raise ValueError(
                    f"a binary loss takes targets from 0 to 1, not from {targets.min():g} to "
                    f"{targets.max():g}: to predict numbers, train with cnn.MSELoss()"
                )
            # Augmentations blend floats, and take integers for classes.
            return targets.astype(np.float32) if targets.ndim > 2 else targets

        return encode

    def target_scale(self, targets: Survey, loss: losses.Loss) -> tuple[Array, Array] | None:
        if not isinstance(loss, DISTANCES) or (found := targets.mean_and_deviation()) is None:
            return None
        mean, deviation = found
        deviation = np.where(deviation > 1e-7 * np.abs(mean), deviation, 1)
        near = (np.abs(np.log(deviation)) < math.log(NEAR_STANDARD)) & (np.abs(mean) < 2)
        return None if near.all() else (mean, deviation)

    def score(self, outputs: Array, encoded: Array) -> Records:
        truth, predicted = self._in_units(encoded), self.decide(outputs)
        errors = np.subtract(predicted, truth, dtype=np.float64).reshape(len(truth), -1)
        records = {"error": np.abs(errors).mean(axis=1), "square": np.square(errors).mean(axis=1)}
        if errors.shape[1] > truth.shape[1]:
            return records
        pair = {"truth": truth, "predicted": predicted}
        return records | {key: value.reshape(errors.shape) for key, value in pair.items()}

    def measures(self, records: Records) -> dict[str, float]:
        return {
            "mean_absolute_error": float(records["error"].mean()),
            "root_mean_squared_error": math.sqrt(records["square"].mean()),
        }

    def details(self, records: Records) -> dict[str, Any]:
        if "truth" not in records:
            return {}
        truth = records["truth"].astype(np.float64)
        errors, spread = records["predicted"] - truth, truth.var(axis=0).tolist()
        squares = np.square(errors).mean(axis=0).tolist()
        return {
            "targets": self.names(truth.shape[1]),
            "target_errors": np.abs(errors).mean(axis=0).tolist(),
            "r2": [1 - a / b if b else None for a, b in zip(squares, spread, strict=True)],
        }

    def tables(self, records: Records) -> list[Table]:
        rows = table_rows(self.details(records), ".4g")
        return [("Each target", [["", "mean absolute error", "R²"], *rows])] if rows else []

    def mistake(self, records: Records, position: int) -> dict[str, Any]:
        if "truth" not in records:
            return super().mistake(records, position)
        truth, predicted = (_plain(records[key][position]) for key in ("truth", "predicted"))
        return {"label": truth, "predicted": predicted}

    def probabilities(self, outputs: Array) -> Array:
        raise ValueError("a model for regression gives values, not probabilities: use predict")

    def decide(self, outputs: Array) -> Array:
        return self._in_units(sigmoid(outputs) if self.logits else outputs)

    def answers(self, decided: Array) -> Array:
        return decided[:, 0] if self.squeezed else decided

    def decode(self, encoded: Array) -> Array:
        return self.answers(self._in_units(encoded))

    def _in_units(self, values: Array) -> Array:
        return values * np.float32(255) if self.pixels else values

    def records(self, outputs: Array | None, decided: Array) -> list[dict[str, Any]]:
        if outputs is None:
            return [{"mean": _plain(image.mean(keepdims=True))} for image in decided]
        if decided.shape[1] == 1:
            return [{"value": _plain(row)} for row in decided]
        names = list(map(str, self.names(decided.shape[1])))
        return [{"values": dict(zip(names, _plain(row), strict=True))} for row in decided]

    def line(self, record: dict[str, Any]) -> str:
        return super().line(record) if "values" in record else str(*record.values())

    def picture(self, answer: Array) -> Any:
        from PIL import Image

        answer = answer[None] if self.squeezed else answer
        if answer.ndim != 3 or len(answer) not in (1, 3):
            return None
        white = 255 if self.pixels else self.white
        top = 65535 if white > 255 and len(answer) == 1 else 255  # Pillow has no 16-bit colour
        levels = np.rint(np.clip(answer * (top / white), 0, top)).astype(np.min_scalar_type(top))
        return Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))

    def saved_picture(self, answer: Array) -> Any:
        from PIL import Image

        picture = self.picture(answer)
        if self.amounts and picture and picture.mode != "RGB":
            return Image.fromarray(answer.reshape(answer.shape[-2:]))
        return picture


def _plain(row: Array) -> Any:
    """A number or a list of them, with no more digits than float32 has."""
    values = [float(f"{value:.7g}") for value in row.reshape(-1).tolist()]
    return values[0] if len(values) == 1 else values
