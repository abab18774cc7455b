"""Finds a pretrained network's files, in a folder or on the Hugging Face Hub, and reads them."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy

from cnn.core.arguments import numbers, sample_shape, whole_number
from cnn.core.arrays import Array

CONFIG, WEIGHTS = FILES = "config.json", "model.safetensors"
NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2_100": "timm/mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100": "timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100": "timm/mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "convnext_atto": "timm/convnext_atto.d2_in1k",
}


class Card(NamedTuple):
    """What timm's config says of the weights."""

    architecture: str
    outputs: int
    labels: list[Any] | None
    shape: Any
    mean: tuple[float, ...]
    std: tuple[float, ...]


def read(source: str | os.PathLike[str]) -> tuple[Card, dict[str, Array]]:
    """A name is never taken for a folder: write `./resnet18` for that."""
    if isinstance(source, str) and source in NAMES:
        config, weights = _fetch(source)
    else:
        config, weights = (Path(source).expanduser() / file for file in FILES)
        if not (config.is_file() and weights.is_file()):
            raise ValueError(
                f"{os.fspath(source)!r} is neither a folder with {CONFIG} and {WEIGHTS}, nor one "
                f"of the pretrained networks: {', '.join(NAMES)}"
            )
    card = _read_card(config)
    try:
        return card, safetensors.numpy.load_file(weights)
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(
            f"{weights} cannot be read ({error}): delete it, and get it again"
        ) from None


def _fetch(name: str) -> list[Path]:
    """A cached copy is used without asking the network."""
    import huggingface_hub as hub

    repository = NAMES[name]
    cached = [hub.try_to_load_from_cache(repository, file) for file in FILES]
    if all(isinstance(path, str) for path in cached):
        return [Path(str(path)) for path in cached]
    try:
        # With no network this fails at once, where a download would retry for half a minute.
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, WEIGHTS)).size or 0
        print(f"downloading {repository} ({size / 1e6:.0f} MB)", file=sys.stderr)
        return [Path(hub.hf_hub_download(repository, file)) for file in FILES]
    except Exception as error:  # its HTTP library, and so its errors, vary by version
        raise OSError(
            f"{name} could not be downloaded ({type(error).__name__}): put {CONFIG} and {WEIGHTS} "
            f"from https://huggingface.co/{repository} in a folder, and give that for the name"
        ) from error


def _read_card(path: Path) -> Card:
    try:
        config = json.loads(path.read_bytes())
        scaling, labels = config["pretrained_cfg"], config.get("label_names")
        card = Card(
            str(config["architecture"]),
            outputs := whole_number("num_classes", config["num_classes"]),
            labels if isinstance(labels, list) and len(labels) == outputs else None,
            sample_shape("input_size", scaling["input_size"]),
            numbers("mean", scaling["mean"]),
            numbers("std", scaling["std"], 0),
        )
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} is not a config as timm writes it ({error!r})") from None
    if card.architecture not in NAMES or config.get("model_args"):
        raise ValueError(
            f"{path} describes {card.architecture!r}{' with model_args' * ('model_args' in config)}"
            f", and the families here are {', '.join(NAMES)}: use cnn.from_torch for others"
        )
    return card
