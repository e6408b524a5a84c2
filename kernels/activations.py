"""Functions of one value, as in csrc/activations.h. Each keeps a NaN."""

import triton
import triton.language as tl


@triton.jit
def activate(y: tl.tensor, numbers: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    """`numbers` are a clamp's bounds, a leaky ReLU's slope or an ELU's alpha."""
    if KIND == "relu":
        y = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == "clamp":
        y = _clamped(y, numbers[0], numbers[1])
    elif KIND == "leaky_relu":
        y = tl.where(y < 0, y * numbers[0], y)
    elif KIND == "hardsigmoid":
        y = _clamped(y + 3, 0.0, 6.0) * (1 / 6)
    elif KIND == "hardswish":
        y *= _clamped(y * (1 / 6) + 0.5, 0.0, 1.0)
    elif KIND == "sigmoid":
        y = tl.sigmoid(y)
    elif KIND == "silu":
        y *= tl.sigmoid(y)
    elif KIND == "tanh":
        e = _exp_less_one(2 * _clamped(y, -20.0, 20.0))
        y = e / (e + 2)
    elif KIND == "elu":
        y = tl.where(y > 0, y, numbers[0] * _exp_less_one(y))
    elif KIND == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.70710678)
    elif KIND == "gelu_tanh":
        y *= tl.sigmoid(1.59576912 * (y + 0.044715 * y * y * y))
    else:
        tl.static_assert(KIND == "mish")
        e = tl.exp(tl.minimum(y, 20.0))
        y *= e * (e + 2) / (e * (e + 2) + 2)
    return y


@triton.jit
def _clamped(y: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    y = tl.maximum(y, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(y, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _exp_less_one(y: tl.tensor) -> tl.tensor:
    """Near 0 the difference would lose its digits."""
    series = y + y * y * (0.5 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120))))
    return tl.where(tl.abs(y) < 0.125, series, tl.exp(y) - 1)
