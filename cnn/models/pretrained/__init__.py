"""Well-known classifiers, with the ImageNet weights that timm publishes."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from cnn.core.arguments import whole_number
from cnn.data.pictures import Picture
from cnn.data.rule import InputRule
from cnn.models.pretrained import mobilenet
from cnn.models.pretrained.classifier import Classifier
from cnn.models.pretrained.convnext import ConvNeXt
from cnn.models.pretrained.files import NAMES, read
from cnn.models.pretrained.resnet import BasicBlock, Bottleneck, ResNet
from cnn.nn import Linear, Normalize

__all__ = ["NAMES", "pretrained"]

# Each takes the number of classes.
ARCHITECTURES: dict[str, Callable[[int], Classifier]] = {
    "resnet18": partial(ResNet, BasicBlock, (2, 2, 2, 2)),
    "resnet50": partial(ResNet, Bottleneck, (3, 4, 6, 3)),
    "mobilenetv2_100": partial(mobilenet.EfficientNet, mobilenet.V2),
    "mobilenetv3_small_100": partial(mobilenet.MobileNetV3, mobilenet.V3_SMALL, 1024),
    "mobilenetv3_large_100": partial(mobilenet.MobileNetV3, mobilenet.V3_LARGE, 1280),
    "efficientnet_b0": partial(mobilenet.EfficientNet, mobilenet.B0),
    "convnext_atto": partial(ConvNeXt, (40, 80, 160, 320), (2, 2, 6, 2)),
}


def pretrained(
    name: str | os.PathLike[str],
    classes: Iterable[Any] | int | None = None,
    *,
    seed: int | None = None,
) -> Classifier:
    """The network of that name, or the one whose files are in that folder. It takes pixels.

    With `classes`, their names or their number, it has a new head, which `seed` draws.
    """
    count, names = _classes(classes)
    card, weights = read(name)
    model = ARCHITECTURES[card.architecture](card.outputs)
    model.normalize = Normalize(card.mean, card.std)
    model.load_state_dict(weights)
    model.seed = None if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
    if count:
        features = model.get_submodule(model.head_name).in_features
        model.set_submodule(model.head_name, Linear(features, count, init="torch"))
    model.build(card.shape)
    model.classes = names if count else card.labels
    picture = Picture("stretch", card.shape, filter="bicubic")
    model.input_rule = InputRule(card.shape, picture=picture, bounds=(0.0, 1.0), resized=True)
    return model


def _classes(classes: Iterable[Any] | int | None) -> tuple[int, list[Any] | None]:
    if classes is None:
        return 0, None
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        return whole_number("classes, unless it is a list of names,", classes), None
    names = [name.item() if hasattr(name, "item") else name for name in classes]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"classes must be names that differ, not {names}")
    return len(names), names
