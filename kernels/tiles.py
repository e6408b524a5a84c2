"""How a convolution is cut into blocks: pure functions of the layer and the card."""

import math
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
    splittable: bool = False  # whether several blocks can share one tile's sum

    def blocks(self, pixels: int, channels: int) -> int:
        return math.ceil(pixels / self.pixels) * math.ceil(channels / self.channels)


WIDEST = 128  # no tile has more channels
MIN_STEPS_TO_SPLIT = 32


def depth(run: int, itemsize: int) -> int:
    """How many input values one step of the sum takes, when `run` of them lie side by side in memory."""
    if itemsize == 4:
        return 16
    return 32 if math.ceil(run / 32) % 2 and run < 128 else 64


def menu(channels: int, itemsize: int, depth: int, card: Card) -> list[Tile]:
    """Every tile that a layer gets at some image size, smallest first. Each costs a compilation."""
    if itemsize == 4:
        tiles = [Tile(64, 32 if channels <= 32 else 64, 4, 2, splittable=True)]
    elif channels <= 32:
        tiles = [Tile(64, 16 if channels <= 16 else 32, 4, 6, splittable=True)]
    elif channels <= 64:
        tiles = [Tile(64, 64, 4, 6, splittable=True), Tile(128, 64, 4, 2)]
    elif (
        card.capability == 90
    ):  # only Hopper keeps both operands out of registers, so that four warps suffice
        tiles = [Tile(64, 64, 4, 6, splittable=True), Tile(128, 128, 8, 5), Tile(128, 128, 4, 3)]
    else:
        tiles = [Tile(64, 64, 4, 6, splittable=True), Tile(128, 128, 8, 3)]
    room = [card.shared_memory // ((tile.pixels + tile.channels) * depth * itemsize) for tile in tiles]
    return [tile._replace(stages=min(tile.stages, most)) for tile, most in zip(tiles, room, strict=True)]


def choose(tiles: list[Tile], pixels: int, channels: int, card: Card) -> Tile:
    """The largest tile that keeps most of the card busy.

    A block of eight warps fills a multiprocessor alone. One of four needs another to overlap with.
    """
    busy = [t for t in tiles if t.blocks(pixels, channels) * t.warps >= 5.5 * card.multiprocessors]
    return busy[-1] if busy else tiles[0]


def splits(tile: Tile, blocks: int, steps: int, card: Card) -> int:
    """Among how many blocks to divide each tile's sum, when there are too few tiles to fill the card.

    One block then adds the parts, so more than the square root of the steps would cost more than it saves.
    """
    if not tile.splittable or steps < MIN_STEPS_TO_SPLIT:
        return 1
    return max(1, min(card.multiprocessors // blocks, math.isqrt(steps)))
