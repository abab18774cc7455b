"""Runs a network that gives an image for an image at any size, in bounded memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.graph.node import Graph, Node
from cnn.models import ends
from cnn.models.network import Network

WINDOW = 640  # the side of a tile with its margins, unless the network sees very far
MAX_MARGIN = 192
_PROBE = 512  # a side that every usual stride divides


class Geometry(NamedTuple):
    """In pixels of the input."""

    stride: int  # a shift by this much shifts the output, and changes nothing else
    reach: int  # how far from an output pixel the input still matters
    zoom: int  # output pixels for each of the input, along a side


class Tiler:
    """Calls `model`. Large images go in overlapping tiles, and awkward sizes are padded."""

    def __init__(self, model: Network) -> None:
        self.model = model

    @property
    def takes_any_size(self) -> bool:
        return self._geometry is not None

    @property
    def _geometry(self) -> Geometry | None:
        return ends.remembered(self.model, "geometry", self._find_geometry)

    def _find_geometry(self) -> Geometry | None:
        shape = self.model.input_shape
        if shape is None or len(shape) != 3 or not isinstance(shape[0], int):
            return None
        output = ends.ending(self.model)[0]
        if len(output) != 3 or output[1] % shape[1] or output[2] % shape[2]:
            return None
        try:
            graph = self.model.graph((shape[0], _PROBE, _PROBE))
        except ValueError:
            return None
        zoom = output[1] // shape[1]
        return (
            _measure(graph, zoom) if ends.output_shape(graph)[1:] == (zoom * _PROBE,) * 2 else None
        )

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        """Of one sample, for these shapes of its inputs."""
        if len(shapes[0]) == 3 and len(shapes) == 1 and (geometry := self._geometry) is not None:
            channels = self._traced_shape((shapes[0][0], _PROBE, _PROBE))[0]
            return channels, *(side * geometry.zoom for side in shapes[0][1:])
        return self._traced_shape(*shapes)

    def _traced_shape(self, *shapes: Shape) -> Shape:
        model = self.model
        return ends.remembered(model, shapes, lambda: ends.output_shape(model.graph(*shapes)))

    def _infer(self, *inputs: Array) -> Array:
        return self.answer_in(self.model(*inputs))

    def answer_in(self, outputs: Any) -> Array:
        """The first of the model's `outputs`, with its axis of outputs."""
        first: Array = outputs[0] if isinstance(outputs, tuple) else outputs
        return first[:, None] if ends.ending(self.model).squeezed else first

    def __call__(self, x: Any, finish: Callable[[Array], Array] = np.asarray) -> Array:
        """`finish(model(x))`, where `finish` works pixel by pixel and keeps the last two axes."""
        if isinstance(x, tuple):
            return finish(self._infer(*x))
        if x.ndim != 4 or not len(x) or (geometry := self._geometry) is None:
            return finish(self._infer(x))
        stride, reach, zoom = geometry
        margin = _round_up(min(reach, MAX_MARGIN), stride)
        window = _round_up(max(WINDOW, 4 * margin), stride)
        if (area := math.prod(x.shape[2:])) <= 1.5 * window**2:
            count = max(1, 4 * window**2 // area)
            parts = (x[start : start + count] for start in range(0, len(x), count))
            return np.concatenate([finish(self._whole(part, geometry)) for part in parts])
        result = None
        spans = [list(_spans(side, window, margin, stride, zoom)) for side in x.shape[2:]]
        for index, down, across in itertools.product(range(len(x)), *spans):
            read, kept, written = zip(down, across, strict=True)
            outputs = self._whole(x[(slice(index, index + 1), ..., *read)], geometry)
            part = finish(outputs[(..., *kept)])[0]
            if result is None:
                sides = (side * zoom for side in x.shape[2:])
                result = np.empty((len(x), *part.shape[:-2], *sides), part.dtype)
            result[(index, ..., *written)] = part
        assert result is not None
        return result

    def _whole(self, x: Array, geometry: Geometry) -> Array:
        height, width = (side * geometry.zoom for side in x.shape[2:])
        try:
            fits = self._traced_shape(x.shape[1:])[1:] == (height, width)
        except ValueError:
            fits = False
        if not fits:
            more = [(0, -side % geometry.stride) for side in x.shape[2:]]
            x = np.pad(x, [(0, 0), (0, 0), *more], "symmetric")
        return self._infer(x)[..., :height, :width]


def resized(output: Array, size: Shape, finish: Callable[[Array], Array]) -> Array:
    """`finish` of one output at another `size`, as a batch of one. It goes a strip at a time."""
    from PIL import Image

    planes, (height, width), strips = [*map(Image.fromarray, output)], size, []
    rows, step = max(1, WINDOW**2 // width), output.shape[1] / height
    for top in range(0, height, rows):
        count = min(rows, height - top)
        box = 0, top * step, output.shape[2], min((top + count) * step, output.shape[1])
        parts = [plane.resize((width, count), Image.Resampling.BILINEAR, box) for plane in planes]
        strips.append(finish(np.stack([*map(np.asarray, parts)])[None]))
    return np.concatenate(strips, axis=-2)


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _spans(
    side: int, window: int, margin: int, stride: int, zoom: int
) -> Iterator[tuple[slice, slice, slice]]:
    """Along one axis: what a tile reads, the part of its output to keep, and where that goes."""
    last = max(side - window, 0) // stride * stride
    done = 0
    for start in [*range(0, last, window - 2 * margin), last]:
        stop, end = (side, side) if start == last else (start + window, start + window - margin)
        kept = slice((done - start) * zoom, (end - start) * zoom)
        yield slice(start, stop), kept, slice(done * zoom, end * zoom)
        done = end


def _measure(graph: Graph, zoom: int) -> Geometry:
    reaches: dict[Node, float] = {}
    stride = 1
    for node in graph.nodes:
        reaches[node] = max((reaches[source] for source in node.inputs), default=0)
        if (extent := _extent(node)) and len(node.shape) == 3 and min(node.shape[1:]) > 1:
            reaches[node] += extent * _PROBE / min(node.inputs[0].shape[1:])
            stride = max(stride, round(_PROBE / min(node.shape[1:])))
    return Geometry(stride, math.ceil(reaches[graph.outputs[0]]), zoom)


def _extent(node: Node) -> int:
    """How many of its input's pixels, to either side, one output of a sliding operator reads."""
    dilation = int(np.max(node.arguments.get("dilation", 1)))
    if node.op in ("conv", "conv_transpose"):
        size = max(node.weights["weight"].shape[2:])
        return size // 2 * dilation or int(np.max(node.arguments["stride"]) > 1)
    if node.op in ("max_pool", "avg_pool"):
        return int(np.max(node.arguments["kernel_size"])) // 2 * dilation
    return int(node.op == "interpolate")
