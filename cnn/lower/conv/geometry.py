"""Which inputs each position of a convolution reads, along one axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Walk:
    """Position i of `count` reads at i * step + each offset, and writes at first + i * stride."""

    count: int
    step: int
    taps: Sequence[int]
    offsets: Sequence[int]
    first: int = 0
    stride: int = 1

    def tile_starts(self, side: int) -> list[int]:
        """Where each tile starts. Its `side` positions lie as far apart as the taps."""
        dilation = self.offsets[1] - self.offsets[0]
        firsts = range(min(dilation, self.count))
        return [start for first in firsts for start in range(first, self.count, side * dilation)]


class Axis(NamedTuple):
    """The height or the width of a convolution. `before` is the padding at the top or left."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    before: int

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
        return self._replace(outputs=self.outputs // 2 * 2).forward()
