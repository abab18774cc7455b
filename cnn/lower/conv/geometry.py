"""Which inputs each position of a convolution reads, along one axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import NamedTuple

SPLIT_BELOW = 0.7  # of a walk's reads are on the image; each run needs its weights packed


@dataclass(frozen=True)
class Walk:
    """Position i of `count` reads at i * step + each offset, and writes at first + i * stride."""

    count: int
    step: int
    taps: Sequence[int]
    offsets: Sequence[int]
    first: int = 0
    stride: int = 1
    in_pairs: bool = False  # for a 2×2 pool, whose windows no tile may cut

    @property
    def spread(self) -> int:
        """How far apart the positions of a tile lie: as far as the taps do."""
        return self.offsets[1] - self.offsets[0] if len(self.offsets) > 1 else 1

    def within(self, size: int, may_split: bool) -> list["Walk"]:
        """Without the taps that read only padding, as on a small image.

        If a wide dilation leaves many such reads, it becomes runs of positions that have none.
        """
        offsets, step, count = self.offsets, self.step, self.count
        spans = [[min(max(-((o - edge) // step), 0), count) for edge in (0, size)] for o in offsets]
        needed = sum(stop - start for start, stop in spans)
        splits = may_split and self.spread > 1 and needed < SPLIT_BELOW * count * len(offsets)
        edges = sorted({0, count, *(chain(*spans) if splits else ())})
        runs = []
        for start, stop in pairwise(edges):
            met = [i for i, (low, high) in enumerate(spans) if max(low, start) < min(high, stop)]
            kept = range(met[0], met[-1] + 1) if met else ()
            taps, moved = [self.taps[i] for i in kept], [offsets[i] + start * step for i in kept]
            first = self.first + start * self.stride
            runs.append(Walk(stop - start, step, taps, moved, first, self.stride))
        return runs

    def tile_starts(self, side: int, spread: int = 0) -> list[int]:
        spread = spread or self.spread
        firsts = range(min(spread, self.count))
        return [start for first in firsts for start in range(first, self.count, side * spread)]

    def _tile_counts(self, side: int) -> Iterator[tuple[int, int]]:
        """For each grid of positions, how many of Winograd's tiles are whole and how many short.

        A short one needs a point fewer, however short it is, so 14 positions are 4 + 4 + 3 + 3.
        """
        for first in range(min(self.spread, self.count)):
            count = math.ceil((positions := len(range(first, self.count, self.spread))) / side)
            short = min(-positions % side, 1 if self.in_pairs else count)
            yield count - short, short

    def tiles(self, side: int) -> list[tuple[int, int]]:
        """The start and the length of each."""
        tiles, spread = [], self.spread
        for start, (whole, short) in enumerate(self._tile_counts(side)):
            for length in [side] * whole + [side - 1] * short:
                tiles.append((start, min(length, len(range(start, self.count, spread)))))
                start += length * spread
        return tiles

    def points(self, patch: int) -> int:
        """Of all its tiles and pieces."""
        needed = [piece.points(patch) for piece in self.pieces()]
        counts = self._tile_counts(max(patch - 2, 1))
        return sum(whole * n + short * min(n, patch - 1) for whole, short in counts for n in needed)

    def pieces(self) -> list["Piece"]:
        """The kernel as a sum of ones with up to three taps, each `step` taps after the last."""
        pieces = []
        for first in range(min(self.step, len(self.taps))):
            taps, offsets = self.taps[first :: self.step], self.offsets[first :: self.step]
            size = math.ceil(len(taps) / math.ceil(len(taps) / 3))
            pieces += [Piece(offsets[i], taps[i : i + size]) for i in range(0, len(taps), size)]
        return pieces


class Piece(NamedTuple):
    offset: int
    taps: Sequence[int]

    def points(self, patch: int) -> int:
        """How many points of Winograd's transform count. The last needs a third tap."""
        return max(patch - (len(self.taps) < 3), 1)


class Axis(NamedTuple):
    """The height or the width of a convolution. `before` is the padding at the top or left."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    before: int

    @property
    def is_idle(self) -> bool:
        """Whether each position reads its own pixel alone."""
        return self.kernel == self.stride == 1 and self.inputs == self.outputs and not self.before

    def forward(self) -> Walk:
        taps = range(self.kernel)
        return Walk(
            self.outputs, self.stride, taps, [t * self.dilation - self.before for t in taps]
        )

    def backward(self) -> Iterator[Walk]:
        """Inputs that are `stride` apart meet the same taps, so each such set is one walk."""
        for first in range(min(self.stride, self.inputs)):
            back = {tap: first + self.before - tap * self.dilation for tap in range(self.kernel)}
            taps = [tap for tap in reversed(back) if back[tap] % self.stride == 0]
            offsets = [back[tap] // self.stride for tap in taps]
            count = len(range(first, self.inputs, self.stride))
            yield Walk(count, 1, taps, offsets, first, self.stride)

    def paired(self) -> Walk:
        """The forward walk without an odd last position, which a 2×2 pool would not read."""
        return replace(self.forward(), count=self.outputs // 2 * 2, in_pairs=True)
