"""How the CPU runs a convolution: by which method, and cut into which shares. Pure functions of the layer.

Costs are in cycles of a core that does two vector products in each.
"""

import math
import os
from typing import Literal, NamedTuple, TypeAlias

Pair: TypeAlias = tuple[int, int]
Method: TypeAlias = Literal["direct", "depthwise", "winograd"]

SIDE = 6  # of the inputs of a Winograd tile
ROWS = 6  # pixels or tiles that are multiplied at a time
TRANSFORM = 160  # for one vector of a tile's inputs or outputs
WEIGHTS_PER_CYCLE = 2  # that a core can fetch from main memory
SLAB = 512  # the most channels that are transformed at a time


def knob(name, default):
    return int(os.environ.get("K_" + name, default))


class Layer(NamedTuple):
    batch: int
    source: Pair
    size: Pair  # before the pool
    depth: int  # input channels of a group
    channels: int  # output channels of a group
    groups: int
    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    pool: tuple[int, int]  # its window and stride; (1, 1) for none
    pooled: Pair
    lanes: int  # floats in one of the processor's vectors
    panel: int  # output channels that are multiplied at a time

    @property
    def side(self) -> int:
        """Of the outputs of a Winograd tile. A stride folds into the channels, which shortens the window."""
        return SIDE + 1 - _parts(self.window[0], self.stride[0])

    @property
    def panels(self) -> int:
        return self.groups * _parts(self.channels, self.panel)

    @property
    def vectors(self) -> int:
        return self.groups * _parts(self.channels, self.lanes)


class Cut(NamedTuple):
    """A thread takes `patches` patches of `patch` stored pixels, and `panels` panels, at a time."""

    patch: Pair
    patches: int
    panels: int
    slab: int  # how many of a sum's inputs are taken at a time


def method(layer: Layer) -> Method:
    """Winograd or direct, whichever costs less."""
    (height, width), (down, across), plain = layer.window, layer.stride, layer.dilation == (1, 1)
    square = height == width and down == across and 2 <= layer.side <= 4
    folds = down == 1 or (plain and layer.groups == 1 and layer.depth * down**2 <= SLAB)
    if not (square and folds and (plain or layer.pool == (1, 1))):
        return "direct"
    return "winograd" if _winograd_cost(layer) < _direct_cost(layer) else "direct"


def cut(layer: Layer, how: Method, threads: int) -> Cut:
    """Blocks that fit the cache, in a number that keeps every thread busy to the end."""
    if how == "winograd":
        depth = layer.depth * layer.stride[0] ** 2
        patch, slab = _winograd_patch(layer), min(depth + -depth % layer.lanes, knob("SLAB", SLAB))
        rows = math.prod(_parts(_sums(layer, axis, patch[axis]), layer.side) for axis in (0, 1))
        count = _patches(layer, patch, layer.dilation)
        most = knob("T", 24 if depth <= 128 else 72)
        setup, inputs = TRANSFORM * depth / layer.lanes, SIDE**2 * depth
    else:
        patch, slab = _direct_patch(layer), knob("KC", 256)
        rows = math.prod(_sums(layer, axis, patch[axis]) for axis in (0, 1))
        count = _patches(layer, patch, (1, 1))
        inputs = math.prod(layer.window) * layer.depth
        most = knob("P", 192 if inputs < 2048 else 384)
        setup = 2 * layer.depth / layer.lanes + math.prod(layer.window)
    width = min(layer.panel, layer.channels + -layer.channels % layer.lanes)

    def time(choice: tuple[int, int]) -> float:
        patches, panels = choice
        products = (patches * rows + -(patches * rows) % ROWS / 2) * width / layer.lanes / 2
        share = patches * rows * setup + panels * inputs * (products + width / knob("W", 8)) + 2000
        return _parts(_parts(count, patches) * _parts(layer.panels, panels), threads) * share

    sizes = range(min(count, max(most // rows, 1)), 0, -1)
    ranges = sorted({_parts(layer.panels, ways) for ways in range(1, threads + 1)}, reverse=True)
    return Cut(patch, *min(((size, panels) for size in sizes for panels in ranges), key=time), slab)


def _direct_cost(layer: Layer) -> float:
    """Rows of taps that lie in the padding are skipped, and so are most such columns."""
    taps = 1
    for source, size, window, stride, padding, dilation in zip(
        layer.source, layer.size, layer.window, layer.stride, layer.padding, layer.dilation, strict=True
    ):
        starts = (tap * dilation - padding for tap in range(window))
        taps *= sum(
            max(min(size, _parts(source - x, stride)) - max(_parts(-x, stride), 0), 0) for x in starts
        )
    weights = math.prod(layer.window) * layer.depth * layer.vectors * layer.lanes
    return max(layer.batch * taps * layer.depth * layer.vectors / 2, weights / WEIGHTS_PER_CYCLE)


def _winograd_cost(layer: Layer) -> float:
    patch, depth = _winograd_patch(layer), layer.depth * layer.stride[0] ** 2
    tiles = math.prod(_parts(_sums(layer, axis, patch[axis]), layer.side) for axis in (0, 1))
    tiles *= _patches(layer, patch, layer.dilation)
    products = SIDE**2 * depth * layer.vectors * max(tiles / 2, layer.lanes / WEIGHTS_PER_CYCLE)
    return products + tiles * TRANSFORM * (layer.groups * _parts(depth, layer.lanes) + layer.vectors)


def _winograd_patch(layer: Layer) -> Pair:
    """One tile or, under a pool, the few tiles of which least is wasted."""
    window, stride = layer.pool

    def waste(pooled: int) -> float:
        return _parts((pooled - 1) * stride + window, layer.side) / pooled

    side = min(range(1, max((knob("WP", 5) * layer.side - window) // stride + 1, 1) + 1), key=waste)
    return side, side


def _direct_patch(layer: Layer) -> Pair:
    window, stride = layer.pool
    if window > stride:  # neighbouring patches both compute the sums at their edge
        return max(16 // stride, 1), max(48 // stride, 1)
    return 1, max(12 // stride, 1)


def _sums(layer: Layer, axis: int, stored: int) -> int:
    window, stride = layer.pool
    return min((stored - 1) * stride + window, layer.size[axis])


def _patches(layer: Layer, patch: Pair, steps: Pair) -> int:
    """Patches of dilated pixels interleave."""
    sides = zip(layer.pooled, patch, steps, strict=True)
    return layer.batch * math.prod(
        size // (side * step) * step + min(size % (side * step), step) for size, side, step in sides
    )


def _parts(count: int, size: int) -> int:
    return -(-count // size)
