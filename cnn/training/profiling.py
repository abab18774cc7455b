"""Where the time of a training step or of inference goes."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cnn.core import runtime
from cnn.core.arrays import FLOAT32, as_batches, as_port
from cnn.nn.base import Layer
from cnn.nn.losses import CrossEntropyLoss, Loss
from cnn.nn.optim import SGD, Optimizer
from cnn.plan.builder import Plan
from cnn.run.sessions import Inference
from cnn.training.step import Stepper
from cnn_ext.engine import MAX_PIECES, Program


class Row(NamedTuple):
    operation: str
    seconds: float
    flops: float  # as direct convolution would need, so Winograd can pass the FMA peak


@dataclass(frozen=True)
class Profile:
    """One call's operations, in the order that they first run."""

    rows: list[Row]

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def __str__(self) -> str:
        rows = [*self.rows, Row("total", self.seconds, sum(row.flops for row in self.rows))]
        width = max(len(row.operation) for row in rows)
        lines = [f"{'operation':<{width}} {'µs':>10} {'GFLOP/s':>8} {'share':>6}"]
        for name, seconds, flops in rows:
            rate = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
            share = seconds / self.seconds
            lines.append(f"{name:<{width}} {seconds * 1e6:>10.1f} {rate:>8} {share:>6.1%}")
        return "\n".join(lines)


def profile(
    model: Layer,
    x: Any,
    y: Any = None,
    *,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    seconds: float = 0.5,
) -> Profile:
    """Times a training step on (x, y) or, without `y`, inference. It works on copies."""
    batches = as_batches(model._inputs(x))
    if not (count := len(batches[0])):
        raise ValueError("profile needs at least one sample, but x is empty")
    model, optimizer = copy.deepcopy((model, optimizer or SGD(momentum=0.9)))
    if y is not None:
        stepper = Stepper(model, optimizer, loss or CrossEntropyLoss())
        program = stepper.session(batches, y).program
        return _measure(program, lambda: stepper(x, y), seconds)
    session = Inference(model.graph(*(batch.shape[1:] for batch in batches)), count)
    session.refresh()
    outputs = [np.empty((count, *shape), FLOAT32) for shape in session.output_shapes]
    ports = [as_port(array, FLOAT32) for array in (*batches, *outputs)]
    return _measure(session.program, lambda: session.program.run(count, *ports), seconds)


def _measure(program: Program, call: Callable[[], object], seconds: float) -> Profile:
    call()
    program.start_timing()
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not calls:
        call()
        calls += 1
    totals: dict[str, Row] = {}
    for op, spent in zip(program.ops, program.stop_timing(), strict=True):
        _, before, flops = totals.get(op.label, Row("", 0, 0))
        totals[op.label] = Row(op.label, before + spent / calls, flops + op.flops)
    rest = max(elapsed / calls - sum(row.seconds for row in totals.values()), 0)
    return Profile([*totals.values(), Row("Python, and waiting for other threads", rest, 0)])


def fma_peak() -> float:
    """The most GFLOP/s that the current threads and kernel set can do."""
    plan = Plan(runtime.kernels_for(), FLOAT32, 1, training=False)
    op = plan.kernels.FmaPeak(2_000_000, min(runtime.get_num_threads(), MAX_PIECES))
    flops = float(op.flops)
    plan.add(op)
    (program,) = plan.compile(plan.take_steps())
    times = []
    for _ in range(20):
        started = time.perf_counter()
        program.run(1)
        times.append(time.perf_counter() - started)
    return flops / min(times) / 1e9
