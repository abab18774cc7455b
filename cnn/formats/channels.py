"""A model of channels-last images, as Keras makes them, in the form that image files need."""

from typing import Any

from cnn.data.pictures import is_picture_shape
from cnn.models.module import Module, Traced
from cnn.models.sequential import Sequential


class Permute(Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Any) -> Any:
        return x.permute(self.order)


def channels_first(model: Module) -> Module:
    """If `model` takes (H, W, C) pictures, one with its layers that takes and gives (C, H, W)."""
    if not isinstance(model, Sequential) or model.input_rule:  # a rule is for its own layout
        return model
    shape = model.input_shape or ()
    moved = (*shape[-1:], *shape[:-1])
    if is_picture_shape(shape) or not is_picture_shape(moved):
        return model
    layers = [Traced.of(Permute(0, 2, 3, 1), moved), *model]
    if len(output := model.output_shape(shape)) == 3:
        layers.append(Traced.of(Permute(0, 3, 1, 2), output))
    result = Sequential(*layers, input_shape=moved)
    result.task, result.classes = model.task, model.classes
    return result
