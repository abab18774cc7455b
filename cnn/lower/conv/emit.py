"""Each method's operations. A function adds those of one pass to a plan, under the name `what`."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.lower.conv.geometry import Walk
from cnn.lower.conv.passes import Pass, Scale
from cnn.plan.builder import Plan, Value
from cnn_ext.engine import Op

ONE_BLOCK, ONE_BLOCK_TILES = 400, 64  # the first is in pixels
FEW_WEIGHTS = 32768  # these stay in cache once they are packed

T = TypeVar("T")


def direct(plan: Plan, p: Pass, what: str, bfloat16: bool = False) -> None:
    kernels, groups = plan.kernels, p.conv.groups
    if p.direction == "dweight":
        taps = _taps(p, *(walks := p.gradient_walks()))
        sums = kernels.DirectWeightGradient(*p.dense, *walks, groups, bfloat16)
        some = partial(kernels.AddTapSums, taps=taps, count=p.conv.taps)
        adder = some if len(taps) < p.conv.taps else None
        plan.add_sums(sums, p.conv.weight, what, _flops(p, *walks), adder)
        return
    for down, across in p.needed_walks():
        taps = _taps(p, down, across)
        weights = _pack(plan, p, taps, bfloat16=bfloat16, on_demand=_on_demand(plan, p))
        op = kernels.Correlate(*p.dense, down, across, groups, weights, _epilogue(plan, p))
        plan.add(op, what, _flops(p, down, across))


def winograd(plan: Plan, p: Pass, what: str, patch: int, bfloat16: bool = False) -> None:
    kernels, zeros = plan.kernels, plan.zeros
    for walks in p.walks():
        taps, given = _taps_of_pieces(p, *walks), (*p.dense, *walks, patch, p.conv.only_axis)
        if p.direction == "dweight":
            _add_sums(plan, p, kernels.WinogradWeightGradient(*given, taps, bfloat16, zeros), what)
            continue
        weights = _pack(
            plan, p, taps, patch, bfloat16=bfloat16, on_demand=_on_demand(plan, p, patch)
        )
        op = kernels.WinogradCorrelate(*given, weights, p.epilogue, zeros)
        plan.add(op, what, _flops(p, *walks))


def strips(plan: Plan, p: Pass, what: str) -> None:
    kernels, (walks,) = plan.kernels, p.walks()
    if p.direction == "dweight":
        _add_sums(plan, p, kernels.StripWeightGradient(*p.dense, *_whole_walks(p)), what)
        return
    weights = _pack(plan, p, _taps(p, *walks))
    op = kernels.StripCorrelate(*p.dense, *walks, weights, _epilogue(plan, p))
    plan.add(op, what, p.conv.flops)


def samples(plan: Plan, p: Pass, what: str, winograd: bool = False) -> None:
    kernels, (walks,) = plan.kernels, p.walks()
    argmax = p.conv.pool.winners if p.conv.pool and p.direction != "y" else None
    if p.direction == "dweight":
        _add_sums(plan, p, kernels.SampleWeightGradient(p.source, p.target, *walks, argmax), what)
        return
    weights = _pack(plan, p, _taps(p, *walks), 4 * winograd)
    given = p.source, p.target, *walks, argmax, weights, _epilogue(plan, p)
    clipped = p.direction == "dx"
    op = kernels.SampleWinograd(*given) if winograd else kernels.SampleCorrelate(*given, clipped)
    plan.add(op, what, p.conv.flops)


def depthwise(plan: Plan, p: Pass, what: str) -> None:
    kernels, channels = plan.kernels, p.conv.x.channels
    members, transposed = channels // p.conv.groups, p.direction == "dx"
    if p.direction == "dweight":
        sums = kernels.DepthwiseWeightGradient(*p.dense, *_whole_walks(p), members)
        _add_sums(plan, p, sums, what)
        return

    def pack(taps: Array) -> Array:
        pitch = p.conv.by_tap.shape[-1] + plan.lanes  # or all taps may share a cache set
        weights = plan.zeros(max(len(taps), 1) * members, pitch)
        scale = p.scale.values if p.scale else None
        op = kernels.DepthwiseWeights(p.conv.by_tap, channels, taps, transposed, scale, weights)
        plan.add_setup(op, "pack", packing=True)
        return weights

    for down, across in p.walks():
        taps = _taps(p, down, across)
        key = "depthwise", transposed, taps.tobytes()
        weights = _shared(plan, key, p.conv.weight, p.scale, partial(pack, taps))
        epilogue = _epilogue(plan, p)
        op = kernels.DepthwiseCorrelate(*p.dense, down, across, members, weights, epilogue)
        plan.add(op, what, _flops(p, down, across))


def scatter(plan: Plan, p: Pass, what: str) -> None:
    down, across = (a.forward() if p.direction == "dx" else next(a.backward()) for a in p.conv.axes)
    op = plan.kernels.Scatter(
        *p.dense, down, across, _pack_for_scatter(plan, p), _epilogue(plan, p)
    )
    plan.add(op, what, p.conv.flops)


def patches(plan: Plan, p: Pass, what: str) -> None:
    op = plan.kernels.PatchWeightGradient(*p.dense, *_whole_walks(p))
    _add_sums(plan, p, op, what, partial(plan.kernels.AddPatchSums, sweep=op))


def _with_winners(p: Pass) -> tuple[Value, Value, Walk, Walk, Value]:
    assert p.conv.pool and p.conv.pool.winners
    down, across = p.conv.axes
    return p.source, p.target, down.paired(), across.paired(), p.conv.pool.winners


def grey_argmax(plan: Plan, p: Pass, what: str) -> None:
    _add_sums(plan, p, plan.kernels.GreyWeightGradient(*_with_winners(p)), what)


def argmax(plan: Plan, p: Pass, what: str) -> None:
    kernels, arguments = plan.kernels, _with_winners(p)
    if p.direction == "dweight":
        sums = kernels.ArgmaxWeightGradient(*arguments)
        _add_sums(plan, p, sums, what, partial(kernels.AddPatchSums, sweep=sums))
        return

    def pack() -> Any:
        op = kernels.BorderWeights(p.conv.weight.storage, p.source.channels, plan.zeros)
        plan.add_setup(op, "pack", packing=True)
        return op

    weights = _shared(plan, "borders", p.conv.weight, None, pack)
    plan.add(kernels.ArgmaxInputGradient(*arguments, weights), what, p.conv.flops)


def _whole_walks(p: Pass) -> tuple[Walk, Walk]:
    return p.conv.axes[0].forward(), p.conv.axes[1].forward()


def _taps(p: Pass, down: Walk, across: Walk) -> Array:
    width = p.conv.axes[1].kernel
    return np.array([i * width + j for i in down.taps for j in across.taps], np.intp)


def _taps_of_pieces(p: Pass, down: Walk, across: Walk) -> Array:
    """Nine for each piece of the kernel, or three along its only axis; -1 where it has fewer."""
    pieces = list(itertools.product(down.pieces(), across.pieces()))
    taps = np.full((len(pieces), 3, 3), -1, np.intp)
    for nine, (rows, columns) in zip(taps, pieces, strict=True):
        starts = np.multiply(rows.taps, p.conv.axes[1].kernel)
        nine[: len(rows.taps), : len(columns.taps)] = np.add.outer(starts, columns.taps)
    axis = p.conv.only_axis
    return (taps if axis is None else taps.take(0, 2 - axis)).ravel()


def _flops(p: Pass, *walks: Walk) -> float:
    """Those of the walks' taps, which meet an output of the convolution once at most."""
    pairs = zip(walks, p.conv.axes, strict=True)
    products = math.prod(len(walk.taps) * min(walk.count, axis.outputs) for walk, axis in pairs)
    return 2 * products * p.conv.weight.size / p.conv.taps


def _epilogue(plan: Plan, p: Pass) -> Any:
    return p.epilogue or plan.kernels.Epilogue()


def _add_sums(plan: Plan, p: Pass, op: Op, what: str, adder: Any = None) -> None:
    plan.add_sums(op, p.conv.weight, what, p.conv.flops, adder)


def _shared(
    plan: Plan, key: Any, weight: Parameter, scale: Scale | None, make: Callable[[], T]
) -> T:
    return plan.shared(
        (key, scale and scale.eps), (weight, *(scale.sources if scale else ())), make
    )


def _on_demand(plan: Plan, p: Pass, patch: int = 0) -> bool:
    """Whether the batch is one block, so that each packed panel is used once."""
    conv, target = p.conv, p.sides[1]
    side, most = (patch - 2, ONE_BLOCK_TILES) if patch else (1, ONE_BLOCK)
    tiles = math.prod(a.outputs if a.is_idle else -(-a.outputs // side) for a in conv.axes)
    few = target.count * tiles <= most
    wide = target.pitch >= 2 * plan.kernels.panel_columns
    return p.training and few and wide and conv.groups == 1 and conv.weight.size > FEW_WEIGHTS


def _pack(
    plan: Plan,
    p: Pass,
    taps: Array,
    patch: int = 0,
    *,
    bfloat16: bool = False,
    on_demand: bool = False,
) -> Any:
    """The weights as the tile reads them; with a `patch`, after Winograd's transform."""
    conv, transposed, flat = p.conv, p.direction == "dx", p.conv.only_axis is not None
    scale, allocate = p.scale.values if p.scale else None, None if on_demand else plan.zeros
    given = conv.by_tap, conv.y.channels, conv.groups, taps, transposed, scale, allocate, bfloat16

    def make() -> Any:
        kernels = plan.kernels
        op = kernels.WinogradWeights(patch, flat, *given) if patch else kernels.PackWeights(*given)
        if not on_demand:
            plan.add_setup(op, "pack", packing=True)
        return op

    key = patch, bfloat16, conv.groups, transposed, taps.tobytes()
    return _shared(plan, key, conv.weight, p.scale, make)


def _pack_for_scatter(plan: Plan, p: Pass) -> Array:
    """The source's channels as the rows of a B, with a column for each tap of each target's."""
    kernels, conv, scale = plan.kernels, p.conv, p.scale.values if p.scale else None
    matrix, tap = conv.by_tap.reshape(1, -1, conv.by_tap.shape[-1]), np.zeros(1, np.intp)

    def make() -> Array:
        op = (
            kernels.PackWeights(matrix, conv.y.channels, 1, tap, True, scale, plan.zeros)
            if p.direction == "dx"
            else kernels.OutputsByTap(conv.by_tap, conv.y.channels, scale, plan.zeros)
        )
        plan.add_setup(op, "pack", packing=True)
        packed: Array = op.packed
        return packed

    return _shared(plan, ("scatter", p.direction), conv.weight, p.scale, make)
