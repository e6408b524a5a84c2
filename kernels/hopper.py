"""The numbers that the Hopper convolution in csrc/hopper runs on: its tiles, shared memory and weights."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LINE = 64  # FP16 channels in one line of shared memory, and in one step of the sum
LINE_BYTES = 128
WIDEST = 256  # no tile has more channels
MOST_STRIDE = 8  # of a TMA copy
MOST_BOX = 256  # pixels along one side of a TMA copy, counting those that a stride passes over
MOST_PATCH_STAGES, MOST_WEIGHT_STAGES = 8, 16
BARRIER_BYTES = 512
RESERVED_BYTES = 1024  # what CUDA keeps of the shared memory, for each thread block


def line(int8: bool) -> int:
    return LINE_BYTES if int8 else LINE


class Term(NamedTuple):
    """One convolution in a sum: a layer's own, or its shortcut."""

    chunks: int  # lines of input channels
    window: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)

    @property
    def taps(self) -> int:
        return self.window[0] * self.window[1]

    @property
    def allows_halo(self) -> bool:
        return self.stride == (1, 1) and self.taps > 1


class Layer(NamedTuple):
    batch: int
    size: tuple[int, int]  # after the pool
    channels: int
    terms: tuple[Term, ...]
    pool: tuple[int, int] = (1, 1)  # window and stride
    skip: bool = False  # whether the epilogue begins by adding a tensor like the result
    stepped: bool = False  # whether the rest of it is more than one common activation
    relu_first: bool = False  # whether a ReLU precedes the skip, so that the sum cannot be split
    grouped: bool = False  # if so, a tile has one line of channels
    phases: int = 1  # four in a transposed convolution, whose `size` is that of one
    int8_sum: bool = False
    int8_skip: bool = False
    int8_result: bool = False


class Tile(NamedTuple):
    groups: int  # warpgroups in a thread block
    blocks: int  # of 8 x 8 pixels, for each group
    channels: int
    residents: int  # thread blocks that share a multiprocessor
    halo: int  # whether one patch of the input, with its border, serves all taps
    splits: int = 1  # thread blocks that share each sum
    alternate: int = 0  # whether two groups take tiles in turns, so that an epilogue runs beside a sum

    @property
    def groups_in_tile(self) -> int:
        return 1 if self.alternate else self.groups

    @property
    def most_residents(self) -> int:
        """As many as the kernel's registers allow, and no more than have been timed together."""
        return max(1, {32: 4, 64: 4, 128: 3, 256: 2}[self.blocks * self.channels] - self.groups)


class Patch(NamedTuple):
    """The input pixels that one TMA copy brings."""

    rows: int
    columns: int
    halo: bool

    @property
    def size(self) -> int:
        return self.rows * self.columns * LINE_BYTES


class Shared(NamedTuple):
    """Offsets and sizes in bytes, in the order of csrc/hopper/job.h."""

    weights: int
    weight_stages: int
    patches: int
    patch_stages: int
    patch_slot: int
    staging: int
    staging_slot: int
    sums: int
    factors: int
    barriers: int
    size: int


class Cut(NamedTuple):
    """A layer, cut into tiles."""

    part: tuple[int, int]  # the output pixels of one group
    down: int
    across: int
    channel_tiles: int
    tiles: int
    patches: tuple[Patch, ...]  # of each term
    shared: Shared


def cut(layer: Layer, tile: Tile, shared_memory: int) -> Cut | None:
    """None if the tile does not fit. `shared_memory` is the most that one thread block can have."""
    window, stride = layer.pool
    part = (8 * tile.blocks - window) // stride + 1, (8 - window) // stride + 1
    rows = (tile.groups_in_tile - 1) * part[0] * stride + 8 * tile.blocks
    patches = []
    for term in layer.terms:
        patch = Patch(rows, 8, False)
        if tile.halo and term.allows_halo:
            (down, across), (far_y, far_x) = term.window, term.dilation
            patch = Patch(rows + (down - 1) * far_y, 8 + (across - 1) * far_x, True)
        if max(patch.rows * term.stride[0], patch.columns * term.stride[1]) > MOST_BOX:
            return None
        patches.append(patch)
    shared = _share_out(
        layer, tile, patches, (shared_memory + RESERVED_BYTES) // tile.residents - RESERVED_BYTES
    )
    if shared is None:
        return None
    down, across = (
        math.ceil(layer.size[0] / (part[0] * tile.groups_in_tile)),
        math.ceil(layer.size[1] / part[1]),
    )
    channel_tiles = math.ceil(layer.channels / tile.channels)
    tiles = layer.batch * down * across * channel_tiles * layer.phases
    return Cut(part, down, across, channel_tiles, tiles, tuple(patches), shared)


def stores_lines(layer: Layer, tile: Tile) -> bool:
    """TMA stores whole lines, so a tile with fewer channels must be the only one."""
    return tile.channels >= min(line(layer.int8_result), layer.channels)


def _share_out(layer: Layer, tile: Tile, patches: list[Patch], room: int) -> Shared | None:
    """What is swizzled comes first, because it must start at multiples of 1024 bytes."""
    pixels = tile.groups * tile.blocks * 64
    all_int8 = layer.int8_result and layer.int8_skip == layer.skip
    staging = pixels * math.ceil(tile.channels / line(all_int8)) * LINE_BYTES
    factors = tile.groups * tile.channels * 8 * layer.int8_sum
    sums = pixels * (tile.channels + 8) * 4 if layer.stepped or tile.splits > 1 else 0
    weight_slot = tile.channels * LINE_BYTES
    patch_slot = math.ceil(max(patch.size for patch in patches) / 1024) * 1024
    spare = room - staging - sums - factors - BARRIER_BYTES
    patch_stages = min(MOST_PATCH_STAGES, spare // (patch_slot + weight_slot))
    if patches[0].halo:  # a patch lasts many steps, except those of a shortcut
        patch_stages = max(2, min(4, patch_stages - 1)) if len(patches) > 1 else 2
    weight_stages = min(MOST_WEIGHT_STAGES, (spare - patch_stages * patch_slot) // weight_slot)
    if min(patch_stages, weight_stages) < 2:
        return None
    at_patches = weight_stages * weight_slot
    at_staging = at_patches + patch_stages * patch_slot
    at_sums = at_staging + staging
    at_barriers = at_sums + sums + factors
    return Shared(
        0, weight_stages, at_patches, patch_stages, patch_slot,
        at_staging, staging // tile.groups, at_sums, at_sums + sums, at_barriers, at_barriers + BARRIER_BYTES,
    )  # fmt: skip


def pack(weights: list[Tensor], bias: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each term's [phase, out, in, rows, columns] as [phase, step, out, line]: by term, chunk, then tap.

    With the `scales` of an integer sum, the weights are whole numbers, and each bias follows its scale.
    """
    dtype, depth = torch.float16 if scales is None else torch.int8, line(scales is not None)
    steps = [
        F.pad(weight.to(dtype).flatten(3), (0, 0, 0, -weight.shape[2] % depth)).unflatten(2, (-1, depth))
        for weight in weights
    ]
    by_step = torch.cat([term.permute(0, 2, 4, 1, 3).flatten(1, 2) for term in steps], 1)
    factors = bias[:, None] if scales is None else torch.stack([scales.to(bias), bias], 1)
    return by_step.contiguous(), F.pad(factors, (0, 0, 0, -len(bias) % WIDEST))
