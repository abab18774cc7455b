"""Groups operations into stages, and splits each stage into pieces by shape alone.

A stage ends in a barrier. Within one, a thread takes a slice of samples through every operation,
so what one operation writes is still in cache when the next reads it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cnn.core import runtime
from cnn_ext.engine import MAX_PIECES, Op

ENOUGH_GROUPS = 8  # a chain is worth more than a finer split than this
PIECE_CYCLES = 12_000  # less work than this does not repay waking a thread
LONE_SAMPLE_SPLIT = 4  # how much smaller a piece of one sample may be
SLICE_REALS = 24_000  # of the operation that touches most, so that it stays in the level-2 cache
SLICE_CYCLES = 300_000_000  # Ctrl-C is answered between two slices


class Step(NamedTuple):
    """One operation on samples, or independent operations on the whole batch."""

    ops: list[Op]
    can_wait: bool = False  # nothing reads its result before the section's last step


@dataclass
class Stage:
    ops: list[Op]
    groups: int
    slice_size: int
    parts: int = 1
    blocks: int = 1
    chained: bool = False

    @property
    def cost(self) -> float:
        return sum(op.cost for op in self.ops)

    @property
    def fixed(self) -> bool:
        return any(op.sums is not None for op in self.ops)


class Load(NamedTuple):
    """Of some operations together."""

    cost: float = 0
    grain: int = 1

    def plus(self, ops: list[Op]) -> "Load":
        grain = max(self.grain, *(op.grain for op in ops))
        return Load(self.cost + sum(op.cost for op in ops), grain)

    @property
    def wanted_pieces(self) -> int:
        return power_of_two(min(self.cost // PIECE_CYCLES, MAX_PIECES))

    def possible_groups(self, batch: int) -> int:
        return power_of_two(batch // self.grain)


def schedule(steps: list[Step], batch: int) -> list[Stage]:
    stages: list[Stage] = []
    chain: list[Op] = []
    waiting: list[Stage] = []
    load = Load()

    def end_chain() -> None:
        nonlocal load
        load = Load()
        if chain:
            stages.append(_chain_stage(chain.copy(), batch))
        stages.extend(waiting)
        chain.clear()
        waiting.clear()

    for ops, can_wait in steps:
        if not ops:
            continue
        if ops[0].whole:
            end_chain()
            stages.append(Stage(ops, 1, batch, parts=Load().plus(ops).wanted_pieces))
            continue
        alone = _shared_stage(ops[0], batch)
        if alone is None and (not chain or _chain_takes(load, ops[0], batch)):
            chain.append(ops[0])
            load = load.plus(ops)
        elif can_wait:
            waiting.append(alone or _chain_stage(ops, batch))
        else:
            end_chain()
            if alone:
                stages.append(alone)
            else:
                chain.append(ops[0])
                load = load.plus(ops)
    end_chain()
    return stages


def power_of_two(limit: float) -> int:
    return 1 << (max(int(limit), 1).bit_length() - 1)


def _chain_takes(chain: Load, op: Op, batch: int) -> bool:
    """Whether `op` can join without either side losing parallelism that it needs."""
    together = chain.plus([op]).possible_groups(batch)
    return all(
        together >= min(side.possible_groups(batch), side.wanted_pieces, ENOUGH_GROUPS)
        for side in (chain, Load().plus([op]))
    )


def _chain_stage(ops: list[Op], batch: int) -> Stage:
    load = Load().plus(ops)
    groups = min(load.possible_groups(batch), load.wanted_pieces)
    touched = max(sum(tensor.size for tensor in set(op.tensors)) for op in ops)
    slice_size = max(power_of_two(SLICE_REALS // touched), *(op.grain for op in ops))
    stage = Stage(ops, groups, min(slice_size, _longest_slice(ops, batch)), chained=True)
    if stage.fixed:
        stage.slice_size = min(stage.slice_size, -(-batch // groups))
    return stage


def _longest_slice(ops: list[Op], batch: int) -> int:
    share = SLICE_CYCLES / max(sum(op.cost for op in ops), SLICE_CYCLES)
    return max(int(batch * share), 1)


def _shared_stage(op: Op, batch: int) -> Stage | None:
    """A stage for `op` alone, if the batch has too few samples to share its work out."""
    load = Load().plus([op])
    if batch == 1 and op.sums is None:  # a thread keeps its rows, so little passes between cores
        load = load._replace(cost=LONE_SAMPLE_SPLIT * op.cost)
    wanted, groups = load.wanted_pieces, load.possible_groups(batch)
    if groups >= min(wanted, ENOUGH_GROUPS):
        return None
    parts = power_of_two(min(wanted // groups, op.max_parts))
    blocks = power_of_two(min(wanted // (groups * parts), op.max_blocks))
    if parts * blocks == 1:
        return None
    # Blocks change no bit of a result, and each repeats some copying: have no more than are needed.
    threads = runtime.max_threads
    needed = threads if threads == power_of_two(threads) else 4 * threads
    blocks = min(blocks, power_of_two(needed // (groups * parts)))
    return Stage([op], groups, _longest_slice([op], batch), parts, blocks)
