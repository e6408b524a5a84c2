"""Between FP32 and what a tensor stores. INT8 goes by way of an addition, not a slower conversion."""

import triton
import triton.language as tl

# The FP32 numbers near this one are the whole numbers, so their bits count up and down from its own.
ROUNDER = tl.constexpr(1.5 * 2**23)
ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Triton changes a tile's layout before it extends integers, but after it converts them, which spills."""
    if x.dtype == tl.int8:
        x = (x.to(tl.int32) + ROUNDER_BITS).to(tl.float32, bitcast=True) - ROUNDER
    return x.to(tl.float32)


@triton.jit
def narrowed(y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """INT8 saturates, and ties go to the even level."""
    if dtype == tl.int8:
        y = (tl.minimum(tl.maximum(y, -127.0), 127.0) + ROUNDER).to(tl.int32, bitcast=True)
    return y.to(dtype)
