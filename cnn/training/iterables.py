"""Sources that are not arrays: PyTorch-style data sets, DataLoaders and other iterables."""

import itertools
import os
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.data import rows as blockwise
from cnn.tasks import Survey
from cnn.training.sources import Block, Source, in_blocks

MAX_REPLAYED_BYTES = 2 << 30
_SPECIMEN_BYTES = 16 << 20
_READ_AGAIN = 64  # items, to see whether they change at random
_KEYS = ("image", "img", "x"), ("label", "labels", "target", "mask", "y")


class _Scan(NamedTuple):
    specimens: tuple[Array, ...]
    labels: Array | None
    hashes: Array
    survey: Survey


class Scanned(Source):
    """A source that may be slow to read, so that one pass gathers all that is decided from it."""

    _scanned: _Scan | None = None

    def __init__(self, first: Block) -> None:
        self.sample_bytes = sum(array[:1].nbytes for array in first.arrays())

    @abstractmethod
    def _one_pass(self) -> Iterator[Block]: ...

    @property
    def _scan(self) -> _Scan:
        self._scanned = self._scanned or self._read_all()
        return self._scanned

    def _read_all(self) -> _Scan:
        survey, labels, hashes = Survey(), [], []
        kept: list[Block] = []  # every `stride`th block
        extremes: list[Block] = []
        stride = 1
        for index, block in enumerate(self._one_pass()):
            survey.add(block.targets)
            hashes.append(block.hashes())
            labels += [block.targets] * (block.targets.ndim <= 2)
            kept += [block] * (index % stride == 0)
            if len(kept) > 1 and sum(b.inputs[0].nbytes for b in kept) > _SPECIMEN_BYTES:
                kept, stride = kept[::2], 2 * stride
            both = Block.join([*extremes, block])
            values = both.inputs[0].reshape(len(both.targets), -1)
            extremes = [both.part([values.min(axis=1).argmin(), values.max(axis=1).argmax()])]
        specimens = Block.join(kept + extremes * (stride > 1)).inputs
        joined = np.concatenate(labels) if labels else None
        return _Scan(specimens, joined, np.concatenate(hashes), survey)

    @property
    def specimens(self) -> tuple[Array, ...]:  # type: ignore[override]
        return self._scan.specimens

    @property
    def labels(self) -> Array | None:  # type: ignore[override]
        return self._scan.labels

    def survey(self) -> Survey:
        return self._scan.survey

    def fingerprints(self) -> Array:
        return self._scan.hashes

    def identity(self, labels: Array | None) -> list[Any]:
        # The inputs may be changed at random as they are read, and a loader may shuffle.
        found = [np.array([len(self), self.sample_bytes])]
        if labels is None or labels.dtype.kind == "f":
            return found
        return [*found, labels if self.shuffled_by_us else np.sort(labels, axis=0)]


class Items(Scanned):
    """An object with a length, whose items are (input, target) pairs."""

    def __init__(self, dataset: Any, batch_size: int | None = None) -> None:
        self.dataset, self.batch_size = dataset, batch_size
        super().__init__(_as_block(dataset[0], batched=False))

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, row_lists: Iterable[Array]) -> Iterator[Block]:
        for rows in row_lists:
            yield Block.join([_as_block(self.dataset[row], False) for row in rows.tolist()])

    def is_steady(self) -> bool:
        rows = np.arange(0, len(self), -(-len(self) // _READ_AGAIN))
        again = [block.hashes() for block in self.take(rows[:, None])]
        return np.array_equal(np.concatenate(again), self._scan.hashes[rows])

    def _one_pass(self) -> Iterator[Block]:
        return self.take(in_blocks(np.arange(len(self)), self.sample_bytes))


class Stream(Scanned):
    """An iterable of batches or of samples, which is read from its start for every pass."""

    shuffled_by_us = False

    def __init__(self, items: Iterable[Any], first: Any, batched: bool) -> None:
        self.items, self._batched, self._repeats = items, batched, False
        super().__init__(block := _as_block(first, batched))
        self.batch_size = len(block.targets) if batched else None

    def __len__(self) -> int:
        return len(self._scan.hashes)

    def will_be_split(self) -> None:
        self._repeats = True

    def _one_pass(self) -> Iterator[Block]:
        blocks = (_as_block(item, self._batched) for item in self.items)
        count = max(1, blockwise.BLOCK_BYTES // self.sample_bytes // (self.batch_size or 1))
        while some := list(itertools.islice(blocks, min(count, 1024))):
            yield Block.join(some)

    def take(self, row_lists: Iterable[Array]) -> Iterator[Block]:
        """The rows must ascend."""
        hashes, blocks, start, stop = self._scan.hashes, self._one_pass(), 0, 0
        for rows in row_lists:
            parts = []
            while len(rows):
                while rows[0] >= stop:
                    if (block := next(blocks, None)) is None:
                        raise ValueError(
                            f"the iterable gave {len(hashes)} samples at first, and now only "
                            f"{stop}: it must give as many in every pass"
                        )
                    start, stop = stop, stop + len(block.targets)
                    if self._repeats and not np.array_equal(block.hashes(), hashes[start:stop]):
                        raise ValueError(
                            "the iterable shuffles or changes its samples, so no share of them can "
                            "be held out: pass validation data of its own, as validation=loader"
                        )
                assert block is not None
                parts.append(block.part(rows[rows < stop] - start))
                rows = rows[rows >= stop]
            yield Block.join(parts)


class Replay:
    """An iterator's items, kept in a nameless temporary file so that every epoch can have them."""

    def __init__(self, items: Iterator[Any]) -> None:
        import tempfile

        self._file, self._edges = tempfile.TemporaryFile(), [0]  # noqa: SIM115
        for item in items:
            pickle.dump(_as_arrays(item), self._file, pickle.HIGHEST_PROTOCOL)
            self._edges.append(self._file.tell())
            if self._edges[-1] > MAX_REPLAYED_BYTES:
                raise ValueError(
                    f"the iterator gives over {MAX_REPLAYED_BYTES >> 30} GiB, or never ends: pass "
                    "a function or an object that starts a new one, of one epoch, each time"
                )
        self._file.flush()

    def __del__(self) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Any]:
        for start, stop in itertools.pairwise(self._edges):
            yield pickle.loads(os.pread(self._file.fileno(), stop - start, start))


class _Calls:
    """A generator function as an iterable."""

    def __init__(self, function: Callable[[], Iterable[Any]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        return iter(self._function())


def source_of(data: Any, input_shape: Any, name: str, to_split: bool = False) -> Source:
    """The source for anything that holds its targets beside its inputs."""
    is_loader = getattr(data, "batch_sampler", None) is not None
    if is_loader and to_split and _only_shuffles(data):
        return Items(data.dataset, data.batch_size)
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    indexed &= not any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    if callable(data) and not indexed and not hasattr(data, "__iter__"):
        data = _Calls(data)
    if (
        hasattr(data, "shape")
        or isinstance(data, str)
        or not (indexed or hasattr(data, "__iter__"))
    ):
        raise TypeError(
            f"{name} has no labels: pass them too, or a data set or an iterable that gives "
            "(image, label) pairs; cnn.load_dataset reads files and folders"
        )
    if isinstance(data, Iterator):
        data = Replay(data)
    first = (data[0] if len(data) else None) if indexed else next(iter(data), None)
    if first is None:
        raise ValueError(f"{name} is empty: pass one or more samples")
    batched = is_loader or _is_batch(_as_arrays(first), input_shape)
    if indexed and not batched:
        return Items(data)
    if indexed:
        return Stream(_Calls(lambda: (data[i] for i in range(len(data)))), first, batched)
    return Stream(data, first, batched)


def _only_shuffles(loader: Any) -> bool:
    """Whether a PyTorch DataLoader does nothing to its data set that we would not."""
    return (
        type(loader.sampler).__name__ in ("RandomSampler", "SequentialSampler")
        and loader.batch_size is not None
        and getattr(loader.collate_fn, "__name__", "") == "default_collate"
        and len(loader.sampler) == len(loader.dataset)
    )


def _as_arrays(item: Any) -> tuple[Array, ...]:
    """The inputs and the target of (x, y), (a, b, y), ((a, b), y) or {"image": x, "label": y}."""
    if isinstance(item, Mapping):
        keys = [key for wanted in _KEYS for key in wanted if key in item]
        if len(keys) != 2 or keys[0] not in _KEYS[0] or keys[1] not in _KEYS[1]:
            found = ", ".join(map(str, item))
            raise TypeError(f"each item must have one image and one label, not the keys {found}")
        item = [item[key] for key in keys]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError(f"each item must be an (image, label) pair, not {type(item).__name__}")
    *inputs, target = item
    if isinstance(inputs[0], tuple | list) and all(hasattr(part, "shape") for part in inputs[0]):
        inputs = [*inputs[0], *inputs[1:]]
    return tuple(np.array(np.asarray(part)) for part in (*inputs, target))  # it may be reused


def _as_block(item: Any, batched: bool) -> Block:
    *inputs, targets = (array if batched else array[None] for array in _as_arrays(item))
    if any(x.ndim < 2 or x.shape[:1] != targets.shape[:1] for x in inputs):
        shapes = " and ".join(str(array.shape[not batched :]) for array in (*inputs, targets))
        raise ValueError(f"an item has the shapes {shapes}: give a label for each image")
    return Block((*inputs,), targets)


def _is_batch(arrays: tuple[Array, ...], input_shape: Any) -> bool:
    x, targets = arrays[0], arrays[-1]
    shape = input_shape[0] if input_shape and len(arrays) > 2 else input_shape
    if x.ndim < 2 or x.shape == shape or x.shape[:1] != targets.shape[:1]:
        return False
    # What is left may be one image of up to four channels, or one with its channels last.
    return x.ndim in (2, 4) or x.shape[1:] == shape or min(len(x), x.shape[-1]) > 4
