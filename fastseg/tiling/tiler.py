"""Runs an image tile by tile.

A tile's core is the mask kernel's own result. Around it, scores add up with the neighbours' until the last of
them has run. Only those sums outlive a tile, and the ones for the next line of tiles wait where the image is.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from fastseg.backends.layouts import Taps
from fastseg.errors import InputError, one_line
from fastseg.framing import FrameRequest
from fastseg.ir import Graph, Pair, ops
from fastseg.runner import Runner
from fastseg.tiling.fades import FALL, RISE, Cell, Fades
from fastseg.tiling.grid import Span, Tiling, cover, stride_of

MAX_TILES = 2**20


class Tiler:
    """For images of one kind and size. Several threads may call it."""

    def __init__(
        self,
        request: FrameRequest,
        tiling: Tiling,
        runner: Callable[[FrameRequest], Runner],
        resizes: Callable[[FrameRequest], bool],
        traced: Callable[[FrameRequest], Runner],
    ) -> None:
        """`resizes` says whether the network has a size of its own, so that tiles must not shrink.

        The strides of `traced` place the tiles.
        """
        size, channels = request.frame.hw, request.frame.c
        whole = request._replace(shape=(1, *map(min, size, tiling.tile), channels))
        static = traced(whole).static
        if static.ranks[0] != 4:
            raise InputError(
                "the model is a classifier, which has no scores to blend; leave out tile or --tile"
            )
        alone = whole.frame.hw == size
        may_shrink = not alone and not resizes(whole)
        (height, rows), (width, columns) = (
            cover(size[i], tiling.tile[i], tiling.overlap, stride_of(static.graph, i, tiling), may_shrink)
            for i in (0, 1)
        )
        blended = not alone or request.output == "scores"
        self._request = request._replace(shape=(1, height, width, channels), blended=blended)
        self._runner = runner
        if (count := len(rows) * len(columns)) > MAX_TILES:
            raise InputError(
                f"the image would take {count:,} tiles, and the most is {MAX_TILES:,}; "
                "use a larger tile, or a smaller overlap"
            )
        tiles = [((y, x), (rows[y], columns[x])) for y, x in itertools.product(rows, columns)]
        # Along the shorter side first, so that the fewest sums wait.
        self._long_axis = int(size[1] > size[0])
        self._tiles = sorted(tiles, key=lambda tile: tile[0][self._long_axis])

        graph, device = self.runner.static.graph, self.runner.plan.target.device
        last = graph.outputs[0]
        self._device, self._depth = device, last.shape.c
        self._mask = last.op if isinstance(last.op, ops.Mask) else None
        taps = [_taps(graph, axis) for axis in (0, 1)]
        kinds = {spans for _, spans in tiles}
        self._fades = {spans: Fades(spans, taps, graph.outputs[-1].shape.w, device) for spans in kinds}

    @property
    def runner(self) -> Runner:
        """Asked for each time, so that the model alone decides which engines stay built."""
        return self._runner(self._request)

    def __call__(self, pixels: Tensor, stopping: threading.Event | None = None) -> Tensor:
        """The result for N x H x W x C pixels, on their device. It is unfinished once `stopping` is set."""
        shape = (len(pixels), self._depth, *pixels.shape[1:3])
        dtype = self._mask.dtype if self._mask else torch.float32
        try:
            results = torch.empty(shape, dtype=dtype, device=pixels.device)
        except RuntimeError as error:
            needed = math.prod(shape) * dtype.itemsize / 2**30
            raise InputError(f"the result needs {needed:.1f} GiB: {one_line(error)}") from error
        runner = self.runner
        for image, result in zip(pixels, results, strict=True):
            waiting: dict[Pair, Tensor] = {}
            for origin, spans in self._tiles:
                if stopping and stopping.is_set():
                    break
                self._run(runner, image, origin, spans, waiting, result)
        return self._request.result(results, 4)

    def _run(
        self,
        runner: Runner,
        image: Tensor,
        origin: Pair,
        spans: tuple[Span, Span],
        waiting: dict[Pair, Tensor],
        result: Tensor,
    ) -> None:
        """`waiting` holds the sums of unfinished cells, by their corner in the image."""
        (top, left), (height, width), (down, across) = origin, self._request.frame.hw, spans
        # Given pixels on the host, an engine would bring all of its scores back there.
        pixels = image[None, top : top + height, left : left + width].to(self._device)
        outputs = runner(pixels, functools.partial(self._take, self._fades[spans]))
        (own, _), (_, cells) = outputs[0], outputs[-1]
        assert own is not None
        for (i, j), scores in cells.items():
            corner = top + down[i], left + across[j]
            if corner in waiting:
                scores += waiting.pop(corner).to(self._device)
            if FALL in (i, j):
                for_next_line = (i, j)[self._long_axis] == FALL
                waiting[corner] = scores.to(image.device if for_next_line else self._device, copy=True)
            else:
                own[:, down[i] : down[i + 1], across[j] : across[j + 1]] = self._decided(scores)
        finished = own[:, down[RISE] : down[FALL], across[RISE] : across[FALL]]
        result[:, top + down[RISE] : top + down[FALL], left + across[RISE] : left + across[FALL]] = finished

    def _take(self, fades: Fades, y: Tensor) -> tuple[Tensor | None, dict[Cell, Tensor]]:
        """Of one output: the tile's own result, and its scores where it fades. Scores alone serve as both."""
        is_scores = y.is_floating_point()
        own = None if is_scores and self._mask else y[0].to(torch.float32 if is_scores else None, copy=True)
        return own, fades(y) if is_scores else {}

    def _decided(self, scores: Tensor) -> Tensor:
        """C x H x W of the result, from H x W x C."""
        if self._mask is None:
            return scores.permute(2, 0, 1)
        if self._mask.threshold is None:
            return scores.max(2).indices[None]
        return scores.permute(2, 0, 1) > self._mask.threshold


def _taps(graph: Graph, axis: int) -> Taps:
    """From the graph's last output to the pixels of its first."""
    result, scores = graph.outputs[0], graph.outputs[-1]
    if not isinstance(result.op, ops.Mask):
        return Taps.resize(result.shape.hw[axis], result.shape.hw[axis])
    (fine,), size = result.inputs, result.op.size[axis]
    to_tile = Taps.resize(size, result.shape.hw[axis])
    if fine is not scores and isinstance(fine.op, ops.Resize):
        return Taps.of(fine.op, axis, scores.shape.hw[axis], size).then(to_tile)
    return to_tile
