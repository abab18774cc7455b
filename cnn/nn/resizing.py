"""Layers that change a sample's shape, and have no weights."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from cnn.core.arguments import choice, flag, number, numbers, whole_number
from cnn.nn.compiled import AXES, BuiltIn
from cnn.nn.functions import resizing as F


def _sizes(name: str, value: Any, low: int = 1) -> tuple[int, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(whole_number(name, one, low) for one in values)


class Flatten(BuiltIn):
    """Joins axes into one. By default each sample becomes a row, in CHW order."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = whole_number("start_dim", start_dim, -32, 32)
        self.end_dim = whole_number("end_dim", end_dim, -32, 32)
        if start_dim == 0:
            raise ValueError("Flatten with start_dim=0 would mix the samples of a batch")

    def forward(self, x: Any) -> Any:
        return x.unsqueeze(1) if x.ndim == 1 else x.flatten(self.start_dim, self.end_dim)


class Unflatten(BuiltIn):
    """Splits one axis into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = whole_number("dim", dim, -32, 32)
        self.unflattened_size = _sizes("unflattened_size", unflattened_size, -1)

    def forward(self, x: Any) -> Any:
        return x.unflatten(self.dim, self.unflattened_size)


class Upsample(BuiltIn):
    """Resizes to `size` or by `scale_factor`, by the nearest pixel or by linear interpolation."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError("Upsample takes either size or scale_factor")
        self.size = None if size is None else _sizes("size", size)
        self.scale_factor = None if size is not None else numbers("scale_factor", scale_factor, 0)
        self.mode = choice("mode", mode, *F.MODES)
        self.align_corners = align_corners and flag("align_corners", align_corners)
        self.recompute_scale_factor = recompute_scale_factor and flag(
            "recompute_scale_factor", recompute_scale_factor
        )

    def forward(self, x: Any) -> Any:
        rule = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(x, self.size, self.scale_factor, *rule)


class UpsamplingNearest2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class PixelShuffle(BuiltIn):
    """Turns channels into pixels: (C × r², H, W) to (C, H × r, W × r)."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = whole_number("upscale_factor", upscale_factor)

    def forward(self, x: Any) -> Any:
        return F.pixel_shuffle(x, self.upscale_factor)


class PixelUnshuffle(BuiltIn):
    """The reverse of PixelShuffle."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = whole_number("downscale_factor", downscale_factor)

    def forward(self, x: Any) -> Any:
        return F.pixel_unshuffle(x, self.downscale_factor)


class ChannelShuffle(BuiltIn):
    """Deals the channels of `groups` groups out in turn."""

    def __init__(self, groups: int) -> None:
        self.groups = whole_number("groups", groups)

    def forward(self, x: Any) -> Any:
        return F.channel_shuffle(x, self.groups)


class Pad(BuiltIn):
    """`padding` is one number, or (left, right) and for an image also (top, bottom)."""

    _mode: ClassVar[str] = "constant"
    _axes: ClassVar[int] = 2

    def __init__(self, padding: int | Sequence[int]) -> None:
        sides, count = _sizes("padding", padding, -(2**16)), 2 * self._axes
        if len(sides) not in (1, count):
            raise ValueError(f"padding must be one number or {count}, not {padding!r}")
        self.padding = sides * (count // len(sides))

    def forward(self, x: Any) -> Any:
        self._check_axes(x, *AXES[self._axes])
        return F.pad(x, self.padding, self._mode, getattr(self, "value", None))


class ZeroPad2d(Pad):
    pass


class ConstantPad2d(Pad):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = number("value", value, -math.inf)


class ConstantPad1d(ConstantPad2d):
    _axes = 1


class ReflectionPad2d(Pad):
    _mode = "reflect"


class ReflectionPad1d(ReflectionPad2d):
    _axes = 1


class ReplicationPad2d(Pad):
    _mode = "replicate"
