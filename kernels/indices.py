"""Index arithmetic. It is unsigned, which takes about half the instructions."""

import triton
import triton.language as tl


@triton.jit
def divide(value: tl.tensor, by: tl.tensor) -> tl.tuple:
    """The quotient and remainder of numbers that are not negative."""
    quotient = (value.to(tl.uint32) // by.to(tl.uint32)).to(tl.int32)
    return quotient, value - quotient * by


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size."""
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def locate(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The image, row and column of flat pixel indices."""
    line, column = divide(pixel, width)
    n, row = divide(line, height)
    return n, row, column


@triton.jit
def advance(part: tl.tensor, s: tl.tensor, r: tl.tensor, parts: tl.tensor, runs: tl.tensor) -> tl.tuple:
    """The next step of a sum over rows of `runs` runs of `parts` parts. Dividing would slow the main loop."""
    next_run = part + 1 == parts
    next_row = next_run & (s + 1 == runs)
    part = tl.where(next_run, 0, part + 1)
    s = tl.where(next_row, 0, s + next_run.to(tl.int32))
    return part, s, r + next_row.to(tl.int32)
