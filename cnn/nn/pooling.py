"""Pooling layers."""

from typing import Any, ClassVar

from cnn.core.arguments import Sizes, flag, optional_size, per_axis, window_sizes
from cnn.graph.windows import check_pool
from cnn.nn.compiled import AXES, BuiltIn
from cnn.nn.functions import windows as F


class Pool(BuiltIn):
    _axes: ClassVar[int]
    _function: Any

    def forward(self, x: Any) -> Any:
        self._check_axes(x, *AXES[self._axes])
        return type(self)._function(x, **self._built_in_config())

    def _keep(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil: bool) -> None:
        self.kernel_size = window_sizes("kernel_size", kernel_size, self._axes)
        self.stride = window_sizes("stride", kernel_size if stride is None else stride, self._axes)
        self.padding = window_sizes("padding", padding, self._axes, 0)
        self.ceil_mode = flag("ceil_mode", ceil)
        check_pool(self.kernel_size, self.padding, takes_largest=isinstance(self, MaxPool))


class MaxPool(Pool):
    """The largest value of each window. Of equal values, the first gets the gradient."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self._keep(kernel_size, stride, padding, ceil_mode)
        self.dilation = window_sizes("dilation", dilation, self._axes)
        self.return_indices = flag("return_indices", return_indices)
        F.check_no_indices(return_indices)


class AvgPool(Pool):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self._keep(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = flag("count_include_pad", count_include_pad)
        self.divisor_override = optional_size("divisor_override", divisor_override)


class AdaptivePool(Pool):
    """Its windows are chosen to give `output_size`. None keeps an axis as it is."""

    def __init__(self, output_size: Any) -> None:
        sizes = per_axis("output_size", output_size, self._axes)
        self.output_size = tuple(optional_size("output_size", size) for size in sizes)


class MaxPool1d(MaxPool):
    _axes, _function = 1, F.max_pool1d


class MaxPool2d(MaxPool):
    _axes, _function = 2, F.max_pool2d


class AvgPool1d(AvgPool):
    _axes, _function = 1, F.avg_pool1d


class AvgPool2d(AvgPool):
    _axes, _function = 2, F.avg_pool2d


class AdaptiveAvgPool1d(AdaptivePool):
    _axes, _function = 1, F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(AdaptivePool):
    _axes, _function = 2, F.adaptive_avg_pool2d


class AdaptiveMaxPool1d(AdaptivePool):
    _axes, _function = 1, F.adaptive_max_pool1d


class AdaptiveMaxPool2d(AdaptivePool):
    _axes, _function = 2, F.adaptive_max_pool2d
