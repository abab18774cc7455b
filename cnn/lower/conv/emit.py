"""Each method's operations. A function adds those of one pass to a plan, under the name `what`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.lower.conv.geometry import Walk
from cnn.lower.conv.passes import Cpu, Pass, Scale
from cnn.plan.builder import Plan
from cnn_ext.engine import Op

T = TypeVar("T")


def direct(plan: Plan, p: Pass, what: str, bfloat16: bool = False) -> None:
    kernels, groups = plan.kernels, p.conv.groups
    if p.direction == "dweight":
        sums = kernels.DirectWeightGradient(*p.dense, *_whole_walks(p), groups, bfloat16)
        _add_sums(plan, p, sums, what)
        return
    for down, across in _walks(p):
        weights = _pack(plan, p, down, across, 0, bfloat16, p.packs_on_demand(Cpu.of(plan)))
        op = kernels.Correlate(*p.dense, down, across, groups, weights, _epilogue(plan, p))
        plan.add(op, what, _flops(p, down, across))


def winograd(plan: Plan, p: Pass, what: str, patch: int, bfloat16: bool = False) -> None:
    kernels, zeros = plan.kernels, plan.zeros
    if p.direction == "dweight":
        sums = kernels.WinogradWeightGradient(*p.dense, *_whole_walks(p), patch, bfloat16, zeros)
        _add_sums(plan, p, sums, what)
        return
    (walks,) = _walks(p)
    weights = _pack(plan, p, *walks, patch, bfloat16, p.packs_on_demand(Cpu.of(plan), patch))
    op = kernels.WinogradCorrelate(*p.dense, *walks, patch, weights, p.epilogue, zeros)
    plan.add(op, what, p.conv.flops)


def strips(plan: Plan, p: Pass, what: str) -> None:
    kernels, pool, y = plan.kernels, p.conv.pool, p.conv.y
    if p.direction != "dweight":
        (walks,) = _walks(p)
        op = kernels.StripCorrelate(*p.dense, *walks, _pack(plan, p, *walks), _epilogue(plan, p))
        plan.add(op, what, p.conv.flops)
        return
    argmax = pool.winners if pool and y.height % 2 == y.width % 2 == 0 else None
    x, dy = (p.source, p.target) if argmax else p.dense
    _add_sums(plan, p, kernels.StripWeightGradient(x, dy, *_whole_walks(p), argmax), what)


def samples(plan: Plan, p: Pass, what: str) -> None:
    kernels, (walks,) = plan.kernels, _walks(p)
    if p.direction == "dweight":
        argmax = p.conv.pool.winners if p.conv.pool else None
        _add_sums(plan, p, kernels.SampleWeightGradient(p.source, p.target, *walks, argmax), what)
        return
    packed, clipped = _pack(plan, p, *walks).packed, p.direction == "dx"
    op = kernels.SampleCorrelate(*p.dense, *walks, packed, _epilogue(plan, p), clipped)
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

    for down, across in _walks(p):
        taps = _taps(p, down, across)
        key = "depthwise", transposed, taps.tobytes()
        weights = _shared(plan, key, p.conv.weight, p.scale, partial(pack, taps))
        epilogue = _epilogue(plan, p)
        op = kernels.DepthwiseCorrelate(*p.dense, down, across, members, weights, epilogue)
        plan.add(op, what, _flops(p, down, across))


def scatter(plan: Plan, p: Pass, what: str) -> None:
    packed = pack_transposed(plan, p.conv.weight, p.conv.y.channels)
    op = plan.kernels.Scatter(*p.dense, *_whole_walks(p), packed, _epilogue(plan, p))
    plan.add(op, what, p.conv.flops)


def patches(plan: Plan, p: Pass, what: str) -> None:
    op = plan.kernels.PatchWeightGradient(*p.dense, *_whole_walks(p))
    _add_sums(plan, p, op, what, partial(plan.kernels.AddPatchSums, x=p.source))


def argmax(plan: Plan, p: Pass, what: str) -> None:
    kernels, (down, across) = plan.kernels, (axis.paired() for axis in p.conv.axes)
    assert p.conv.pool and p.conv.pool.winners
    arguments = p.source, p.target, down, across, p.conv.pool.winners
    if p.direction == "dweight":
        adder = partial(kernels.AddPatchSums, x=p.source)
        _add_sums(plan, p, kernels.ArgmaxWeightGradient(*arguments), what, adder)
        return
    weights = kernels.BorderWeights(p.conv.weight.storage, p.source.channels, plan.zeros)
    plan.add_setup(weights, "pack", packing=True)
    plan.add(kernels.ArgmaxInputGradient(*arguments, weights), what, p.conv.flops)


def _whole_walks(p: Pass) -> tuple[Walk, Walk]:
    return p.conv.axes[0].forward(), p.conv.axes[1].forward()


def _walks(p: Pass) -> Iterator[tuple[Walk, Walk]]:
    """Between them, they write each pixel of the target once."""
    down, across = p.conv.axes
    if p.direction == "dx":
        yield from itertools.product(down.backward(), across.backward())
    else:
        yield (down.paired(), across.paired()) if p.conv.pool else _whole_walks(p)


def _taps(p: Pass, down: Walk, across: Walk) -> Array:
    width = p.conv.axes[1].kernel
    return np.array([i * width + j for i in down.taps for j in across.taps], np.intp)


def _flops(p: Pass, down: Walk, across: Walk) -> float:
    return p.conv.flops * len(down.taps) * len(across.taps) / p.conv.taps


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


def _pack(
    plan: Plan,
    p: Pass,
    down: Walk,
    across: Walk,
    patch: int = 0,
    bfloat16: bool = False,
    on_demand: bool = False,
) -> Any:
    """The weights as the tile reads them; with a `patch`, after Winograd's transform."""
    conv, taps, transposed = p.conv, _taps(p, down, across), p.direction == "dx"
    scale, allocate = p.scale.values if p.scale else None, None if on_demand else plan.zeros
    given = conv.by_tap, conv.y.channels, conv.groups, taps, transposed, scale, allocate, bfloat16

    def make() -> Any:
        kernels = plan.kernels
        op = kernels.WinogradWeights(patch, *given) if patch else kernels.PackWeights(*given)
        if not on_demand:
            plan.add_setup(op, "pack", packing=True)
        return op

    key = patch, bfloat16, conv.groups, transposed, taps.tobytes()
    return _shared(plan, key, conv.weight, p.scale, make)


def pack_transposed(plan: Plan, weight: Parameter, depth: int) -> Array:
    """The first `depth` columns of all the rows of a weight's storage, as the rows of a B."""

    def make() -> Array:
        matrix, tap = weight.storage.reshape(1, -1, weight.storage.shape[-1]), np.zeros(1, np.intp)
        op = plan.kernels.PackWeights(matrix, depth, 1, tap, True, None, plan.zeros)
        plan.add_setup(op, "pack", packing=True)
        packed: Array = op.packed
        return packed

    return plan.shared("transposed", [weight], make)
