"""A model from Keras or PyTorch, in the form that image files need."""

from dataclasses import replace
from typing import Any

from cnn.data.levels import IMAGENET_MEAN, IMAGENET_STD
from cnn.data.pictures import is_picture_shape
from cnn.data.rule import InputRule
from cnn.formats.loading import load
from cnn.models.module import Module, Traced
from cnn.models.sequential import Sequential

IMAGENET = InputRule(
    (3, 224, 224), values="pixels", bounds=(0, 255), white=(255,),
    offset=IMAGENET_MEAN, scale=IMAGENET_STD,
)  # fmt: skip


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


def load_for_files(path: str) -> Module:
    """What the commands open."""
    model = channels_first(load(path))
    if model.input_rule is None and model.input_shape and _is_bare_imagenet(model):
        model.input_rule = replace(IMAGENET, shape=model.input_shape)
    return model


def _is_bare_imagenet(model: Module) -> bool:
    """Whether it is like PyTorch's classifiers, which leave normalising to their caller."""
    graph = model._inference_graph()
    source, classes = graph.inputs[0], graph.outputs[0].size
    readers = {node.op for node in graph.nodes if source in node.inputs}
    return (source.shape[0], readers, classes) == (3, {"conv"}, 1000)
