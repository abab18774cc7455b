"""Fitting a config to the data at hand, and to a saved model that it starts from."""

import dataclasses
import math
from typing import Any

from cnn.app.config import Config
from cnn.models import specs
from cnn.models.sequential import Sequential

SMALL_SIDE = 20  # presets are written for images at least this large
MAX_ADDED_EPOCHS = 200


def to_images(preset: Config, shape: tuple[int, ...], classes: int) -> Config:
    """On small images, a preset pads its convolutions, pools less and shifts less."""
    side = min(shape[1:])
    if side >= SMALL_SIDE or preset.model is None:
        return preset
    model, reader = [], specs.LayerReader(classes=classes)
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
    return dataclasses.replace(preset, model=model, augment=augment or None)


def to_sample_count(config: Config, samples: int) -> Config:
    """`min_steps` turned into epochs, so that a small set still trains for long enough."""
    needed = math.ceil((config.min_steps or 0) / math.ceil(samples / config.batch_size))
    epochs = max(config.epochs, min(needed, MAX_ADDED_EPOCHS))
    return dataclasses.replace(config, epochs=epochs, min_steps=None)


def network_of(saved: Sequential) -> list[Any]:
    """The layers of `saved` for a config: input sizes left open, and `classes` outputs."""
    layers = [specs.describe_layer(layer) for layer in saved]
    sized: list[dict[str, Any]] = []

    def open_up(value: Any) -> None:
        if isinstance(value, dict):
            for key in specs.INPUT_SIZES:
                value.pop(key, None)
            if "out_features" in value or "out_channels" in value:
                sized.append(value)
            value = list(value.values())
        for item in value if isinstance(value, list) else []:
            open_up(item)

    open_up(layers)
    if not sized:
        raise ValueError("the model to start from has no Linear or Conv2d layer to train")
    sized[-1]["out_features" if "out_features" in sized[-1] else "out_channels"] = "classes"
    return layers


def inherit_weights(model: Sequential, saved: Sequential, classes: list[Any]) -> bool:
    """Copy the weights of `saved`. Other classes leave the last layer new, and return True."""
    fresh, old = model.state_dict(), saved.state_dict()
    own_classes = saved.classes or range(len(classes))
    new_head = list(map(str, own_classes)) != list(map(str, classes))
    keys = list(fresh)
    head = max((i for i, key in enumerate(keys) if fresh[key].ndim > 1), default=0)
    new_head |= any(key in old and len(old[key]) != len(fresh[key]) for key in keys[head:][:1])
    try:
        model.load_state_dict(old | {key: fresh[key] for key in keys[head:] if new_head})
    except ValueError as error:
        raise ValueError(
            f"the model to start from was made for images of shape {saved.input_shape}, and its "
            f"weights do not fit this network on {model.input_shape}: {error}"
        ) from error
    return new_head
