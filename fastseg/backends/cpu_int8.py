"""Nodes with INT8 values on a CPU: oneDNN's integer convolution, or the FP32 kernels between conversions."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends.base import Backend, Buffer, Launch, Memory
from fastseg.backends.cpu import CpuBackend
from fastseg.backends.layers import CpuLayerBackend
from fastseg.ir import Node, Step, ops

RELU = Step(ops.Activation("relu"))
SPARE = 64  # bytes, because the C++ kernels read whole vectors


class CpuInt8Backend(Backend):
    name = "cpu"
    handles = (*CpuBackend.handles, *CpuLayerBackend.handles)

    def takes_int8(self, node: Node) -> bool:
        return True

    def takes_slices(self, node: Node) -> bool:
        return True

    def refusal(self, node: Node) -> str | None:
        if node.shortcut and _is_integer(node):
            return "oneDNN sums one convolution at a time"
        return self._kernels(node).refusal(node)

    def scratch_bytes(self, node: Node) -> int:
        if _is_integer(node):
            return 0
        return sum(map(_wide_bytes, _narrow(node))) + self._kernels(node).scratch_bytes(node)

    def build(self, node: Node, memory: Memory) -> Launch:
        return self._integer(node, memory) if _is_integer(node) else self._converting(node, memory)

    def _kernels(self, node: Node) -> Backend:
        kind = CpuBackend if isinstance(node.op, CpuBackend.handles) else CpuLayerBackend
        return kind(self.target, self.dtype, self.weights)

    def _converting(self, node: Node, memory: Memory) -> Launch:
        scratch, wide = memory.scratch, {}
        for value in _narrow(node):
            (n, c, h, w), size = value.shape, _wide_bytes(value)
            wide[value] = Buffer(scratch[: 4 * n * c * h * w].view(torch.float32).view(n, h, w, c), c)
            scratch = scratch[size:]
        kernel = self._kernels(node).build(
            node, replace(memory, buffers={**memory.buffers, **wide}, scratch=scratch)
        )
        sources = [(memory.buffers[x].data, wide[x].data, x.scale) for x in wide if x is not node and x.scale]

        def launch() -> None:
            for levels, place, scale in sources:
                place.copy_(levels).mul_(scale)
            kernel()
            if node in wide:
                _store(wide[node].data, node.scale, memory.buffers[node].data)

        return launch

    def _integer(self, node: Node, memory: Memory) -> Launch:
        (x,), (conv,) = node.inputs, node.convolutions
        source, out = memory.buffers[x], memory.buffers[node]
        assert x.scale
        # oneDNN takes unsigned inputs only, so signed ones are moved up by 128.
        zero = 0 if _is_positive(x) else 128
        _, padding = reference.padded(torch.empty(x.shape, device="meta"), conv, node.unpooled.hw)
        convolve = self.weights.get(
            (conv.weight, conv.bias),
            ("onednn", conv.stride, padding, conv.dilation, x.scale, zero),
            lambda: _prepared(replace(conv, padding=padding), x.scale or 1, zero),
        )
        sums = Node(ops.Input(), (), node.unpooled)
        rest = replace(node, op=ops.Identity(), inputs=(sums,), scale=None)
        operands = {value: memory.buffers[value] for value in rest.sources[1:]}
        plain = node.epilogue == (RELU,) and not node.pool
        skip = node.skip if node.epilogue[1:] == (RELU,) and not node.pool else None

        def launch() -> None:
            levels = reference.padded(source.nchw, conv, node.unpooled.hw)[0].view(torch.uint8)
            levels = (levels ^ zero if zero else levels).contiguous(memory_format=torch.channels_last)
            if plain and node.scale:
                out.nchw.copy_(convolve(levels, node.scale, 0, torch.int8, "relu", [], ""))
                return
            y = convolve(levels, 1.0, 0, torch.float32, "none", [], "")
            if skip:
                y = y.add_(operands[skip].nchw, alpha=skip.scale or 1).relu_()
            else:
                y = reference.evaluate(rest, {sums: y} | {value: at.read() for value, at in operands.items()})
            _store(y, node.scale, out.nchw)

        return launch


def _is_integer(node: Node) -> bool:
    """Whether oneDNN's convolution is exact here, and faster than ours in FP32."""
    return isinstance(node.op, ops.Conv) and node.op.scales is not None and has_exact_products()


@functools.cache
def has_exact_products() -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, which saturate. And VNNI may be off."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()):
        return False
    conv = ops.Conv(torch.full((16, 64, 3, 3), 127.0), torch.zeros(16), scales=torch.ones(16))
    x = torch.full((1, 64, 8, 8), 255, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    y = _prepared(conv, 1.0, 128)(x, 1.0, 0, torch.float32, "none", [], "")
    return bool((y == 127 * 127 * 64 * 9).all())


def _prepared(conv: ops.Conv, scale: float, zero: int) -> Callable[..., Tensor]:
    """It takes the input, and then oneDNN's arguments from the result's scale on."""
    assert conv.scales is not None
    levels = (conv.weight / conv.scales.view(-1, 1, 1, 1)).round_().to(torch.int8).contiguous()
    geometry = conv.stride, conv.padding, conv.dilation, 1
    packed = torch.ops.onednn.qconv_prepack(levels, conv.scales, scale, zero, *geometry)
    weights = packed, conv.scales, torch.zeros(len(levels), dtype=torch.int64), conv.bias.contiguous()

    def convolve(x: Tensor, *result: Any) -> Tensor:
        return torch.ops.onednn.qconv2d_pointwise(x, scale, zero, *weights, *geometry, *result)

    return convolve


def _is_positive(x: Node) -> bool:
    if isinstance(x.op, ops.Concat | ops.MaxPool):
        return all(map(_is_positive, x.inputs))
    return x.epilogue[-1:] == (RELU,) or (isinstance(x.op, ops.Paste) and _is_positive(x.inputs[0]))


def _store(y: Tensor, scale: float | None, place: Tensor) -> None:
    """As `Buffer.write`, but in `y`'s own memory."""
    place.copy_(y.mul_(1 / scale).round_().clamp_(-127, 127) if scale else y)


def _narrow(node: Node) -> list[Node]:
    return [value for value in dict.fromkeys((node, *node.sources)) if value.scale]


def _wide_bytes(value: Node) -> int:
    return 4 * math.prod(value.shape) + SPARE
