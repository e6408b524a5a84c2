"""FP16 convolutions on the CUDA C++ kernel for sm_90."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastseg import extension
from fastseg.backends.base import Backend, Buffer, Launch, Memory
from fastseg.backends.native import native_step
from fastseg.extension import native
from fastseg.ir import Node, Pool, Step, describe, ops
from fastseg.kernels import hopper, hopper_tiles
from fastseg.kernels.hopper import LINE

FEWEST_CHANNELS = 32  # of a line's 64


class _Term(NamedTuple):
    """A convolution as the kernel sees it."""

    op: ops.Conv
    source: Node
    pitch: int
    out_width: int

    @property
    def in_runs(self) -> bool:
        """Whether a whole row of taps is one line. Lines of neighbouring pixels then overlap in memory."""
        op, width = self.op, self.source.shape.w
        unpadded = op.padding[1] == 0 and op.reach(1, self.out_width) <= width
        return (
            unpadded
            and 1 < op.window[1] <= LINE // self.pitch
            and op.dilation[1] == 1
            and width % op.stride[1] == 0
        )

    @property
    def shape(self) -> hopper.Term:
        op = self.op
        if self.in_runs:
            return hopper.Term(1, (op.window[0], 1), (op.stride[0], 1), op.dilation)
        return hopper.Term(math.ceil(self.pitch / LINE), op.window, op.stride, op.dilation)

    def weight(self, device: torch.device) -> Tensor:
        weight = self.op.weight.to(device)
        if not self.in_runs:
            return weight
        padded = torch.nn.functional.pad(weight, (0, 0, 0, 0, 0, self.pitch - weight.shape[1]))
        return padded.permute(0, 3, 1, 2).flatten(1, 2)[..., None]

    def lines(self, x: Tensor) -> Tensor:
        return (
            x.flatten(2).unfold(2, self.op.window[1] * self.pitch, self.op.stride[1] * self.pitch)
            if self.in_runs
            else x
        )


@dataclass(frozen=True)
class _Job:
    job: native.ConvJob
    device: torch.device
    configuration: Hashable

    def __call__(self) -> None:
        extension.convolve(self.job, self.device)


class HopperBackend(Backend):
    name = "hopper"
    handles = (ops.Conv,)

    def refusal(self, node: Node) -> str | None:
        terms = self._terms(node)
        main, pool = terms[0], _pool(node)
        if main.op.groups > 1 or self.target.pitch(node.shape.c) % 8 or any(term.pitch % 8 for term in terms):
            return "TMA moves whole vectors of 8 channels, of one group"
        if node.unpooled.hw == (1, 1) or (main.pitch < FEWEST_CHANNELS and main.shape.window[1] > 1):
            return "most of each product would be padding"
        if max(stride for term in terms for stride in term.op.stride) > hopper.MOST_STRIDE:
            return "the stride is too large for TMA"
        # Tiles overlap by what the windows do, and that much is computed twice.
        if (
            pool.window > 8
            or not pool.stride <= pool.window <= pool.stride + 1
            or pool.stride < pool.window == 2
        ):
            return "the pool does not suit tiles of 8 columns"
        if len(_steps(node)) > native.Finish.most_steps:
            return "the epilogue is too long"
        return None

    def runs_ahead(self, node: Node) -> bool:
        return True

    def tiles(self, node: Node) -> Sequence[hopper.Tile]:
        assert self.target.card
        return hopper_tiles.ranked(self._layer(node), self.target.card)

    def configuration(self, node: Node, launch: Launch) -> Hashable:
        assert isinstance(launch, _Job)
        return launch.configuration

    def build(self, node: Node, memory: Memory) -> Launch:
        card, device = self.target.card, self.target.device
        terms, layer, tile = self._terms(node), self._layer(node), self.tile(node)
        assert card
        cut = hopper.cut(layer, tile, card.shared_memory)
        assert cut
        weight, bias = self.weights.get(
            tuple(tensor for term in terms for tensor in (term.op.weight, term.op.bias)),
            ("hopper", terms[0].in_runs),
            lambda: hopper.pack(
                [term.weight(device) for term in terms],
                torch.stack([term.op.bias for term in terms]).sum(0).to(device),
            ),
        )
        described, inputs = [], []
        for term, shape, patch in zip(terms, layer.terms, cut.patches, strict=True):
            geometry = (*shape.window, *shape.stride, *shape.dilation, *term.op.padding)
            described.append(native.Term(shape.chunks, *geometry, patch.halo, patch.columns, patch.size))
            inputs.append(
                _boxes(term.lines(memory.buffers[term.source].data), patch.rows, patch.columns, shape.stride)
            )

        skip, rows = node.skip, 8 * tile.blocks
        job = native.ConvJob(
            described,
            native.Tile(
                *tile[:3], tile.splits, tile.alternate, cut.down, cut.across, cut.channel_tiles, cut.tiles
            ),
            native.Shared(*cut.shared),
            _finish(node, memory, bias, cut.part, in_registers=not layer.stepped and tile.splits == 1),
            memory.settled,
            inputs,
            _boxes(weight[None], 1, tile.channels),
            _boxes(memory.buffers[node].data, rows, 8),
            _boxes(memory.buffers[skip].data, rows, 8) if skip else native.Boxes(),
            # A cluster takes one tile. Otherwise blocks stay, and take tile after tile.
            cut.tiles * tile.splits
            if tile.splits > 1
            else min(cut.tiles, card.multiprocessors * tile.residents),
        )
        return _Job(
            job, device, (tile._replace(residents=0), describe(node), terms[0].in_runs, bool(memory.cells))
        )

    def _terms(self, node: Node) -> list[_Term]:
        convolutions = zip(node.convolutions, node.sources, strict=False)
        return [
            _Term(op, source, self.target.pitch(source.shape.c), node.unpooled.w)
            for op, source in convolutions
        ]

    def _layer(self, node: Node) -> hopper.Layer:
        pool = _pool(node)
        return hopper.Layer(
            node.shape.n,
            node.shape.hw,
            self.target.pitch(node.shape.c),
            tuple(term.shape for term in self._terms(node)),
            (pool.window, pool.stride),
            node.skip is not None,
            _steps(node) not in ([], [Step(ops.Activation("relu"))]),
        )


def _pool(node: Node) -> Pool:
    return node.pool or Pool(1, 1, 0, node.shape.hw)


def _steps(node: Node) -> list[Step]:
    """Those after the shortcut, which is part of the sum, and the skip, which TMA brings."""
    return list(node.epilogue[bool(node.shortcut) + bool(node.skip) :])


def _finish(
    node: Node, memory: Memory, bias: Tensor, part: tuple[int, int], in_registers: bool
) -> native.Finish:
    def image(buffer: Buffer) -> native.Image:
        return extension.image(buffer.data, buffer.channels)

    steps, pool, shape, out = _steps(node), _pool(node), node.unpooled, memory.buffers[node]
    cells, pitch = memory.cells, out.data.shape[3]
    return native.Finish(
        bias.data_ptr(),
        *shape.hw,
        node.skip is not None,
        in_registers,
        bool(steps),
        native.Pool(pool.window, pool.stride, pool.padding, *part),
        image(out),
        out.data.stride(1) // pitch,
        out.data.stride(0) // pitch,
        image(cells) if cells else native.Image(),
        math.prod(cells.data.shape[1:3]) / math.prod(shape.hw) if cells else 0.0,
        extension.address(memory.overflow),
        [native_step(step, shape, lambda operand: image(memory.buffers[operand])) for step in steps],
    )


def _boxes(x: Tensor, rows: int, columns: int, stride: tuple[int, int] = (1, 1)) -> native.Boxes:
    """`x` is N x H x W x C. A box is one line of each of these many pixels."""
    strides = tuple(x.stride(axis) * x.itemsize for axis in (2, 1, 0))
    box = (LINE, columns * stride[1], rows * stride[0], 1)
    return native.Boxes(x.data_ptr(), tuple(x.shape)[::-1], strides, box, (1, stride[1], stride[0], 1))
