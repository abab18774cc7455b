"""The table of methods, and the choice of one for each pass. docs/kernels.md explains them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from cnn.lower.conv import costs, emit
from cnn.lower.conv.passes import Cpu, Pass
from cnn.plan.builder import Plan

ARGMAX_REACH = 2**20  # keeps the offset of a maximum within 32 bits
SAMPLES_BAND = 2**17  # values in the thinnest band, which must fit the level-2 cache


class Method(NamedTuple):
    applies: Callable[[Pass, Cpu], bool]
    work: Callable[[Pass, Cpu], costs.Work]
    emit: Callable[[Plan, Pass, str], None]
    bfloat16: bool = False


def _tile_applies(p: Pass, cpu: Cpu) -> bool:
    return p.sides[1].pitch % cpu.lanes == 0


def _pairs_apply(p: Pass, cpu: Cpu) -> bool:
    """No pair may straddle two groups."""
    groups = p.conv.groups
    return _tile_applies(p, cpu) and (groups == 1 or p.sides[0].channels // groups % 2 == 0)


def _winograd_applies(p: Pass, cpu: Cpu, patch: int, pairs: bool) -> bool:
    """Windows must overlap, and only one of stride and dilation may space them out."""
    conv, source, only = p.conv, p.sides[0], p.conv.only_axis
    whole = source.pitch % cpu.lanes == 0 and not (pairs and source.channels % 2)
    axes = conv.axes if only is None or patch < 6 or conv.pool else [conv.axes[only]]
    overlapping = all(a.kernel > a.stride and 1 in (a.stride, a.dilation) for a in axes)
    dilated = any(axis.dilation > 1 for axis in conv.axes)
    return whole and overlapping and conv.groups == 1 and not (conv.pool and dilated)


def _strips_apply(p: Pass, cpu: Cpu) -> bool:
    """A row of odd width needs two strips, which overlap."""
    target = p.sides[1]
    covered = target.width > 10 if target.width % 2 else target.width >= 6
    narrow = target.pitch == cpu.lanes and p.conv.axes[1].kernel in (3, 5)
    return p.conv.is_plain and narrow and covered


def _samples_apply(p: Pass, cpu: Cpu) -> bool:
    (source, target), (down, across) = p.sides, p.conv.axes
    band = (down.kernel + 1) * (target.width + across.kernel) * source.channels * cpu.lanes
    return p.conv.is_plain and target.pitch <= cpu.panel and band <= SAMPLES_BAND


def _sample_winograd_applies(p: Pass, cpu: Cpu) -> bool:
    source, target = p.sides
    cached = source.channels * cpu.lanes <= 256  # its patches then take 48 KB
    fits = all(axis.kernel == 3 for axis in p.conv.axes) and target.width > 3 and cached
    return p.direction != "dweight" and fits and _samples_apply(p, cpu)


def _depthwise_applies(p: Pass, cpu: Cpu) -> bool:
    conv = p.conv
    alike = conv.x.channels == conv.y.channels and conv.x.pitch == conv.y.pitch >= cpu.lanes
    return conv.groups > 1 and alike and cpu.lanes % (conv.x.channels // conv.groups) == 0


def _scatter_applies(p: Pass, cpu: Cpu) -> bool:
    conv = p.conv
    narrow = conv.y.channels < cpu.lanes and all(axis.stride == 1 for axis in conv.axes)
    mirrors = p.direction == "y" and narrow and not conv.pool
    return (p.direction == "dx" or mirrors) and conv.groups == 1 and _tile_applies(p, cpu)


def _patches_apply(p: Pass, cpu: Cpu) -> bool:
    axes, x = p.conv.axes, p.conv.x
    pixels = math.prod(max(a.inputs, a.outputs * a.stride + a.kernel) for a in axes)
    near = x.count * pixels * x.pitch < 2**31  # for the offset of a patch
    dense = p.conv.groups == 1 and all(axis.dilation == 1 for axis in axes)
    return p.direction == "dweight" and dense and near


def _argmax_applies(p: Pass, cpu: Cpu) -> bool:
    x, y, rows = p.conv.x, p.conv.y, p.conv.axes[0].kernel
    longest = max((x.width + y.width) * x.pitch * rows, y.channels * costs.argmax_vectors(p, cpu))
    return p.direction != "y" and bool(p.conv.pool) and p.conv.is_plain and longest <= ARGMAX_REACH


def _grey_argmax_applies(p: Pass, cpu: Cpu) -> bool:
    down, across = (axis.kernel for axis in p.conv.axes)
    fits = down == across and across in (3, 5) and across < cpu.lanes // 2
    return p.direction == "dweight" and p.conv.x.pitch == 1 and fits and _argmax_applies(p, cpu)


def _winograd(patch: int, bfloat16: bool = False) -> Method:
    return Method(
        partial(_winograd_applies, patch=patch, pairs=bfloat16),
        partial(costs.winograd, patch=patch, bfloat16=bfloat16),
        partial(emit.winograd, patch=patch, bfloat16=bfloat16),
        bfloat16,
    )


METHODS = {
    "direct": Method(_tile_applies, costs.direct, emit.direct),
    "direct, bfloat16": Method(
        _pairs_apply,
        partial(costs.direct, bfloat16=True),
        partial(emit.direct, bfloat16=True),
        True,
    ),
    "Winograd 6×6": _winograd(6),
    "Winograd 4×4": _winograd(4),
    "Winograd 4×4, bfloat16": _winograd(4, bfloat16=True),
    "strips": Method(_strips_apply, costs.strips, emit.strips),
    "samples": Method(_samples_apply, costs.samples, emit.samples),
    "samples, Winograd": Method(
        _sample_winograd_applies,
        partial(costs.samples, winograd=True),
        partial(emit.samples, winograd=True),
    ),
    "depthwise": Method(_depthwise_applies, costs.depthwise, emit.depthwise),
    "scatter": Method(_scatter_applies, costs.scatter, emit.scatter),
    "patches": Method(_patches_apply, costs.patches, emit.patches),
    "argmax": Method(_argmax_applies, costs.argmax, emit.argmax),
    "argmax, grey": Method(_grey_argmax_applies, costs.grey_argmax, emit.grey_argmax),
}

_forced: ContextVar[str | None] = ContextVar("forced", default=None)


@contextlib.contextmanager
def forcing(name: str) -> Iterator[None]:
    """Plans made meanwhile use this method wherever it applies, and else the direct one."""
    token = _forced.set({key: key for key in METHODS}[name])
    try:
        yield
    finally:
        _forced.reset(token)


def choose(p: Pass, cpu: Cpu, bfloat16: bool) -> str:
    names = [name for name, method in METHODS.items() if method.applies(p, cpu)]
    if forced := _forced.get():
        runs = forced in names and not (METHODS[forced].bfloat16 and cpu.bfloat16 == "missing")
        return forced if runs else names[0]
    allowed = (name for name in names if bfloat16 or not METHODS[name].bfloat16)
    return min(allowed, key=lambda name: costs.cycles(METHODS[name].work(p, cpu)))


def add_pass(plan: Plan, p: Pass, what: str, *, may_round: bool = True) -> None:
    name = choose(p, Cpu.of(plan), plan.bfloat16 and may_round)
    METHODS[name].emit(plan, p, f"{what} ({name})".strip())
