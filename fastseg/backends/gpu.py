"""The network on Triton kernels. Imported only for a GPU, because Triton is slow to import."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from fastseg.backends import layouts
from fastseg.backends.base import Backend, Memory
from fastseg.ir import Node, Shape, Step, ops
from fastseg.kernels import chain, conv, epilogue, filters, gate, pointwise
from fastseg.kernels.launch import Launch, compile_all
from fastseg.kernels.tiles import Tile
from fastseg.target import Card

MAX_WEIGHTS = 2**30  # half of what 32-bit offsets reach, since packing pads them
MAX_GATED_IMAGES = 65535  # a grid's third side
MAX_INT8_PRODUCTS = 2**31 // 127**2  # in one INT32 sum


class TritonBackend(Backend):
    name = "triton"
    handles: ClassVar[tuple[type, ...]] = (
        ops.Conv, ops.Deconv, ops.Project, ops.MaxPool, ops.Mean, ops.Gate, ops.Resize, ops.Crop, ops.Identity
    )  # fmt: skip
    choices, convolve = staticmethod(conv.choices), staticmethod(conv.conv)

    def refusal(self, node: Node) -> str | None:
        if node.pool and node.pool.overlaps:
            return "no kernel for a convolution with a pool that overlaps"
        if sum(op.weight.numel() for op in _terms(node)) > MAX_WEIGHTS:
            return f"the kernels index at most {MAX_WEIGHTS:,} weights in a layer"
        if isinstance(node.op, ops.Project) and node.shape.n > MAX_GATED_IMAGES:
            return "too many images, each with a gate"
        return None

    def takes_slices(self, node: Node) -> bool:
        return True

    def takes_int8(self, node: Node) -> bool:
        match node.op:
            case ops.Conv():
                terms = node.convolutions
                products = sum(op.weight[0].numel() for op in terms if op.scales is not None)
                return all(op.groups == 1 for op in terms) and products <= MAX_INT8_PRODUCTS
            case ops.Deconv():
                return node.inputs[0].scale is None
        return isinstance(node.op, self.handles) and not isinstance(node.op, ops.Project)

    def tiles(self, node: Node) -> list[Tile]:
        return self.choices(*self._conv(node), self._card) if _terms(node) else []

    def scratch_bytes(self, node: Node) -> int:
        match node.op:
            case ops.Conv() | ops.Deconv() | ops.Project():
                return conv.scratch_bytes(*self._conv(node), self.tile(node))
            case ops.Mean() | ops.Gate():
                return self._gate(node)[1].scratch_bytes
        return 0

    def build(self, node: Node, memory: Memory) -> Launch:
        built = self._launch(node, memory)
        return chain.chained(built) if self.chained else built

    def prepare(self, launches: Iterable[Launch]) -> None:
        compile_all(launches)

    def configuration(self, node: Node, launch: Launch) -> Hashable:
        return launch.configuration

    def runs_ahead(self, node: Node) -> bool:
        return self.chained and isinstance(node.op, ops.Mean | ops.Gate)

    def _launch(self, node: Node, memory: Memory) -> Launch:
        x, out = memory.buffers[node.inputs[0]].data, memory.buffers[node].data
        steps, scale = self._steps(node, memory), node.inputs[0].scale
        overflow = memory.overflow if node.scale is None else None  # INT8 saturates
        match node.op:
            case ops.Conv() | ops.Deconv() | ops.Project():
                second = memory.buffers[node.sources[1]].data if node.shortcut or node.inputs[1:] else None
                layer, chosen = self._conv(node), self.tile(node)
                others = [t for t in self.tiles(node) if t.splits == 1 and t != chosen._replace(splits=1)]
                first, *rest = (
                    self.convolve(x, second, out, *layer, tile, steps, memory.scratch, overflow)
                    for tile in (chosen, *others)
                )
                return replace(first, alternatives=tuple(rest))
            case ops.Mean() | ops.Gate():
                return gate.gate(
                    x, out, *self._gate(node), steps, memory.scratch, overflow, self._excite(node), scale
                )
            case ops.MaxPool(window, stride, padding, dilation):
                steps = steps if scale is None else [epilogue.scaling(scale), *steps]
                return pointwise.max_pool(x, out, window, stride, padding, dilation, steps, overflow)
        view = node.op if isinstance(node.op, ops.Resize | ops.Crop) else None
        read = _step(Step(ops.Add(), node.inputs[0], view), node.shape, memory)
        return pointwise.pointwise(out, [read, *steps], overflow)

    def _steps(self, node: Node, memory: Memory) -> list[epilogue.Step]:
        steps = [_step(step, node.unpooled, memory) for step in node.epilogue if step is not node.shortcut]
        return steps if node.scale is None else [*steps, epilogue.scaling(1 / node.scale)]

    @property
    def _card(self) -> Card:
        assert self.target.card
        return self.target.card

    def _conv(self, node: Node) -> tuple[filters.Filter, conv.Geometry]:
        op = _terms(node)[0]
        geometry = conv.Geometry(
            node.shape.n,
            node.unpooled.hw,
            node.shape.hw,
            padding=op.padding,
            gated=isinstance(node.op, ops.Project),
            crowded=any(value.scale for value in (node, *node.sources)) and self._crowds_int8(node),
        )
        if isinstance(op, ops.Conv):
            geometry = geometry._replace(stride=op.stride, pool=node.pool.window if node.pool else 1)
        else:
            geometry = geometry._replace(upsample=op.stride)
        dilation, groups = (op.dilation, op.groups) if isinstance(op, ops.Conv) else ((1, 1), 1)
        shortcut = node.convolutions[1] if node.shortcut else None
        if shortcut:
            geometry = geometry._replace(shortcut_stride=shortcut.stride)

        x, device = node.inputs[0], self.target.device

        def pack() -> filters.Filter:
            weight = _stored(op, device)[None] if isinstance(op, ops.Conv) else layouts.phases(op).to(device)
            pitch, dtype = self.target.pitch(x.shape.c), self.dtype if x.scale is None else torch.int8
            packed = filters.pack(weight, op.bias.to(device), pitch, dilation, dtype, groups)
            if shortcut:
                weight = _stored(shortcut, device).flatten(1)
                packed = filters.with_shortcut(packed, weight, shortcut.bias.to(device))
            if x.scale is None:
                return packed
            assert isinstance(op, ops.Conv) and op.scales is not None
            return filters.with_scales(packed, op.scales.to(device, torch.float32).flatten() * x.scale)

        sources = tuple(tensor for term in _terms(node) for tensor in (term.weight, term.bias))
        form = ("triton", self.dtype, dilation, groups, geometry.upsample, x.scale)
        return self.weights.get(sources, form, pack), geometry

    def _crowds_int8(self, node: Node) -> bool:
        """Hopper's fullest tiles have room only for a ReLU, and for an INT8 skip into an INT8 result."""
        steps = [step for step in node.epilogue if step is not node.shortcut]
        if node.scale and node.skip and node.skip.scale:
            steps = steps[1:]
        return self._card.capability == 90 and steps not in ([], [Step(ops.Activation("relu"))])

    def _gate(self, node: Node) -> tuple[gate.Dense | None, gate.Schedule]:
        dense, x, device = None, node.inputs[0].shape, self.target.device
        if isinstance(node.op, ops.Gate):
            weight, bias = node.op.weight, node.op.bias
            dense = self.weights.get(
                (weight, bias), "gate", lambda: gate.pack(weight.flatten(1).to(device), bias.to(device))
            )
        return dense, gate.schedule(x.n, x.h * x.w, x.c, dense, self._card)

    def _excite(self, node: Node) -> gate.Excite | None:
        if not isinstance(node.op, ops.Gate) or not node.op.excite:
            return None
        (activation, second), device = node.op.excite, self.target.device
        packed = self.weights.get(
            (second.weight, second.bias),
            ("excite", self.dtype),
            lambda: gate.pack_second(second.weight.flatten(1).to(device), second.bias.to(device), self.dtype),
        )
        return gate.Excite(epilogue.Step(activation.kind, numbers=activation.numbers), *packed)


def _terms(node: Node) -> Sequence[ops.Conv | ops.Deconv]:
    """The layers whose products make up the node's sum."""
    if isinstance(node.op, ops.Project):
        return [node.op.conv]
    return [node.op] if isinstance(node.op, ops.Deconv) else node.convolutions


def _stored(op: ops.Conv, device: torch.device) -> Tensor:
    """Its weights, or with scales their whole numbers."""
    weight = op.weight.to(device)
    return weight if op.scales is None else (weight / op.scales.to(device).view(-1, 1, 1, 1)).round_()


def _step(step: Step, shape: Shape, memory: Memory) -> epilogue.Step:
    if isinstance(step.op, ops.Activation):
        return epilogue.Step(step.op.kind, numbers=step.op.numbers)
    assert step.operand
    sampling = layouts.sampling(step, shape)
    kind = "add" if isinstance(step.op, ops.Add) else "mul"
    operand, one_channel = memory.buffers[step.operand].data, step.operand.shape.c < shape.c
    view = sampling and epilogue.Sampling(*sampling)
    return epilogue.Step(kind, operand, view, one_channel, scale=step.operand.scale)
