"""FP16 and INT8 convolutions on the CUDA C++ kernel for sm_90."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastseg import extension
from fastseg.backends.base import Backend, Buffer, Launch, Memory
from fastseg.backends.native import native_step
from fastseg.backends.terms import Term, terms_of
from fastseg.backends.widen import widened, widened_memory
from fastseg.extension import native
from fastseg.ir import Node, Pool, Step, describe, ops
from fastseg.kernels import hopper, hopper_tiles
from fastseg.kernels.hopper import LINE, LINE_BYTES

FEWEST_CHANNELS = 16  # of a line's 64
IN_REGISTERS = ("relu", "clamp", "hardswish", "silu")  # the activations that csrc/hopper/epilogue.h unrolls


@dataclass(frozen=True)
class _Job:
    job: native.ConvJob
    device: torch.device
    configuration: Hashable

    def __call__(self) -> None:
        extension.convolve(self.job, self.device)


class HopperBackend(Backend):
    name = "hopper"
    handles = (ops.Conv, ops.Deconv)

    def refusal(self, node: Node) -> str | None:
        if isinstance(node.op, ops.Deconv) and node.op.stride != (2, 2):
            return "a transposed convolution must have a stride of 2"
        terms = terms_of(node, self.target)
        main, pool = terms[0], _pool(node)
        # A result of four channels gains only where it can be widened.
        narrow = self.target.pitch(node.shape.c) % 8 and (
            not FEWEST_CHANNELS <= main.pitch <= LINE // 2 or len(node.sources) > 1
        )
        if narrow or any(term.pitch % 8 for term in terms):
            return "TMA moves whole vectors of 8 channels"
        if node.unpooled.hw == (1, 1) or (main.pitch < FEWEST_CHANNELS and main.shape.window[1] > 1):
            return "most of each product would be padding"
        if max(stride for term in terms for stride in term.shape.stride) > hopper.MOST_STRIDE:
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

    def takes_slices(self, node: Node) -> bool:
        return True

    def takes_int8(self, node: Node) -> bool:
        """The inputs of a group need not start at a multiple of 16 bytes, as a TMA copy must."""
        return node.inputs[0].scale is None or (isinstance(node.op, ops.Conv) and node.op.groups == 1)

    def runs_ahead(self, node: Node) -> bool:
        return True

    def tiles(self, node: Node) -> Sequence[hopper.Tile]:
        assert self.target.card
        return hopper_tiles.ranked(self._planned(node), self.target.card)

    def configuration(self, node: Node, launch: Launch) -> Hashable:
        assert isinstance(launch, _Job)
        return launch.configuration

    def build(self, node: Node, memory: Memory) -> Launch:
        card, device = self.target.card, self.target.device
        assert card
        planned, tile = self._planned(node), self.tile(node)
        wide = widened(node, self.target, self.weights)
        plain = [memory.buffers[value].data.is_contiguous() for value in (*node.sources, node)]
        if wide is not node and all(plain) and not memory.cells:
            node, memory = wide, widened_memory(node, wide, memory)
        terms = terms_of(node, self.target, sliced=not plain[0])
        layer = self._layer(node, terms)
        if layer != planned:  # slices, or cells, ruled out the form that the tile was chosen for
            tile = hopper_tiles.ranked(layer, card)[0]
        cut = hopper.cut(layer, tile, card.shared_memory)
        assert cut
        weight, bias = self.weights.get(
            tuple(tensor for term in terms for tensor in (term.op.weight, term.op.bias)),
            ("hopper", terms[0].in_runs, terms[0].bundles, layer.phases, terms[0].source.scale),
            lambda: hopper.pack(
                [term.weight(device) for term in terms],
                torch.stack([term.op.bias for term in terms]).sum(0).to(device),
                terms[0].scales,
            ),
        )
        described, inputs = [], []
        for term, shape, patch in zip(terms, layer.terms, cut.patches, strict=True):
            geometry = (*shape.window, *shape.stride, *shape.dilation, *term.padding)
            groups = (term.bundles or (0, 0, 0))[:3]
            described.append(
                native.Term(shape.chunks, *geometry, patch.halo, patch.columns, patch.size, *groups)
            )
            inputs.append(
                _boxes(term.lines(memory.buffers[term.source].data), patch.rows, patch.columns, shape.stride)
            )

        skip, rows, out, doubled = _skip(node), 8 * tile.blocks, memory.buffers[node].data, layer.phases > 1
        in_registers = not layer.stepped and tile.splits == 1
        by_tma = tile.splits == 1 and not node.pool and not doubled and out.shape[3] % 8 == 0
        by_tma = by_tma and hopper.stores_lines(layer, tile)
        job = native.ConvJob(
            described,
            native.Tile(
                *tile[:3],
                tile.splits,
                tile.alternate,
                cut.down,
                cut.across,
                cut.channel_tiles,
                cut.tiles,
                doubled,
                layer.int8_sum,
            ),
            native.Shared(*cut.shared),
            _finish(node, memory, bias, cut.part, in_registers, by_tma),
            memory.settled,
            inputs,
            _boxes(weight, 1, tile.channels),
            _boxes(out, rows, 8) if by_tma else native.Boxes(),
            _boxes(memory.buffers[skip].data, rows, 8, (1 + doubled,) * 2) if skip else native.Boxes(),
            # A cluster takes one tile. Otherwise blocks stay, and take tile after tile.
            cut.tiles * tile.splits
            if tile.splits > 1
            else min(cut.tiles, card.multiprocessors * tile.residents),
        )
        types = tuple(source.scale is None for source in node.sources)
        path = terms[0].in_runs, by_tma, bool(memory.cells)
        return _Job(job, device, (tile._replace(residents=0), describe(node), types, *path))

    def _planned(self, node: Node) -> hopper.Layer:
        """The layer as it runs on plain buffers."""
        wide = widened(node, self.target, self.weights)
        return self._layer(wide, terms_of(wide, self.target))

    def _layer(self, node: Node, terms: list[Term]) -> hopper.Layer:
        pool, steps, apart = _pool(node), _steps(node), 2 if isinstance(node.op, ops.Deconv) else 1
        common = all(isinstance(step.op, ops.Activation) and step.op.kind in IN_REGISTERS for step in steps)
        skip = _skip(node)
        return hopper.Layer(
            node.shape.n,
            (math.ceil(node.shape.h / apart), math.ceil(node.shape.w / apart)),
            self.target.pitch(node.shape.c),
            tuple(term.shape for term in terms),
            (pool.window, pool.stride),
            skip is not None,
            len(steps) > 1 or not common,
            _relu_first(node),
            terms[0].bundles is not None,
            apart**2,
            *(_scale(value) > 0 for value in (node.inputs[0], skip, node)),
        )


def _scale(value: Node | None) -> float:
    """0 unless it is INT8."""
    return (value and value.scale) or 0.0


def _pool(node: Node) -> Pool:
    return node.pool or Pool(1, 1, 0, node.shape.hw)


def _skip(node: Node) -> Node | None:
    """What TMA brings: the value that the epilogue adds first, or after a ReLU."""
    if node.epilogue[:1] == (Step(ops.Activation("relu")),):
        return replace(node, epilogue=node.epilogue[1:]).skip
    return node.skip


def _relu_first(node: Node) -> bool:
    return _skip(node) is not node.skip


def _steps(node: Node) -> list[Step]:
    """Those after the shortcut, which is part of the sum, and after the skip."""
    return list(node.epilogue[bool(node.shortcut) + _relu_first(node) + bool(_skip(node)) :])


def _finish(
    node: Node, memory: Memory, bias: Tensor, part: tuple[int, int], in_registers: bool, by_tma: bool
) -> native.Finish:
    def image(buffer: Buffer) -> native.Image:
        return extension.image(buffer.data, buffer.channels)

    steps, pool, shape, out = _steps(node), _pool(node), node.unpooled, memory.buffers[node]
    cells, pitch = memory.cells, out.data.stride(2)
    return native.Finish(
        bias.data_ptr(),
        *shape.hw,
        _skip(node) is not None,
        _relu_first(node),
        in_registers,
        by_tma,
        native.Pool(pool.window, pool.stride, pool.padding, *part),
        image(out),
        out.data.stride(1) // pitch,
        out.data.stride(0) // pitch,
        image(cells) if cells else native.Image(),
        math.prod(cells.data.shape[1:3]) / math.prod(shape.hw) * (node.scale or 1) if cells else 0.0,
        extension.address(memory.overflow),
        1 / node.scale if node.scale else 0.0,
        _scale(_skip(node)),
        [_scale(step.operand) for step in steps],
        [native_step(step, shape, lambda operand: image(memory.buffers[operand])) for step in steps],
    )


def _boxes(x: Tensor, rows: int, columns: int, stride: tuple[int, int] = (1, 1)) -> native.Boxes:
    """`x` is N x H x W x C. A box is one line of each of these many pixels."""
    strides = tuple(x.stride(axis) * x.itemsize for axis in (2, 1, 0))
    box = (LINE_BYTES // x.itemsize, columns * stride[1], rows * stride[0], 1)
    return native.Boxes(x.data_ptr(), tuple(x.shape)[::-1], strides, box, (1, stride[1], stride[0], 1))
