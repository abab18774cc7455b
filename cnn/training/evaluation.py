"""How well a model does on labelled samples, as numbers and as text."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.data import Dataset
from cnn.data.names import printable
from cnn.models import ends
from cnn.models.description import plain
from cnn.models.model import Model
from cnn.models.tiling import Tiler
from cnn.nn.losses import CompiledLoss, Loss
from cnn.tasks import Records, Task
from cnn.tasks.categorical import masses
from cnn.training.problem import for_encoded_targets, seen_by
from cnn.training.samples import Given, Samples
from cnn.training.team import Team

MISTAKES_SHOWN = 20

Metric = Callable[..., float]  # (true values, predicted values) -> a number
Metrics = Sequence[Metric] | Mapping[str, Metric]
BatchLoss = Callable[[Any, Array], Array]  # (outputs, encoded) -> [mean × mass, mass]

_CAVEATS = {
    "validation": "this figure is from the validation images, which also chose the weights",
    "all": "this figure is from all its images, including any that the model trained on",
}


@dataclass(frozen=True, eq=False)
class Evaluation(Mapping[str, float]):
    """The `measures` of a model on `samples`, which are the split called `split`.

    It is also a mapping of them, and they are attributes: `result["dice"]`, `result.accuracy`.
    """

    split: str
    task: Task
    samples: Samples
    records: Records
    measures: dict[str, float]

    @classmethod
    def of(
        cls,
        model: Model,
        samples: Samples,
        split: str,
        team: Team | None = None,
        *,
        task: Task | None = None,
        loss: BatchLoss | None = None,
        metrics: Metrics = (),
    ) -> "Evaluation":
        team, task, metrics = team or Team(), task or model.get_task(), named_metrics(metrics)
        wants_chances = any(map(_takes_probabilities, metrics.values()))
        tiler, parts, total = Tiler(model), [], np.zeros(2)
        mine = samples.at(np.array_split(np.arange(len(samples)), team.size)[team.rank])
        width = math.prod(ends.ending(model)[0])
        several = loss is not None and model.graph().several
        for inputs, encoded in mine.blocks(4 * width):
            every = model(*model._inputs(inputs)) if several else tiler(inputs)
            total += 0 if loss is None else loss(every, encoded)
            outputs = tiler.answer_in(every) if several else every
            with np.errstate(all="ignore"):  # a run that has diverged is told by its loss
                parts.append(task.score(outputs, encoded))
            if metrics:
                parts[-1]["true_answer"] = task.decode(encoded)
                parts[-1]["answer"] = task.answers(task.decide(outputs))
            if wants_chances:
                parts[-1]["probabilities"] = task.probabilities(outputs)
        parts = team.gather(parts)
        records = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        measures = task.measures(records)
        if loss is not None:
            weighed, mass = team.total(total).tolist()
            measures["loss"] = weighed / (mass or 1)
        for name, metric in metrics.items():
            chances = {
                key: records[key] for key in ["probabilities"] * _takes_probabilities(metric)
            }
            measures[name] = float(metric(records["true_answer"], records["answer"], **chances))
        return cls(split, task, samples, records, measures)

    def __getitem__(self, name: str) -> float:
        return self.measures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.measures)

    def __len__(self) -> int:
        return len(self.measures)

    def __getattr__(self, name: str) -> float:
        if name not in (measures := vars(self).get("measures", {})):
            raise AttributeError(f"there is no measure {name!r}: there are {', '.join(measures)}")
        return float(measures[name])

    def __repr__(self) -> str:
        return f"Evaluation({self.measures})"

    def mistakes(self, count: int = MISTAKES_SHOWN) -> list[dict[str, Any]]:
        """The worst, and of equals the first: each one's place, file, truth and answer."""
        errors = self.records["error"].astype(np.float64)
        wrong = np.flatnonzero(errors > 0)
        found = []
        for position in wrong[np.argsort(-errors[wrong], kind="stable")][:count].tolist():
            place = {"position": position, "index": int(self.samples.rows[position])}
            file = {} if (name := self.samples.name(position)) is None else {"file": name}
            found.append(place | file | self.task.mistake(self.records, position))
        return found

    def as_dict(self) -> dict[str, Any]:
        """For metrics.json."""
        tested = {f"test_{k}": v if self.split == "test" else None for k, v in self.items()}
        about = {"task": self.task.name, "evaluated_on": self.split}
        details = self.task.details(self.records) | {"mistakes": self.mistakes()}
        return tested | about | self.measures | details

    def headline(self) -> str:
        figures = self.task.figures(self.records)
        if self.split == "test":
            return f"Test {figures}"
        if self.split == "training":
            return (
                f"Training {figures}. The data has no test split and none was held out, so this "
                "figure says nothing of new images."
            )
        line = f"Validation {figures}" if self.split == "validation" else figures
        caveat = f". The data has no test split, so {_CAVEATS.get(self.split)}."
        return line[0].upper() + line[1:] + caveat * (self.split in _CAVEATS)

    def __str__(self) -> str:
        tables = self.task.tables(self.records)
        if mistakes := self.mistakes():
            keys = [key for key in mistakes[0] if key not in ("position", "index", "file")]
            heads = ["image", *("true" if key == "label" else key for key in keys)]
            rows = [[m.get("file", m["index"]), *(m[key] for key in keys)] for m in mistakes]
            title = self.task.mistakes_title.format(len(rows)) if rows[1:] else "The one mistake"
            tables.append((title, [heads, *rows]))
        sections = (f"{title}\n{_table(rows)}" for title, rows in tables)
        return "\n\n".join([self.headline(), *sections])


def evaluate(
    model: Model,
    data: Any,
    labels: Any = None,
    *,
    classes: Sequence[Any] | None = None,
    split: str = "",
    team: Team | None = None,
    loss: Loss | None = None,
    metrics: Metrics = (),
) -> Evaluation:
    """`model` on any data that `fit` takes, whose indices or columns stand for `classes`.

    Of a whole data set, the test split is taken, or else the validation split, or else all.
    """
    if isinstance(data, Dataset):
        splits = {"test": data.test, "validation": data.validation, "all": data.train}
        split, data = next((name, part) for name, part in splits.items() if part)
    given = Given.of(data, labels, model, "images")
    classes = given.classes if classes is None else classes
    inputs = next(given.source.take([np.arange(1)])).inputs
    see = seen_by(model.get_input_rule() if len(inputs) == 1 else None, given, "images")
    shapes = [see(inputs[0]).shape[1:]] if len(inputs) == 1 else [x.shape[1:] for x in inputs]
    try:
        output_shape = Tiler(model).output_shape(shapes)
    except ValueError as error:
        raise ValueError(
            f"the model takes images of shape {model.input_shape}, but the data gives {shapes[0]}"
        ) from error
    task = model.get_task()
    encode = task.encoder(output_shape, None if classes is None else plain(list(classes)))
    samples = Samples.of(given, see, encode)
    weighed = None if loss is None else weighed_loss(for_encoded_targets(loss), task, model)
    return Evaluation.of(model, samples, split, team, task=task, loss=weighed, metrics=metrics)


def weighed_loss(loss: Loss, task: Task, model: Model) -> BatchLoss:
    """`loss` in a form that adds up over batches."""
    squeezed = ends.ending(model).squeezed

    def weighed(outputs: Any, encoded: Array) -> Array:
        first = Tiler(model).answer_in(outputs) if isinstance(outputs, tuple) else outputs
        targets = task.for_loss(encoded, loss, first.shape[1:])
        if not (mass := masses(loss, targets).sum()):
            return np.zeros(2)
        is_sum = getattr(loss, "reduction", None) == "sum"
        if outputs is first or isinstance(loss, CompiledLoss):
            value, _ = loss(*((first[:, 0], targets[:, 0]) if squeezed else (first, targets)))
        else:
            value, _ = loss.compute(outputs, targets)
        return np.array([value * (1 if is_sum else mass), mass])

    return weighed


def named_metrics(metrics: Metrics) -> dict[str, Metric]:
    if isinstance(metrics, Mapping) and all(map(callable, metrics.values())):
        return dict(metrics)
    if not isinstance(metrics, list | tuple) or not all(map(callable, metrics)):
        raise TypeError(f"metrics must be a list or a dictionary of functions, not {metrics!r}")
    named = {getattr(getattr(f, "func", f), "__name__", type(f).__name__): f for f in metrics}
    if len(named) < len(metrics):
        raise ValueError("two metrics have the same name: pass a dictionary that names each")
    return named


def _takes_probabilities(metric: Metric) -> bool:
    return "probabilities" in inspect.signature(metric).parameters


def _table(rows: list[list[Any]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    return "\n".join("".join(map(str.rjust, row, widths)) for row in cells)
