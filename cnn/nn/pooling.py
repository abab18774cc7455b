"""Pooling layers. Each works out its windows here, and one kernel applies them."""

from collections.abc import Sequence
from functools import cache, partial
from typing import ClassVar

import numpy as np

from cnn.core.arguments import Shape, Size, flag, optional_size, pair, two
from cnn.core.arrays import Array
from cnn.nn.compiled import Compiled
from cnn.plan.builder import Plan, Value


class Pool(Compiled):
    _is_channelwise = True
    _takes_largest: ClassVar[bool] = False

    def _count(self, axis: int, size: int) -> int:
        """The number of windows along the height (axis 0) or width."""
        raise NotImplementedError

    def _windows(self, axis: int, size: int) -> tuple[Array, Array, int, Array | int]:
        """The start, stop, step and divisor of each, cut to the image."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        self._check_input(shape, "channels", "height", "width")
        return shape[0], self._count(0, shape[1]), self._count(1, shape[2])

    def _halves(self, shape: Shape) -> bool:
        """Whether it takes the largest of whole 2×2 squares, each side by side with the next."""
        return False

    def _geometry(self, shape: Shape) -> tuple[Array, Array, bool]:
        rows, columns = (
            np.stack(np.broadcast_arrays(*self._windows(axis, size)), axis=1).astype(np.intp)
            for axis, size in enumerate(shape[1:])
        )
        return rows, columns, self._halves(shape)

    def _lower(self, plan: Plan, x: Value, relu: bool = False) -> Value:
        y = plan.value(self.output_shape(x.shape), x.needs_gradient)
        winners = plan.value(y.shape) if self._takes_largest and y.needs_gradient else None
        kernel = plan.kernels.MaxPoolForward if self._takes_largest else plan.kernels.AvgPoolForward
        plan.add(kernel(x, y, *self._geometry(x.shape), winners, relu))

        def add_backward(dy: Value) -> None:
            unpool = partial(self._unpool, plan, x.shape, winners, "dx", dy)
            plan.send(x, plan.remakable(unpool) if x.size >= 4 * y.size else unpool())

        plan.on_backward(y, add_backward)
        return y

    def _unpool(
        self, plan: Plan, shape: Shape, winners: Value | None, what: str, dy: Value
    ) -> Value:
        dx = plan.value(shape)
        plan.add(plan.kernels.PoolBackward(dx, dy, *self._geometry(shape), winners), what)
        return dx


class SlidingPool(Pool):
    def __init__(
        self, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool
    ) -> None:
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else pair("stride", stride)
        self.padding = pair("padding", padding, 0)
        self.dilation = pair("dilation", dilation)
        self.ceil_mode = flag("ceil_mode", ceil_mode)
        if any(2 * pad > size for pad, size in zip(self.padding, self.kernel_size, strict=True)):
            raise ValueError(f"padding {padding} must be at most half of kernel_size {kernel_size}")

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel_size[axis] - 1) + 1

    def _count(self, axis: int, size: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        room = size + 2 * padding - self._reach(axis)
        count = (room + (stride - 1) * self.ceil_mode) // stride + 1
        if self.ceil_mode and (count - 1) * stride >= size + padding:
            count -= 1  # the last window would start in the padding
        if count < 1:
            raise ValueError(
                f"{type(self).__name__}'s window spans {self._reach(axis)} pixels, but the "
                f"{('height', 'width')[axis]} of its input is {size + 2 * padding} with padding"
            )
        return count

    def _windows(self, axis: int, size: int) -> tuple[Array, Array, int, Array | int]:
        step = self.dilation[axis]
        first = np.arange(self._count(axis, size)) * self.stride[axis] - self.padding[axis]
        start = np.where(first < 0, first % step, first)
        stop = np.maximum(np.minimum(first + self._reach(axis), size), start)
        with_padding = np.minimum(self._reach(axis), size + self.padding[axis] - first)
        return start, stop, step, self._divisor(axis, stop - start, with_padding)

    def _divisor(self, axis: int, inside: Array, with_padding: Array) -> Array | int:
        return 1


class MaxPool2d(SlidingPool):
    """The largest value of each window. Of equal values, the first gets the gradient."""

    _takes_largest = True

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        self.return_indices = flag("return_indices", return_indices)
        if return_indices:
            raise ValueError("return_indices=True is not supported: a layer has one output")
        if self.kernel_size[0] * self.kernel_size[1] > 2**24:  # places are counted in float32
            raise ValueError(f"kernel_size {kernel_size} covers more than 2^24 pixels")

    def _halves(self, shape: Shape) -> bool:
        plain = self.kernel_size == self.stride == (2, 2) and self.dilation == (1, 1)
        ragged = self.ceil_mode and any(size % 2 for size in shape[1:])
        return plain and self.padding == (0, 0) and not ragged


class Halving:
    """A 2×2 max-pool that a convolution does as it goes, from `shape` to `y`."""

    def __init__(self, plan: Plan, layer: MaxPool2d, shape: Shape, y: Value) -> None:
        self.image = plan.value(shape)  # for its sizes alone: it is never stored
        self.winners = plan.value(y.shape) if y.needs_gradient else None
        # Both gradients may need the dy of the whole image, which is made once.
        self.unpool = cache(partial(layer._unpool, plan, shape, self.winners, "unpool"))


class AvgPool2d(SlidingPool):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = flag("count_include_pad", count_include_pad)
        self.divisor_override = optional_size("divisor_override", divisor_override)

    def _divisor(self, axis: int, inside: Array, with_padding: Array) -> Array | int:
        if self.divisor_override:
            return self.divisor_override if axis == 0 else 1
        return with_padding if self.count_include_pad else inside


class AdaptiveAvgPool2d(Pool):
    """Means over windows chosen to give `output_size`. None keeps an axis as it is."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        sizes = two("output_size", output_size)
        self.output_size = tuple(optional_size("output_size", size) for size in sizes)

    def _count(self, axis: int, size: int) -> int:
        return self.output_size[axis] or size

    def _windows(self, axis: int, size: int) -> tuple[Array, Array, int, Array | int]:
        count = self._count(axis, size)
        edges = np.arange(count + 1) * size
        start, stop = edges[:-1] // count, -(-edges[1:] // count)
        return start, stop, 1, stop - start
