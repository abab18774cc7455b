"""The convolution layer: its arguments and shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from cnn.core.arguments import Pair, Shape, Size, choice, flag, optional_size, pair, whole_number
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.lower.conv.geometry import Axis
from cnn.lower.conv.passes import Passes
from cnn.nn.compiled import INITIALISATIONS, Compiled, draw_weight_and_bias
from cnn.nn.norm import BatchNorm
from cnn.nn.pooling import Halving, MaxPool2d
from cnn.plan.builder import Plan, Value

if TYPE_CHECKING:
    from numpy.random import Generator


class Conv2d(Compiled):
    """Cross-correlation with learned kernels, as PyTorch's `Conv2d`.

    `padding="same"` gives ceil(n / stride) outputs, with any odd row at the bottom and right.
    """

    _size_name = "in_channels"
    _is_convolution = True

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        init: str = "he",
    ) -> None:
        self.in_channels = optional_size("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride = pair("stride", stride)
        self.padding: Pair | str = (
            choice("padding", padding, "same", "valid")
            if isinstance(padding, str)
            else pair("padding", padding, 0)
        )
        self.dilation = pair("dilation", dilation)
        self.groups = whole_number("groups", groups)
        self.padding_mode = choice("padding_mode", padding_mode, "zeros")
        self.init = choice("init", init, *INITIALISATIONS)
        self._names = ("weight", "bias") if flag("bias", bias) else ("weight",)
        self._check_groups("in_channels", self.in_channels or 0)
        self._check_groups("out_channels", self.out_channels)

    def _check_groups(self, name: str, channels: int) -> None:
        if channels % self.groups:
            raise ValueError(f"{name} ({channels}) must be a multiple of groups ({self.groups})")

    def _axis(self, index: int, size: int) -> Axis:
        kernel, stride, dilation = self.kernel_size[index], self.stride[index], self.dilation[index]
        reach = dilation * (kernel - 1) + 1
        if self.padding == "same":
            padding = max((-(-size // stride) - 1) * stride + reach - size, 0)
        else:
            padding = 0 if isinstance(self.padding, str) else 2 * self.padding[index]
        if size + padding < reach:
            raise ValueError(
                f"Conv2d's kernel spans {reach} pixels, but the {('height', 'width')[index]} of "
                f"its input is {size + padding} with padding"
            )
        outputs = (size + padding - reach) // stride + 1
        return Axis(size, outputs, kernel, stride, dilation, padding // 2)

    def output_shape(self, shape: Shape) -> Shape:
        self._check_input(shape, "channels", "height", "width")
        self._check_groups("in_channels", shape[0])
        return self.out_channels, self._axis(0, shape[1]).outputs, self._axis(1, shape[2]).outputs

    def flops(self, shape: Shape) -> int:
        per_output = shape[0] // self.groups * math.prod(self.kernel_size)
        return 2 * math.prod(self.output_shape(shape)) * per_output

    def _create(self, size: int, rng: Generator) -> dict[str, Parameter]:
        shape = (self.out_channels, size // self.groups, *self.kernel_size)
        return draw_weight_and_bias(shape, "bias" in self._names, self.init, rng)

    def _size_of(self, arrays: Mapping[str, Array]) -> int | None:
        shape = arrays["weight"].shape if "weight" in arrays else ()
        return shape[1] * self.groups if len(shape) == 4 and shape[1] else None

    def _needs_padding(self, plan: Plan) -> bool:
        return not self.in_channels == self.out_channels == self.groups >= plan.lanes

    def _input(self, plan: Plan, shape: Shape, needs_gradient: bool) -> Value:
        # Channels are splat one by one, so a few of them need no padding to a whole vector.
        return plan.value(shape, needs_gradient, padded=self.groups > 1 or shape[0] >= 8)

    def _can_pool(self, layer: object, shape: Shape) -> bool:
        """Whether it can do the work of `layer` too, on an input of `shape`."""
        halving = isinstance(layer, MaxPool2d) and layer._halves(self.output_shape(shape))
        return halving and self.groups == 1

    def _lower(
        self,
        plan: Plan,
        x: Value,
        relu: bool = False,
        norm: BatchNorm | None = None,
        pool: MaxPool2d | None = None,
    ) -> Value:
        """Also does the work of the layers after it, in the order `norm`, `pool`, `relu`."""
        weight, bias, scale = self._parameters["weight"], self._storage("bias"), None
        if norm is not None:
            scale, bias = norm._fold(plan, bias)
        shape, needs_gradient = self.output_shape(x.shape), x.needs_gradient or not self.frozen
        y = plan.value(shape if pool is None else pool.output_shape(shape), needs_gradient)
        axes = self._axis(0, x.height), self._axis(1, x.width)
        halving = None if pool is None else Halving(plan, pool, shape, y)
        passes = Passes(plan, weight, axes, self.groups, self.flops(x.shape), halving)
        passes.forward(x, y, scale, bias, relu)

        def add_backward(dy: Value) -> None:
            if not self.frozen:
                passes.weight_gradient(plan.recall(x), dy)
                if "bias" in self._names:
                    op = plan.kernels.BiasGradient(dy, halving and halving.winners)
                    plan.add_sums(op, self._parameters["bias"], "dbias")
            if x.needs_gradient:
                dx = plan.value(x.shape)
                passes.input_gradient(dy, dx)
                plan.send(x, dx)

        plan.on_backward(y, add_backward, relu=relu and pool is None)
        return y
