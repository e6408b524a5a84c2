"""Depthwise convolution. It has too few products for tensor cores, so what counts is how often it loads.

A block makes 8 x 8 pixels. A thread makes a vector of channels for four pixels, one below the other, and
loads the input rows that they share once.
"""

# Triton grows tuples in unrolled loops.
# mypy: disable-error-code="assignment, var-annotated"

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from . import epilogue
from .chain import take_turn
from .epilogue import apply_steps, check_range, store
from .indices import divide, locate, within
from .launch import Launch, kernel, lanes, spacing

SIDE = tl.constexpr(8)
STRIP = tl.constexpr(4)
WIDEST = 64
MOST_ROWS = 7  # of a window, since a column of its taps lies in registers
MOST_BYTES_IN_FLIGHT = 27 * 16  # of a thread. Unrolled code loads everything first, and more would spill.


class Filter(NamedTuple):
    weight: Tensor  # FP32 [column, row, channel], zero-padded
    bias: Tensor


def pack(weight: Tensor, bias: Tensor) -> Filter:
    """`weight` is [channel, 1, rows, columns]."""
    spare = (0, -len(bias) % WIDEST)
    return Filter(F.pad(weight[:, 0].permute(2, 1, 0), spare).contiguous(), F.pad(bias, spare))


def depthwise(
    x: Tensor,
    out: Tensor,
    cells: Tensor | None,
    weights: Filter,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    steps: Sequence[epilogue.Step],
    overflow: Tensor | None,
) -> Launch:
    """`cells` gets each block's sums, scaled so that their mean is that of `out`."""
    (batch, height, width, pitch), (columns, rows, filters) = out.shape, weights.weight.shape
    down, across = (math.ceil(side / SIDE.value) for side in (height, width))
    # The widest tile that leaves few threads idle.
    channels = next((n for n in (WIDEST, 32) if -pitch % n <= pitch / 4), 16)
    reads = [i * stride[0] + r * dilation[0] for i in range(STRIP.value) for r in range(rows)]
    lines = sorted(set(reads))
    vectors, length = lanes(out)
    operands, names = epilogue.arguments(steps)
    args = (
        x, *weights, out, cells, operands, overflow, *x.shape[1:3], spacing(x), height, width, down, across,
        vectors, spacing(out), *stride, *padding, dilation[1], columns, filters // WIDEST,
        down * across / (height * width),
    )  # fmt: skip
    constants = {
        "STEPS": names,
        "LINES": tuple(lines),
        "READS": tuple(map(lines.index, reads)),
        "UNROLLED": columns if len(lines) * columns * 8 * x.itemsize <= MOST_BYTES_IN_FLIGHT else 1,
        "LANES": length,
        "CHANNELS": channels,
        "num_warps": channels // 16,
    }
    return Launch(depthwise_kernel, (batch * down * across * math.ceil(pitch / channels),), args, constants)


@kernel
def depthwise_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, cells: tl.tensor,
    operands: tl.tuple, overflow: tl.tensor,
    in_height: tl.int32, in_width: tl.int32, in_spacing: tl.int32,
    height: tl.int32, width: tl.int32, down: tl.int32, across: tl.int32,
    vectors: tl.int32, out_spacing: tl.int32, stride_y: tl.int32, stride_x: tl.int32,
    pad_y: tl.int32, pad_x: tl.int32, dilation_x: tl.int32, columns: tl.int32, widths: tl.int32,
    cell_scale: tl.tensor,
    STEPS: tl.constexpr, LINES: tl.constexpr, READS: tl.constexpr, UNROLLED: tl.constexpr,
    LANES: tl.constexpr, CHANNELS: tl.constexpr, CHAINED: tl.constexpr = False,
) -> None:  # fmt: skip
    """A thread loads the rows `LINES`. `READS` says which of them each tap of each of its pixels takes."""
    take_turn(CHAINED)
    ROWS: tl.constexpr = len(READS) // STRIP
    pitch, apart, filters = vectors * LANES, in_spacing * LANES, widths * 64
    cell, channel_tile = divide(tl.program_id(0), tl.cdiv(pitch, CHANNELS))
    n, cell_y, cell_x = locate(cell, down, across)
    c, strip = channel_tile * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, SIDE * SIDE // STRIP)
    row, column = cell_y * SIDE + strip // SIDE * STRIP, cell_x * SIDE + strip % SIDE
    top, left = row * stride_y - pad_y, column * stride_x - pad_x
    corner = (((n * in_height + top) * in_width + left) * apart)[:, None] + c[None, :]

    sums = ()
    for _ in tl.static_range(STRIP):
        sums += (tl.zeros(corner.shape, tl.float32) + tl.load(bias + c)[None, :],)
    for first in range(0, columns if UNROLLED == 1 else 1):
        for s in tl.static_range(UNROLLED):
            dx = (first + s) * dilation_x
            inside = (within(left + dx, in_width) & (column < width))[:, None] & (c < pitch)[None, :]
            lines, taps, added = (), (), ()
            for i in tl.static_range(len(LINES)):
                at = corner + (LINES[i] * in_width + dx) * apart
                line = tl.load(x + at, inside & within(top + LINES[i], in_height)[:, None], 0.0)
                lines += (line.to(tl.float32),)
            for r in tl.static_range(ROWS):
                taps += (tl.load(weight + (((first + s) * ROWS + r) * filters + c))[None, :],)
            for i in tl.static_range(STRIP):
                y = sums[i]
                for r in tl.static_range(ROWS):
                    y += lines[READS[i * ROWS + r]] * taps[r]
                added += (y,)
            sums = added

    total, largest = tl.zeros(corner.shape, tl.float32), tl.zeros(corner.shape, tl.float32)
    for i in tl.static_range(STRIP):
        pixel, valid = (n * height + row + i) * width + column, (row + i < height) & (column < width)
        y = apply_steps(sums[i], operands, (pixel, n + 0 * row, row + i, column, valid), c, pitch, STEPS)
        store(out, None, y, pixel * out_spacing * LANES, valid, c, pitch)
        y = tl.where(valid[:, None], y, 0.0)
        total, largest = total + y, tl.maximum(largest, tl.abs(y))
    check_range(overflow, largest)
    if cells is not None:
        tl.store(cells + (cell * pitch + c), tl.sum(total, 0) * cell_scale, c < pitch)
