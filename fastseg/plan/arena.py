"""Places values that are not alive at the same time in the same memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 256


class Block(NamedTuple):
    """`size` bytes that are needed from launch `first` to launch `last`, both included."""

    size: int
    first: int
    last: int


def place(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Each block's offset, and the size of the whole. Largest first, each in the lowest gap that holds it."""
    offsets, size = [0] * len(blocks), 0
    # The places that are taken at each launch, so that a block meets only those of its own time.
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, block in sorted(enumerate(blocks), key=lambda item: -item[1].size):
        launches, start = range(block.first, block.last + 1), 0
        for begin, end in sorted({span for launch in launches for span in taken[launch]}):
            if begin >= start + block.size:
                break
            start = max(start, end)
        offsets[index], end = start, start + block.size + -block.size % ALIGNMENT
        size = max(size, end)
        for launch in launches:
            taken[launch].append((start, end))
    return offsets, size
