"""A tensor of the file that depends on its inputs, held as a traced tensor.

A traced tensor always has the batch first. A file may move that axis, merge it with others or,
if it was exported with one sample, drop it. Then the traced sample is the file's whole tensor, as
it would be for a batch of one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import cnn.nn as nn
from cnn.core.size import Size, value_of
from cnn.graph import trace
from cnn.graph.node import Node
from cnn.graph.symbol import BATCH, MIXES
from cnn.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Samples:
    """A free batch size times `factor`, in an array that came from a `Shape`."""

    factor: Any = 1

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError("arithmetic on the batch size is not supported")

    def __mul__(self, other: Any) -> "Samples":
        return self._refuse() if isinstance(other, Samples) else Samples(self.factor * other)

    def __add__(self, other: Any) -> "Samples":
        return self if type(other) is int and other == 0 else self._refuse()

    def __eq__(self, other: object) -> bool:
        return False if other == -1 else self._refuse()  # as exporters ask of each size

    def __repr__(self) -> str:
        return "batch" if value_of(self.factor) == 1 else f"batch × {self.factor}"

    __rmul__ = __mul__
    __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __mod__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = __bool__ = _refuse


@dataclass(frozen=True, eq=False)
class Batch:
    """`axis` is the file's axis that the samples lie along, or None if it has only one sample."""

    tensor: Tensor
    axis: int | None
    whole: bool = False  # the traced sample has all of the file's axes

    @property
    def rank(self) -> int:
        return self.tensor.ndim - self.whole

    @property
    def shape(self) -> tuple[int, ...]:
        """In the file, for a batch of one."""
        return (1,) * (not self.whole) + self.tensor.node.shape

    @property
    def sizes(self) -> tuple[Any, ...]:
        """The same as `Size`s. A reshape passes on those that it was given, as it may go unused."""
        node, sizes = self.tensor.node, self.tensor.shape[1:]
        if node.op == "reshape":
            given = (node.arguments | node.symbolic)["shape"]
            sizes = tuple(a if value_of(b) == -1 else b for a, b in zip(sizes, given, strict=True))
        return (1,) * (not self.whole) + sizes

    @property
    def layer(self) -> Any:
        """The layer that made it, if one did."""
        return self.tensor.node.arguments.get("layer")

    @property
    def source(self) -> "Batch":
        """What that layer was given."""
        return replace(self, tensor=Tensor(self.tensor.node.inputs[0]))

    def holding(self, tensor: Tensor) -> "Batch":
        """The result of an operator that keeps the axes where they are."""
        return replace(self, tensor=tensor).settled()

    def then(self, layer: nn.Layer) -> "Batch":
        return self.holding(_through(layer, self.tensor))

    def settled(self) -> "Batch":
        """With the batch as the file's first axis, if it is."""
        if self.whole and self.axis in (0, None) and self.shape[:1] == (1,):
            return Batch(reshape(self.tensor, self.sizes[1:]), self.axis)
        return self

    def as_whole(self) -> "Batch":
        return self if self.whole else Batch(reshape(self.tensor, self.sizes), self.axis, True)

    def batch_first(self) -> "Batch":
        if self.whole:
            raise ValueError("it is supported only with the batch as its input's first axis")
        return self

    def along(self, *axes: int) -> tuple["Batch", list[int]]:
        """In a form that can be worked on along the file's `axes`, and their traced numbers."""
        found = [range(self.rank)[axis] for axis in axes]
        if self.axis in found:
            raise ValueError(f"working along axis {self.axis} {MIXES}")
        x = self.as_whole() if 0 in found else self
        return x, [axis + x.whole for axis in found]

    def reshaped(self, sizes: Sequence[Any], axis: int | None) -> "Batch":
        """With these sizes for a batch of one, and its samples along `axis`."""
        if axis in (0, None) and value_of(tuple(sizes[:1])) == (1,):
            return Batch(reshape(self.tensor, sizes[1:]), axis)
        return Batch(reshape(self.tensor, sizes), axis, True).settled()

    def without(self, axes: Sequence[int]) -> "Batch":
        """Less these axes, whose size is 1."""
        gone = {range(self.rank)[axis] for axis in axes}
        if self.axis in gone or any(self.shape[axis] != 1 for axis in gone):
            raise ValueError(f"axes={list(axes)} cannot be taken out of {self}")
        kept = [axis for axis in range(self.rank) if axis not in gone]
        sizes = self.sizes
        return self.reshaped([sizes[axis] for axis in kept], self.axis and kept.index(self.axis))

    def permuted(self, order: Sequence[int]) -> "Batch":
        if list(order) == list(range(self.rank)):
            return self
        x = self if order[0] == 0 else self.as_whole()
        tensor = x.tensor.permute([0] * x.whole + [axis + x.whole for axis in order])
        return Batch(tensor, None if x.axis is None else order.index(x.axis), x.whole).settled()

    def with_rank(self, rank: int) -> "Batch":
        """With axes of size 1 in front, as broadcasting adds them."""
        if (added := rank - self.rank) <= 0:
            return self
        axis = None if self.axis is None else self.axis + added
        return self.reshaped((1,) * added + self.sizes, axis)

    def __str__(self) -> str:
        sizes = [Samples(n) if axis == self.axis else n for axis, n in enumerate(self.shape)]
        return f"a tensor of shape {sizes}"


def aligned(batches: Sequence[Batch], rank: int = 0) -> list[Batch]:
    """In one form, and with `rank` axes at least."""
    rank = max(rank, *(x.rank for x in batches))
    batches = [x.with_rank(rank) for x in batches]
    if len({x.axis for x in batches}) > 1:
        raise ValueError(f"joining {batches[0]} with {batches[1]} {MIXES}")
    return [x.as_whole() for x in batches] if any(x.whole for x in batches) else batches


def reshaped_from(tensor: Tensor) -> Tensor:
    """What `tensor` was before it was reshaped, if it was."""
    node = tensor.node
    if node.op == "reshape" or isinstance(node.arguments.get("layer"), nn.Flatten):
        return Tensor(node.inputs[0])
    return tensor


def reshape(tensor: Tensor, sizes: Sequence[Any]) -> Tensor:
    """With samples of these sizes. A run of reshapes becomes one, or none."""
    source = reshaped_from(tensor)
    node = source.node

    def keeps(axis: int, size: Any) -> bool:
        """Two traced sizes that are equal now may differ for another image."""
        return bool(size.operands == (node, axis) if isinstance(size, Size) else size != -1)

    values = value_of(tuple(sizes))
    if values == node.shape and all(keeps(*pair) for pair in enumerate(sizes)):
        return source
    if values in ((-1,), (math.prod(node.shape),)):
        return source if len(node.shape) == 1 else _through(nn.Flatten(), source)
    return source.reshape(BATCH, *sizes)


def _through(layer: nn.Layer, x: Tensor) -> Tensor:
    """The result of `layer`, as a single node."""
    node = Node("layer", (x.node,), {"layer": layer}, shape=layer.output_shape(x.node.shape))
    trace.active().nodes.append(node)
    return Tensor(node)
