"""One class for each sample."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.tasks.base import Records, Table, mean_of, ratios
from cnn.tasks.categorical import Categorical, hard

UNEVEN = 2  # classes are uneven if the commonest has this many times the samples of the rarest
MAX_MATRIX_CLASSES = 30  # a wider matrix is shown as its largest entries
MAX_STORED_CLASSES = 100  # and a wider one than this is stored so, too
CONFUSIONS_SHOWN = 20


def are_uneven(labels: Array) -> bool:
    counts = np.bincount(labels[labels >= 0])
    return bool(counts.any() and counts.max() >= UNEVEN * counts[counts > 0].min())


@dataclass(frozen=True)
class Classification(Categorical):
    """Its records are `truth`, `predicted`, and the probability of each."""

    uneven: bool = False  # in training; balanced accuracy then comes first on any split

    name = "classification"
    measure_names = ("accuracy", "balanced_accuracy")
    mistakes_title = "First {} mistakes"

    def summary(self) -> str:
        return f"{self.outputs} classes"

    def strata(self, encoded: Array) -> Array:
        return hard(encoded)

    def probabilities(self, outputs: Array) -> Array:
        return super().probabilities(_as_scores(outputs))

    def decide(self, outputs: Array) -> Array:
        return super().decide(_as_scores(outputs))

    def score(self, outputs: Array, encoded: Array) -> Records:
        truth, predicted = hard(encoded), self.decide(outputs).astype(np.int64)
        chances, rows = self.probabilities(outputs), np.arange(len(truth))
        return {
            "truth": truth,
            "predicted": predicted,
            "error": (truth != predicted) & (truth >= 0),
            "confidence": chances[rows, predicted],
            "truth_probability": np.where(truth >= 0, chances[rows, np.maximum(truth, 0)], 1),
        }

    def measures(self, records: Records) -> dict[str, float]:
        right, counts = self._counts(records)
        plain = {"accuracy": int(right.sum()) / max(int(counts.sum()), 1)}
        if self.uneven or are_uneven(records["truth"]):
            return {"balanced_accuracy": mean_of(self.recall(records))} | plain
        return plain

    def are_few(self, records: Records) -> bool:
        counts = self._counts(records)[1]
        rare = (
            "balanced_accuracy" in self.measures(records) and ((counts > 0) & (counts < 10)).any()
        )
        return bool(rare) or super().are_few(records)

    def noise(self, records: Records) -> float:
        right, counts = self._counts(records)
        if "balanced_accuracy" not in self.measures(records):
            right, counts = right.sum(keepdims=True), counts.sum(keepdims=True)
        right, counts = right[counts > 0], counts[counts > 0]
        share = (right + 1) / (counts + 2)  # or a perfect score would seem to be certain
        return math.sqrt(np.sum(share * (1 - share) / counts)) / max(len(counts), 1)

    def recall(self, records: Records) -> list[float | None]:
        return ratios(*self._counts(records))

    def confusion(self, records: Records) -> Array:
        """Counts, with a row for each true class and a column for each predicted one."""
        count, counted = self.outputs, records["truth"] >= 0
        cells = records["truth"][counted] * count + records["predicted"][counted]
        return np.bincount(cells, minlength=count * count).reshape(count, count)

    def commonest_confusions(
        self, records: Records, count: int = CONFUSIONS_SHOWN
    ) -> list[tuple[int, int, int]]:
        """The largest entries off the diagonal, as (true class, predicted class, count)."""
        truth, predicted = (records[key][records["error"]] for key in ("truth", "predicted"))
        pairs = Counter(sorted(zip(truth.tolist(), predicted.tolist(), strict=True)))
        return [(*pair, times) for pair, times in pairs.most_common(count)]

    def _counts(self, records: Records) -> tuple[Array, Array]:
        """How many samples of each class are right, and how many there are."""
        truth = records["truth"]
        right, counted = truth[truth == records["predicted"]], truth[truth >= 0]
        return np.bincount(right, None, self.outputs), np.bincount(counted, None, self.outputs)

    def figures(self, records: Records) -> str:
        (right, counts), measures = self._counts(records), self.measures(records)
        text = f"accuracy: {measures['accuracy']:.2%} ({right.sum()} of {counts.sum()})"
        if "balanced_accuracy" in measures:
            text += f", balanced accuracy: {measures['balanced_accuracy']:.2%}"
        return text

    def details(self, records: Records) -> dict[str, Any]:
        recall, names = self.recall(records), self.names(self.outputs)
        details = {"balanced_accuracy": mean_of(recall), "classes": names, "recall": recall}
        if len(names) <= MAX_STORED_CLASSES:
            return details | {"confusion_matrix": self.confusion(records).tolist()}
        confusions = self.commonest_confusions(records, 1000)
        return details | {"confusions": [[names[i], names[j], n] for i, j, n in confusions]}

    def tables(self, records: Records) -> list[Table]:
        names, (right, counts) = list(map(str, self.names(self.outputs))), self._counts(records)
        recall = self.recall(records)
        listed, title = list(range(len(names))), "Recall per class"
        if len(names) > MAX_STORED_CLASSES:
            listed = sorted(np.flatnonzero(counts).tolist(), key=lambda i: recall[i] or 0)
            listed, title = listed[:CONFUSIONS_SHOWN], "Lowest recalls"
        rows = [
            [names[i], f"{recall[i]:.2%}" if counts[i] else "-", f"{right[i]} of {counts[i]}"]
            for i in listed
        ]
        return [self._confusion_table(names, records), (title, rows)]

    def _confusion_table(self, names: list[str], records: Records) -> Table:
        if len(names) > MAX_MATRIX_CLASSES:
            rows = [[names[i], names[j], str(n)] for i, j, n in self.commonest_confusions(records)]
            return "Commonest confusions", [["true", "predicted", "count"], *rows]
        heads = names
        if sum(map(len, names)) > 70:  # too wide for a terminal: number the classes instead
            heads = [f"({index})" for index in range(len(names))]
            names = [f"{name} {head}" for name, head in zip(names, heads, strict=True)]
        counts = self.confusion(records).tolist()
        rows = [[name, *map(str, row)] for name, row in zip(names, counts, strict=True)]
        return "Confusion matrix (rows: true, columns: predicted)", [["", *heads], *rows]

    def mistake(self, records: Records, position: int) -> dict[str, Any]:
        names = self.names(self.outputs)
        truth, predicted = records["truth"][position], records["predicted"][position]
        return {"label": names[truth], "predicted": names[predicted]}

    def answers(self, decided: Array) -> Array:
        if self.classes is None:
            return decided.astype(np.int64)
        mixed = len({type(label) for label in self.classes}) > 1
        return np.asarray(np.array(self.classes, object if mixed else None)[decided])

    def records(self, outputs: Array | None, decided: Array) -> list[dict[str, Any]]:
        assert outputs is not None
        chances = self.probabilities(outputs).max(axis=1).tolist()
        pairs = zip(self.answers(decided).tolist(), chances, strict=True)
        return [{"label": label, "probability": round(chance, 6)} for label, chance in pairs]

    def line(self, record: dict[str, Any]) -> str:
        return f"{record['label']}\t{record['probability']:.4f}"


def _as_scores(outputs: Array) -> Array:
    if outputs.ndim < 2 or math.prod(outputs.shape[2:]) != 1:
        raise ValueError(
            f"the model's output has shape {outputs.shape}, not a score for each class: set "
            'model.task, or --task, to "segmentation" or "regression"'
        )
    return outputs.reshape(outputs.shape[:2])
