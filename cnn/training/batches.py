"""An epoch's batches, gathered and augmented many at a time so that a step costs two slices."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.data import rows as blockwise
from cnn.data.augment import augment, augment_alike
from cnn.training.recipe import Recipe
from cnn.training.samples import Inputs, Samples

MAX_CHUNK_STEPS = 256


class Chunk(NamedTuple):
    """Consecutive batches: batch `i` is the rows from `edges[i]` to `edges[i + 1]`."""

    inputs: Inputs
    targets: Array
    edges: list[int]

    @property
    def steps(self) -> int:
        return len(self.edges) - 1

    def batches(self) -> Iterator[tuple[Inputs, Array]]:
        inputs, targets = self.inputs, self.targets
        for start, stop in itertools.pairwise(self.edges):
            if isinstance(inputs, tuple):
                yield tuple(x[start:stop] for x in inputs), targets[start:stop]
            else:
                yield inputs[start:stop], targets[start:stop]


class Batches:
    """Each chunk depends on the seed and its place alone, so a run can resume at any of them."""

    def __init__(
        self, samples: Samples, recipe: Recipe, least: int, strata: Array | None = None
    ) -> None:
        """`least` is the smallest batch that the model can train on.

        With `strata`, each sample's class, every class is drawn equally often.
        """
        count, size = len(samples), samples.source.batch_size or recipe.batch_size
        if min(count, size) < least:
            raise ValueError(
                f"a batch of {min(count, size)} leaves batch norm one value per channel: "
                f"use a batch size of at least {least}, and as many training samples"
            )
        if strata is not None and not samples.source.shuffled_by_us:
            raise ValueError("an iterable cannot be balanced: pass its data set, or weigh the loss")
        self.samples, self.recipe, self.strata = samples, recipe, strata
        # A last batch that is too small joins the one before it.
        self.edges = np.append(np.arange(0, count - least + 1, size), count)
        self.steps = len(self.edges) - 1
        fitting = blockwise.BLOCK_BYTES // samples.source.sample_bytes // size
        self.chunk_steps = min(max(fitting, 1), MAX_CHUNK_STEPS)

    def chunks(self, epoch: int, start: int = 0) -> Iterator[Chunk]:
        """The chunks of `epoch`, from its step `start`."""
        order, steps = self._order(epoch), range(start, self.steps, self.chunk_steps)
        spans = [self.edges[step : step + self.chunk_steps + 1] for step in steps]
        blocks = self.samples.take(order[edges[0] : edges[-1]] for edges in spans)
        for step, edges, (inputs, targets) in zip(steps, spans, blocks, strict=True):
            if self.recipe.augment:
                rng = np.random.default_rng([self.recipe.seed, 2, epoch, step])
                inputs, targets = self._augmented(inputs, targets, rng)
            yield Chunk(inputs, targets, (edges - edges[0]).tolist())

    def _order(self, epoch: int) -> Array:
        rows, strata = self.samples.rows, self.strata
        rng = np.random.default_rng([self.recipe.seed, 1, epoch])
        if strata is None:
            return rng.permutation(rows) if self.samples.source.shuffled_by_us else rows
        # The classes take turns, and each goes through all its samples before it repeats one.
        order = rng.permutation(np.flatnonzero(strata >= 0))
        order = order[np.argsort(strata[order], kind="stable")]
        counts = np.bincount(strata[order])
        present = rng.permutation(np.flatnonzero(counts))
        turn, place = np.divmod(rng.permutation(len(rows)), len(present))
        starts, drawn = np.cumsum(counts) - counts, present[place]
        return np.asarray(rows[order[starts[drawn] + turn % counts[drawn]]])

    def _augmented(
        self, inputs: Inputs, targets: Array, rng: "np.random.Generator"
    ) -> tuple[Inputs, Array]:
        if isinstance(inputs, tuple):
            *changed, targets = augment_alike(self.recipe.augment, inputs, targets, rng)
        else:
            *changed, targets = augment(self.recipe.augment, inputs, targets, rng)
        if any(len(x) != len(targets) for x in changed):
            raise ValueError("an augmentation must return as many images as it is given")
        return tuple(changed) if isinstance(inputs, tuple) else changed[0], targets
