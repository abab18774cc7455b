"""Convolution layers: their arguments and weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cnn.core.arguments import (
    Shape,
    choice,
    flag,
    optional_size,
    per_axis,
    whole_number,
    window_sizes,
)
from cnn.core.parameter import Parameter
from cnn.graph import trace
from cnn.nn.compiled import AXES, INITIALISATIONS, Weighted
from cnn.nn.functions import resizing, weighted

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Convolution(Weighted):
    _size_name = "in_channels"
    _axes: ClassVar[int]

    def _keep(self, given: Mapping[str, Any], *words: str) -> None:
        """Checks and keeps the constructor's arguments. `words` may stand for a padding."""
        self.in_channels = optional_size("in_channels", given["in_channels"])
        self.out_channels = whole_number("out_channels", given["out_channels"])
        self.kernel_size, self.stride, self.dilation = (
            window_sizes(name, given[name], self._axes)
            for name in ("kernel_size", "stride", "dilation")
        )
        self.padding: Any = self._padding(given["padding"], words)
        self.groups = whole_number("groups", given["groups"])
        self.init = choice("init", given["init"], *INITIALISATIONS)
        self._check_groups("out_channels", self.out_channels)
        self._start("weight", *["bias"] * flag("bias", given["bias"]))

    def _padding(self, padding: Any, words: tuple[str, ...]) -> Any:
        if isinstance(padding, str) and words:
            return choice("padding", padding, *words)
        sides = per_axis("padding", padding, self._axes)
        if any(isinstance(side, list | tuple) for side in sides):
            return tuple(window_sizes("padding", side, 2, 0) for side in sides)
        return window_sizes("padding", sides, self._axes, 0)

    def _check_groups(self, name: str, channels: int) -> None:
        if channels % self.groups:
            raise ValueError(f"{name} ({channels}) must be a multiple of groups ({self.groups})")

    def _check_open_size(self, shape: Shape) -> None:
        first = all(node.op in ("input", "normalize") for node in trace.active().nodes)
        if first and len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= 8:
            raise ValueError(
                f"samples of shape {shape} seem to have their channels last: use "
                f"x.transpose(0, 3, 1, 2) or, if they do have {shape[0]} channels, say so in "
                "in_channels"
            )

    def _weights_for(self, x: Any) -> dict[str, Parameter]:
        return self._weights(self._check_axes(x, *AXES[self._axes]))


class Conv(Convolution):
    """Cross-correlation with learned kernels.

    `padding="same"` gives ceil(n / stride) outputs, with any odd row at the bottom and right.
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        init: str = "he",
    ) -> None:
        self.padding_mode = choice("padding_mode", padding_mode, *PADDING_MODES)
        self._keep(locals(), "same", "valid")

    def _create(self, size: int) -> dict[str, Parameter]:
        self._check_groups("in_channels", size)
        shape = (self.out_channels, size // self.groups, *self.kernel_size)
        return self._weight_and_bias(shape, self.out_channels, self.init)

    def _size_of(self, shapes: Mapping[str, Shape]) -> int:
        return (*shapes.get("weight", ()), 0, 0)[1] * self.groups

    def forward(self, x: Any) -> Any:
        weights, padding = self._weights_for(x), self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            sides = [side for axis in range(self._axes)[::-1] for side in self._sides(x, axis)]
            x, padding = resizing.pad(x, sides, self.padding_mode), 0
        sizes = {"stride": self.stride, "padding": padding, "dilation": self.dilation}
        return weighted.conv2d(x, **weights, **sizes, groups=self.groups)

    def _sides(self, x: Any, axis: int) -> tuple[Any, ...]:
        if self.padding != "same":
            return per_axis("padding", self.padding[axis], 2)
        total = self.dilation[axis] * (self.kernel_size[axis] - 1)
        if self.stride[axis] > 1:
            total = max(total - (x.shape[2 + axis] - 1) % self.stride[axis], 0)
        return total // 2, total - total // 2


class Conv1d(Conv):
    _axes = 1


class Conv2d(Conv):
    _axes = 2


class ConvTranspose(Convolution):
    """A convolution's gradient with respect to its input, as a layer that enlarges images."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        *,
        init: str = "he",
    ) -> None:
        self.padding_mode = choice("padding_mode", padding_mode, "zeros")
        self.output_padding = window_sizes("output_padding", output_padding, self._axes, 0)
        self._keep(locals())

    def _create(self, size: int) -> dict[str, Parameter]:
        self._check_groups("in_channels", size)
        shape = (size, self.out_channels // self.groups, *self.kernel_size)
        return self._weight_and_bias(shape, self.out_channels, self.init)

    def forward(self, x: Any, output_size: Any = None) -> Any:
        weights, extra = self._weights_for(x), self.output_padding
        if output_size is not None:
            wanted = tuple(output_size)[-self._axes :]
            extra = tuple(size - self._least(x, axis) for axis, size in enumerate(wanted))
        sizes = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return weighted.conv_transpose2d(
            x, **weights, **sizes, output_padding=extra, groups=self.groups
        )

    def _least(self, x: Any, axis: int) -> Any:
        reach = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
        cropped = sum(per_axis("padding", self.padding[axis], 2))
        return (x.shape[2 + axis] - 1) * self.stride[axis] + reach - cropped


class ConvTranspose1d(ConvTranspose):
    _axes = 1


class ConvTranspose2d(ConvTranspose):
    _axes = 2
