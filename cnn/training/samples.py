"""Some rows of a source, as a network and a task take them, and the split into two."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array, as_batch
from cnn.data import Dataset, Split
from cnn.data.rule import InputRule
from cnn.models.network import Network
from cnn.training.sources import Arrays, Source, in_blocks

Inputs = Any  # a batch or, for a model with several inputs, a tuple of them


class Given(NamedTuple):
    """A user's data, in whichever form it came. A `Split` also knows the rest."""

    source: Source
    names: list[str] | None = None
    groups: Array | None = None
    rule: InputRule | None = None
    classes: Sequence[Any] | None = None
    task: str | None = None
    palette: list[str] | None = None

    @classmethod
    def of(
        cls, data: Any, labels: Any, model: Network, name: str, to_split: bool = False
    ) -> "Given":
        if isinstance(data, Split | Dataset):
            if labels is not None or isinstance(data, Dataset):
                raise TypeError(f"{name} must be arrays, or one split such as data.test by itself")
            about = (getattr(data, field) for field in cls._fields[1:])
            return cls(Arrays((data.images,), data.labels, name), *about)
        if labels is not None:
            return cls(Arrays(model._inputs(data), labels, name))
        from cnn.training.iterables import source_of

        return cls(source_of(data, model.input_shape, name, to_split))


@dataclass(frozen=True)
class Samples:
    """`see` makes of a lone input what the network sees, and `encode` is the task's encoder."""

    source: Source
    rows: Array
    see: Callable[[Array], Array]
    encode: Callable[[Array], Array]
    names: list[str] | None = None  # of each row of the source

    @classmethod
    def of(
        cls, given: Given, see: Callable[[Array], Array], encode: Callable[[Array], Array]
    ) -> "Samples":
        source = given.source
        if isinstance(source, Arrays) and source.labels is not None:  # encoded once, then
            source.labels = source.targets = encode(source.labels)
            encode = np.asarray
        return cls(source, np.arange(len(source)), see, encode, given.names)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, position: int) -> str | None:
        """The file that the sample came from."""
        return None if self.names is None else self.names[self.rows[position]]

    def all_labels(self) -> Array | None:
        """The encoded targets of the whole source, unless they are image-shaped."""
        return None if self.source.labels is None else self.encode(self.source.labels)

    def take(self, row_lists: Iterable[Array]) -> Iterator[tuple[Inputs, Array]]:
        """The inputs and encoded targets of each list of the source's rows."""
        for inputs, targets in self.source.take(row_lists):
            seen = self.see(inputs[0]) if len(inputs) == 1 else tuple(map(as_batch, inputs))
            yield seen, self.encode(targets)

    def read(self, positions: Any) -> tuple[Inputs, Array]:
        return next(self.take([self.rows[positions]]))

    def blocks(self, output_bytes: int = 0) -> Iterator[tuple[Inputs, Array]]:
        """Small enough to hold with outputs of `output_bytes` a sample."""
        return self.take(in_blocks(self.rows, max(self.source.sample_bytes, output_bytes)))

    def at(self, positions: Any) -> "Samples":
        return replace(self, rows=self.rows[positions])


def held_out(
    strata: Array, firsts: Array | None, share: float, seed: int, prints: Array | None = None
) -> Array:
    """Which samples to validate on: the `share` of each stratum, and never the whole of one.

    `firsts` gives each sample's first copy, whose side it takes. With fingerprints, the draw goes
    by those and not by places, so that nearly all samples keep their side when the set grows.
    """
    distinct = np.arange(len(strata))
    if firsts is not None:
        distinct = np.flatnonzero(firsts == distinct)
    groups = strata[distinct]
    counts = np.bincount(groups)
    quota = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    rng = np.random.default_rng([seed, 0])
    if prints is None:
        shuffled = rng.permutation(len(groups))
    else:
        salt, factor = rng.integers(2**64, size=2, dtype=np.uint64) | np.uint64(1)
        shuffled = np.argsort((prints[distinct] ^ salt) * factor)
    keys = groups[shuffled].astype(np.min_scalar_type(len(counts)))  # narrow keys sort fast
    order = distinct[shuffled[np.argsort(keys, kind="stable")]]
    held = np.zeros(len(strata), bool)
    held[order] = np.arange(len(groups)) < np.repeat(np.cumsum(counts) - counts + quota, counts)
    if not held.any():
        raise ValueError(
            "no class has a second sample to validate on, copies aside: add some, or set "
            "validation to 0"
        )
    return held if firsts is None else held[firsts]
