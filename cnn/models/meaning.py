"""What a network's inputs are like, and what its outputs mean."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from cnn.core.arguments import TASK_NAMES
from cnn.models import ends
from cnn.models.network import Network
from cnn.nn.base import Layer

if TYPE_CHECKING:
    from cnn.data.pictures import Picture
    from cnn.data.rule import InputRule
    from cnn.tasks import Task


class Meaning(Network):
    """`fit` decides all of this from the training set, and the model file stores it."""

    task: str | None = None  # the name of one; None is taken for classification
    classes: list[Any] | None = None  # what each output stands for
    input_rule: InputRule | None = None
    _task_options: tuple[str, dict[str, Any]] = ("", {})  # the rest of the task of that name

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "classes" and isinstance(value, int | Layer):
            raise AttributeError("a model's classes are a list: keep this under another name")
        if name == "task" and value not in (None, *TASK_NAMES):
            raise AttributeError(
                f"a model's task is one of {', '.join(TASK_NAMES)}: keep this under another name"
            )
        super().__setattr__(name, value)

    def get_task(self) -> Task:
        """The object that measures this model's outputs, and turns them into answers."""
        from cnn.tasks import task_named

        shape, ending, _ = ends.ending(self)
        options = self._task_options[1] if self._task_options[0] == self.task else {}
        kind = task_named(self.task or "classification")
        return kind.of_outputs(shape[0], self.classes, ending=ending, **options)

    def set_task(self, task: Task) -> None:
        # No trace reads these, so no plan need be made again.
        options = task.name, task.options()
        vars(self).update(task=task.name, classes=task.classes, _task_options=options)

    def get_input_rule(self) -> InputRule:
        """`input_rule` at the model's shape. Without one, it takes pixels or floats from 0 to 1."""
        from cnn.data.rule import InputRule

        shape = self.input_shape or ()
        if shape and not isinstance(shape[0], int):
            raise ValueError("the model has several inputs: give it a tuple of arrays")
        rule = self.input_rule or InputRule(shape)
        return rule if shape in ((), rule.shape) else dataclasses.replace(rule, shape=shape)

    @property
    def picture(self) -> Picture | None:
        """How image files are fitted to the input."""
        return None if self.input_rule is None else self.input_rule.picture

    @picture.setter
    def picture(self, picture: Picture | None) -> None:
        rule = self.get_input_rule()
        shape = rule.shape or (picture.shape if picture else ())
        self.input_rule = dataclasses.replace(rule, shape=shape, picture=picture)

    @property
    def input_range(self) -> tuple[float, float] | None:
        """The least and the greatest value that the network saw in training."""
        return None if self.input_rule is None else self.input_rule.input_range

    @input_range.setter
    def input_range(self, bounds: tuple[float, float] | None) -> None:
        self.input_rule = self.get_input_rule().with_input_range(bounds)

    def _take_inputs_as(self, other: Meaning) -> None:
        """For a part that begins where `other` does."""
        self.input_rule = other.input_rule
