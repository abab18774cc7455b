"""Fits the prices in cnn/lower/conv/costs.py, and checks that each method earns its place.

usage: python -m benchmarks.costs [DRAWS [SEED]]

It times every pass of seeded random convolutions by every method that applies, on one thread.
"""

import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np

import cnn
from cnn.core import runtime
from cnn.core.arrays import FLOAT32
from cnn.lower.conv import convolution_of, costs
from cnn.lower.conv.methods import METHODS
from cnn.lower.conv.passes import Cpu, Direction, Pass
from cnn.lower.pool import Halving
from cnn.plan.builder import Plan
from cnn.training.profiling import fma_peak

NARROW = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
WIDE = (32, 40, 48, 64, 96, 128, 160, 256, 384, 512)
FLOPS = 4e6, 2e9  # of one pass over a batch
REPEATS = 4


@dataclass
class Trial:
    """One pass, with each method's work and its cycles for a sample."""

    name: str
    work: dict[str, costs.Work]
    cycles: dict[str, float]


def draw(rng: random.Random) -> tuple[cnn.Sequential, tuple[int, ...]]:
    """A convolution, perhaps with a 2×2 max-pool, and the shape of its batch."""
    family = rng.choice(("narrow", "pooled", "wide", "wide", "mixed", "grouped", "signal"))
    sizes = {"narrow": NARROW, "pooled": NARROW, "wide": WIDE, "grouped": WIDE}.get(
        family, NARROW + WIDE
    )
    while True:
        inputs, outputs, groups = rng.choice(sizes), rng.choice(sizes), 1
        if family == "grouped":
            outputs, groups = inputs, max(inputs // rng.choice((1, 1, 4, 8, 16)), 1)
        kernel = rng.choice((1, 3, 3, 3, 3, 4, 5, 5, 7))
        stride = 1 if family == "pooled" else rng.choice((1, 1, 1, 2))
        side, batch = round(6 * 12 ** rng.random()), rng.choice((1, 4, 16, 32, 64))
        flops = 2 * batch * (side / stride * kernel) ** 2 * inputs * outputs / groups
        if family == "signal" and FLOPS[0] < flops * stride / kernel < FLOPS[1]:
            conv = cnn.Conv2d(inputs, outputs, (kernel, 1), (stride, 1), (kernel // 2, 0))
            return cnn.Sequential(conv), (batch, inputs, side * side, 1)
        if family != "signal" and inputs % groups == 0 and FLOPS[0] < flops < FLOPS[1]:
            conv = cnn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
            pool = [cnn.MaxPool2d(2)] * (family == "pooled")
            return cnn.Sequential(conv, *pool), (batch, inputs, side, side)


def plan_pass(
    model: cnn.Sequential, shape: tuple[int, ...], direction: Direction, training: bool
) -> tuple[Plan, Pass]:
    plan = Plan(runtime.kernels_for(), FLOAT32, shape[0], training=True)
    _, node, *pool = model.graph(shape[1:]).nodes
    x = plan.value(shape[1:], padded=shape[1] >= 8 or direction == "dx")
    conv, y = convolution_of(plan, node, x), plan.value(model.output_shape(shape[1:]), True)
    conv.pool = Halving(plan, pool[0], y) if pool else None
    argmax = conv.pool.winners if conv.pool else None
    plan.add_python(lambda _: None, x, y, *filter(None, [argmax]))  # so that they are whole
    epilogue = plan.kernels.Epilogue(pooled=bool(pool), argmax=argmax) if direction == "y" else None
    source, target = (y, x) if direction == "dx" else (x, y)
    return plan, Pass(conv, direction, source, target, training, epilogue)


def seconds(plan: Plan, p: Pass, method: str) -> float:
    METHODS[method].emit(plan, p, "")
    setup, program = plan.compile(plan.setup, plan.take_steps())
    for tensor in program.ops[0].tensors:
        np.frombuffer(tensor.memory, FLOAT32, tensor.count * tensor.size).fill(1)
    times = []
    for _ in range(REPEATS):
        for one in (setup, program):
            one.start_timing()
            one.run(plan.batch)
        times.append(sum(setup.stop_timing()) * p.training + sum(program.stop_timing()))
    return min(times)


def trials(draws: int, rng: random.Random) -> Iterator[Trial]:
    rate = fma_peak() * 1e9 / (2 * runtime.kernels_for().lanes)
    for _ in range(draws):
        model, shape = draw(rng)
        training = shape[0] > 1
        for direction in get_args(Direction)[: 3 if training else 1]:
            plan, p = plan_pass(model, shape, direction, training)
            cpu, layers = Cpu.of(plan), " ".join(map(repr, model))
            trial = Trial(f"{direction} of {layers} on {shape}, {runtime.kernel_set}", {}, {})
            for name, method in METHODS.items():
                runs = not method.bfloat16 or cpu.bfloat16 in ("faster", "native")
                if runs and method.applies(p, cpu):
                    trial.work[name] = method.work(p, cpu)
            least = min(map(costs.cycles, trial.work.values()))
            trial.work = {k: w for k, w in trial.work.items() if costs.cycles(w) < 4 * least}
            for name in trial.work:
                taken = seconds(*plan_pass(model, shape, direction, training), name)
                trial.cycles[name] = taken * rate / shape[0]
            yield trial


def fit(measured: list[Trial]) -> costs.Work:
    """Least squares of the relative errors. Multiplicative updates keep the prices positive."""
    shares = np.array(
        [
            [work.get(kind, 0) / trial.cycles[name] for kind in costs.CYCLES]
            for trial in measured
            for name, work in trial.work.items()
        ]
    )
    prices, seen = np.array(list(costs.CYCLES.values()), float), shares.any(axis=0)
    for _ in range(1000):
        prices[seen] *= shares.sum(axis=0)[seen] / (shares.T @ (shares @ prices))[seen]
    return {kind: float(f"{price:.3g}") for kind, price in zip(costs.CYCLES, prices, strict=True)}


def report_choices(measured: list[Trial], title: str) -> None:
    losses = []
    for trial in measured:
        chosen = min(trial.work, key=lambda name: costs.cycles(trial.work[name]))
        losses.append((trial.cycles[chosen] / min(trial.cycles.values()), chosen, trial.name))
    mean = math.exp(np.mean([math.log(loss) for loss, *_ in losses]))
    print(f"With {title}, the chosen method takes {mean:.3f}× the best one's time. The worst:")
    for loss, chosen, name in sorted(losses, reverse=True)[:4]:
        print(f"  {loss:.2f}× by {chosen}: {name}")


def report_wins(measured: list[Trial]) -> None:
    print("Each method's wins by 10%, and the largest. float32 is not held against bfloat16:")
    for name, method in METHODS.items():
        leads = []
        for trial in measured:
            fair = {k: n for k, n in trial.cycles.items() if METHODS[k].bfloat16 <= method.bfloat16}
            if (own := fair.pop(name, None)) and fair:
                leads.append((min(fair.values()) / own, trial.name))
        lead, case = max(leads, default=(0, "never ran beside another"))
        print(f"  {name}: {sum(lead >= 1.1 for lead, _ in leads)}; {lead:.2f}× at {case}")


def main(draws: int = 150, seed: int = 0) -> None:
    cnn.set_num_threads(1)
    rng = random.Random(seed)
    measured: list[Trial] = []
    for name in runtime.supported_kernel_sets()[-2:]:
        runtime.use_kernel_set(name)
        measured += trials(draws, rng)
    report_wins(measured)
    report_choices(measured, "today's prices")
    costs.CYCLES.update(fit(measured))
    report_choices(measured, "the fitted prices")
    print("CYCLES: Work =", costs.CYCLES)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
