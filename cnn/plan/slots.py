"""Numbers the slots of memory, so that what is alive at the same time never shares one."""

from collections.abc import Iterator


class Slots:
    """A binary tree over time, whose node i has the children 2i and 2i + 1.

    Each node has a bit for the slots that are taken throughout its span of time, and for those that
    are taken at any moment of it, so a search reads a few nodes however many tensors there are.
    """

    def __init__(self, moments: int) -> None:
        self._leaves = 1 << moments.bit_length()
        self._throughout = [0] * 2 * self._leaves
        self._sometime = [0] * 2 * self._leaves

    def take(self, birth: int, death: int) -> int:
        """The lowest slot that is free from `birth` to `death`."""
        spans = list(self._spans(birth + self._leaves, death + self._leaves + 1))
        above: set[int] = set()
        taken = 0
        for node in spans:
            taken |= self._sometime[node]
            while (node := node // 2) and node not in above:
                above.add(node)
                taken |= self._throughout[node]
        lowest_free = ~taken & (taken + 1)
        for node in spans:
            self._throughout[node] |= lowest_free
        for node in (*spans, *above):
            self._sometime[node] |= lowest_free
        return lowest_free.bit_length() - 1

    @staticmethod
    def _spans(low: int, high: int) -> Iterator[int]:
        """The fewest nodes that make up the leaves in range(low, high)."""
        while low < high:
            if low % 2:
                yield low
            if high % 2:
                yield high - 1
            low, high = (low + 1) // 2, high // 2
