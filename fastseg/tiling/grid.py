"""Where tiles lie, and how much each counts."""

import itertools
import math
import operator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fastseg.errors import InputError
from fastseg.ir import Graph, Node, Pair, ops

OVERLAP = 64
USUAL_STRIDE = 32


class Tiling(NamedTuple):
    tile: Pair
    overlap: int


class Span(NamedTuple):
    """A tile along one axis, in its own pixels.

    It fades in from `start` to `core_start`, is alone up to `core_end`, and fades out up to `end`.
    """

    start: int
    core_start: int
    core_end: int
    end: int

    @property
    def parts(self) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise(self)]

    @property
    def weights(self) -> np.ndarray:
        """Up to `end`. They add up to 1 with a neighbour's."""
        rise, core, fall = map(len, self.parts)
        return np.concatenate([np.zeros(self.start), _rising(rise), np.ones(core), 1 - _rising(fall)])


def tiling_of(tile: Any, overlap: Any) -> Tiling | None:
    """The caller's arguments, checked."""
    if _whole(overlap) < 0:
        raise InputError(f"overlap must be a whole number of pixels, 0 or more, not {overlap!r}")
    if tile is None:
        return None
    sides = [_whole(side) for side in (tile if isinstance(tile, tuple | list) else (tile, tile))]
    if len(sides) != 2 or min(sides) < 1:
        raise InputError(f"tile must be a whole number above 0, or (height, width), not {tile!r}")
    if overlap >= min(sides):
        raise InputError(f"overlap must be less than the tile's side of {min(sides)}, but it is {overlap}")
    return Tiling((sides[0], sides[1]), _whole(overlap))


def cover(length: int, side: int, overlap: int, stride: int, may_shrink: bool) -> tuple[int, dict[int, Span]]:
    """The side of the tiles along one axis, and each of them by its origin.

    Origins are multiples of `stride`. The last tile ends with the image, as the untiled network's input
    does, so all tiles shrink by as much as brings its origin to such a multiple too.
    """
    if length <= side:
        return length, {0: Span(0, 0, length, length)}
    if may_shrink:
        side -= (side - length) % stride
    origins = [*range(0, length - side, (side - overlap) // stride * stride), length - side]
    # Only the middle half of an overlap is blended. The rest is too near a tile's edge to count.
    seams = [(before + side + after) // 2 for before, after in itertools.pairwise(origins)]
    width = min([overlap // 2, *(after - before for before, after in itertools.pairwise(seams))])
    fades = [(0, 0), *((seam - width // 2, seam - width // 2 + width) for seam in seams), (length, length)]
    return side, {
        origin: Span(*(place - origin for place in (*rise, *fall)))
        for origin, (rise, fall) in zip(origins, itertools.pairwise(fades), strict=True)
    }


def stride_of(graph: Graph, axis: int, tiling: Tiling) -> int:
    """By how many pixels the image must move for the network's values to move along with it.

    Layers that are too coarse for the overlap do not count: they would cost many tiles, and still differ.
    """
    most = min(max(USUAL_STRIDE, tiling.overlap // 2), (tiling.tile[axis] - tiling.overlap + 1) // 2)
    steps: dict[Node, Fraction] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Foreign) and node.op.whole_model:
            return 2 ** int(math.log2(most))
        inputs = (steps[x] * _reduction(node, x, axis) for x in node.inputs if x in steps)
        if step := Fraction(isinstance(node.op, ops.Input)) or max(inputs, default=None):
            steps[node] = step
    stride = 1
    for whole in sorted({step.numerator for step in steps.values() if step.denominator == 1}):
        if math.lcm(stride, whole) <= most:
            stride = math.lcm(stride, whole)
    return stride


def _reduction(node: Node, source: Node, axis: int) -> Fraction:
    """How many of the source's pixels lie between two of the node's."""
    before, after = source.shape.hw[axis], node.shape.hw[axis]
    match node.op:
        case ops.Sliding(stride=stride):
            return Fraction(stride[axis])
        case ops.Deconv(stride=stride):
            return Fraction(1, stride[axis])
        case ops.Normalise(size):
            return Fraction(before, size[axis])
        case ops.Crop() | ops.Extend():
            return Fraction(1)
    return Fraction(round(before / after)) if before >= after else Fraction(1, round(after / before))


def _rising(count: int) -> np.ndarray:
    return np.sin((np.arange(count) + 0.5) * np.pi / 2 / max(count, 1)) ** 2


def _whole(value: Any) -> int:
    """-1 for anything but a whole number."""
    try:
        return -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return -1
