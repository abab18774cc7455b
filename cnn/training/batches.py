"""An epoch's batches, gathered and augmented many at a time so that a step costs two slices."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cnn.core.arrays import Array
from cnn.training.recipe import Recipe
from cnn.training.samples import Samples, block_rows

MAX_CHUNK_STEPS = 256


@dataclass(frozen=True)
class Chunk:
    """Consecutive batches: batch `i` is the rows from `edges[i]` to `edges[i + 1]`."""

    images: Array
    targets: Array
    edges: list[int]

    @property
    def steps(self) -> int:
        return len(self.edges) - 1


class Batches:
    """Each chunk depends on the seed and its place alone, so a run can resume at any of them."""

    def __init__(self, samples: Samples, recipe: Recipe, least: int) -> None:
        """`least` is the smallest batch that the model can train on."""
        count, size = len(samples), recipe.batch_size
        if min(count, size) < least:
            raise ValueError(
                f"a batch of {min(count, size)} leaves batch norm one value per channel: "
                f"use a batch size of at least {least}, and as many training samples"
            )
        self.samples = samples
        self.recipe = recipe
        # A last batch that is too small joins the one before it.
        self.edges = np.append(np.arange(0, count - least + 1, size), count)
        self.steps = len(self.edges) - 1
        fitting = block_rows(samples.images, samples.targets) // size
        self.chunk_steps = min(max(fitting, 1), MAX_CHUNK_STEPS)

    def chunks(self, epoch: int, start: int = 0) -> Iterator[Chunk]:
        """The chunks of `epoch`, from its step `start`."""
        seed, samples = self.recipe.seed, self.samples
        order = np.random.default_rng([seed, 1, epoch]).permutation(samples.rows)
        for step in range(start, self.steps, self.chunk_steps):
            edges = self.edges[step : step + self.chunk_steps + 1]
            rows = order[edges[0] : edges[-1]]
            images = samples.images[rows]
            rng = np.random.default_rng([seed, 2, epoch, step])
            for augmentation in self.recipe.augment:
                images = augmentation(images, rng)
            if len(images) != len(rows):
                raise ValueError("an augmentation must return as many images as it is given")
            yield Chunk(images, samples.targets[rows], (edges - edges[0]).tolist())
