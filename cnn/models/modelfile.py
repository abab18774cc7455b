"""The model file: safetensors, with a JSON description of the model as its metadata."""

import json
import math
import os
import reprlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cnn.core.arrays import Array
from cnn.core.files import write_atomically
from cnn.data.pictures import Picture
from cnn.models import specs
from cnn.models.description import describe_network
from cnn.models.sequential import Sequential
from cnn.nn import Layer

FORMAT_VERSION = 1
RUN_MODEL = "model.safetensors"  # the best model, in a run's folder
TRAINING = "training/"  # the keys of what a checkpoint holds besides the model

Tensors = dict[str, Array]
Path = str | os.PathLike[str]


def save(model: Sequential, path: Path) -> None:
    """Write `model` to `path`, atomically."""
    if os.fspath(path).lower().endswith(".onnx"):
        raise ValueError(f"{path}: save writes safetensors; use cnn.onnx.export to write ONNX")
    write_atomically(path, encode(describe(model), model.state_dict()))


def load(path: Path, layers: Iterable[type[Layer]] = ()) -> Sequential:
    """Read a model file, a run's folder or an ONNX file. `layers` lists your own layer classes."""
    if os.path.isdir(path := os.path.expanduser(path)):
        path = os.path.join(path, RUN_MODEL)
    if os.fspath(path).lower().endswith(".onnx"):
        import cnn.onnx

        return cnn.onnx.load(path)
    reader = specs.LayerReader(layers)
    description, tensors = read(path)
    try:
        return rebuild(description, tensors, reader)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from error


def describe(model: Sequential) -> dict[str, Any]:
    """Everything about `model` but its tensors, as plain data."""
    description: dict[str, Any] = specs.plain(
        {
            **describe_network(model),
            "input_range": model.input_range,
            "classes": model.classes,
            "picture": None if model.picture is None else model.picture.to_config(),
        }
    )
    return description


def encode(description: Mapping[str, Any], tensors: Tensors) -> bytes:
    """The bytes of a file. Equal models give equal bytes, hence the single metadata key."""
    tensors = {key: np.asarray(tensor, order="C") for key, tensor in tensors.items()}
    stamped = {"format_version": FORMAT_VERSION, **description}
    try:
        stamped["checksum"] = _checksum(stamped, tensors)
    except TypeError as error:
        raise TypeError(
            f"classes and a layer's config() must be numbers, text or lists to be saved: {error}"
        ) from error
    return safetensors.numpy.save(tensors, metadata={"cnn": json.dumps(stamped)})


def read(path: Path) -> tuple[dict[str, Any], Tensors]:
    """The description and tensors that `encode` was given, after checking that they are whole."""
    with open(path, "rb") as file:  # safetensors' own errors name neither the file nor the cause
        start = file.read(2)
    try:
        with safetensors.safe_open(path, "numpy") as content:
            text = (content.metadata() or {}).get("cnn")
            keys = content.keys() if text is not None else []
            tensors = {key: content.get_tensor(key) for key in keys}
        description = None if text is None else json.loads(text)
    # NumPy lacks some of the format's types, which shows as a TypeError or an AttributeError.
    except (
        safetensors.SafetensorError,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        if start in (b"PK", b"\x80\x02", b"\x80\x04", b"\x80\x05"):
            raise ValueError(
                f"{path} is a zip or pickle file, which is never read: save it as safetensors"
            ) from error
        raise ValueError(f"{path} is damaged, cut short or not a model file ({error})") from error
    if not isinstance(description, dict):
        raise ValueError(
            f"{path} holds weights but no architecture: build the model, then call "
            "model.load_state_dict(safetensors.numpy.load_file(path))"
        )
    if (version := description.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {reprlib.repr(version)}, and this cnn reads version "
            f"{FORMAT_VERSION}: load it with the cnn that wrote it"
        )
    if description.pop("checksum", None) != _checksum(description, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match; restore it from a copy")
    return description, tensors


def _checksum(description: Mapping[str, Any], tensors: Tensors) -> int:
    crc = zlib.crc32(json.dumps(description).encode())
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{key}{tensor.dtype.str}{tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, crc)
    return crc


def rebuild(description: dict[str, Any], tensors: Tensors, reader: specs.LayerReader) -> Sequential:
    """The reverse of `describe`."""
    weights = {k: v for k, v in tensors.items() if not k.startswith(TRAINING)}
    model: Any = specs.rebuild_network(description, weights, reader.types.values())
    annotate(model, description)
    return model


def annotate(model: Sequential, description: dict[str, Any]) -> None:
    """Give `model` the classes and preprocessing in `description`."""
    model.classes = _list(description, "classes", (int, float, str))
    if (bounds := _list(description, "input_range", (int, float))) is not None:
        if len(bounds) != 2 or not all(map(math.isfinite, bounds)):
            raise ValueError(f"input_range must be two finite numbers, not {reprlib.repr(bounds)}")
        model.input_range = (bounds[0], bounds[1])
    if (picture := description.get("picture")) is not None:
        model.picture = Picture.from_config(picture)


def _list(description: dict[str, Any], key: str, types: tuple[type, ...]) -> list[Any] | None:
    value = description.get(key)
    if value is None or (isinstance(value, list) and all(isinstance(x, types) for x in value)):
        return value
    kinds = " or ".join(kind.__name__ for kind in types)
    raise ValueError(f"{key} must be a list of {kinds}, not {reprlib.repr(value)}")
