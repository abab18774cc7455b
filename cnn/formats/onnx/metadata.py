"""What an export holds beside its graph: what its inputs and outputs mean, and its layers."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from zlib_ng import zlib_ng

from cnn.core.arguments import Shape, sample_shapes
from cnn.data.pictures import is_picture_shape
from cnn.formats.onnx.reading.node import to_array
from cnn.models import ends, modelfile, specs
from cnn.models.description import describe_network
from cnn.models.module import Module

COUNT = "num_batches_tracked"
MAX_PROBE = 2**25  # values in one tensor of a model that is run on loading


def attach(proto: onnx.ModelProto, model: Module) -> None:
    annotations = modelfile.annotations(model)
    stored = _layers(proto, model) | {"annotations": annotations}
    metadata = {
        "task": annotations["task"],
        "classes": annotations["classes"],
        "output": "probabilities" if ends.ending(model)[1] in ("softmax", "sigmoid") else "scores",
        "preprocessing": _preprocessing(model),
        "cnn": stored | {"checksum": _checksum(proto, stored)},
    }
    onnx.helper.set_model_props(proto, {key: json.dumps(part) for key, part in metadata.items()})


def _preprocessing(model: Module) -> dict[str, Any]:
    """The input rule, in the terms that a program without cnn needs."""
    if not isinstance(model.input_shape[:1] and model.input_shape[0], int):
        return {}  # it has several inputs, or samples of one number
    rule = model.get_input_rule()
    gain, bias = scaling = rule.pixel_scaling() or (None, None)
    found = {
        "offset": rule.offset,
        "scale": rule.scale,
        "input_range": rule.input_range,
        "divide_pixels_by": 255 if scaling == ((1 / 255,), (0,)) else None,
        "picture": rule.picture and rule.picture.to_config(),
    }
    if gain is None or not is_picture_shape(rule.shape):
        return found
    picture = rule.file_rule()
    channels, height, width = picture.shape
    paper = 0 if picture.draws_ink and picture.ink == "light" else 255
    return found | {
        "draft": picture.draft_size,
        "backdrop": "#" + 3 * f"{picture.backdrop if type(picture.backdrop) is int else paper:02x}",
        "size": None if picture.mode == "native" else [width, height],
        "crop": picture.mode == "crop",
        "filter": picture.filter.upper(),
        "mode": "L" if channels == 1 else "RGB",
        "gain": gain,
        "bias": bias,
    }


def _layers(proto: onnx.ModelProto, model: Module) -> dict[str, Any]:
    """The model's description, if the graph holds all its weights."""
    weights, held = model._named_parameters(), {tensor.name for tensor in proto.graph.initializer}
    counts = {key: int(weight.value) for key, weight in weights.items() if key.endswith(COUNT)}
    found = {weights[key] for key in (*held, *counts) if key in weights}
    if any(weight.stored and weight not in found for weight in weights.values()):
        return {"input_shape": model.input_shape}
    return describe_network(model) | {COUNT: counts}


def _checksum(proto: onnx.ModelProto, stored: dict[str, Any]) -> int:
    """Of the stored layers and of all that the graph is, but for the values of its weights."""
    graph, crc = proto.graph, zlib_ng.crc32(json.dumps(stored).encode())
    constants = [tensor for tensor in graph.initializer if "/" in tensor.name]
    for part in (*proto.opset_import, *graph.input, *graph.output, *graph.node, *constants):
        crc = zlib_ng.crc32(part.SerializeToString(deterministic=True), crc)
    return int(crc)


def restored(
    proto: onnx.ModelProto,
    shapes: Sequence[Shape] | None,
    read: Callable[[Sequence[Shape] | None], Module],
) -> Module:
    """The model that was exported or, for any other graph, what `read` makes of it."""
    texts = {entry.key: entry.value for entry in proto.metadata_props}
    if "cnn" not in texts:  # another program's other keys may mean anything
        return read(shapes)
    try:
        stored = dict(json.loads(texts["cnn"]))
        annotations = stored.get("annotations")
        if annotations is None:  # format 1
            annotations = json.loads(texts["preprocessing"])
        annotations = annotations | {"classes": json.loads(texts["classes"])}
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"its metadata is damaged ({error}): export it again") from error
    model: Module | None
    if "layers" in stored:
        model = _format_1(proto, stored, read(shapes))
    elif stored.pop("checksum", None) != _checksum(proto, stored) or (
        (model := _rebuilt(proto, stored)) is None
    ):
        model = _read_as_exported(stored, shapes, read)
    elif shapes:
        model.build(shapes if len(shapes) > 1 else shapes[0])
    modelfile.annotate(model, annotations)
    return model


def _read_as_exported(
    stored: dict[str, Any], shapes: Sequence[Shape] | None, read: Callable[[Any], Module]
) -> Module:
    """At the size that the model had, unless the graph was since given another."""
    try:
        return read(shapes or sample_shapes("input_shape", stored.get("input_shape")))
    except (ValueError, TypeError):
        return read(shapes)


def _rebuilt(proto: onnx.ModelProto, stored: dict[str, Any]) -> Module | None:
    """The stored layers with the graph's weights, if they fit."""
    try:
        arrays = {t.name: to_array(t) for t in proto.graph.initializer if "/" not in t.name}
        arrays |= {key: np.array(count) for key, count in stored[COUNT].items()}
        shared = stored.get("shared", {}).items()
        arrays |= {key: arrays[first] for key, first in shared if first in arrays}
        return specs.rebuild_network(stored, arrays)
    except (LookupError, ValueError, TypeError, AttributeError, MemoryError):
        return None


def _format_1(proto: onnx.ModelProto, stored: dict[str, Any], as_read: Module) -> Module:
    """It has no checksum, so its layers count if they give what its graph gives."""
    shape = as_read.input_shape
    if (model := _rebuilt(proto, stored | {"input_shape": shape})) is None:
        return as_read
    if max(node.size for one in (model, as_read) for node in one.graph().nodes) > MAX_PROBE:
        return as_read
    x = np.random.default_rng(0).standard_normal((1, *shape), np.float32)
    found, expected = model(x), as_read(x)
    tolerance = 1e-4 * np.abs(np.nan_to_num(expected)).max()
    agree = found.shape == expected.shape and np.allclose(found, expected, 0, tolerance, True)
    return model if agree else as_read
