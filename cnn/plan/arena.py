"""Finds offsets in one block of memory, so that what is alive at the same time never overlaps."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator

MAX_ROUNDS = 48  # of one search, which keeps planning linear where gaps are countless


class Arena:
    """A binary tree over time, whose node i has the children 2i and 2i + 1.

    Each node lists the bytes that are taken throughout its span of time, and those that are taken
    at any moment of it, so a search reads a few lists however many tensors there are.
    """

    def __init__(self, moments: int) -> None:
        self._leaves = 1 << moments.bit_length()
        self._throughout: defaultdict[int, list[int]] = defaultdict(list)  # start, stop, start...
        self._sometime: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, size: int, birth: int, death: int) -> int:
        """The lowest offset at which `size` bytes are free from `birth` to `death`."""
        spans = list(self._spans(birth + self._leaves, death + self._leaves + 1))
        above: set[int] = set()
        for node in spans:
            while (node := node // 2) and node not in above:
                above.add(node)
        lists = [self._sometime[node] for node in spans] + [self._throughout[n] for n in above]
        offset = _first_gap([edges for edges in lists if edges], size)
        for edges in [self._throughout[n] for n in spans] + [
            self._sometime[n] for n in (*spans, *above)
        ]:
            low, high = bisect_left(edges, offset), bisect_right(edges, offset + size)
            edges[low:high] = [offset] * (1 - low % 2) + [offset + size] * (1 - high % 2)
        return offset

    @staticmethod
    def _spans(low: int, high: int) -> Iterator[int]:
        """The fewest nodes that make up the leaves in range(low, high)."""
        while low < high:
            if low % 2:
                yield low
            if high % 2:
                yield high - 1
            low, high = (low + 1) // 2, high // 2


def _first_gap(lists: list[list[int]], size: int) -> int:
    offset = 0
    for _ in range(MAX_ROUNDS):
        before = offset
        for edges in lists:
            place = bisect_right(edges, offset)
            if place < len(edges) and (place % 2 or edges[place] < offset + size):
                offset = edges[place | 1]
        if offset == before:
            return offset
    return max(edges[-1] for edges in lists)
