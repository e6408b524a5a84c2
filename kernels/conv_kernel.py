"""The kernel that `conv.py` launches."""

import triton
import triton.language as tl

from .chain import take_turn
from .epilogue import apply_steps, biased, store
from .indices import advance, divide, locate, within
from .launch import kernel
from .split import arrives_last, read_part


@kernel
def conv_kernel(
    x: tl.tensor, shortcut: tl.tensor, gate: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, operands: tl.tuple, parts: tl.tensor, counters: tl.tensor, overflow: tl.tensor,
    batch: tl.int32, in_height: tl.int32, in_width: tl.int32, in_spacing: tl.int32, span_vectors: tl.int32,
    group_inputs: tl.int32, group_outputs: tl.int32, last_start: tl.int32,
    height: tl.int32, width: tl.int32, cells_y: tl.int32, cells_x: tl.int32, out_vectors: tl.int32,
    out_spacing: tl.int32, out_first: tl.int32, out_image: tl.int32, out_line: tl.int32,
    shortcut_height: tl.int32, shortcut_width: tl.int32, second_vectors: tl.int32, second_spacing: tl.int32,
    shortcut_stride_y: tl.int32, shortcut_stride_x: tl.int32,
    stride_y: tl.int32, stride_x: tl.int32, pad_y: tl.int32, pad_x: tl.int32,
    dilation_y: tl.int32, dilation_x: tl.int32, rows: tl.int32, columns: tl.int32,
    runs: tl.int32, run_vectors: tl.int32, filters: tl.int32, splits: tl.int32, steps_per_split: tl.int32,
    STEPS: tl.constexpr, POOL: tl.constexpr, TRANSPOSED: tl.constexpr, GROUPED: tl.constexpr,
    GAPS: tl.constexpr, IN_LANES: tl.constexpr, SECOND_LANES: tl.constexpr, OUT_LANES: tl.constexpr,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, SPLITTABLE: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:  # fmt: skip
    take_turn(CHAINED)
    apart, out_pitch, run = in_spacing * IN_LANES, out_vectors * OUT_LANES, run_vectors * IN_LANES
    pixel_tile, channel_tile = divide(tl.program_id(0), tl.cdiv(out_pitch, CHANNELS))
    first, c = pixel_tile * PIXELS, channel_tile * CHANNELS + tl.arange(0, CHANNELS)
    steps_per_run = tl.cdiv(run, DEPTH)
    steps = rows * runs * steps_per_run
    weight += channel_tile * (CHANNELS * DEPTH)
    if GROUPED:
        x += tl.minimum(divide(channel_tile * CHANNELS, group_outputs)[0] * group_inputs, last_start) // 8 * 8
    if gate is not None:
        first += tl.program_id(2) * height * width
        batch = tl.program_id(2) + 1  # so that the tile ends with its image
        gate += tl.program_id(2) * second_spacing * SECOND_LANES

    # The pixels of one pool window are neighbours in the tile.
    pixel = first + tl.arange(0, PIXELS)
    n, row, column = locate(pixel // (POOL * POOL), cells_y, cells_x)
    if TRANSPOSED:
        # Output pixels a whole stride apart use the same taps: each such phase is a small convolution.
        phase_y, phase_x = divide(tl.program_id(2), stride_x)
        shift_y, taps_y = divide(phase_y + pad_y, stride_y)
        shift_x, taps_x = divide(phase_x + pad_x, stride_x)
        top, left = row + (shift_y - rows + 1), column + (shift_x - columns + 1)
        row, column = row * stride_y + phase_y, column * stride_x + phase_x
        weight += (taps_y * stride_x + taps_x) * steps * filters * DEPTH
    else:
        row, column = row * POOL + pixel // POOL % POOL, column * POOL + pixel % POOL
        top, left = row * stride_y - pad_y, column * stride_x - pad_x
    if TRANSPOSED or POOL > 1:
        valid = (n < batch) & (row < height) & (column < width)
        pixel = (n * height + row) * width + column
    else:
        valid = pixel < batch * height * width

    line = in_width * apart
    k = tl.arange(0, DEPTH)
    along = (left * apart)[:, None] + k[None, :]
    start = ((n * in_height + top) * line)[:, None] + along
    top = tl.where(valid, top, in_height)  # a pixel that does not exist reads nothing
    in_step = tl.arange(0, CHANNELS)[:, None] * DEPTH + k[None, :]

    begin, end, part, s, r = 0, steps, 0, 0, 0
    if SPLITTABLE:
        if splits > 1:
            begin = tl.program_id(1) * steps_per_split
            end = tl.minimum(begin + steps_per_split, steps)
            r, part = divide(begin, steps_per_run)
            r, s = divide(r, runs)
    y = tl.zeros((PIXELS, CHANNELS), parts.dtype.element_ty)
    if gate is not None:
        factors = tl.load(gate + (begin * DEPTH + k), begin * DEPTH + k < run, 0.0)
    for i in range(begin, end):
        dy, dx = r * dilation_y, s * dilation_x * apart + part * DEPTH
        if GAPS:  # between the taps of a run lie channels that are not this tile's
            tap = divide(part * (DEPTH // IN_LANES) + k // IN_LANES, span_vectors)[0]
            dx += (tap * (in_spacing - span_vectors) * IN_LANES)[None, :]
        inside = within(top + dy, in_height)[:, None] & within(along + dx, line)
        patch = tl.load(x + (start + (dy * line + dx)), inside & (part * DEPTH + k < run)[None, :], 0.0)
        if gate is not None:  # loaded a step ahead, since Triton does not pipeline so small a load
            patch *= factors[None, :]
            factors = tl.load(gate + ((i + 1) * DEPTH + k), (i + 1) * DEPTH + k < run, 0.0)
        y = _accumulate(y, patch, weight + i * filters * DEPTH + in_step)
        part, s, r = advance(part, s, r, steps_per_run, runs)

    if shortcut is not None:
        pitch = second_vectors * SECOND_LANES
        source_row, source_column = row * shortcut_stride_y, column * shortcut_stride_x
        present = valid & (source_row < shortcut_height) & (source_column < shortcut_width)
        source = (
            ((n * shortcut_height + source_row) * shortcut_width + source_column)
            * second_spacing
            * SECOND_LANES
        )
        # Its steps follow the others, and each split takes those that fall in its share.
        stop = tl.minimum(begin + steps_per_split, steps + tl.cdiv(pitch, DEPTH))
        for i in range(tl.maximum(begin, steps), stop):
            channel = ((i - steps) * DEPTH + k)[None, :]
            patch = tl.load(shortcut + (source[:, None] + channel), present[:, None] & (channel < pitch), 0.0)
            y = _accumulate(y, patch, weight + i * filters * DEPTH + in_step)

    complete = True
    if SPLITTABLE:
        complete = splits == 1
        if splits > 1:
            y, complete = _join(y, parts, counters, splits, PIXELS, CHANNELS)
    if complete:
        where = (pixel, n, row, column, valid)
        result = apply_steps(biased(y, scales, bias, c), operands, where, c, out_pitch, STEPS)
        if POOL > 1:
            cell = first // (POOL * POOL) + tl.arange(0, PIXELS // (POOL * POOL))
            image, cell_y, cell_x = locate(cell, cells_y, cells_x)
            exists, at = image < batch, out_first + image * out_image + cell_y * out_line + cell_x
            pooled = _pool(result, valid, POOL * POOL, out.dtype.element_ty == tl.float32)
            store(
                out,
                overflow,
                tl.where(exists[:, None], pooled, 0.0),
                at * out_spacing * OUT_LANES,
                exists,
                c,
                out_pitch,
            )
        else:
            store(out, overflow, result, pixel * out_spacing * OUT_LANES, valid, c, out_pitch)


@triton.jit
def _accumulate(y: tl.tensor, patch: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.dot(patch, tl.load(weights).T, y, input_precision="ieee", out_dtype=y.dtype)


@triton.jit
def _join(
    y: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """The tile's whole sum and True in the last of its blocks to finish; False in the others."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    parts += tile * splits * (PIXELS * CHANNELS)
    parts += tl.arange(0, PIXELS)[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tl.store(parts + tl.program_id(1) * (PIXELS * CHANNELS), y)
    last = arrives_last(counters + tile, splits)
    if last:
        y = tl.zeros_like(y)
        for group in range(0, splits, 2):
            for i in tl.static_range(2):
                y += read_part(parts + (group + i) * (PIXELS * CHANNELS), group + i < splits)
    return y, last


@triton.jit
def _pool(y: tl.tensor, valid: tl.tensor, WINDOW: tl.constexpr, KEEP_NAN: tl.constexpr) -> tl.tensor:
    """In FP16 a NaN was flagged where it entered, and the FP32 rerun carries it through."""
    windows = tl.where(valid[:, None], y, float("-inf")).reshape(y.shape[0] // WINDOW, WINDOW, y.shape[1])
    best = tl.max(windows, 1)
    if KEEP_NAN:
        best += tl.sum(tl.where(windows == windows, 0.0, windows), 1)
    return best
