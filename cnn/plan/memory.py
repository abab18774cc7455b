"""Gives each tensor its place. Tensors that are never alive together share memory."""

from dataclasses import dataclass

import numpy as np

from cnn.core.arrays import CACHE_LINE, Array, allocate
from cnn.plan.rearranging import owner
from cnn.plan.schedule import Stage
from cnn.plan.slots import Slots
from cnn_ext.engine import PythonOp, Tensor

STAGGER = 1024  # a store a line or two ahead of the next load, modulo 4096 bytes, stalls it


@dataclass
class Need:
    tensor: Tensor
    count: int
    local: bool
    birth: int
    death: int
    size: int = 0
    offset: int = 0


def bind_tensors(sections: list[list[Stage]], itemsize: int, threads: int) -> int:
    """Allocates and binds everything that the stages touch. Returns the bytes taken."""
    needs = _find_needs(sections)
    for need in needs:
        # One unit more lets kernels read past the end, and staggers tensors in the cache.
        size = need.count * need.tensor.size * itemsize
        need.size = (-(-size // _unit(size)) + 1) * _unit(size)
    shared, local = ([need for need in needs if need.local is kind] for kind in (False, True))
    taken = place(shared, 1) + place(local, threads)
    for tensor in {t for stages in sections for s in stages for op in s.ops for t in op.tensors}:
        if (base := owner(tensor)) is not tensor:
            tensor.alias(base)
    return taken


def can_borrow(tensor: Tensor, sections: list[list[Stage]]) -> bool:
    """Whether the caller's array could stand in. It has no room to spare, and lasts one call."""
    users = [
        (section, op)
        for section, stages in enumerate(sections)
        for stage in stages
        for op in stage.ops
        if tensor in op.tensors
    ]
    return tensor.channels == tensor.pitch and all(
        section == users[0][0] and op.overread is not tensor and not isinstance(op, PythonOp)
        for section, op in users
    )


def _find_needs(sections: list[list[Stage]]) -> list[Need]:
    """A tensor used within one chain is local: each thread keeps only its current slice."""
    needs: dict[Tensor, Need] = {}
    uses: dict[Tensor, list[tuple[int, int, int]]] = {}
    stages = [(section, stage) for section, stages in enumerate(sections) for stage in stages]
    moment = 0
    for index, (section, stage) in enumerate(stages):
        for op in stage.ops:
            moment += 1
            if op.scratch is not None:
                needs[op.scratch] = Need(op.scratch, op.scratch.count, True, moment, moment)
            if op.sums is not None and op.sums.memory is None:
                needs[op.sums] = Need(op.sums, stage.groups * stage.parts, False, index, index)
            for tensor in op.tensors:
                uses.setdefault(owner(tensor), []).append((section, index, moment))
    for tensor, used in uses.items():
        (first_section, first, born), (last_section, last, died) = used[0], used[-1]
        if tensor in needs:
            needs[tensor].death = last
        elif first == last and stages[first][1].chained:
            needs[tensor] = Need(tensor, stages[first][1].slice_size, True, born, died)
        else:
            # `backward` may run twice, so what `forward` left for it must outlive it.
            death = last if first_section == last_section else len(stages)
            needs[tensor] = Need(tensor, tensor.count, False, first, death)
    return list(needs.values())


def place(needs: list[Need], copies: int) -> int:
    """Largest first, each in the middle of the first slot that is free for its whole life.

    Two threads take a half of every tensor each, so each half of a slot stays in one core's cache.
    """
    slots, edges = Slots(max((need.death for need in needs), default=0)), [0]
    for need in sorted(needs, key=lambda need: -need.size):
        slot, unit = slots.take(need.birth, need.death), _unit(need.size)
        if slot + 1 == len(edges):
            edges.append(edges[-1] + need.size)
        spare = edges[slot + 1] - edges[slot] - need.size
        need.offset = edges[slot] + spare // (2 * unit) * unit
    size = edges[-1]
    arena = new_arena(size * copies)
    for need in needs:
        need.tensor.bind(arena[need.offset :], need.count, size if need.local else 0)
    return size * copies


def _unit(size: int) -> int:
    return STAGGER if size >= 64 * STAGGER else CACHE_LINE


def new_arena(size: int) -> Array:
    return allocate((size,), np.uint8, zeroed=False)
