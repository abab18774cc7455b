"""The tensor that a `forward` is traced on: PyTorch's ways to reshape, cut and join one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

from cnn.core.size import Size, value_of
from cnn.graph.arithmetic import Arithmetic
from cnn.graph.symbol import BATCH, MIXES, numpy_names
from cnn.graph.trace import TraceError


def listed(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes both f(1, 2) and f((1, 2))."""
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], list | tuple) else values


class Tensor(Arithmetic):
    """A batch inside a traced `forward`. It has sizes, but no values."""

    @property
    def _sizes(self) -> tuple[Any, ...]:
        return self.shape[self.batched :]

    def _reshaped(self, sizes: Sequence[Any]) -> Self:
        return self._view("reshape", shape=sizes)

    def reshape(self, *shape: Any) -> Self:
        sizes = listed(shape)
        if not self.batched:
            return self._reshaped(sizes)
        if sizes and sizes[0] is BATCH:
            return self._reshaped(sizes[1:])
        if not sizes or value_of(sizes[0]) != -1 or -1 in value_of(sizes[1:]):
            raise TraceError(f"reshaping to {sizes} {MIXES}: let x.size(0) be the first size")
        return self._reshaped(sizes[1:])

    view = reshape

    def reshape_as(self, other: "Tensor") -> Self:
        return self.reshape(other.shape)

    view_as = reshape_as

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        first, last = self.axis(start_dim, "flatten"), self.axis(end_dim, "flatten")
        if first > last:
            raise ValueError(f"flatten's start_dim {start_dim} comes after its end_dim {end_dim}")
        sizes = self._sizes
        return self if first == last else self._reshaped((*sizes[:first], -1, *sizes[last + 1 :]))

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Self:
        axis = self.axis(dim, "unflatten")
        return self._reshaped((*self._sizes[:axis], *sizes, *self._sizes[axis + 1 :]))

    def squeeze(self, dim: Any = None) -> Self:
        """The batch axis stays, even where PyTorch would drop that of a single sample."""
        every = range(self.batched, self.ndim)
        axes = self._axes([*every] if dim is None else dim, "squeeze")
        return self._reshaped([n for i, n in enumerate(self._sizes) if i not in axes or n != 1])

    def unsqueeze(self, dim: int) -> Self:
        axis = self.axis(dim, "unsqueeze", extra=1)
        return self._reshaped((*self._sizes[:axis], 1, *self._sizes[axis:]))

    def permute(self, *dims: Any) -> Self:
        dims = listed(dims)
        if self.batched and dims[0] not in (0, -self.ndim):
            raise TraceError(f"moving the batch axis {MIXES}")
        return self._view("permute", axes=[self.axis(d, "permute") for d in dims[self.batched :]])

    def transpose(self, dim0: int, dim1: int) -> Self:
        axes = list(range(len(self.node.shape)))
        first, second = self.axis(dim0, "transpose"), self.axis(dim1, "transpose")
        axes[first], axes[second] = second, first
        return self._view("permute", axes=axes)

    def movedim(self, source: int, destination: int) -> Self:
        dims = list(range(self.ndim))
        dims.insert(destination % self.ndim, dims.pop(source))
        return self.permute(dims)

    def expand(self, *sizes: Any) -> Self:
        sizes = listed(sizes)
        batched = self.batched or sizes[0] is BATCH
        if self.batched and sizes[0] is not BATCH and sizes[0] != -1:
            raise TraceError(f"expanding the batch axis {MIXES}")
        x = self._aligned(self, len(sizes), batched)
        pairs = zip(sizes[batched:], x._sizes, strict=True)
        result = x._view(
            "expand", shape=[old if value_of(new) == -1 else new for new, old in pairs]
        )
        result.batched = batched
        return result

    def expand_as(self, other: "Tensor") -> Self:
        return self.expand(other.shape)

    def repeat(self, *sizes: Any) -> Self:
        sizes = listed(sizes)
        if len(sizes) < self.ndim or (self.batched and (len(sizes), sizes[0]) != (self.ndim, 1)):
            raise TraceError(f"repeat takes a count for each axis of {self!r}, and 1 for a batch")
        x = self._aligned(self, len(sizes), batched := self.batched or sizes[0] is BATCH)
        for axis, count in enumerate(sizes[batched:]):
            x = x.emit("cat", *[x] * (count - 1), axis=axis) if count != 1 else x
        return type(self)(x.node, batched)

    def repeat_interleave(self, repeats: int, dim: int) -> "Tensor":
        dim %= self.ndim
        return stack([self] * int(repeats), dim + 1).flatten(dim, dim + 1)

    def new_zeros(self, *size: Any) -> Self:
        size = listed(size)
        return self.constant(0, len(size) - (size[0] is BATCH)).expand(size)

    def new_ones(self, *size: Any) -> Self:
        return self.combine("add", self.new_zeros(*size), 1)

    # Parts

    def _sliced(self, axis: int, start: Any, stop: Any, step: Any = 1) -> Self:
        return self._view("slice", axis=axis, start=start, stop=stop, step=step)

    def narrow(self, dim: int, start: Any, length: Any) -> Self:
        axis = self.axis(dim, "narrow")
        start = start + self._sizes[axis] if start < 0 else start
        if start + length > self._sizes[axis]:
            raise ValueError(f"narrow reaches past the {self._sizes[axis]} values of dim={dim}")
        return self._sliced(axis, start, start + length)

    def select(self, dim: int, index: Any) -> Self:
        axis = self.axis(dim, "indexing")
        part = self.narrow(dim, index, 1)
        return part._reshaped(part._sizes[:axis] + part._sizes[axis + 1 :])

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(self.select(dim, i) for i in range(self._sizes[self.axis(dim, "unbind")]))

    def __iter__(self) -> Iterator[Self]:
        if self.batched:
            raise TraceError(f"a loop over a tensor {MIXES}: split it with chunk or unbind")
        return iter(self.unbind())

    def split(self, split_size: Any, dim: int = 0) -> tuple[Self, ...]:
        axis, lengths = self.axis(dim, "split"), split_size
        total = self._sizes[axis]
        if not isinstance(lengths, list | tuple):
            lengths = [lengths] * int(-(-total // lengths))
        elif sum(lengths) != total:
            raise ValueError(f"the sections {lengths} do not add up to the {total} of dim={dim}")
        parts, start = [], 0
        for length in lengths:
            parts.append(self._sliced(axis, start, start := start + length))
        return tuple(parts)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        return self.split(-(-self._sizes[self.axis(dim, "chunk")] // chunks), dim)

    def __getitem__(self, key: Any) -> Self:
        keys = list(key) if isinstance(key, tuple) else [key]
        skipped = self.ndim - sum(k is not None and k is not Ellipsis for k in keys)
        if skipped < 0:
            raise ValueError(f"{self!r} is given too many indices")
        x, dim = self, 0
        for one in keys:
            if one is Ellipsis:
                dim += skipped
            elif one is None:
                x, dim = x.unsqueeze(dim), dim + 1
            elif isinstance(one, slice):
                if not (one.start is one.stop is one.step is None):
                    x = x._sliced(x.axis(dim, "slicing"), one.start, one.stop, one.step or 1)
                dim += 1
            elif isinstance(one, int | Size) or getattr(one, "shape", None) == ():
                x = x.select(dim, one)
            else:
                raise TraceError(
                    "a tensor's indices are numbers and slices: join parts with cnn.cat"
                )
        return x

    def numel(self) -> Any:
        return math.prod(self.shape)


@numpy_names
def cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    """Joins tensors along `dim`."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise TypeError(f"cat takes a list of tensors, not {tensors!r}")
    first, *others = parts = [Tensor.of(x) for x in tensors]
    if len({x.batched for x in parts}) > 1:
        raise TraceError("cat joins a weight to a batch only after weight.expand(x.size(0), ...)")
    return first.emit("cat", *others, axis=first.axis(dim, "cat")) if others else first.clone()


@numpy_names
def stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    """Joins tensors along a new axis."""
    parts = [Tensor.of(x) for x in tensors]
    if dim == 0 and any(x.batched for x in parts):
        raise TraceError("stack along dim=0 would move the batch axis: stack along dim=1")
    return cat([x.unsqueeze(dim) for x in parts], dim)
