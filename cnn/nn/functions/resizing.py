"""Padding, interpolation, and shuffles of pixels and channels."""

from collections.abc import Sequence
from typing import Any

from cnn.core.arguments import choice, per_axis, whole_number
from cnn.graph.symbol import MIXES
from cnn.graph.tensor import Tensor
from cnn.graph.trace import TraceError

__all__ = ["channel_shuffle", "interpolate", "pad", "pixel_shuffle", "pixel_unshuffle"]

MODES = ("nearest", "nearest-exact", "linear", "bilinear", "area")


def pad(
    input: Tensor, pad: Sequence[Any], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` is (left, right, top, bottom, ...), from the last axis. A negative amount crops."""
    x = Tensor.of(input)
    rank = len(x.node.shape)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad must be pairs for the last axes of {x!r}, not {tuple(pad)}")
    if any(pad[2 * rank :]):
        raise TraceError(f"padding the batch axis {MIXES}")
    pairs = [*zip(pad[: 2 * rank : 2], pad[1 : 2 * rank : 2], strict=True)]
    pairs = [(0, 0)] * (rank - len(pairs)) + pairs[::-1]
    # abs() keeps a traced amount free, where a comparison would fix its sign.
    added = [[(side + abs(side)) // 2 for side in pair] for pair in pairs]
    y = x.emit("pad", padding=added, mode=mode, value=value or 0.0)
    for axis, (pair, (before, after)) in enumerate(zip(pairs, added, strict=True)):
        if not all(isinstance(side, int) and side >= 0 for side in pair):
            size = y.shape[axis + y.batched]
            y = y.emit(
                "slice", axis=axis, start=before - pair[0], stop=size - after + pair[1], step=1
            )
    return y


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    x, linear = Tensor.of(input), "linear" in choice("mode", mode, *MODES)
    if (axes := x.ndim - 2) not in {"linear": [1], "bilinear": [2]}.get(mode, [1, 2]):
        raise ValueError(f"{mode} interpolation cannot take {x!r}")
    if antialias or (not linear and align_corners is not None):
        raise ValueError(f"{'antialias' if antialias else 'align_corners'} cannot go with {mode}")
    sizes = None if size is None else per_axis("size", size, axes)
    scales = None if scale_factor is None else per_axis("scale_factor", scale_factor, axes)
    if (recompute_scale_factor or mode == "area") and scales and not sizes:
        pairs = zip(x.shape[2:], scales, strict=True)
        sizes, scales = tuple((length * scale).__floor__() for length, scale in pairs), None
    if mode == "area" and sizes and not scales:
        return x.emit("adaptive_avg_pool", output_size=sizes)
    rule = {"mode": "linear" if linear else mode, "align_corners": bool(align_corners)}
    return x.emit("interpolate", size=sizes, scale_factor=scales, **rule)


def _image_shape(input: Tensor, what: str, divisor: int, *axes: int) -> tuple[Any, ...]:
    if input.ndim != 4 or any(input.node.shape[axis] % divisor for axis in axes):
        sizes = "channels" if axes == (0,) else "height and width"
        raise ValueError(f"{what} takes images whose {sizes} {divisor} divides, not {input!r}")
    return input.shape


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    r = whole_number("upscale_factor", upscale_factor)
    n, _, h, w = _image_shape(input, "pixel_shuffle", r * r, 0)
    x = input.reshape(n, -1, r, r, h, w).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(n, -1, h * r, w * r).clone()


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    r = whole_number("downscale_factor", downscale_factor)
    n, _, h, w = _image_shape(input, "pixel_unshuffle", r, 1, 2)
    x = input.reshape(n, -1, h // r, r, w // r, r).permute(0, 1, 3, 5, 2, 4)
    return x.reshape(n, -1, h // r, w // r).clone()


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    x = Tensor.of(input).unflatten(1, (whole_number("groups", groups), -1))
    return x.transpose(1, 2).flatten(1, 2).clone()
