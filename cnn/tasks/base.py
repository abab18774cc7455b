"""What every task provides: its targets, its default loss, its measures and its answers."""

import dataclasses
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.nn.losses import Loss
from cnn.tasks.survey import Survey

FEW_SAMPLES = 200

Records = dict[str, Array]  # what scoring keeps of each sample: a row in every array
Encoder = Callable[[Array], Array]
Table = tuple[str, list[list[str]]]  # a title, and rows of cells


@dataclass(frozen=True)
class Lesson:
    """What a task is worked out from."""

    targets: Survey
    output_shape: Shape
    loss: Loss | None = None
    classes: list[Any] | None = None  # what the targets' indices or columns stand for
    known: list[Any] | None = None  # the classes that the model has already
    ignore: Any = None  # the label that counts for nothing
    known_by_index: bool = False  # whether integer labels may stand for those by their places

    @property
    def per_pixel(self) -> bool:
        return math.prod(self.output_shape[1:]) > 1

    @property
    def knows_every_class(self) -> bool:
        """Whether the model has an output for each of `classes`, in whatever order."""
        known, outputs = self.known or [], self.output_shape[0]
        fits = len(known) in (outputs, max(outputs, 2))
        return fits and bool((places(self.classes or [], known) >= 0).all())


@dataclass(frozen=True)
class Task(ABC):
    """`classes` says what each output stands for. `ending` is the network's last operator.

    The user's targets are *encoded* once, and the loss and the measures take that form. Outputs are
    *decided* into a compact form, which becomes the *answers* in the user's own values.
    """

    classes: list[Any] | None = None
    ending: str | None = dataclasses.field(default=None, kw_only=True)

    name: ClassVar[str]
    measure_names: ClassVar[tuple[str, ...]]
    mistakes_title: ClassVar[str] = "Worst {} samples"

    @classmethod
    def of_outputs(cls, count: int, classes: Sequence[Any] | None, **options: Any) -> Self:
        """The task of a network with `count` outputs, or output channels."""
        return cls(None if classes is None else list(classes), **options)

    def options(self) -> dict[str, Any]:
        """What a model stores of its task, besides the name and the classes."""
        fields = (field for field in dataclasses.fields(self) if field.name not in _SHARED)
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}

    @property
    def outputs(self) -> int:
        """How many outputs, or output channels, a new network needs."""
        return len(self.classes or [0])

    # Training

    @classmethod
    @abstractmethod
    def learn(cls, lesson: Lesson) -> Self: ...

    @classmethod
    def unnamed(cls, lesson: Lesson) -> Self:
        """What one batch can tell of the task: not its classes."""
        return cls()

    @abstractmethod
    def summary(self) -> str:
        """Such as "10 classes"."""

    @abstractmethod
    def default_loss(self, output_shape: Shape = (2,)) -> Loss: ...

    @abstractmethod
    def encoder(self, output_shape: Shape, classes: Sequence[Any] | None = None) -> Encoder:
        """Checks and encodes targets whose indices or columns stand for `classes`, if given."""

    def for_loss(self, encoded: Array, loss: Loss, output_shape: Shape) -> Array:
        return encoded.astype(np.float32, copy=False)

    def counted(self, encoded: Array) -> Array:
        """How many labels of each sample are not ignored."""
        return np.ones(len(encoded), np.intp)

    def strata(self, encoded: Array) -> Array | None:
        """Each sample's class, where splits and draws should go by it. It is negative for none."""
        return None

    def target_scale(self, targets: Survey, loss: Loss) -> tuple[Array, Array] | None:
        """The mean and deviation by which training should standardise the targets, if it should."""
        return None

    # Measuring

    @abstractmethod
    def score(self, outputs: Array, encoded: Array) -> Records:
        """Its `error` is above 0 for each sample that counts as a mistake."""

    @abstractmethod
    def measures(self, records: Records) -> dict[str, float]:
        """The first chooses the best epoch."""

    def are_few(self, records: Records) -> bool:
        """Whether chance would often pick the best epoch, were these samples to judge."""
        return len(records["error"]) < FEW_SAMPLES

    def noise(self, records: Records) -> float:
        """The standard error of the first measure."""
        return float(np.std(records["error"]) / math.sqrt(len(records["error"])))

    def figures(self, records: Records) -> str:
        """The measures in a line, which reads well after "Test"."""
        return ", ".join(f"{spoken(k)}: {shown(k, v)}" for k, v in self.measures(records).items())

    @abstractmethod
    def details(self, records: Records) -> dict[str, Any]:
        """What metrics.json holds besides the measures."""

    @abstractmethod
    def tables(self, records: Records) -> list[Table]: ...

    def mistake(self, records: Records, position: int) -> dict[str, Any]:
        return {"error": round(float(records["error"][position]), 6)}

    # Answering

    @abstractmethod
    def probabilities(self, outputs: Array) -> Array: ...

    @abstractmethod
    def decide(self, outputs: Array) -> Array:
        """Pixel by pixel, so that it can be applied to the tiles of an image."""

    def answers(self, decided: Array) -> Array:
        return decided

    def decode(self, encoded: Array) -> Array:
        """Encoded targets in the form of answers."""
        return self.answers(encoded)

    @abstractmethod
    def records(self, outputs: Array | None, decided: Array) -> list[dict[str, Any]]:
        """Each answer as plain data. Image-shaped `outputs` are not kept, and come as None."""

    def line(self, record: dict[str, Any]) -> str:
        """One of `records` as text."""
        (values,) = record.values()
        return "\t".join(f"{name}={value:.6g}" for name, value in values.items())

    def picture(self, answer: Array) -> Any:
        """One answer as a Pillow image, or None if it is not shaped like one."""
        return None

    def saved_picture(self, answer: Array) -> Any:
        """The same for a file, which must keep the values more than show them."""
        return self.picture(answer)

    def names(self, count: int) -> list[Any]:
        """What each of `count` outputs stands for."""
        if self.classes is not None and len(self.classes) != count:
            raise ValueError(f"the model has {len(self.classes)} classes but {count} outputs")
        return list(range(count)) if self.classes is None else self.classes


_SHARED = {field.name for field in dataclasses.fields(Task)}
_SPOKEN = {"macro_f1": "macro F1", "mean_iou": "mean IoU", "dice": "Dice", "r2": "R²"}


def spoken(measure: str) -> str:
    return _SPOKEN.get(measure, measure.replace("_", " "))


def shown(measure: str, value: float) -> str:
    return format(value, ".2%" if measure.endswith("accuracy") else ".4g" if value < 1e3 else ".0f")


def table_rows(details: dict[str, list[Any]], style: str) -> list[list[str]]:
    """Of a list of names, and of lists with a number or None for each."""
    return [
        [str(name), *("-" if value is None else format(value, style) for value in values)]
        for name, *values in zip(*details.values(), strict=True)
    ]


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def ratios(numerators: Array, denominators: Array) -> list[float | None]:
    """None where there is nothing to divide by."""
    return [a / b if b else None for a, b in zip(numerators.tolist(), denominators.tolist())]  # noqa: B905


def mean_of(values: Sequence[float | None]) -> float:
    """Of those that there are. With none, nothing was there to get wrong."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else 1.0


def places(given: Sequence[Any], classes: Sequence[Any]) -> Array:
    """Where each of `given` stands in `classes`, or -1. A folder names 7 as "7" or "07"."""
    texts = {str(label): place for place, label in enumerate(classes)}
    index = {str(int(text)): place for text, place in texts.items() if text.isdecimal()} | texts
    index |= {label: place for place, label in enumerate(classes)}
    return np.array([index.get(label, index.get(str(label), -1)) for label in given], np.int64)


def shaped_encoder(task: Task, output_shape: Shape, classes: Sequence[Any] | None) -> Encoder:
    """For tasks with a number for every output. Named columns are put in the model's order."""
    order: Any = slice(None)
    if classes is not None and task.classes is not None and list(classes) != task.classes:
        order = places(task.classes, classes)
        if order.min() < 0:
            raise ValueError(
                f"the data has the columns {reprlib.repr(list(classes))}, and lacks the model's "
                f"{task.classes[order.argmin()]!r}"
            )

    def encode(targets: Array) -> Array:
        if targets.dtype.kind not in "biuf":
            raise TypeError(f"the targets of {task.name} must be numbers, not {targets.dtype}")
        if targets.ndim == len(output_shape) and output_shape[0] == 1:
            targets = targets[:, None]
        elif targets.ndim == 4 and targets.shape[1] != output_shape[0] == targets.shape[3]:
            targets = targets.transpose(0, 3, 1, 2)
        targets = targets[:, order] if targets.ndim > 1 else targets
        if math.prod(targets.shape[1:]) == math.prod(output_shape) == output_shape[0]:
            return targets.reshape(-1, *output_shape)
        if targets.shape[1:] != output_shape:
            raise ValueError(
                f"{task.name} needs targets shaped like the model's output, {output_shape} each, "
                f"not {targets.shape[1:]}; for labels, pass classes="
            )
        return targets

    return encode
