"""Channel means, alone or through one or two dense layers: the gates of attention blocks.

The first dense layer is linear, so each block applies it to its own share of the mean. The last block adds up
those short vectors, and applies the second.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import epilogue, tiles
from .activations import activate
from .casts import widened
from .chain import take_turn
from .epilogue import apply_steps, store
from .launch import Launch, kernel, lanes, spacing
from .split import arrives_last, read_part

CHANNELS = 32
PIXELS = 128
MAX_PIXELS_ALONE = 3 * PIXELS  # sharing a sum costs three trips to memory: a store, an atomic and a load
WEIGHTS_AT_ONCE = 16384  # of the second layer


class Dense(NamedTuple):
    weight: Tensor  # FP32 [in, out], zero-padded
    bias: Tensor


def pack(weight: Tensor, bias: Tensor) -> Dense:
    """`weight` is [out, in]."""
    spare = max(CHANNELS, triton.next_power_of_2(len(weight))) - len(weight)
    return Dense(
        F.pad(weight.T, (0, spare, 0, -weight.shape[1] % CHANNELS)).contiguous(), F.pad(bias, (0, spare))
    )


class Excite(NamedTuple):
    """An activation and a second layer."""

    activation: epilogue.Step
    weight: Tensor  # [out, in], zero-padded
    bias: Tensor


def pack_second(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`weight` is [out, in]. One block reads it all, so it is stored in the activations' precision."""
    inputs = max(CHANNELS, triton.next_power_of_2(weight.shape[1]))
    spare = -len(weight) % (WEIGHTS_AT_ONCE // inputs)
    return F.pad(weight.to(dtype), (0, inputs - weight.shape[1], 0, spare)).contiguous(), F.pad(
        bias, (0, spare)
    )


class Schedule(NamedTuple):
    batch: int
    channel_tiles: int
    splits: int
    outputs: int  # of each block
    members: int  # how many blocks make the same outputs

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.batch * self.channel_tiles * self.splits * self.outputs if self.members > 1 else 0


def schedule(batch: int, pixels: int, channels: int, dense: Dense | None, card: tiles.Card) -> Schedule:
    channel_tiles = math.ceil(channels / CHANNELS)
    wanted = pixels // PIXELS if pixels > MAX_PIXELS_ALONE else 1
    splits = max(1, min(2 * card.multiprocessors // (batch * channel_tiles), wanted))
    outputs, members = (len(dense.bias), channel_tiles * splits) if dense else (CHANNELS, splits)
    return Schedule(batch, channel_tiles, splits, outputs, members)


def gate(
    x: Tensor,
    out: Tensor,
    dense: Dense | None,
    plan: Schedule,
    steps: Sequence[epilogue.Step],
    scratch: Tensor,
    overflow: Tensor | None,
    excite: Excite | None = None,
    scale: float | None = None,
) -> Launch:
    """`scale` is that of an INT8 `x`."""
    (in_vectors, in_lanes), (out_vectors, out_lanes) = lanes(x), lanes(out)
    operands, names = epilogue.arguments(steps)
    between, *second = excite or (epilogue.Step(""), None, None)
    counters = torch.zeros(plan.batch * plan.channel_tiles, dtype=torch.int32, device=x.device)
    args = (
        x, scale, *(dense or (None, None)), tuple(map(float, between.numbers)), *second, out, operands,
        scratch.view(torch.float32), counters, overflow,
        x.shape[1] * x.shape[2], in_vectors, spacing(x), out_vectors, spacing(out),
    )  # fmt: skip
    constants = {
        "STEPS": names,
        "IN_LANES": in_lanes,
        "OUT_LANES": out_lanes,
        "PIXELS": PIXELS,
        "CHANNELS": CHANNELS,
        "OUTPUTS": plan.outputs,
        "BETWEEN": between.kind,
        "AT_ONCE": WEIGHTS_AT_ONCE // plan.outputs,
    }
    if excite:  # left to itself, the assembler saves registers, and so keeps few weights in flight
        constants |= {"num_warps": 8, "maxnreg": 128}
    grid = (plan.batch, plan.channel_tiles, plan.splits)
    return Launch(gate_kernel, grid, args, constants, split=plan.members > 1)


@kernel
def gate_kernel(
    x: tl.tensor, scale: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    numbers: tl.tuple, second_weight: tl.tensor, second_bias: tl.tensor, out: tl.tensor, operands: tl.tuple,
    parts: tl.tensor, counters: tl.tensor, overflow: tl.tensor,
    pixels: tl.int32, in_vectors: tl.int32, in_spacing: tl.int32, out_vectors: tl.int32,
    out_spacing: tl.int32,
    STEPS: tl.constexpr, IN_LANES: tl.constexpr, OUT_LANES: tl.constexpr,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, BETWEEN: tl.constexpr,
    AT_ONCE: tl.constexpr, CHAINED: tl.constexpr = False,
) -> None:  # fmt: skip
    take_turn(CHAINED, RUN_AHEAD=True)
    in_pitch, out_pitch = in_vectors * IN_LANES, out_vectors * OUT_LANES
    n, channel_tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    channel_tiles, splits = tl.num_programs(1), tl.num_programs(2)
    c = channel_tile * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for first in range(split * PIXELS, pixels, splits * PIXELS):
        pixel = first + tl.arange(0, PIXELS)
        at = ((n * pixels + pixel) * in_spacing * IN_LANES)[:, None] + c[None, :]
        total += widened(tl.load(x + at, (pixel < pixels)[:, None] & (c < in_pitch)[None, :], 0.0))
    share = tl.sum(total, 0) / pixels
    if scale is not None:
        share *= scale

    # A group is the blocks that make the same outputs.
    lane = tl.arange(0, OUTPUTS)
    if weight is None:
        group, member, members, output = n * channel_tiles + channel_tile, split, splits, c
    else:
        group, member, members, output = n, channel_tile * splits + split, channel_tiles * splits, lane
        share = tl.sum(share[:, None] * tl.load(weight + (c * OUTPUTS)[:, None] + lane[None, :]), 0)

    y, complete = share, members == 1
    if members > 1:
        y, complete = _join(share, parts + group * members * OUTPUTS, counters + group, member, members)
    if complete:
        if weight is not None:
            y += tl.load(bias + lane)
        zero = tl.zeros((1,), tl.int32)
        where = (n + zero, n + zero, zero, zero, zero == 0)
        start = (n + zero) * out_spacing * OUT_LANES
        if second_weight is None:
            result = apply_steps(y[None, :], operands, where, output, out_pitch, STEPS)
            store(out, overflow, result, start, zero == 0, output, out_pitch)
        else:
            hidden = activate(y, numbers, BETWEEN)[None, :]
            for begin in range(0, out_pitch, AT_ONCE):
                part = begin + tl.arange(0, AT_ONCE)
                weights = tl.load(second_weight + ((part * OUTPUTS)[:, None] + lane[None, :]))
                sums = tl.sum(weights.to(tl.float32) * hidden, 1) + tl.load(second_bias + part)
                gates = apply_steps(sums[None, :], operands, where, part, out_pitch, STEPS)
                store(out, overflow, gates, start, zero == 0, part, out_pitch)


@triton.jit
def _join(
    y: tl.tensor, parts: tl.tensor, counter: tl.tensor, member: tl.tensor, members: tl.tensor
) -> tl.tuple:
    """The group's whole sum and True in the last of its blocks to finish; False in the others."""
    OUTPUTS: tl.constexpr = y.shape[0]
    AT_ONCE: tl.constexpr = 4096 // OUTPUTS
    lane = tl.arange(0, OUTPUTS)
    tl.store(parts + member * OUTPUTS + lane, y)
    last = arrives_last(counter, members)
    if last:
        sums = tl.zeros((AT_ONCE, OUTPUTS), tl.float32)
        for first in range(0, members, AT_ONCE):
            index = first + tl.arange(0, AT_ONCE)
            sums += read_part(parts + (index * OUTPUTS)[:, None] + lane[None, :], (index < members)[:, None])
        y = tl.sum(sums, 0)
    return y, last
