"""The preset finetune in PyTorch, without cnn: `python -m benchmarks.torch_finetune JSON`.

It reads train/ and test/, fits the head to features that are computed once, tunes, saves and
tests, and prints the test accuracy.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from benchmarks.torch_networks import library

SIZE = (224, 224)


def read(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    def decode(path: Path) -> Any:
        with Image.open(path) as image:
            image.draft("RGB", SIZE)
            return np.asarray(image.convert("RGB").resize(SIZE, Image.Resampling.BICUBIC))

    paths = sorted(folder.glob("*/*"))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = torch.from_numpy(np.stack(list(pool.map(decode, paths))))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return images.permute(0, 3, 1, 2), torch.from_numpy(labels)


def cropped(images: torch.Tensor, scale: float) -> torch.Tensor:
    """Resized as bytes with their channels last, which is PyTorch's fast path."""
    result = torch.empty_like(images)
    for image, out in zip(images.split(1), result.split(1), strict=True):
        height, width = (int(side * np.random.uniform(scale, 1)) for side in SIZE)
        top, left = np.random.randint(1 + np.subtract(SIZE, (height, width)))
        window = image[..., top : top + height, left : left + width]
        out.copy_(F.interpolate(window, SIZE, mode="bilinear"))
    return result


def train(model: Any, batch: Any, count: int, stage: dict[str, Any]) -> None:
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(learning, fused=True)
    loss = nn.CrossEntropyLoss(**stage["loss"])
    for rates in stage["rates"]:
        for rows, lr in zip(torch.randperm(count).split(stage["batch_size"]), rates, strict=True):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            loss(*batch(rows)).backward()
            optimizer.step()


def main(recipe: dict[str, Any]) -> None:
    torch.manual_seed(0)
    images, labels = read(Path(recipe["data"], "train"))
    classes = int(labels.max()) + 1
    model = library("timm").create_model(recipe["name"], pretrained=True, num_classes=classes)
    model.eval().to(memory_format=torch.channels_last)  # batch norm keeps its statistics
    mean, std = (255 * torch.tensor(model.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))

    def features(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=recipe["bfloat16"]):
            maps = model.forward_features((pixels - mean).div_(std))
            return model.forward_head(maps, pre_logits=True).float()

    def all_features(pixels: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return torch.cat([features(part) for part in pixels.split(8)])

    head, cached = model.get_classifier(), all_features(images)
    nn.init.zeros_(head.weight)
    train(head, lambda rows: (head(cached[rows]), labels[rows]), len(labels), recipe["head"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in recipe["frozen"])

    def batch(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = images.permute(0, 2, 3, 1)[rows].permute(0, 3, 1, 2)
        return head(features(cropped(pixels, recipe["crop"]))), labels[rows]

    train(model, batch, len(labels), recipe["whole"])
    torch.save(model.state_dict(), recipe["out"])
    images, labels = read(Path(recipe["data"], "test"))
    print(float((head(all_features(images)).argmax(1) == labels).float().mean()))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
