"""Channel means, alone or through a dense layer: the gates of attention blocks.

The dense layer is linear, so each block applies it to its own share of the mean, and the last block only
adds up short vectors.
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
from .epilogue import apply_steps, store
from .launch import Launch, kernel, lanes
from .split import arrives_last, read_part

CHANNELS = 32
PIXELS = 128


class Dense(NamedTuple):
    weight: Tensor  # FP32 [in, out], zero-padded
    bias: Tensor


def pack(weight: Tensor, bias: Tensor) -> Dense:
    """`weight` is [out, in]."""
    spare = max(CHANNELS, triton.next_power_of_2(len(weight))) - len(weight)
    return Dense(
        F.pad(weight.T, (0, spare, 0, -weight.shape[1] % CHANNELS)).contiguous(), F.pad(bias, (0, spare))
    )


class Schedule(NamedTuple):
    batch: int
    channel_tiles: int
    splits: int
    outputs: int  # of each block

    @property
    def scratch_bytes(self) -> int:
        return 4 * math.prod(self)


def schedule(batch: int, pixels: int, channels: int, dense: Dense | None, card: tiles.Card) -> Schedule:
    channel_tiles = math.ceil(channels / CHANNELS)
    splits = max(1, min(2 * card.multiprocessors // (batch * channel_tiles), pixels // PIXELS))
    return Schedule(batch, channel_tiles, splits, len(dense.bias) if dense else CHANNELS)


def gate(
    x: Tensor,
    out: Tensor,
    dense: Dense | None,
    plan: Schedule,
    steps: Sequence[epilogue.Step],
    scratch: Tensor,
    overflow: Tensor | None,
) -> Launch:
    (in_vectors, in_lanes), (out_vectors, out_lanes) = lanes(x), lanes(out)
    operands, names = epilogue.arguments(steps)
    counters = torch.zeros(plan.batch * plan.channel_tiles, dtype=torch.int32, device=x.device)
    args = (
        x, *(dense or (None, None)), out, operands, scratch.view(torch.float32), counters, overflow,
        x.shape[1] * x.shape[2], in_vectors, out_vectors,
    )  # fmt: skip
    constants = {
        "STEPS": names,
        "IN_LANES": in_lanes,
        "OUT_LANES": out_lanes,
        "PIXELS": PIXELS,
        "CHANNELS": CHANNELS,
        "OUTPUTS": plan.outputs,
    }
    return Launch(gate_kernel, (plan.batch, plan.channel_tiles, plan.splits), args, constants)


@kernel
def gate_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, operands: tl.tuple,
    parts: tl.tensor, counters: tl.tensor, overflow: tl.tensor,
    pixels: tl.int32, in_vectors: tl.int32, out_vectors: tl.int32,
    STEPS: tl.constexpr, IN_LANES: tl.constexpr, OUT_LANES: tl.constexpr,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    in_pitch, out_pitch = in_vectors * IN_LANES, out_vectors * OUT_LANES
    n, channel_tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    channel_tiles, splits = tl.num_programs(1), tl.num_programs(2)
    c = channel_tile * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for first in range(split * PIXELS, pixels, splits * PIXELS):
        pixel = first + tl.arange(0, PIXELS)
        at = ((n * pixels + pixel) * in_pitch)[:, None] + c[None, :]
        total += tl.load(x + at, (pixel < pixels)[:, None] & (c < in_pitch)[None, :], 0.0).to(tl.float32)
    share = tl.sum(total, 0) / pixels

    # A group is the blocks that make the same outputs.
    lane = tl.arange(0, OUTPUTS)
    if weight is None:
        group, member, members, output = n * channel_tiles + channel_tile, split, splits, c
    else:
        group, member, members, output = n, channel_tile * splits + split, channel_tiles * splits, lane
        share = tl.sum(share[:, None] * tl.load(weight + (c * OUTPUTS)[:, None] + lane[None, :]), 0)
    parts += group * members * OUTPUTS
    tl.store(parts + member * OUTPUTS + lane, share)

    if arrives_last(counters + group, members):
        AT_ONCE: tl.constexpr = 4096 // OUTPUTS
        sums = tl.zeros((AT_ONCE, OUTPUTS), tl.float32)
        for first_member in range(0, members, AT_ONCE):
            index = first_member + tl.arange(0, AT_ONCE)
            sums += read_part(parts + (index * OUTPUTS)[:, None] + lane[None, :], (index < members)[:, None])
        y = tl.sum(sums, 0)
        if weight is not None:
            y += tl.load(bias + lane)
        zero = tl.zeros((1,), tl.int32)
        y = apply_steps(
            y[None, :], operands, (n + zero, n + zero, zero, zero, zero == 0), output, out_pitch, STEPS
        )
        store(out, overflow, y, n + zero, zero == 0, output, out_pitch)
