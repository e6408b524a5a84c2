"""Convolution and transposed convolution as one implicit GEMM: [pixels, taps x channels] @ weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import epilogue, tiles
from .conv_kernel import conv_kernel
from .filters import Filter
from .launch import Launch, lanes, spacing


class Geometry(NamedTuple):
    """With `upsample`, this is a transposed convolution, and `padding` is cut from its output."""

    batch: int
    size: tuple[int, int]  # of the result, before any pool
    out_size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    upsample: tuple[int, int] | None = None
    pool: int = 1
    shortcut_stride: tuple[int, int] = (1, 1)
    gated: bool = False  # whether a 1x1 window's input is first multiplied by a vector for each image
    crowded: bool = False  # whether the epilogue needs more registers than the fullest tiles leave

    @property
    def cells(self) -> tuple[int, int]:
        """The grid that one phase covers: pool windows, or every `upsample`th pixel."""
        down, across = self.upsample or (1, 1)
        return math.ceil(self.out_size[0] / down), math.ceil(self.out_size[1] / across)

    @property
    def phases(self) -> int:
        """The parts that no tile straddles. With a gate, they are the images."""
        return self.batch if self.gated else math.prod(self.upsample or (1, 1))


def work(weights: Filter, geometry: Geometry) -> tiles.Work:
    height, width = (cells * geometry.pool for cells in geometry.cells)
    batch = 1 if geometry.gated else geometry.batch
    return tiles.Work(batch, height, width, weights.channels, phases=geometry.phases)


def choices(weights: Filter, geometry: Geometry, card: tiles.Card) -> list[tiles.Tile]:
    """The likeliest first."""
    layer = work(weights, geometry)
    channels = min(weights.channels, weights.bundles.width) if weights.bundles else weights.channels
    table = tiles.roomy(tiles.POINTERS) if geometry.crowded else tiles.POINTERS
    menu = tiles.menu(table, channels, weights.weight.itemsize, weights.depth, card)
    return [
        choice
        for tile in tiles.ranked(menu, layer, card)
        for choice in tiles.with_splits(tile, layer.blocks(tile), weights.steps, card)
    ]


def scratch_bytes(weights: Filter, geometry: Geometry, tile: tiles.Tile) -> int:
    parts = tile.splits * work(weights, geometry).blocks(tile) if tile.splits > 1 else 0
    return 4 * parts * tile.pixels * tile.channels


def conv(
    x: Tensor,
    second: Tensor | None,
    out: Tensor,
    weights: Filter,
    geometry: Geometry,
    tile: tiles.Tile,
    steps: Sequence[epilogue.Step],
    scratch: Tensor,
    overflow: Tensor | None,
) -> Launch:
    """`second` is the gate, or the shortcut's input. With a pool, `out` may be a rectangle."""
    in_lanes, (out_vectors, out_lanes), out_spacing = lanes(x)[1], lanes(out), spacing(out)
    other = x if second is None else second
    second_vectors, second_lanes = lanes(other)
    out, out_placement = _placed(out)
    operands, names = epilogue.arguments(steps)
    blocks = work(weights, geometry).blocks(tile)
    counters = torch.zeros(blocks if tile.splits > 1 else 1, dtype=torch.int32, device=x.device)
    parts = scratch.view(torch.float32 if weights.scales is None else torch.int32)
    args = (
        x, *((None, second) if geometry.gated else (second, None)), weights.weight, weights.scales,
        weights.bias, out, operands, parts, counters, overflow,
        *x.shape[:3], spacing(x), weights.span // in_lanes, *(weights.bundles or (0, 0, 0))[:3],
        *geometry.size, *geometry.cells, out_vectors, out_spacing, *out_placement,
        *other.shape[1:3], second_vectors, spacing(other), *geometry.shortcut_stride,
        *(geometry.upsample or geometry.stride), *geometry.padding, *weights.dilation,
        weights.rows, weights.columns, weights.runs, weights.run // in_lanes, len(weights.bias),
        tile.splits, math.ceil(weights.steps / tile.splits),
    )  # fmt: skip
    constants = {
        "STEPS": names,
        "POOL": geometry.pool,
        "TRANSPOSED": geometry.upsample is not None,
        "GROUPED": weights.bundles is not None,
        "GAPS": weights.run > weights.span and (weights.bundles is not None or not x.is_contiguous()),
        "IN_LANES": in_lanes,
        "SECOND_LANES": second_lanes,
        "OUT_LANES": out_lanes,
        "PIXELS": tile.pixels,
        "CHANNELS": tile.channels,
        "DEPTH": weights.depth,
        "SPLITTABLE": tile.splittable,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    grid = (blocks // geometry.phases, tile.splits, geometry.phases)
    return Launch(conv_kernel, grid, args, constants, split=tile.splits > 1)


def _placed(out: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """An aligned view that holds `out`, and in pixels: where `out` starts, and its image and row strides.

    Triton would compile again, with narrow stores, for an address that is not a multiple of 16.
    """
    batch, height, width, pitch = out.shape
    apart = spacing(out) * lanes(out)[1]
    first = out.data_ptr() % 16 // (apart * out.itemsize)
    start = out.storage_offset() - first * apart
    aligned = out.as_strided((batch, height, first + width, pitch), out.stride(), start)
    return aligned, (first, out.stride(0) // apart, out.stride(1) // apart)
