"""Tile choice for the Hopper convolution: a pure function, from a model of each tile's time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .hopper import LINE, LINE_BYTES, WIDEST, Cut, Layer, Tile, cut, stores_lines
from .tiles import Card

# (groups, blocks, channels). csrc/hopper/conv.h has a kernel for each pair of the last two.
SHAPES = [
    (1, 1, 32), (1, 2, 32), (2, 1, 32), (2, 2, 32), (1, 1, 64), (1, 2, 64), (2, 1, 64), (2, 2, 64),
    (1, 1, 128), (1, 2, 128), (2, 1, 128), (2, 1, 256),
]  # fmt: skip
# Those with a kernel for integer sums. A tile of 256 was the fastest on none of 75 INT8 layers.
INT8_SHAPES = [shape for shape in SHAPES if shape[2] in (64, 128)]


class Costs(NamedTuple):
    """Microseconds on an H100, fitted by bench/tiles_hopper.py."""

    start: float = 1.25
    crowded: float = 1.03  # more, where a multiprocessor has no room for the next kernel to start early
    product: float = 0.000967  # of one step, for each block of 8 x 8 pixels and each channel
    operands: float = 0.0155  # the same for each block, whatever its channels
    kilobyte: float = 0.00901  # from L2 to one multiprocessor
    step: float = 0.13  # the least between two steps of a group
    latency: float = 0.458  # of a TMA copy
    epilogue: float = 0.915
    largest: float = 0.528  # more in the epilogue of a tile that fills the registers
    skip: float = 0.00326  # in the epilogue, for each block and each channel
    written: float = 0.0427  # a kilobyte from one multiprocessor to L2
    uneven: float = 0.682  # the share of a multiprocessor's spare places that fill though others stand idle
    blend: float = 9.36  # of two limits, where they are close: the order of a norm


FITTED = Costs()
LEVELS = 0.002  # more in the epilogue of an INT8 result, for each block and each channel
# Estimates, since no timing covers these paths. SPLIT errs high, so that only a clear gain splits.
SPLIT = 2.0
ROUND_OF_STEPS = 0.5  # for each vector that a thread takes through a stepped epilogue
CLUSTERED_SHARE = 0.85  # of the multiprocessors that clusters of four or more can fill


def estimate(layer: Layer, tile: Tile, pieces: Cut, card: Card, costs: Costs = FITTED) -> float:
    """The busiest multiprocessor is bound by its tensor cores and its copies, or by one group's waits."""

    def limit(*times: float) -> float:
        return sum(time**costs.blend for time in times) ** (1 / costs.blend)

    steps = loads = kilobytes = 0.0
    for term, patch in zip(layer.terms, pieces.patches, strict=True):
        chunks = math.ceil(term.chunks / tile.splits)
        patches = chunks * (1 if patch.halo else term.taps)
        steps, loads = steps + chunks * term.taps, loads + patches
        kilobytes += (patches * patch.size + chunks * term.taps * tile.channels * LINE_BYTES) / 1024
    blocks = tile.groups_in_tile * tile.blocks
    products = steps * blocks * (costs.operands + tile.channels * costs.product)
    busy = limit(products, kilobytes * costs.kilobyte)
    shared = pieces.shared
    waits = costs.latency * max(steps / (shared.weight_stages - 1), loads / (shared.patch_stages - 1))
    alone = limit(busy, steps * costs.step, waits)
    sums = tile.blocks * tile.channels
    epilogue = costs.epilogue + sums * layer.skip * costs.skip + (sums > 128) * costs.largest
    epilogue += sums * layer.int8_result * LEVELS
    if layer.stepped or tile.splits > 1:
        vectors = tile.blocks * min(tile.channels, layer.channels) / 16 / tile.splits
        epilogue += math.ceil(vectors) * ROUND_OF_STEPS * (1 if layer.stepped else 0.5)

    tiles: float = math.ceil(pieces.tiles * tile.splits / _usable(tile, card))
    rounds = math.ceil(tiles / tile.residents)
    if (
        2 * pieces.tiles * tile.splits > card.multiprocessors
    ):  # blocks start wherever the last kernel left room
        tiles += costs.uneven * (rounds * tile.residents - tiles)
    chain = rounds * (alone + epilogue)
    if tile.alternate:
        chain = max(rounds * alone + epilogue, (rounds + 1) / 2 * (alone + epilogue))
    written = blocks * tile.channels / (16 if layer.int8_result else 8) / layer.pool[1] ** 2 / tile.splits
    crowded = pieces.tiles * tile.splits > (tile.residents - 0.5) * card.multiprocessors
    start = costs.start + crowded * costs.crowded + (tile.splits > 1) * SPLIT
    return start + limit(tiles * busy + tiles * written * costs.written, chain)


@functools.lru_cache(4096)
def ranked(layer: Layer, card: Card) -> tuple[Tile, ...]:
    """Every tile that fits the layer, fastest first."""
    times = {tile: estimate(layer, tile, pieces, card) for tile, pieces in _candidates(layer, card)}
    return tuple(sorted(times, key=times.__getitem__))


def _usable(tile: Tile, card: Card) -> int:
    return card.multiprocessors if tile.splits <= 2 else math.ceil(CLUSTERED_SHARE * card.multiprocessors)


def _candidates(layer: Layer, card: Card) -> Iterator[tuple[Tile, Cut]]:
    main = layer.terms[0]

    def fitted(tile: Tile) -> Iterator[tuple[Tile, Cut]]:
        """With a halo wherever it fits, since that only saves loads."""
        for halo in (1, 0) if main.allows_halo else (0,):
            if pieces := cut(layer, tile._replace(halo=halo), card.shared_memory):
                yield tile._replace(halo=halo), pieces
                return

    narrow = layer.channels <= 32 and not layer.int8_sum
    for groups, blocks, channels in INT8_SHAPES if layer.int8_sum else SHAPES:
        shape = Tile(groups, blocks, channels, 1, 0)
        if (channels == 32) != narrow or channels >= max(2 * layer.channels, 128):
            continue
        widest = LINE if layer.grouped else 128 if layer.int8_result else WIDEST
        if channels > widest or not (layer.grouped or stores_lines(layer, shape)):
            continue
        for residents in range(1, shape.most_residents + 1):
            for tile, pieces in fitted(shape._replace(residents=residents)):
                yield tile, pieces
                for split in (tile._replace(splits=splits) for splits in (2, 4, 8) if splits <= main.chunks):
                    if pieces.tiles * split.splits <= _usable(split, card) and not layer.relu_first:
                        yield from fitted(split)
                if main.taps == 1 and (groups, residents) == (1, 1) and pieces.tiles > card.multiprocessors:
                    yield from fitted(tile._replace(groups=2, alternate=1))
