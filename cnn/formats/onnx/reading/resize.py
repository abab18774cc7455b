"""`Resize`, where its rule for the pixels' places is one that `interpolate` has."""

from fractions import Fraction
from typing import Any

import numpy as np

import cnn.functional as F
import cnn.nn as nn
from cnn.core.size import holds_size, value_of
from cnn.formats.onnx.reading.batch import Batch, Samples
from cnn.formats.onnx.reading.movement import fix_sizes
from cnn.formats.onnx.reading.node import Node, Operator, fixed, short

CENTRED = ("half_pixel", "pytorch_half_pixel")
# By ONNX's coordinate_transformation_mode and nearest_mode.
NEAREST = {
    ("asymmetric", "floor"): "nearest",
    ("tf_half_pixel_for_nn", "floor"): "nearest-exact",
    **{(rule, "round_prefer_ceil"): "nearest-exact" for rule in CENTRED},
}


def _scales(node: Node) -> list[float] | None:
    """As the fractions that they were most likely meant to be."""
    given = node.array(1 if node.file.opset < 11 else 2, node.get("scales"))
    if given is None or not len(given):
        return None
    fractions = {s: Fraction(s).limit_denominator(100) for s in fixed(np.asarray(given)).tolist()}
    meant = {s: float(f) if np.float32(f) == s else short(s) for s, f in fractions.items()}
    return [meant[scale] for scale in fixed(np.asarray(given)).tolist()]


def _rule(node: Node, x: Batch, ratios: list[float]) -> dict[str, Any]:
    """`interpolate`'s arguments. `ratios` are the output's sizes over the input's."""
    is_old = node.file.opset < 11
    places = node.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = node.get("nearest_mode", "floor" if is_old else "round_prefer_floor")
    for name in "cubic_coeff_a", "exclude_outside", "extrapolation_value":  # of other modes
        node.get(name)
    node.choice("antialias", 0)
    lengths = [round(size * ratio, 6) for size, ratio in zip(x.shape[2:], ratios, strict=True)]
    are_whole = all(length == int(length) for length in lengths)
    # Runtimes disagree on corners at lengths that are not whole, and on a single pixel.
    if places == "pytorch_half_pixel" and min(lengths) < 2:
        raise ValueError(f"coordinate_transformation_mode={places} is not supported for one pixel")
    if node.choice("mode", "nearest", "linear") == "linear":
        if places in CENTRED or (places == "align_corners" and are_whole):
            mode = "bilinear" if x.rank == 4 else "linear"
            return {"mode": mode, "align_corners": places == "align_corners"}
        raise ValueError(f"coordinate_transformation_mode={places} is not supported for {x}")
    if (places, rounding) in NEAREST and not (is_old and min(ratios) < 1):
        return {"mode": NEAREST[places, rounding]}
    if places in CENTRED and rounding == "round_prefer_floor" and not np.mod(ratios, 1).any():
        return {"mode": "nearest", "only_whole": True}  # no pixel lies halfway between two
    raise ValueError(
        f"nearest_mode={rounding} is not supported with coordinate_transformation_mode={places}"
    )


def _resize(node: Node) -> Batch:
    x, scales = node.x.batch_first(), _scales(node)
    node.choice("keep_aspect_ratio_policy", "stretch")
    axes = [range(x.rank)[axis] for axis in node.get("axes", range(x.rank))]
    given = dict(zip(axes, scales or node.argument("sizes", 3), strict=True))
    wanted = [given.get(axis, 1 if scales else size) for axis, size in enumerate(x.sizes)]
    if not scales and 0 in given:
        count = wanted[0]
        wanted[0] = count.factor if isinstance(count, Samples) else count / (node.file.batch or -1)
    ratios = [value_of(n) / (1 if scales else m) for n, m in zip(wanted, x.shape, strict=True)]
    order = list(range(x.rank))
    if ratios[1] != 1 == ratios[-1]:  # the channels come last
        order.insert(1, order.pop())
    x, wanted, ratios = x.permuted(order), [wanted[i] for i in order], [ratios[i] for i in order]
    if x.rank not in (3, 4) or ratios[:2] != [1, 1]:
        raise ValueError(f"only the height and width of an image can be resized, not {node.x}")
    rule, size = _rule(node, x, ratios[2:]), None if scales else tuple(wanted[2:])
    if rule.pop("only_whole", False) and size:
        for new, old in zip(size, x.sizes[2:], strict=True):
            int(new % old)
    if holds_size(size):
        y = x.holding(F.interpolate(x.tensor, size, **rule))
    else:
        if size and node.file.fixes_sizes:
            fix_sizes(x)  # the exporter worked `size` out for this input alone
        y = x.then(nn.Upsample(size, scales and wanted[2:], **rule))
    return y.permuted([order.index(axis) for axis in range(x.rank)])


OPERATORS: dict[str, Operator] = {"Resize": _resize, "Upsample": _resize}
