"""A preset as a PyTorch program that never imports cnn: `python -m benchmarks.torch_recipe JSON`.

It reads MNIST, trains, validates and tests, and prints the test accuracy.
"""

import gzip
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

MNIST = Path(__file__).parent.parent / "mnist"


def read(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = (
        np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header).copy()
        for path, header in (
            (MNIST / f"{split}-images-idx3-ubyte.gz", 16),
            (MNIST / f"{split}-labels-idx1-ubyte.gz", 8),
        )
    )
    return torch.from_numpy(images).view(-1, 1, 28, 28), torch.from_numpy(labels).long()


def shifted(images: torch.Tensor, pixels: int) -> torch.Tensor:
    windows = nn.functional.pad(images, [pixels] * 4).unfold(2, 28, 1).unfold(3, 28, 1)
    rows, columns = torch.randint(2 * pixels + 1, (2, len(images)))
    return windows[torch.arange(len(images)), :, rows, columns]


def main(recipe: dict[str, Any]) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(getattr(nn, kind)(**options) for kind, options in recipe["layers"]))
    model.eval()(torch.zeros(1, 1, 28, 28))  # gives the lazy layers their sizes
    model.to(memory_format=torch.channels_last)
    kind, options = recipe["optimizer"]
    optimizer = getattr(torch.optim, kind)(model.parameters(), **options, fused=True)
    loss = nn.CrossEntropyLoss(**recipe["loss"])

    def accuracy(images: torch.Tensor, labels: torch.Tensor) -> float:
        with torch.inference_mode():
            outputs = torch.cat([model.eval()(part / 255) for part in images.split(256)])
        return float((outputs.argmax(1) == labels).float().mean())

    images, labels = read("train")
    kept = recipe["samples"]
    for rates in recipe["rates"]:
        model.train()
        pixels = shifted(images[:kept], recipe["shift"]) if recipe["shift"] else images
        for rows, lr in zip(torch.randperm(kept).split(recipe["batch_size"]), rates, strict=True):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            loss(model(pixels[rows] / 255), labels[rows]).backward()
            optimizer.step()
        if kept < len(images):
            print(f"validation {accuracy(images[kept:], labels[kept:]):.2%}", file=sys.stderr)
    print(accuracy(*read("t10k")))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
