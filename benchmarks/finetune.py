"""The suite finetune: `cnn train --data photos/` against the same recipe in PyTorch."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import cnn
from benchmarks.photos import photograph
from benchmarks.race import rates, run_python
from benchmarks.report import Table
from benchmarks.timing import KEEP_MEMORY
from cnn.app import finetuning
from cnn.app.job import Job
from cnn.models import specs
from cnn.models.pretrained import NAMES

COUNTS, FRAME = {"train": 600, "test": 200}, (341, 256)


def write_photos(root: Path) -> None:
    """Digits on paper. What the photos show makes no difference to the time."""
    digits, rng = cnn.load_dataset("mnist").train, np.random.default_rng(0)
    splits = [split for split, count in COUNTS.items() for _ in range(count)]
    for number, split in enumerate(splits):
        path = root / split / str(digits.labels[number]) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photograph(digits.images[number, 0], rng, FRAME))


def torch_recipe(job: Job) -> dict[str, Any]:
    """`job` in PyTorch's terms, so that the two cannot drift apart."""
    config, count = job.config, len(job.problem.training)
    whole, head = config.make_recipe(), finetuning.head_recipe(config, count)
    (crop,) = whole.augment
    if config.init not in NAMES or job.problem.validation or not isinstance(crop, cnn.Crop):
        raise SystemExit("finetune needs a few hundred photos, in train/CLASS/ and test/CLASS/")
    head_rate = finetuning.head_rate(job.model, job.problem)
    stages = {"head": (head, head_rate), "whole": (whole, config.make_optimizer().lr)}
    loss = specs.split(config.loss)[1]
    return {
        "data": config.data,
        "name": NAMES[config.init].removeprefix("timm/"),
        "frozen": [key for key in job.model.state_dict() if job.model.get_parameter(key).frozen],
        "crop": crop.scale,
    } | {
        name: {"loss": loss, "batch_size": recipe.batch_size, "rates": rates(recipe, lr, count)}
        for name, (recipe, lr) in stages.items()
    }


def finetune(options: Namespace) -> Iterator[Table]:
    title = "Fine-tuning on photos: whole processes, from start to exit"
    with tempfile.TemporaryDirectory() as folder:
        root, data = Path(folder), options.data or f"{folder}/photos"
        if not options.data:
            write_photos(Path(data))
        recipe = torch_recipe(Job.prepare(None, None, {"data": data}))  # also fetches the weights
        run_python("-c", "import torch")  # both sides start from a warm disk
        ours, _ = run_python("-m", "cnn.train", "--data", data, "--out", str(root / "run"))
        metrics = json.loads((root / "run" / "metrics.json").read_text())
        row = {"process": f"cnn train, {metrics['precision']}", "seconds": ours}
        yield Table("finetune", title, [row | {"accuracy": metrics["test_accuracy"]}])
        for precision in dict.fromkeys(["float32", metrics["precision"]]):
            own = {"bfloat16": precision == "bfloat16", "out": str(root / "weights.pt")}
            (path := root / "recipe.json").write_text(json.dumps(recipe | own))
            seconds, output = run_python(
                "-m", "benchmarks.torch_finetune", str(path), HF_HUB_OFFLINE="1", **KEEP_MEMORY
            )
            row = {"process": f"PyTorch, {precision}", "seconds": seconds}
            row |= {"accuracy": float(output), "ratio": seconds / ours}
            yield Table("finetune", title, [row])
