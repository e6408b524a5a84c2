"""An FP16 or INT8 convolution whose tiles are rectangles, moved by Hopper's tensor memory accelerator.

It reads zeros outside a tensor, which is the padding, and drops what is stored there. The weights are packed
as for `conv.py`.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import epilogue, tiles
from .casts import narrowed, widened
from .chain import take_turn
from .conv import Geometry, work
from .epilogue import apply_steps, biased, check_range
from .filters import Filter
from .indices import advance, divide, locate
from .launch import Launch, kernel


def choices(weights: Filter, geometry: Geometry, card: tiles.Card) -> list[tiles.Tile]:
    """The likeliest first."""
    table = tiles.roomy(tiles.TMA) if geometry.crowded else tiles.TMA
    menu = tiles.menu(table, weights.channels, weights.weight.itemsize, weights.depth, card)
    return tiles.ranked(menu, _work(weights, geometry), card)


def _work(weights: Filter, geometry: Geometry) -> tiles.Work:
    return work(weights, geometry)._replace(patches=True)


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
    """As `conv.conv`, but with no gate and no split sum. Only an unpadded 1x1 window may have a stride.

    The pixels of `x` and `second` are whole lines of `tiles.LINE` bytes.
    """
    (rows, columns), depth = tile.patch, weights.depth

    def patches(
        tensor: Tensor, channels: int, stride: tuple[int, int] = (1, 1), pool: int = 1
    ) -> TensorDescriptor:
        block = [1, rows // pool, columns // pool, channels]
        return TensorDescriptor.from_tensor(tensor[:, :: stride[0], :: stride[1]], block)

    # A residual comes by descriptor too. It cannot be among the steps: Triton 3.6 takes none in a tuple.
    skip, skip_scale = None, None
    match steps:
        case [epilogue.Step("add", Tensor() as operand, None, False, _, scale), *rest] if (
            operand.itemsize < 4
        ):
            skip, skip_scale, steps = patches(operand, tile.channels), scale, rest
    operands, names = epilogue.arguments(steps)
    args = (
        patches(x, depth, geometry.stride),
        None if second is None else patches(second, depth, geometry.shortcut_stride),
        TensorDescriptor.from_tensor(weights.weight.view(-1, depth), [tile.channels, depth]),
        weights.scales, weights.bias, skip, skip_scale, patches(out, tile.channels, pool=geometry.pool),
        operands, overflow, x.shape[3] // depth, *geometry.size, *geometry.cells, out.shape[3] // 8,
        *geometry.padding, *weights.dilation, weights.rows, weights.columns, len(weights.bias), weights.steps,
    )  # fmt: skip
    constants = {
        "STEPS": names,
        "POOL": geometry.pool,
        "ROWS": rows,
        "COLUMNS": columns,
        "CHANNELS": tile.channels,
        "DEPTH": depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    return Launch(conv_tma_kernel, (_work(weights, geometry).blocks(tile),), args, constants)


@kernel
def conv_tma_kernel(
    x: tl.tensor_descriptor, shortcut: tl.tensor_descriptor, weight: tl.tensor_descriptor, scales: tl.tensor,
    bias: tl.tensor, skip: tl.tensor_descriptor, skip_scale: tl.tensor, out: tl.tensor_descriptor,
    operands: tl.tuple, overflow: tl.tensor,
    parts: tl.int32, height: tl.int32, width: tl.int32, cells_y: tl.int32, cells_x: tl.int32,
    out_vectors: tl.int32, pad_y: tl.int32, pad_x: tl.int32, dilation_y: tl.int32, dilation_x: tl.int32,
    rows: tl.int32, columns: tl.int32, filters: tl.int32, steps: tl.int32,
    STEPS: tl.constexpr, POOL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr = False,
) -> None:  # fmt: skip
    take_turn(CHAINED)
    PIXELS: tl.constexpr = ROWS * COLUMNS
    out_pitch = out_vectors * 8
    place, channel_tile = divide(tl.program_id(0), tl.cdiv(out_pitch, CHANNELS))
    n, down, across = locate(place, tl.cdiv(cells_y * POOL, ROWS), tl.cdiv(cells_x * POOL, COLUMNS))
    top, left, first = down * ROWS, across * COLUMNS, channel_tile * CHANNELS

    window_steps = rows * columns * parts
    sums = tl.zeros((CHANNELS, PIXELS), tl.float32 if scales is None else tl.int32)
    part, s, r = 0, 0, 0
    for i in range(window_steps):
        patch = x.load([n, top - pad_y + r * dilation_y, left - pad_x + s * dilation_x, part * DEPTH])
        sums = _accumulate(sums, weight.load([i * filters + first, 0]), patch)
        part, s, r = advance(part, s, r, parts, columns)
    if shortcut is not None:
        for i in range(window_steps, steps):
            patch = shortcut.load([n, top, left, (i - window_steps) * DEPTH])
            sums = _accumulate(sums, weight.load([i * filters + first, 0]), patch)

    c, pixel = first + tl.arange(0, CHANNELS), tl.arange(0, PIXELS)
    row, column = top + pixel // COLUMNS, left + pixel % COLUMNS
    valid = (row < height) & (column < width)
    y = biased(sums.T, scales, bias, c)
    if skip is not None:
        residual = widened(skip.load([n, top, left, first]).reshape(PIXELS, CHANNELS))
        y += residual if skip_scale is None else residual * skip_scale
    where = ((n * height + row) * width + column, n, row, column, valid)
    y = apply_steps(y, operands, where, c, out_pitch, STEPS)
    if POOL > 1:
        windows = tl.where(valid[:, None], y, float("-inf"))
        y = tl.max(tl.max(windows.reshape(ROWS // POOL, POOL, COLUMNS // POOL, POOL, CHANNELS), 3), 1)
        cell_y, cell_x = (
            top // POOL + tl.arange(0, ROWS // POOL),
            left // POOL + tl.arange(0, COLUMNS // POOL),
        )
        stored = (cell_y < cells_y)[:, None, None] & (cell_x < cells_x)[None, :, None]
    else:
        stored = valid[:, None]
    out.store([n, top // POOL, left // POOL, first], narrowed(y, out.dtype).reshape(out.block_shape))
    check_range(overflow, tl.where(stored, y, 0.0))


@triton.jit
def _accumulate(sums: tl.tensor, weights: tl.tensor, patch: tl.tensor) -> tl.tensor:
    """With the weights on the left, the patch goes from shared memory straight to the tensor cores."""
    return tl.dot(weights, patch.reshape(sums.shape[1], weights.shape[1]).T, sums, out_dtype=sums.dtype)
