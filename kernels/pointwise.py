"""Kernels that make each output pixel from a few input pixels: resizes, crops, sums, products and pools."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from . import epilogue
from .casts import widened
from .chain import take_turn
from .epilogue import apply_steps, store
from .indices import divide, locate, within
from .launch import Launch, kernel, lanes, spacing

TILE_VALUES = 1024


def _tiling(out: Tensor) -> tuple[tuple[int], tuple[int, ...], dict[str, int]]:
    vectors, length = lanes(out)
    channels = min(64, triton.next_power_of_2(out.shape[3]))
    pixels = TILE_VALUES // channels
    blocks = math.ceil(math.prod(out.shape[:3]) / pixels) * math.ceil(out.shape[3] / channels)
    return (
        (blocks,),
        (*out.shape[:3], vectors, spacing(out)),
        {"LANES": length, "PIXELS": pixels, "CHANNELS": channels},
    )


@triton.jit
def _tile(pitch: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    pixel_tile, channel_tile = divide(tl.program_id(0), tl.cdiv(pitch, CHANNELS))
    return pixel_tile * PIXELS + tl.arange(0, PIXELS), channel_tile * CHANNELS + tl.arange(0, CHANNELS)


def pointwise(out: Tensor, steps: Sequence[epilogue.Step], overflow: Tensor | None) -> Launch:
    """An epilogue on zeros: its first step adds the input, sampled as that step says."""
    grid, sizes, constants = _tiling(out)
    operands, names = epilogue.arguments(steps)
    return Launch(pointwise_kernel, grid, (out, operands, overflow, *sizes), {"STEPS": names, **constants})


@kernel
def pointwise_kernel(
    out: tl.tensor, operands: tl.tuple, overflow: tl.tensor,
    batch: tl.int32, height: tl.int32, width: tl.int32, vectors: tl.int32, out_spacing: tl.int32,
    STEPS: tl.constexpr, LANES: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:  # fmt: skip
    take_turn(CHAINED)
    pitch = vectors * LANES
    pixel, c = _tile(pitch, PIXELS, CHANNELS)
    n, row, column = locate(pixel, height, width)
    valid = pixel < batch * height * width
    y = apply_steps(
        tl.zeros((PIXELS, CHANNELS), tl.float32), operands, (pixel, n, row, column, valid), c, pitch, STEPS
    )
    if overflow is not None:
        y = tl.where(y == y, y, float("inf"))  # so that a NaN in the input leads to the FP32 rerun
    store(out, overflow, y, pixel * out_spacing * LANES, valid, c, pitch)


def max_pool(
    x: Tensor,
    out: Tensor,
    window: tuple[int, int],
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    steps: Sequence[epilogue.Step],
    overflow: Tensor | None,
) -> Launch:
    """No side of the window is compiled in, because that of a global pool is the image's."""
    grid, sizes, constants = _tiling(out)
    operands, names = epilogue.arguments(steps)
    geometry = (*window, *stride, *padding, *dilation)
    args = (x, out, operands, overflow, *x.shape[1:3], spacing(x), *sizes, *geometry)
    return Launch(max_pool_kernel, grid, args, {"STEPS": names, "IN_LANES": lanes(x)[1], **constants})


@kernel
def max_pool_kernel(
    x: tl.tensor, out: tl.tensor, operands: tl.tuple, overflow: tl.tensor,
    in_height: tl.int32, in_width: tl.int32, in_spacing: tl.int32,
    batch: tl.int32, height: tl.int32, width: tl.int32, vectors: tl.int32, out_spacing: tl.int32,
    rows: tl.int32, columns: tl.int32, stride_y: tl.int32, stride_x: tl.int32,
    pad_y: tl.int32, pad_x: tl.int32, dilation_y: tl.int32, dilation_x: tl.int32,
    STEPS: tl.constexpr, IN_LANES: tl.constexpr, LANES: tl.constexpr, PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr, CHAINED: tl.constexpr = False,
) -> None:  # fmt: skip
    take_turn(CHAINED)
    AT_ONCE: tl.constexpr = 3
    LOWEST: tl.constexpr = -128 if x.dtype.element_ty == tl.int8 else float("-inf")
    pitch = vectors * LANES
    pixel, c = _tile(pitch, PIXELS, CHANNELS)
    n, row, column = locate(pixel, height, width)
    valid = pixel < batch * height * width
    stored = valid[:, None] & (c < pitch)[None, :]
    best = tl.where(stored, float("-inf"), 0.0)
    for r in range(rows):
        in_row = row * stride_y - pad_y + r * dilation_y
        for first in range(0, columns, AT_ONCE):
            for i in tl.static_range(AT_ONCE):
                s = first + i
                in_column = column * stride_x - pad_x + s * dilation_x
                inside = within(in_row, in_height) & within(in_column, in_width) & (s < columns)
                at = ((n * in_height + in_row) * in_width + in_column) * in_spacing * IN_LANES
                value = tl.load(x + (at[:, None] + c[None, :]), stored & inside[:, None], LOWEST)
                best = tl.maximum(best, widened(value), propagate_nan=tl.PropagateNan.ALL)
    best = apply_steps(best, operands, (pixel, n, row, column, valid), c, pitch, STEPS)
    store(out, overflow, best, pixel * out_spacing * LANES, valid, c, pitch)
