"""Several labels for each sample, or each pixel, that are on or off on their own."""

import itertools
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
    mean_of,
    ratios,
    shaped_encoder,
    sigmoid,
    table_rows,
)
from cnn.tasks.segmentation import dice


@dataclass(frozen=True)
class Multilabel(Task):
    """Its records are `counts` as in segmentation, `truth`, `predicted` and `probability`."""

    name = "multilabel"
    measure_names = ("macro_f1", "accuracy")

    @classmethod
    def learn(cls, lesson: Lesson) -> Self:
        count, known = lesson.output_shape[0], lesson.known or []
        task = cls(lesson.classes or (known if len(known) == count else list(range(count))))
        task.names(count)
        return task

    def summary(self) -> str:
        return f"{self.outputs} labels"

    def default_loss(self, output_shape: Shape = (2,)) -> losses.Loss:
        return losses.BCELoss() if self.ending == "sigmoid" else losses.BCEWithLogitsLoss()

    def encoder(self, output_shape: Shape, classes: Sequence[Any] | None = None) -> Encoder:
        shaped = shaped_encoder(self, output_shape, classes)

        def encode(targets: Array) -> Array:
            targets = shaped(targets)
            if targets.dtype == np.uint8 and targets.ndim > 2:  # masks, whose "on" may be 255
                return np.minimum(targets, 1)
            if targets.min() < 0 or targets.max() > 1:
                raise ValueError(
                    f"labels that are on or off run from 0 to 1, not from {targets.min():g} to "
                    f"{targets.max():g}: to predict numbers, train with cnn.MSELoss()"
                )
            return targets

        return encode

    def score(self, outputs: Array, encoded: Array) -> Records:
        truth, predicted = self.decode(encoded), self.decide(outputs)
        pixels = tuple(range(2, truth.ndim))
        parts = [part.sum(pixels, np.int32) for part in (truth & predicted, truth, predicted)]
        wrong = (truth != predicted).reshape(len(truth), -1).mean(axis=1)
        records = {"counts": np.stack(parts, axis=2), "error": wrong}
        if pixels:
            return records
        probability = self.probabilities(outputs)
        return records | {"truth": truth, "predicted": predicted, "probability": probability}

    def measures(self, records: Records) -> dict[str, float]:
        return {
            "macro_f1": mean_of(dice(records["counts"].sum(axis=0))),
            "accuracy": 1 - float(records["error"].mean()),
        }

    def details(self, records: Records) -> dict[str, Any]:
        counts = records["counts"].sum(axis=0)
        both, true, predicted = counts.T
        scores = {"precision": ratios(both, predicted), "recall": ratios(both, true)}
        return {"classes": self.names(len(counts))} | scores | {"f1": dice(counts)}

    def tables(self, records: Records) -> list[Table]:
        rows = table_rows(self.details(records), ".2%")
        return [("Each label", [["", "precision", "recall", "F1"], *rows])]

    def mistake(self, records: Records, position: int) -> dict[str, Any]:
        if "truth" not in records:
            return super().mistake(records, position)
        truth, predicted = records["truth"][position], records["predicted"][position]
        return {"label": self._on(truth), "predicted": self._on(predicted)}

    def _on(self, row: Array) -> list[Any]:
        return list(itertools.compress(self.names(len(row)), row))

    def probabilities(self, outputs: Array) -> Array:
        return outputs if self.ending == "sigmoid" else sigmoid(outputs)

    def decide(self, outputs: Array) -> Array:
        return outputs > (0.5 if self.ending == "sigmoid" else 0)

    def decode(self, encoded: Array) -> Array:
        return encoded > 0.5

    def records(self, outputs: Array | None, decided: Array) -> list[dict[str, Any]]:
        names = list(map(str, self.names(decided.shape[1])))
        if outputs is None:
            shares = decided.reshape(*decided.shape[:2], -1).mean(axis=2).round(6).tolist()
            return [{"shares": dict(zip(names, row, strict=True))} for row in shares]
        chances = self.probabilities(outputs).astype(float).reshape(-1, len(names)).round(6)
        return [
            {"labels": self._on(on), "probabilities": dict(zip(names, row, strict=True))}
            for on, row in zip(decided, chances.tolist(), strict=True)
        ]

    def line(self, record: dict[str, Any]) -> str:
        if "labels" not in record:
            return super().line(record)
        chances = (f"{record['probabilities'][str(name)]:.4f}" for name in record["labels"])
        return f"{','.join(map(str, record['labels']))}\t{','.join(chances)}"
