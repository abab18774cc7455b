"""The file around a graph, and the files of weights beside it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from cnn.core.arguments import flag, sample_shapes
from cnn.core.files import write_atomically
from cnn.formats.onnx import metadata
from cnn.formats.onnx.reading.interpreter import read
from cnn.formats.onnx.writing.writer import write
from cnn.models.module import Module

LARGEST_FILE = 2**31 - 1  # protobuf's limit, in bytes


def export(model: Module, path: str | os.PathLike[str], *, free_size: bool = True) -> None:
    """Write `model` for inference, with a free batch size. Its inputs are float32.

    With `free_size`, the height and width are free too, where the network takes other sizes.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a cnn.Sequential or cnn.Module, not {type(model).__name__}")
    if model.input_shape is None:
        raise ValueError("ONNX needs the shape of a sample: call model.build((C, H, W)) first")
    graph = model.graph()
    if 4 * sum(weight.size for weight in set(graph.parameters())) > LARGEST_FILE:
        raise ValueError("an ONNX file holds 2 GB of weights at most: use model.save")
    keys = {weight: key for key, weight in reversed(model._named_parameters().items())}
    proto = write(graph, keys, free_size=flag("free_size", free_size))
    metadata.attach(proto, model)
    write_atomically(path, proto.SerializeToString())


def load(path: str | os.PathLike[str], input_shape: Sequence[Any] | None = None) -> Module:
    """Read an ONNX file as a model. `input_shape` fills the sizes that it leaves free."""
    shapes = None if input_shape is None else sample_shapes("input_shape", input_shape)
    file = Path(path).expanduser()
    try:
        proto = onnx.load(file, format="protobuf", load_external_data=False)
        if not (proto.graph.output and proto.opset_import):
            raise ValueError("it holds no graph")
        size = file.stat().st_size + _read_external_data(proto.graph, file)
    except (DecodeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, incomplete or not an ONNX file ({error})") from error
    try:
        return metadata.restored(proto, shapes, lambda shapes: read(proto, size, shapes))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from error


def _read_external_data(graph: onnx.GraphProto, file: Path) -> int:
    """Fills in the tensors that are kept in other files, and returns those files' size.

    The onnx package does not follow links, which is what a download cache is made of.
    """
    attributes = (one.t for node in graph.node for one in node.attribute if one.HasField("t"))
    parts = defaultdict(list)
    for tensor in (*graph.initializer, *attributes):
        if onnx.external_data_helper.uses_external_data(tensor):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            place = int(entries.get("offset", 0)), int(entries.get("length", -1))
            parts[entries.get("location", "")].append((tensor, *place))
    total, folders, seen = 0, [file.parent.resolve(), file.resolve().parent], set()
    for location, tensors in parts.items():
        if PurePath(location).is_absolute() or ".." in PurePath(location).parts:
            raise ValueError(f"its weights must lie beside it, not at {location!r}")
        beside = [path.resolve() for folder in folders if (path := folder / location).is_file()]
        if not beside or (data := beside[0]) in seen:
            raise ValueError(f"its weights' file {location!r} is missing")
        seen.add(data)
        size = data.stat().st_size
        spans = [(at, size - at if length < 0 else length) for _, at, length in tensors]
        end = max(map(sum, spans))
        if min(map(min, spans)) < 0 or max(end, sum(length for _, length in spans)) > size:
            raise ValueError(f"its weights' file {location!r} is cut short")
        # A link that came with the model must not get just any file read as its weights.
        if end < size and not any(map(data.is_relative_to, folders)):
            raise ValueError(f"{location!r} links to {data}, which holds more than its weights")
        with data.open("rb") as content:
            for (tensor, *_), (at, length) in zip(tensors, spans, strict=True):
                content.seek(at)
                tensor.raw_data, tensor.data_location = content.read(length), tensor.DEFAULT
        total += size
    return total
