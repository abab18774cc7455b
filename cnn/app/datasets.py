"""Reading the data that a config names, for a new network or as a trained one needs it."""

import contextlib
import functools
import math
from dataclasses import replace

from cnn.app.adapt import PHOTO_SIDE
from cnn.app.config import Config
from cnn.data import Dataset, load_dataset
from cnn.data.loading import BY_FOLDER
from cnn.data.pictures import Picture
from cnn.data.rule import InputRule
from cnn.models.model import Model

PHOTOS = Picture("stretch", (3, 224, 224), filter="bicubic")  # as pretrained networks take them
LEAST_PRETRAINED_SIDE = 96  # they shrink an image 32 times, and see little in a smaller one


def read(
    config: Config, model: Model | None = None, *, pretrained: bool = False, photos: bool = False
) -> Dataset:
    """With `photos`, large files are read for a pretrained network.

    A `model` has the data read by its rule. A `pretrained` one has never seen such data, so it says
    only how pictures are fitted, and their scale is still taken from them.
    """
    load = functools.partial(
        load_dataset, config.data, target=config.columns(), task=config.task,
        signals=bool(config.signals),
    )  # fmt: skip
    side = config.image_size
    if model is None:
        picture, large = config.make_picture(), photos and (side is None or side > PHOTO_SIDE)
        data = load(image_size=side, picture=picture, photos=PHOTOS if large else None)
        return data if picture is None else _with_picture(data, picture)
    rule = model.get_input_rule()
    if side is not None:
        rule = _resized(rule, (rule.shape[0], side, side))
    if picture := config.make_picture(rule.shape):
        rule = replace(rule, shape=picture.shape, picture=picture)
    if not pretrained:
        return load(rule=rule, keep_depth=True)
    data = load(image_size=side, picture=rule.file_rule())
    channels, *sides = data.train.images.shape[1:]
    zoom = 1 if side or max(sides) > PHOTO_SIDE else math.ceil(LEAST_PRETRAINED_SIDE / max(sides))
    if data.train.names or (channels, zoom) == (rule.shape[0], 1):
        return data if picture is None else _with_picture(data, picture)
    own = replace(data.rule or rule, picture=rule.picture)
    return load(rule=_resized(own, (rule.shape[0], *(zoom * size for size in sides))))


def read_to_evaluate(
    model: Model, source: str, target: list[str] | None, usual: list[str]
) -> Dataset:
    """Any data of the model's kind. Without a `target`, the `usual` one is tried first."""
    load = functools.partial(load_dataset, source, rule=model.get_input_rule(), task=model.task)
    if model.task in ("regression", "multilabel") and not usual:  # their classes are columns
        usual = [name for name in model.classes or () if isinstance(name, str)]
    if usual and not target:
        with contextlib.suppress(ValueError):  # this data may be labelled in another way
            return load(target=usual)
    return load(target=target)


def read_for_format_1(model: Model, source: str) -> Dataset:
    """The data of such a run, which knew no tables of labels."""
    return read_to_evaluate(model, source, None, [BY_FOLDER])


def _resized(rule: InputRule, shape: tuple[int, ...]) -> InputRule:
    rule = replace(rule, shape=shape, resized=True)
    return replace(rule, picture=rule.file_rule())


def _with_picture(data: Dataset, picture: Picture) -> Dataset:
    """Arrays are read without a picture rule, but the model needs the config's for files."""
    if data.train.names or data.rule is None:
        return data
    rule = replace(data.rule, picture=replace(picture, shape=data.train.images.shape[1:]))
    splits = {name: getattr(data, name) for name in ("train", "validation", "test")}
    return replace(data, rule=rule, **{k: replace(s, rule=rule) for k, s in splits.items() if s})
