"""How a convolution is cut into blocks: pure functions of the layer and the card.

bench/tiles_triton.py fits the tables to timings of an H100. Other cards are untimed, and borrow them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Card(Protocol):
    @property
    def capability(self) -> int: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def shared_memory(self) -> int: ...


class Tile(NamedTuple):
    pixels: int
    channels: int
    warps: int
    stages: int
    splits: int = 1  # how many blocks share its sum

    @property
    def patch(self) -> tuple[int, int]:
        """Its rows and columns, in a kernel whose tiles are rectangles."""
        rows = 1 << int(math.log2(self.pixels)) // 2
        return rows, self.pixels // rows

    @property
    def splittable(self) -> bool:
        """Larger tiles are for layers that fill the card anyway, so their code leaves the join out."""
        return self.pixels * self.channels <= 64 * 64


class Work(NamedTuple):
    """A layer's outputs."""

    batch: int
    height: int
    width: int
    channels: int
    patches: bool = False  # whether a tile is a rectangle of one image, or any run of pixels
    phases: int = 1

    def blocks(self, tile: Tile) -> int:
        if self.patches:
            rows, columns = tile.patch
            places = self.batch * math.ceil(self.height / rows) * math.ceil(self.width / columns)
        else:
            places = math.ceil(self.batch * self.height * self.width / tile.pixels)
        return places * math.ceil(self.channels / tile.channels) * self.phases


class Option(NamedTuple):
    tile: Tile
    waves: float = 0  # it needs more blocks than this for each multiprocessor


SMALLEST = Option(Tile(64, 64, 4, 6))  # on every menu, because it can split its sum
POINTERS = [
    Option(Tile(128, 64, 4, 2), waves=1),
    Option(Tile(128, 128, 8, 5), waves=0.5),
    Option(Tile(128, 128, 4, 3), waves=1),
]
TMA = [
    Option(Tile(128, 64, 4, 2), waves=1),
    Option(Tile(64, 128, 4, 4), waves=1),
    Option(Tile(128, 128, 4, 3), waves=1),
]
WIDEST = 128  # no tile has more channels
LINE = 128  # the bytes of a pixel that one step of a sum takes on tensor cores
MIN_STEPS_TO_SPLIT = 32
MAX_TMA_PRODUCTS = 4608


def depth(run: int, itemsize: int) -> int:
    """How many input values one step of the sum takes, when `run` of them lie side by side in memory."""
    if itemsize == 4:
        return 16
    half = LINE // 2 // itemsize
    return half if math.ceil(run / half) % 2 and run < 4 * half else 2 * half


def roomy(table: Sequence[Option]) -> list[Option]:
    """Without the fullest tiles, whose sums take 128 registers of each thread."""
    return [x for x in table if x.tile.pixels * x.tile.channels < 128 * 32 * x.tile.warps]


def menu(table: Sequence[Option], channels: int, itemsize: int, depth: int, card: Card) -> list[Option]:
    """Every tile that a layer gets at some image size, smallest first. Each costs a compilation."""
    if itemsize == 4:
        options = [Option(Tile(64, 32 if channels <= 32 else 64, 4, 2))]
    elif channels <= 32:
        options = [Option(Tile(64, 16 if channels <= 16 else 32, 4, 6))]
    else:
        width = 64 if channels <= 64 else WIDEST
        options = [SMALLEST, *(option for option in table if option.tile.channels == width)]

    def adapted(tile: Tile) -> Tile:
        # Only Hopper keeps both operands out of registers, so that four warps suffice for a large tile.
        crowded = card.capability != 90 and tile.pixels * tile.channels > 128 * 64
        room = card.shared_memory // ((tile.pixels + tile.channels) * depth * itemsize)
        return tile._replace(warps=8 if crowded else tile.warps, stages=min(tile.stages, room))

    return [Option(adapted(tile), waves) for tile, waves in options]


def choose(options: Sequence[Option], work: Work, card: Card) -> Option:
    """The last that has enough blocks."""
    return [x for x in options if work.blocks(x.tile) > x.waves * card.multiprocessors][-1]


def ranked(options: Sequence[Option], work: Work, card: Card) -> list[Tile]:
    """The chosen tile, then the others."""
    return list(dict.fromkeys(option.tile for option in (choose(options, work, card), *options)))


def with_splits(tile: Tile, blocks: int, steps: int, card: Card) -> list[Tile]:
    """The ways to divide each tile's sum when there are too few tiles to fill the card, the likeliest first.

    One block then adds the parts, so more than the square root of the steps would cost more than it saves.
    """
    if not tile.splittable or steps < MIN_STEPS_TO_SPLIT or blocks > card.multiprocessors:
        return [tile]
    likeliest = min(card.multiprocessors // blocks, math.isqrt(steps))
    return [tile._replace(splits=splits) for splits in dict.fromkeys([likeliest, 2 * likeliest, 1])]


def tma_wins(channels: int, products: int, card: Card) -> bool:
    """Whether descriptors beat pointers. The image's size has no say, so that a new one compiles nothing.

    They lose where the channels are too few to be the left operand, and on the longest sums.
    """
    return card.capability == 90 and channels >= 64 and products <= MAX_TMA_PRODUCTS
