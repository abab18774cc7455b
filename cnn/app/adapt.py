"""Choosing a preset for the data at hand, and fitting it to that data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cnn.app.config import Config
from cnn.data import Dataset
from cnn.data.rows import spread_sample
from cnn.models import specs
from cnn.training.problem import Problem, worth_holding_out

SMALL_SIDE = 20  # presets are written for images at least this large
PHOTO_SIDE = 64  # images with a longer side are worth a pretrained network
LONG_SIGNAL = 512  # the preset signals is written for up to this many points
FEW_SAMPLES = 500  # a class with fewer is learnt by heart when it is drawn again and again
MAX_ADDED_EPOCHS = 200
SMALL_CHANGES = {"Affine": {"degrees": 15, "scale": 0.15, "shear": 15, "pixels": 2}}


def is_per_pixel(data: Dataset) -> bool:
    return data.train.labels.ndim > 2


def output_count(data: Dataset) -> int:
    """How many outputs, or output channels, a network for `data` has."""
    return len(data.classes or ()) or int(data.train.labels.shape[1])


def preset_for(data: Dataset, has_init: bool) -> tuple[str, str]:
    """The name of the preset that suits `data`, and the reason."""
    channels, *sides = data.train.images.shape[1:]
    if is_per_pixel(data):
        return "masks", "a target for each pixel"
    if len(sides) == 1:
        return "signals", "signals"
    if max(sides) > PHOTO_SIDE and (channels == 3 or has_init):
        return "finetune", f"images of {'×'.join(map(str, sides))}"
    return ("photos", "small colour images") if channels == 3 else ("default", "")


def to_data(preset: Config, data: Dataset, is_mnist: bool) -> Config:
    """The preset's network, loss, augmentation and validation share, as `data` needs them."""
    shape = data.train.images.shape[1:]
    if preset.augment and not is_mnist:  # whose second class may be anything
        preset = replace(preset, augment=[spec for spec in preset.augment if spec != "Upstroke"])
    if preset.model is not None and len(shape) == 2:
        preset = to_signals(preset, shape[1])
    elif preset.model is not None and not is_per_pixel(data):
        preset = to_images(preset, shape, output_count(data))
    changes: dict[str, Any] = {}
    if data.test and not worth_holding_out(len(data.train), preset.validation):
        changes["validation"] = 0  # the test split gives a figure, so none is needed of these
    if data.task == "segmentation":
        changes["loss"] = {"CrossEntropyLoss": {"weight": _pixel_weights(data)}}
    elif data.task != "classification":
        changes["loss"] = None
    if data.task == "regression" and not is_per_pixel(data):
        changes["augment"] = None  # the number may be a size, a place or a count
    return replace(preset, **changes) if changes else preset


def to_images(preset: Config, shape: tuple[int, ...], outputs: int) -> Config:
    """On small images, a preset pads its convolutions, pools less and shifts less."""
    side = min(shape[1:])
    if side >= SMALL_SIDE or preset.model is None:
        return preset
    model, reader = [], specs.LayerReader(classes=outputs)
    for spec in preset.model:
        name, arguments = specs.split(spec)
        if name in ("MaxPool2d", "AvgPool2d") and min(shape[1:]) < 4:
            continue
        model.append({name: {**arguments, "padding": "same"}} if name == "Conv2d" else spec)
        shape = reader.read(model[-1]).output_shape(shape)
    augment = [
        {"Shift": {"pixels": side // 12}} if specs.split(spec)[0] == "Shift" else spec
        for spec in preset.augment or []
    ]
    return replace(preset, model=model, augment=augment or None)


def to_signals(preset: Config, length: int) -> Config:
    """Strided convolutions first bring a long signal down to the length that the preset expects."""
    stem: list[Any] = []
    while length > LONG_SIGNAL:
        strided = {"out_channels": 32, "kernel_size": 16, "stride": 4, "padding": 6, "bias": False}
        stem += [{"Conv1d": strided | {"init": "torch"}}, "BatchNorm1d", "ReLU"]
        length //= 4
    return replace(preset, model=[*stem, *(preset.model or [])])


def to_rare_classes(preset: Config, problem: Problem) -> Config:
    """Shifts alone make too little of a few small images that balancing repeats many times."""
    strata, sides = problem.strata(), problem.input_shape[1:]
    only_shifts = all(specs.split(spec)[0] == "Shift" for spec in preset.augment or [])
    if strata is None or not (only_shifts and len(sides) == 2 and min(sides) >= SMALL_SIDE):
        return preset
    counts = np.bincount(strata[strata >= 0])
    rare = counts[counts > 0].min() < FEW_SAMPLES
    return replace(preset, augment=[SMALL_CHANGES]) if rare else preset


def passes_per_epoch(config: Config, samples: int) -> int:
    """How often an epoch goes through the samples, to have `epoch_steps`."""
    return max(1, math.ceil((config.epoch_steps or 0) * config.batch_size / samples))


def epochs_for(config: Config, samples: int) -> int:
    """`min_steps` turned into epochs, so that a small set still trains for long enough."""
    steps = math.ceil(samples * passes_per_epoch(config, samples) / config.batch_size)
    return max(config.epochs, min(math.ceil((config.min_steps or 0) / steps), MAX_ADDED_EPOCHS))


def _pixel_weights(data: Dataset) -> list[float]:
    """Rare classes count for more. Full balance would swell every small object."""
    counts = np.bincount(spread_sample(data.train.labels).ravel(), minlength=len(data.classes))
    weights = np.minimum((counts.max() / np.maximum(counts, 1)) ** (1 / 3), 10)
    return [round(weight, 2) for weight in weights.tolist()]
