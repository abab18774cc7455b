"""The file around a graph: its checks, and the metadata that holds what a graph cannot."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from cnn.core.arguments import sample_shape
from cnn.core.files import write_atomically
from cnn.formats.onnx import reader, writer
from cnn.formats.onnx.node import to_array
from cnn.models import modelfile, specs
from cnn.models.sequential import Sequential

PREPROCESSING = ("picture", "input_range")
COUNT = "num_batches_tracked"


def export(model: Sequential, path: modelfile.Path) -> None:
    """Write `model` for inference, with a free batch size. The input is float32, as for cnn."""
    if not isinstance(model, Sequential):
        raise TypeError(f"model must be a cnn.Sequential, not {type(model).__name__}")
    proto = writer.write(model)
    description = modelfile.describe(model)
    counts = {key: int(value) for key, value in model.state_dict().items() if key.endswith(COUNT)}
    metadata = {
        "classes": description["classes"],
        "preprocessing": {"divide_pixels_by": 255} | {k: description[k] for k in PREPROCESSING},
        "cnn": {"layers": description["layers"], COUNT: counts},
    }
    onnx.helper.set_model_props(proto, {key: json.dumps(part) for key, part in metadata.items()})
    write_atomically(path, proto.SerializeToString())


def load(path: modelfile.Path, input_shape: Sequence[int] | None = None) -> Sequential:
    """Read a chain of layers and residual blocks. `input_shape` fills sizes that are left free."""
    shape = None if input_shape is None else sample_shape("input_shape", input_shape)
    try:
        proto = onnx.load(path, format="protobuf")
        onnx.checker.check_model(proto)
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        cause = " ".join(str(error).partition("==>")[0].split())
        raise ValueError(f"{path} is damaged, incomplete or not an ONNX file ({cause})") from error
    try:
        metadata = _metadata(proto)
        model = _as_exported(proto, metadata["cnn"]) if metadata and shape is None else None
        if model is None:
            model = reader.read(proto, shape)
        if metadata:
            modelfile.annotate(model, metadata["preprocessing"] | {"classes": metadata["classes"]})
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error
    return model


def _metadata(proto: onnx.ModelProto) -> dict[str, Any] | None:
    """What `export` stored. Another program's keys of the same names may mean anything."""
    texts = {entry.key: entry.value for entry in proto.metadata_props}
    if "cnn" not in texts:
        return None
    try:
        return {key: json.loads(texts[key]) for key in ("classes", "preprocessing", "cnn")}
    except (KeyError, ValueError) as error:
        raise ValueError(f"its metadata is damaged ({error}): export it again") from error


def _as_exported(proto: onnx.ModelProto, stored: Any) -> Sequential | None:
    """The very layers that were exported, unless the graph is no longer what they would write."""
    try:
        counts = {key: np.array(count) for key, count in dict(stored[COUNT]).items()}
        weights = {t.name: to_array(t) for t in proto.graph.initializer if "/" not in t.name}
        description = {"layers": stored["layers"], "input_shape": list(reader.entry(proto).shape)}
        model = modelfile.rebuild(description, weights | counts, specs.LayerReader())
        again = writer.write(model)
    except (KeyError, ValueError, TypeError):
        return None
    return model if (again.graph, again.opset_import) == (proto.graph, proto.opset_import) else None
