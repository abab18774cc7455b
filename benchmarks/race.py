"""The suites that time whole runs on MNIST: race and accuracy."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

import cnn
from benchmarks.contenders import with_cnn
from benchmarks.networks import NETWORKS
from benchmarks.report import Table
from benchmarks.speed import BATCH, progress
from benchmarks.timing import KEEP_MEMORY, alternate
from cnn.app import config
from cnn.models import specs
from cnn.training.recipe import Recipe

MNIST_TRAINING_IMAGES = 60_000
TORCH_RUNS = 2  # each takes as long as the rest of the suite


def run_python(*arguments: str, **environment: str) -> tuple[float, str]:
    """A Python process's seconds from start to exit, and its output."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        raise SystemExit(f"python {' '.join(arguments)} failed:\n{done.stderr.strip()}")
    return time.perf_counter() - start, done.stdout


def run_preset(preset: str, *arguments: str) -> tuple[float, float]:
    """A whole `cnn.train` process's seconds and test accuracy."""
    with tempfile.TemporaryDirectory() as out:
        seconds, _ = run_python("-m", "cnn.train", "--preset", preset, "--out", out, *arguments)
        return seconds, json.loads(Path(out, "metrics.json").read_text())["test_accuracy"]


def rates(recipe: Recipe, lr: float, samples: int) -> Any:
    """The learning rate of each step, in a list for each epoch."""
    steps = math.ceil(samples / recipe.batch_size)
    times = (np.arange(recipe.epochs * steps) + 0.5) / steps
    return recipe.schedule(lr, times, recipe.epochs).reshape(recipe.epochs, steps).tolist()


def torch_recipe(preset: config.Config) -> dict[str, Any]:
    """`preset` in PyTorch's terms, so that the two cannot drift apart."""
    layers = []
    for kind, options in map(specs.split, preset.model or []):
        lazy = "Lazy" if str(kind).startswith(("Conv", "Linear", "BatchNorm")) else ""
        dropped = ("init", *specs.INPUT_SIZES)
        kept = {k: 10 if v == "classes" else v for k, v in options.items() if k not in dropped}
        layers.append((f"{lazy}{kind}", kept))
    recipe = preset.make_recipe()
    shifts = [part.pixels for part in recipe.augment if isinstance(part, cnn.Shift)]
    if recipe.average or len(recipe.augment) > len(shifts[:1]):
        raise NotImplementedError("the PyTorch recipe has one shift at most, and no averaging")
    samples = round(MNIST_TRAINING_IMAGES * (1 - preset.validation))
    return {
        "layers": layers,
        "optimizer": specs.split(preset.optimizer),
        "loss": specs.split(preset.loss or "CrossEntropyLoss")[1],
        "shift": sum(shifts),
        "samples": samples,
        "batch_size": recipe.batch_size,
        "rates": rates(recipe, preset.make_optimizer().lr, samples),
    }


def _quick(options: Namespace) -> Table:
    _, accuracy = run_preset("quick")  # untimed, like the next: both sides start from a warm disk
    run_python("-c", "import torch")
    turns = {
        "cnn": lambda: run_preset("quick")[0],
        "import": lambda: run_python("-c", "import torch")[0],
    }
    times = alternate(turns, options.rounds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recipe.json")
        path.write_text(json.dumps(torch_recipe(config.preset("quick"))))
        seconds, output = min(
            run_python("-m", "benchmarks.torch_recipe", str(path), **KEEP_MEMORY)
            for _ in range(min(TORCH_RUNS, options.rounds))
        )
    rows = [
        {"process": "cnn.train --preset quick", "seconds": times["cnn"], "accuracy": accuracy},
        {"process": "import torch", "seconds": times["import"]}
        | {"ratio": times["import"] / times["cnn"]},
        {"process": "the same recipe in PyTorch", "seconds": seconds, "accuracy": float(output)}
        | {"ratio": seconds / times["cnn"]},
    ]
    return Table("race", "Whole processes, from start to exit", rows)


def _fit(options: Namespace) -> Table:
    data, trainer = cnn.load_dataset("mnist").train, with_cnn.trainer(NETWORKS["classic"])
    x, labels = (data.images[:BATCH] / 255).astype(np.float32), data.labels[:BATCH]

    def steps() -> None:
        for _ in range(len(data.images) // BATCH):
            trainer.step(x, labels)

    def fit() -> None:
        augment = [cnn.Shift(2)]
        trainer.fit(data.images, data.labels, batch_size=BATCH, augment=augment, progress=False)

    turns = {"step": lambda: timeit(steps, number=1), "fit": lambda: timeit(fit, number=1)}
    times = alternate(turns, options.rounds)
    row = {"network": "classic", "ratio": times["step"] / times["fit"], **times}
    return Table("fit", "An epoch of `fit`, shuffled and shifted, against bare steps (s)", [row])


def race(options: Namespace) -> Iterator[Table]:
    yield _quick(options)
    yield _fit(options)


def accuracy(options: Namespace) -> Iterator[Table]:
    data = ["--data", options.data] if options.data else []
    for preset in options.presets:
        seeds = [str(seed) for seed in range(options.seeds)]
        runs = [run_preset(preset, "--seed", seed, *data) for seed in progress(seeds)]
        seconds, scores = zip(*runs, strict=True)
        row = {
            "preset": preset,
            "accuracy": statistics.fmean(scores),
            "by seed": " ".join(f"{score:.2%}" for score in scores),
            "seconds": statistics.median(seconds),
        }
        title = "Mean test accuracy over the seeds, and a whole process's median time"
        yield Table(f"accuracy-{preset}", title, [row])
