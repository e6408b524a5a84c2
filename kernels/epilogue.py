"""What every kernel does with its tile of FP32 results: the fused steps, then the checked store."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activations import activate
from .casts import narrowed, widened
from .indices import within
from .launch import lanes, spacing

HALF_MAX = tl.constexpr(65504.0)


class Sampling(NamedTuple):
    """Where a step reads its operand for the output pixel (y, x).

    "crop" reads (y + top, x + left), and zero outside. "nearest" and "bilinear" scale that position,
    taken `centre` into the pixel, by `step`. A step of 0 broadcasts.
    """

    mode: str
    origin: tuple[int, int] = (0, 0)
    step: tuple[float, float] = (1.0, 1.0)
    centre: float = 0.0


class Step(NamedTuple):
    kind: str  # "add", "mul", "scale" or an activation
    operand: Tensor | None = None
    sampling: Sampling | None = None  # None if the operand has the output's pixels
    one_channel: bool = False  # its first channel serves every output channel
    numbers: tuple[float, float] = (0.0, 0.0)  # of an activation
    scale: float | None = None  # of an INT8 operand


def scaling(factor: float) -> Step:
    """From the levels of INT8 to values, or back. It is positive, so a max pool may come after it."""
    return Step("scale", numbers=(factor, 0.0))


def arguments(steps: Sequence[Step]) -> tuple[tuple, tuple]:
    """The `operands` and `STEPS` of a kernel.

    `STEPS` has three entries for each step, flat because Triton 3.6 cannot nest strings. Sizes travel as
    floats, which are exact for any side, because Triton compiles anew for the integers in a tuple.
    """
    operands: list[tuple] = []
    names: list[str] = []
    for kind, operand, sampling, one_channel, numbers, scale in steps:
        mode, origin, step, centre = sampling or Sampling("same")
        if operand is None:
            operands.append(tuple(map(float, numbers)))
            names += [kind, "", ""]
        else:
            quads = spacing(operand) * lanes(operand)[1] // 4
            sizes = (quads, *operand.shape[:3], *origin, *step, centre)
            operands.append((operand, *map(float, sizes if scale is None else (*sizes, scale))))
            names += [kind, mode, "one" if one_channel else "plain" if operand.is_contiguous() else "slice"]
    return tuple(operands), tuple(names)


@triton.jit
def _load(
    source: tl.tuple, pixel: tl.tensor, valid: tl.tensor, c: tl.tensor, pitch: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`source` is a tensor, and how many times four values its pixels lie apart."""
    x, quads = source
    if LAYOUT == "one":
        value = tl.load(x + pixel * quads * 4, valid, 0.0)[:, None]
    else:
        LANES: tl.constexpr = 16 if x.dtype.element_ty == tl.int8 else 8
        apart = pitch if LAYOUT == "plain" else quads // (LANES // 4) * LANES
        value = tl.load(
            x + ((pixel * apart)[:, None] + c[None, :]), valid[:, None] & (c < pitch)[None, :], 0.0
        )
    return widened(value)


@triton.jit
def _read(
    operand: tl.tuple,
    where: tl.tuple,
    c: tl.tensor,
    pitch: tl.tensor,
    MODE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    data, quads, batch, height, width, top, left, step_y, step_x, centre = operand[:10]
    x = data, tl.cast(quads, tl.int32)
    pixel, n, row, column, valid = where
    if MODE == "same":
        value = _load(x, pixel, valid, c, pitch, LAYOUT)
    else:
        height, width = tl.cast(height, tl.int32), tl.cast(width, tl.int32)
        first_row = tl.minimum(n, tl.cast(batch, tl.int32) - 1) * height
        row, column = row + tl.cast(top, tl.int32), column + tl.cast(left, tl.int32)
        if MODE == "crop":
            inside = valid & within(row, height) & within(column, width)
            value = _load(x, (first_row + row) * width + column, inside, c, pitch, LAYOUT)
        elif MODE == "nearest":
            row = tl.minimum(((row.to(tl.float32) + centre) * step_y).to(tl.int32), height - 1)
            column = tl.minimum(((column.to(tl.float32) + centre) * step_x).to(tl.int32), width - 1)
            value = _load(x, (first_row + row) * width + column, valid, c, pitch, LAYOUT)
        else:
            y0, y1, down = _neighbours(row, step_y, centre, height)
            x0, x1, right = _neighbours(column, step_x, centre, width)
            y0, y1 = (first_row + y0) * width, (first_row + y1) * width
            upper = _load(x, y0 + x0, valid, c, pitch, LAYOUT) * (1 - right)
            upper += _load(x, y0 + x1, valid, c, pitch, LAYOUT) * right
            lower = _load(x, y1 + x0, valid, c, pitch, LAYOUT) * (1 - right)
            lower += _load(x, y1 + x1, valid, c, pitch, LAYOUT) * right
            value = upper * (1 - down) + lower * down
    if data.dtype.element_ty == tl.int8:
        value *= operand[10]
    return value


@triton.jit
def _neighbours(index: tl.tensor, step: tl.tensor, centre: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The two source pixels along one axis, and the weight of the second."""
    position = tl.maximum((index.to(tl.float32) + centre) * step - centre, 0.0)
    first = tl.minimum(position.to(tl.int32), size - 1)
    return first, tl.minimum(first + 1, size - 1), tl.minimum(position - first.to(tl.float32), 1.0)[:, None]


@triton.jit
def biased(sums: tl.tensor, scales: tl.tensor, bias: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Only integer sums have `scales`."""
    if scales is not None:
        sums = sums.to(tl.float32) * tl.load(scales + c)[None, :]
    return sums + tl.load(bias + c)[None, :]


@triton.jit
def apply_steps(
    y: tl.tensor, operands: tl.tuple, where: tl.tuple, c: tl.tensor, pitch: tl.tensor, STEPS: tl.constexpr
) -> tl.tensor:
    """`y` is [pixels, channels]; `where` is each pixel's (flat index, image, row, column, validity)."""
    for i in tl.static_range(len(STEPS) // 3):
        if STEPS[3 * i] == "scale":
            y *= operands[i][0]
        elif STEPS[3 * i + 1] == "":
            y = activate(y, operands[i], tl.constexpr(STEPS[3 * i]))
        else:
            value = _read(
                operands[i], where, c, pitch, tl.constexpr(STEPS[3 * i + 1]), tl.constexpr(STEPS[3 * i + 2])
            )
            y = y + value if STEPS[3 * i] == "add" else y * value
    return y


@triton.jit
def store(
    out: tl.tensor,
    overflow: tl.tensor,
    y: tl.tensor,
    at: tl.tensor,
    valid: tl.tensor,
    c: tl.tensor,
    pitch: tl.tensor,
) -> None:
    """`at` is where each pixel starts in `out`."""
    stored = valid[:, None] & (c < pitch)[None, :]
    tl.store(out + (at[:, None] + c[None, :]), narrowed(y, out.dtype.element_ty), stored)
    check_range(overflow, y)


@triton.jit
def check_range(overflow: tl.tensor, y: tl.tensor) -> None:
    """Sets `overflow`, unless that is None, if a value is too large for FP16.

    Finite inputs make no NaN, so only the kernel that narrows the input looks for one.
    """
    if overflow is not None:
        tl.store(overflow, 1, tl.max(tl.abs(y)) > HALF_MAX)
