"""Turns the formulas and copies that lowering asked for into as few passes over memory as it can.

It works on a plan's steps, not on the graph, so that it also sees the backward pass and the sums
of gradients. Each tensor is written once, so any step may wait until its result is first read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cnn.plan.formulas import Formula, pointwise
from cnn.plan.gathering import gather
from cnn.plan.rearranging import NOWHERE, Part, View, Window, owner
from cnn.plan.schedule import Step
from cnn.plan.value import Value
from cnn_ext.engine import Op, Tensor

if TYPE_CHECKING:
    from cnn_ext.kernels import Kernels


class Copy(Op):
    """Stands in a plan's steps until it is known whether anything needs `result` in memory."""

    def __init__(self, how: View | Op, result: Value) -> None:
        self.how, self.result = how, result


@dataclass(eq=False)
class Pass:
    """A step that is ready, or else formulas that will run together where the last one stood."""

    section: int
    step: Step | None = None
    formulas: list[Formula] = field(default_factory=list)


class Fusion:
    """Goes through the steps from the last to the first, so a result's readers are all known."""

    def __init__(
        self, kernels: Kernels, dtype: np.dtype[Any], sections: Sequence[list[Step]]
    ) -> None:
        self.kernels, self.dtype, self.count = kernels, dtype, len(sections)
        self.pinned: set[Tensor] = set()  # no caller's array can stand in for these
        self._passes: list[Pass] = []
        self._readers: dict[Tensor, set[Pass]] = defaultdict(set)
        ops = (op for steps in sections for step in steps for op in step.ops)
        self._computed = {op.result.source for op in ops if isinstance(op, Formula)}
        for section, steps in reversed(list(enumerate(sections))):
            for step in reversed(steps):
                match step.ops:
                    case [Formula() as formula]:
                        self._add_formula(section, formula)
                    case [Copy() as copy]:
                        self._add_copy(section, copy)
                    case [_, *_]:
                        self._add_step(section, step)

    def sections(self) -> list[list[Step]]:
        sections: list[list[Step]] = [[] for _ in range(self.count)]
        for one in reversed(self._passes):
            results = (formula.result.source for formula in one.formulas)
            temporaries = {result for result in results if self._readers[result] == {one}}
            sections[one.section].append(
                one.step
                or Step([pointwise(self.kernels, self.dtype, one.formulas[::-1], temporaries)])
            )
        return sections

    def _start(self, section: int, step: Step | None = None) -> Pass:
        self._passes.append(Pass(section, step))
        return self._passes[-1]

    def _add_step(self, section: int, step: Step) -> None:
        new = self._start(section, step)
        for op in step.ops:
            for tensor in op.tensors:
                self._readers[owner(tensor)].add(new)
                if owner(tensor) is not tensor:
                    self.pinned |= {tensor, owner(tensor)}

    def _add_formula(self, section: int, formula: Formula) -> None:
        if not (readers := self._readers[formula.result.source]):
            return
        # It joins its only reader, however late that comes, or else the very next pass.
        choices = [*(readers if len(readers) == 1 else ()), self._passes[-1]]
        fitting = (one for one in choices if one.section == section and self._takes(one, formula))
        chosen = next(fitting, None) or self._start(section)
        chosen.formulas.append(formula)
        for operand in formula.operands:
            self._readers[operand.source].add(chosen)
            if formula.overreads(operand, self.kernels.lanes):
                self.pinned.add(operand.source)

    def _takes(self, one: Pass, formula: Formula) -> bool:
        if not 0 < len(one.formulas) < self.kernels.MAX_FORMULAS:
            return False
        result = formula.result
        readings = {o for f in one.formulas for o in f.operands if o.source is result.source}
        whole = result.is_all_of(formula.like, self.kernels.lanes)
        in_step = not readings or (readings == {result} and whole)
        return in_step and one.formulas[0].extent == formula.extent

    def _add_copy(self, section: int, copy: Copy) -> None:
        """A concatenation's parts that formulas compute are written straight into it."""
        if not self._readers[copy.result]:
            return
        if isinstance(copy.how, Op):
            copy.how.label = copy.label
            self._add_step(section, Step([copy.how]))
            return
        lanes, target, fill = self.kernels.lanes, copy.result, copy.how.fill
        wanted, parts, direct = np.ones(-(-target.pitch // lanes), bool), [], []
        apart = fill != 0 or len(copy.how.parts) == 1  # else they might add up
        for part in copy.how.parts:
            if (
                apart
                and part.source in self._computed
                and (formula := _written_in_place(part, target, lanes))
            ):
                first = formula.result.offset // lanes
                wanted[first : first + part.source.pitch // lanes] = False
                formula.label = copy.label
                direct.append(formula)
            else:
                parts.append(part)
        if wanted.any():
            view = View(tuple(parts), fill)
            then = None if direct else self._take_batch_norm(section, target)
            op = gather(self.kernels, self.dtype.itemsize, view, target, wanted, self.pinned, then)
            op.label = f"{copy.label} + {then.label}" if then else copy.label
            self._add_step(section, Step([op]))
        for formula in reversed(direct):
            self._add_formula(section, formula)

    def _take_batch_norm(self, section: int, x: Value) -> Kernels.NormForward | None:
        """The next step, if it is a batch norm that alone reads `x`. It will work in place."""
        one = self._passes[-1]
        if one.section != section or not one.step or self._readers[x] != {one}:
            return None
        op, *_ = one.step.ops
        if not isinstance(op, self.kernels.NormForward) or op.tensors[:-1] != (x,):
            return None  # a group norm has its table among them
        x.base, one.step = op.tensors[1], Step([])
        return op


def _written_in_place(part: Part, target: Tensor, lanes: int) -> Formula | None:
    """A copy of `part`, if that is a whole tensor which has some of the vectors to itself."""
    source, (channels, *pixels) = part
    if target.pitch % lanes:
        return None
    held = np.flatnonzero(channels > NOWHERE)
    first, stop = (int(held[0]), int(held[-1]) + 1) if len(held) else (0, 0)
    if (
        first % lanes
        or (stop % lanes and stop < target.channels)
        or stop - first != source.channels
    ):
        return None
    window = View((Part(source, (channels[first:stop], *pixels)),)).window(lanes)
    whole, place = Window.whole(source, lanes), Window.whole(target, lanes)._replace(offset=first)
    if window != whole or source.size // source.pitch != target.size // target.pitch:
        return None
    return Formula("scale_by", [whole], [1], place, source)
