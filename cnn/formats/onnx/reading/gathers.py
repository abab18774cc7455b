"""What PyTorch's exporter writes as gathers by tables of indices, which the graph has no form of.

The nodes differ with the sizes, so they are not matched one by one, but run on arrays.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

import cnn.nn as nn
from cnn.formats.onnx.reading.batch import Batch, Samples
from cnn.formats.onnx.reading.constants import fold
from cnn.formats.onnx.reading.node import File, Node, fixed
from cnn.reference.pooling import adaptive_avg_pool

Found = tuple[str, nn.Layer] | None  # a tensor's name, and the layer that is applied to it

LINEAR = ("Add", "Gather", "GatherND", "Transpose", "Where")
INDEXING = ("Add", "Mul", "Range", "Reshape", "Unsqueeze")


class Gathers:
    def __init__(
        self, makers: Mapping[str, onnx.NodeProto], values: Mapping[str, Any], file: File
    ) -> None:
        self.makers, self.values, self.file = makers, values, file

    def layer(self, name: str) -> Found:
        """What gives the tensor `name`, if the nodes before it spell one of our layers."""
        node = self.makers[name]
        refused = [isinstance(self.values.get(source), ValueError) for source in node.input]
        if node.op_type in ("Div", "ReduceMean") and refused[:1] == [True]:
            return self._adaptive_pool(name)
        return (
            self._restrided(*node.input) if (node.op_type, refused) == ("Gather", [0, 1]) else None
        )

    def _adaptive_pool(self, name: str) -> Found:
        """Its nodes are linear: if they give the pool of a random image, they give every one's."""
        steps, images = self._before(name, LINEAR)
        if len(images) != 1 or (x := self.values[image := images.pop()]).whole or x.rank != 4:
            return None
        shape = (2, 3, *x.shape[2:])
        self.file.spend(8 * math.prod(shape))
        probe = np.random.default_rng(0).standard_normal(shape)
        size = (found := self._run(steps, {image: probe}, len(probe))[name]).shape[2:]
        fits = found.shape[:2] == shape[:2] and len(size) == 2
        if fits and np.allclose(found, adaptive_avg_pool(probe, size)[0], 0, 1e-12):
            return image, nn.AdaptiveAvgPool2d(size)
        return None

    def _restrided(self, row: str, indices: str) -> Found:
        """`as_strided` after a global pool: the batch as one row, and each value in its place."""
        (steps, batches), maker = self._before(indices, INDEXING), self.makers.get(row)
        if not steps or batches or maker is None or maker.op_type != "Reshape":
            return None
        x, flat = self.values[maker.input[0]], self.values[row]
        if not isinstance(flat, Batch) or flat.rank != 1 or x.whole or x.shape[2:] != (1, 1):
            return None
        for count in 2, 3:
            places = np.arange(count * x.shape[1]).reshape(count, -1, 1, 1)
            if not np.array_equal(self._run(steps, {}, count)[indices], places):
                return None
        return maker.input[0], nn.Identity()

    def _before(self, name: str, operators: tuple[str, ...]) -> tuple[set[str], set[str]]:
        """The tensors on the way to `name`, if only `operators` make them, and their batches."""
        steps, batches, wanted = set[str](), set[str](), [name]
        for source in wanted:
            self.file.spend(1024)  # a file could send each of its nodes on this search
            if source in steps or isinstance(self.values.get(source), np.ndarray):
                continue
            node = self.makers.get(source)
            if node is None or (source != name and node.op_type not in operators):
                return set(), set()
            steps.add(source)
            if node.op_type == "Transpose" and isinstance(self.values[node.input[0]], Batch):
                batches.add(node.input[0])
            else:
                wanted += node.input
        return steps, batches

    def _run(self, steps: set[str], known: dict[str, Any], count: int) -> dict[str, Any]:
        """The tensors `steps` as arrays, for a batch of `count` samples."""
        sized = np.frompyfunc(lambda n: n.factor * count if isinstance(n, Samples) else n, 1, 1)
        for step in filter(steps.__contains__, self.makers):
            node = self.makers[step]
            arrays = [
                known[source] if source in known else self.values[source] for source in node.input
            ]
            arrays = [
                fixed(np.asarray(sized(a), object)) if a.dtype == object else a for a in arrays
            ]
            known[step] = fold(Node(node, arrays, self.file))[0]
        return known
