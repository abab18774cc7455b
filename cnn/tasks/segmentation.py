"""One class for each pixel."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.tasks.base import Records, Table, mean_of, ratios, table_rows
from cnn.tasks.categorical import Categorical, hard


@dataclass(frozen=True)
class Segmentation(Categorical):
    """Its records are `counts`: each class's pixels that are both, true and predicted.

    `classes` are the masks' values: numbers, or colours such as "#ff8000". With other names, masks
    hold indices. `palette` has each class's colour, if the mask files had a palette.
    """

    palette: list[str] | None = None

    name = "segmentation"
    measure_names = ("mean_iou", "dice", "accuracy")

    def summary(self) -> str:
        return f"masks of {self.outputs} classes"

    def score(self, outputs: Array, encoded: Array) -> Records:
        counts = np.zeros((len(outputs), self.outputs, 3), np.int64)
        for row, truth, predicted in zip(counts, hard(encoded), self.decide(outputs), strict=True):
            truth, predicted = truth[truth >= 0], predicted[truth >= 0]
            for column, pixels in enumerate((truth[truth == predicted], truth, predicted)):
                row[:, column] = np.bincount(pixels, minlength=self.outputs)
        return {"counts": counts, "error": np.array([1 - mean_of(_iou(row)) for row in counts])}

    def measures(self, records: Records) -> dict[str, float]:
        counts = records["counts"].sum(axis=0)
        return {
            "mean_iou": mean_of(_iou(counts)),
            "dice": mean_of(dice(counts)),
            "accuracy": int(counts[:, 0].sum()) / max(int(counts[:, 1].sum()), 1),
        }

    def details(self, records: Records) -> dict[str, Any]:
        counts, names = records["counts"].sum(axis=0), self.names(self.outputs)
        return {"classes": names, "class_iou": _iou(counts), "class_dice": dice(counts)}

    def tables(self, records: Records) -> list[Table]:
        rows = table_rows(self.details(records), ".4f")
        return [("Overlap per class", [["", "IoU", "Dice"], *rows])]

    def mistake(self, records: Records, position: int) -> dict[str, Any]:
        return {"mean_iou": round(1 - float(records["error"][position]), 4)}

    def answers(self, decided: Array) -> Array:
        classes = self.classes or [""]
        if all(re.fullmatch("#[0-9a-fA-F]{6}", str(label)) for label in classes):
            values = np.array([list(_rgb(label)) for label in classes], np.uint8)
        elif (values := np.array(classes)).dtype.kind in "iu":
            values = values.astype(np.result_type(*map(np.min_scalar_type, classes)))
        elif values.dtype.kind not in "bf":
            return decided
        return np.asarray(values[decided])

    def records(self, outputs: Array | None, decided: Array) -> list[dict[str, Any]]:
        names = self.classes or range(int(decided.max(initial=0)) + 1)
        return [
            {
                "shares": {
                    str(name): round(np.count_nonzero(mask == index) / mask.size, 6)
                    for index, name in enumerate(names)
                }
            }
            for mask in decided
        ]

    def picture(self, answer: Array) -> Any:
        from PIL import Image

        if answer.ndim == 1:
            return None
        if answer.dtype.kind in "if":  # PNG holds whole numbers of up to 16 bits
            answer = answer.astype(np.uint8 if answer.max() < 256 else np.uint16)
        image = Image.fromarray(answer)
        if self.palette is not None and image.mode == "L":
            colours = dict(zip(self.classes or (), self.palette, strict=False))
            image.putpalette(b"".join(_rgb(colours.get(level, "#000000")) for level in range(256)))
        return image


def _rgb(colour: str) -> bytes:
    return bytes.fromhex(colour[1:])


def _iou(counts: Array) -> list[float | None]:
    both, true, predicted = counts.T
    return ratios(both, true + predicted - both)


def dice(counts: Array) -> list[float | None]:
    """Of each row of (both, true, predicted). It is the F1 score under another name."""
    both, true, predicted = counts.T
    return ratios(2 * both, true + predicted)
