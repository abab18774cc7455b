"""Padding that gives a window's rule at every image size. Both directions spell rules out so."""

from typing import Any


def same_padding(size: Any, reach: int, stride: int) -> tuple[Any, Any]:
    """(before, after) for ceil(size / stride) windows. `size` may be a traced `Size`."""
    total = reach - 1
    if total and stride > 1:
        total -= (size - 1) % stride
        total = (total + abs(total)) // 2  # max(total, 0), without a comparison to fix the size
    return total // 2, total - total // 2


def ceil_padding(padding: tuple[int, int], reach: int, stride: int) -> tuple[int, int]:
    """The padding that gives the windows of `ceil_mode` without it.

    That mode allows a last window that overhangs, unless it would start past the image.
    """
    before, after = padding
    return before, min(after + stride - 1, max(reach - 1, after))
