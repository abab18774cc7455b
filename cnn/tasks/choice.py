"""Which task a loss and its targets stand for."""

import math

from cnn.core.arguments import choice
from cnn.nn import losses
from cnn.tasks.base import Lesson, Task
from cnn.tasks.classification import Classification
from cnn.tasks.multilabel import Multilabel
from cnn.tasks.regression import DISTANCES, Regression
from cnn.tasks.segmentation import Segmentation

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Multilabel, Regression, Segmentation)
}


def task_named(name: object) -> type[Task]:
    return TASKS[choice("task", name, *TASKS)]


def choose_task(lesson: Lesson) -> type[Task]:
    targets, loss, outputs = lesson.targets, lesson.loss, lesson.output_shape[0]
    categorical = Segmentation if lesson.per_pixel else Classification
    one_for_each_output = math.prod(targets.shape) == math.prod(lesson.output_shape)
    if (loss is not None and loss.takes_labels) or targets.dtype.kind not in "biuf":
        return categorical
    if lesson.classes is not None and (len(lesson.classes) > outputs or not one_for_each_output):
        return categorical
    if isinstance(loss, DISTANCES):
        return Regression
    if loss is None and outputs > 1 and (targets.rows_sum_to_one or not one_for_each_output):
        return categorical
    on_or_off = targets.only(0, 1) or (lesson.per_pixel and targets.only(0, 255))
    if isinstance(loss, losses.BCELoss | losses.BCEWithLogitsLoss):
        # A few values between the two are smoothed labels. Many are an image's grey levels.
        few = targets.distinct is not None and len(targets.distinct) <= 4
        on_or_off |= not lesson.per_pixel and (few or outputs == 1)
        on_or_off |= outputs == 1 and targets.dtype.kind != "f" and len(targets.distinct or ()) == 2
    if on_or_off:
        return categorical if outputs == 1 else Multilabel
    return Regression
