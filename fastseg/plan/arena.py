"""Places values that are not alive at the same time in the same memory."""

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
    offsets = [0] * len(blocks)
    placed: list[tuple[int, int, Block]] = []
    for index, block in sorted(enumerate(blocks), key=lambda item: -item[1].size):
        start = 0
        for begin, end, _ in sorted(
            p for p in placed if p[2].first <= block.last and block.first <= p[2].last
        ):
            if begin >= start + block.size:
                break
            start = max(start, end)
        offsets[index] = start
        placed.append((start, start + block.size + -block.size % ALIGNMENT, block))
    return offsets, max((end for _, end, _ in placed), default=0)
