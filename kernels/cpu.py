"""How the CPU runs a convolution: by which method, and cut into which shares. Pure functions of the layer.

Costs are in cycles of a core that does two vector products in each.
"""

import functools
import itertools
import math
from typing import Literal, NamedTuple, TypeAlias

Pair: TypeAlias = tuple[int, int]
Method: TypeAlias = Literal["direct", "depthwise", "narrow", "winograd"]

SIDE = 6  # of the inputs of a Winograd tile
ROWS = 6  # pixels or tiles that are multiplied at a time
TRANSFORM = 160  # for one vector of a tile's inputs or outputs
WEIGHTS_PER_CYCLE = 2  # that a core can fetch from main memory
SLAB = 512  # how many of a sum's inputs are taken at a time
SHARE = 2000  # to start a share
NARROW = 4  # the most outputs whose sums can run along the lanes
TOTAL = 6  # to add up the lanes of one such sum
SCRATCH, LEAST_SCRATCH = 24 * 2**20, 2**20  # bytes for Winograd's tiles: in all threads, and in one of many
MOST_FOLDED = 512  # channels, because folding makes the transformed weights up to 16 times the plain ones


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
    def fold(self) -> int:
        """Winograd takes fold x fold pixels as one, which removes a stride or shortens a long window."""
        return 2 if self.stride[0] == 1 and self.window[0] >= SIDE else self.stride[0]

    @property
    def side(self) -> int:
        """Of the outputs of a Winograd tile."""
        return SIDE + 1 - _parts(self.window[0], self.fold)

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


class _Patches(NamedTuple):
    size: Pair  # in stored pixels
    number: int
    rows: int  # the pixels or tiles of one


@functools.lru_cache(1024)
def method(layer: Layer, keep_ties: bool = False) -> Method:
    """The one that costs least. Winograd rounds each pixel of a tile differently, which breaks ties."""
    costs: dict[Method, float] = {"direct": _direct_cost(layer)}
    square = layer.window[0] == layer.window[1] and layer.stride[0] == layer.stride[1]
    folds = (layer.dilation, layer.groups) == ((1, 1), 1) and layer.depth * layer.fold**2 <= MOST_FOLDED
    if square and 2 <= layer.side <= 5 and (layer.fold == 1 or folds) and not keep_ties:
        costs["winograd"] = _winograd_cost(layer)
    if layer.groups == 1 and layer.channels <= NARROW and layer.depth % layer.lanes == 0:
        costs["narrow"] = _narrow_cost(layer)
    return min(costs, key=costs.__getitem__)


@functools.lru_cache(1024)
def cut(layer: Layer, how: Method, threads: int) -> Cut:
    """Blocks that fit the cache, in a number that keeps every thread busy to the end."""
    if how == "winograd":
        depth = layer.depth * layer.fold**2
        # Few weights stay in the cache beside a small block. Many must serve a large one.
        patches, most = _winograd_patches(layer), 24 if depth <= 64 else 96
        setup, inputs = TRANSFORM * depth / layer.lanes, SIDE**2 * depth
    else:
        patches, most = _direct_patches(layer), _most_pixels(layer)
        inputs = math.prod(layer.window) * layer.depth
        setup = 2 * layer.depth / layer.lanes + math.prod(layer.window)
    width = min(layer.panel, layer.channels + -layer.channels % layer.lanes)

    def time(share: tuple[int, int]) -> float:
        rows, panels = share[0] * patches.rows, share[1]
        products = (rows + -rows % ROWS / 2) * width / layer.lanes / 2
        each = rows * setup + panels * inputs * (products + width / 8) + SHARE
        return _parts(_parts(patches.number, share[0]) * _parts(layer.panels, panels), threads) * each

    def excess(share: tuple[int, int]) -> float:
        if how != "winograd":
            return 0
        products = layer.panel * (share[1] if depth > SLAB else 1)  # every panel's wait for the next slab
        scratch = 4 * SIDE**2 * share[0] * patches.rows * (min(depth, SLAB) + products)
        return max(scratch - max(SCRATCH / threads, LEAST_SCRATCH), 0)

    sizes = range(min(patches.number, max(most // patches.rows, 1)), 0, -1)
    ranges = sorted({_parts(layer.panels, ways) for ways in range(1, threads + 1)}, reverse=True)
    shares = itertools.product(sizes, ranges)
    return Cut(patches.size, *min(shares, key=lambda share: (excess(share), time(share))))


def _direct_cost(layer: Layer) -> float:
    """Taps that lie in the padding are skipped."""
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


def _narrow_cost(layer: Layer) -> float:
    """Each vector of inputs is loaded for only a few products."""
    vectors = math.prod(layer.window) * layer.depth / layer.lanes
    return layer.batch * math.prod(layer.size) * (vectors * (layer.channels + 1) / 2 + TOTAL * layer.channels)


def _winograd_cost(layer: Layer) -> float:
    patches, depth = _winograd_patches(layer), layer.depth * layer.fold**2
    tiles = patches.number * patches.rows
    products = SIDE**2 * depth * layer.vectors * max(tiles / 2, layer.lanes / WEIGHTS_PER_CYCLE)
    inputs = (
        layer.groups * _parts(depth, layer.lanes) * (2 if layer.fold > 1 else 1)
    )  # folding is a second pass
    return products + tiles * TRANSFORM * (inputs + layer.vectors)


def _winograd_patches(layer: Layer) -> _Patches:
    """A row of tiles, longer for fewer channels. Pooled or folded, the few tiles that waste least."""
    spacings = [dilation * layer.fold // layer.stride[0] for dilation in layer.dilation]
    if layer.pool == (1, 1) and layer.fold == 1:
        run = min(max(128 // max(layer.depth, min(layer.channels, 64)), 1), ROWS)
        size = layer.side, run * layer.side
        return _Patches(size, layer.batch * math.prod(map(_interleaved, layer.size, size, spacings)), run)

    def along(axis: int) -> tuple[int, int]:
        def tiles(stored: int) -> int:
            return _interleaved(_sums(layer, axis, stored), layer.side, spacings[axis])

        def cost(stored: int) -> float:
            copied = 0.1 * (layer.fold > 1)  # neighbouring patches both fold the pixels at their edge
            return (tiles(stored) + copied) * _parts(layer.pooled[axis], stored) * (1 + stored / 500)

        stored = min(range(1, max(24 // layer.pool[1], 1) + 1), key=cost)
        return stored, tiles(stored)

    (height, down), (width, across) = along(0), along(1)
    return _covering(layer, (height, width), down * across)


def _direct_patches(layer: Layer) -> _Patches:
    """Runs of a row. Where pool windows overlap, large patches, since both neighbours compute an edge."""
    window, stride = layer.pool
    height, width = (
        max(side // stride, 1)
        for side in ((16, 48) if window > stride else (1, min(96, _most_pixels(layer))))
    )
    width = _parts(layer.pooled[1], _parts(layer.pooled[1], width))
    return _covering(layer, (height, width), _sums(layer, 0, height) * _sums(layer, 1, width))


def _most_pixels(layer: Layer) -> int:
    """Each pixel of a block has an address for every tap and, at an edge, a copy of its few channels."""
    return min(max(2**20 // (math.prod(layer.window) * min(layer.depth, 16)), 1), 384)


def _covering(layer: Layer, size: Pair, rows: int) -> _Patches:
    return _Patches(size, layer.batch * math.prod(map(_parts, layer.pooled, size)), rows)


def _sums(layer: Layer, axis: int, stored: int) -> int:
    window, stride = layer.pool
    return min((stored - 1) * stride + window, layer.size[axis])


def _interleaved(size: int, length: int, step: int) -> int:
    """How many pieces cover `size` pixels, if each has `length` pixels that lie `step` apart."""
    return size // (length * step) * step + min(size % (length * step), step)


def _parts(count: int, size: int) -> int:
    return -(-count // size)
