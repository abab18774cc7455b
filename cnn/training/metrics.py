"""How well a classifier does on labelled samples, as numbers and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.models.sequential import Sequential
from cnn.training.samples import Samples, block_rows
from cnn.training.team import Team

MISTAKES_SHOWN = 20
MAX_MATRIX_CLASSES = 30  # a wider matrix is shown as its largest entries


def outputs(model: Sequential, samples: Samples, team: Team) -> Iterator[tuple[Array, Array]]:
    """Positions in `samples` and the model's outputs there: this member's share, in blocks."""
    mine = np.array_split(np.arange(len(samples)), team.size)[team.rank]
    size = block_rows(samples.images)
    for start in range(0, len(mine), size):
        positions = mine[start : start + size]
        yield positions, model(samples.images[samples.rows[positions]])


@dataclass(frozen=True)
class Evaluation:
    """A model's `predicted` class indices for `samples`, which are the split called `split`."""

    split: str
    classes: Sequence[Any]
    samples: Samples
    predicted: Array

    @classmethod
    def of(
        cls, model: Sequential, samples: Samples, classes: Sequence[Any], split: str, team: Team
    ) -> "Evaluation":
        predicted = np.zeros(len(samples), np.int64)
        for positions, scores in outputs(model, samples, team):
            predicted[positions] = scores.argmax(axis=1)
        return cls(split, classes, samples, team.total(predicted))

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.predicted == self.samples.labels))

    def confusion(self) -> Array:
        """Counts, with a row for each true class and a column for each predicted one."""
        count = len(self.classes)
        cells = self.samples.labels * count + self.predicted
        return np.bincount(cells, minlength=count * count).reshape(count, count)

    def mistakes(self) -> list[dict[str, Any]]:
        """The first mistakes: each one's index among the images, its label and the prediction."""
        labels = self.samples.labels
        return [
            {
                "index": int(self.samples.rows[position]),
                "label": self.classes[labels[position]],
                "predicted": self.classes[self.predicted[position]],
            }
            for position in np.flatnonzero(self.predicted != labels)[:MISTAKES_SHOWN]
        ]

    def as_dict(self) -> dict[str, Any]:
        confusion = self.confusion()
        return {
            "test_accuracy": self.accuracy if self.split == "test" else None,
            "evaluated_on": self.split,
            "accuracy": self.accuracy,
            "classes": list(self.classes),
            "recall": [
                int(right) / int(count) if count else None
                for right, count in zip(confusion.diagonal(), confusion.sum(axis=1), strict=True)
            ],
            "confusion_matrix": confusion.tolist(),
            "mistakes": self.mistakes(),
        }

    def headline(self) -> str:
        right = int(np.sum(self.predicted == self.samples.labels))
        figure = f"{self.accuracy:.2%} ({right} of {len(self.samples)})"
        return {
            "test": f"Test accuracy: {figure}",
            "validation": f"Validation accuracy: {figure}. The data has no test split, so this "
            "figure is from the validation images, which also chose the weights.",
            "training": f"Training accuracy: {figure}. The data has no test split and none was "
            "held out, so this figure says nothing of new images.",
            "all": f"Accuracy: {figure}. The data has no test split, so this figure is from "
            "all its images, including any that the model trained on.",
        }[self.split]

    def __str__(self) -> str:
        names, confusion = [_printable(name) for name in self.classes], self.confusion()
        recall = [
            [name, f"{right / count:.2%}" if count else "-", f"{right} of {count}"]
            for name, right, count in zip(
                names, confusion.diagonal(), confusion.sum(axis=1), strict=True
            )
        ]
        sections = [
            self.headline(),
            _confusion_text(names, confusion),
            "Recall per class\n" + _table(recall),
        ]
        if mistakes := self.mistakes():
            rows = [[_printable(value) for value in mistake.values()] for mistake in mistakes]
            table = _table([["image", "true", "predicted"], *rows])
            sections.append(f"First {len(mistakes)} mistakes\n{table}")
        return "\n\n".join(sections)


def commonest_confusions(confusion: Array) -> list[tuple[int, int, int]]:
    """The largest entries off the diagonal, as (true class, predicted class, count)."""
    cells = [(i, j, int(confusion[i, j])) for i, j in np.argwhere(confusion).tolist() if i != j]
    return sorted(cells, key=lambda cell: -cell[2])[:MISTAKES_SHOWN]


def _confusion_text(names: list[str], confusion: Array) -> str:
    if len(names) > MAX_MATRIX_CLASSES:
        rows = [[names[i], names[j], str(count)] for i, j, count in commonest_confusions(confusion)]
        return "Commonest confusions\n" + _table([["true", "predicted", "count"], *rows])
    heads = names
    if sum(map(len, names)) > 70:  # too wide for a terminal: number the classes instead
        heads = [f"({index})" for index in range(len(names))]
        names = [f"{name} {head}" for name, head in zip(names, heads, strict=True)]
    rows = [[name, *map(str, row)] for name, row in zip(names, confusion.tolist(), strict=True)]
    return "Confusion matrix (rows: true, columns: predicted)\n" + _table([["", *heads], *rows])


def _printable(name: Any) -> str:
    """A class name can be any folder's name, terminal escapes included."""
    return str(name) if str(name).isprintable() else repr(name)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.rjust, row, widths)) for row in rows)
