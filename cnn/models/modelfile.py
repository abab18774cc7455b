"""The model file: safetensors, with a JSON description of the model as its metadata."""

import dataclasses
import json
import os
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy
from zlib_ng import zlib_ng

from cnn.core.arrays import Array
from cnn.core.files import write_atomically
from cnn.models.description import describe_network, plain
from cnn.models.meaning import Meaning

if TYPE_CHECKING:  # a bare network needs no rule or task, which are slow to import
    from cnn.data.rule import InputRule

FORMAT_VERSION = 2
RUN_MODEL = "model.safetensors"  # the best model, in a run's folder
TRAINING = "training/"  # the keys of what a checkpoint holds besides the model

Tensors = dict[str, Array]
Path = str | os.PathLike[str]


def save(model: Meaning, path: Path) -> None:
    """Write `model` to `path`, atomically."""
    if os.fspath(path).lower().endswith(".onnx"):
        raise ValueError(f"{path}: save writes safetensors; use cnn.onnx.export to write ONNX")
    write_atomically(path, encode(describe(model), model.state_dict()))


def describe(model: Meaning) -> dict[str, Any]:
    """Everything about `model` but its tensors, as plain data."""
    return {**plain(describe_network(model)), **annotations(model)}


def annotations(model: Meaning) -> dict[str, Any]:
    """What `model` knows beyond its architecture, as plain data."""
    name, options = model._task_options
    return {
        "task": model.task,
        "task_options": plain(options) if name == model.task else {},
        "classes": plain(model.classes),
        "input_rule": model.input_rule and model.input_rule.to_config(),
        "precision": model.precision,
    }


def annotate(model: Meaning, description: Mapping[str, Any]) -> None:
    """The reverse of `annotations`, for a description of any format."""
    classes = description.get("classes")
    if classes is not None and not (
        isinstance(classes, list) and all(isinstance(label, int | float | str) for label in classes)
    ):
        raise ValueError(f"classes must be a list of numbers or text, not {reprlib.repr(classes)}")
    vars(model)["classes"] = classes  # no trace reads these, so the one from loading still serves
    # Format 1 gave classes to classifiers alone.
    if (name := description.get("task", classes and "classification")) is not None:
        from cnn.tasks import task_named

        options = description.get("task_options") or {}
        model.set_task(dataclasses.replace(task_named(name)(classes), **options))
    vars(model)["input_rule"] = input_rule_in({"input_shape": model.input_shape, **description})
    model.precision = description.get("precision", "float32")


def input_rule_in(description: Mapping[str, Any]) -> "InputRule | None":
    is_format_1 = "input_range" in description or "picture" in description
    if not is_format_1 and description.get("input_rule") is None:
        return None
    from cnn.data.rule import InputRule

    if is_format_1:
        parts = (description.get(key) for key in ("input_shape", "picture", "input_range"))
        return InputRule.from_format_1(*parts)
    return InputRule.from_config(description["input_rule"])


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
    if (version := description.get("format_version")) not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {reprlib.repr(version)}, and this cnn reads versions "
            f"up to {FORMAT_VERSION}: load it with the cnn that wrote it"
        )
    if description.pop("checksum", None) != _checksum(description, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match; restore it from a copy")
    return description, tensors


def _checksum(description: Mapping[str, Any], tensors: Tensors) -> int:
    crc = zlib_ng.crc32(json.dumps(description).encode())
    for key, tensor in sorted(tensors.items()):
        crc = zlib_ng.crc32(f"{key}{tensor.dtype.str}{tensor.shape}".encode(), crc)
        crc = zlib_ng.crc32(tensor.reshape(-1).view(np.uint8).data, crc)
    return int(crc)
