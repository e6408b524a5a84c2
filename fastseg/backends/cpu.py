"""The network on a CPU: torch's oneDNN convolutions, with packed weights, writing into the arena."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends.base import Launch, Memory
from fastseg.backends.pytorch import TorchBackend
from fastseg.ir import ANCHORS, Node, Shape, Step, ops


class CpuBackend(TorchBackend):
    name = "cpu"
    handles = (*ANCHORS, ops.MaxPool, ops.Winners, ops.Unpool, ops.Channels)

    def takes_slices(self, node: Node) -> bool:
        return not self._is_onednn(node)

    def scratch_bytes(self, node: Node) -> int:
        return 4 * math.prod(node.unpooled) if node.pool and self._is_onednn(node) else 0

    def build(self, node: Node, memory: Memory) -> Launch:
        if not self._is_onednn(node):
            return super().build(node, memory)
        op, shape = node.op, node.unpooled
        assert isinstance(op, ops.Conv)
        values = {source: memory.buffers[source].nchw for source in node.sources}
        x, out = values[node.inputs[0]], memory.buffers[node].nchw
        y = out
        if node.pool:
            y = memory.scratch.view(torch.float32).view(shape.n, *shape.hw, shape.c).permute(0, 3, 1, 2)
        example, padding = reference.padded(x, op, shape.hw)
        geometry = (padding, op.stride, op.dilation, op.groups)
        weight = self.weights.get(
            op.weight,
            ("onednn", geometry),
            lambda: torch.ops.mkldnn._reorder_convolution_weight(op.weight, *geometry, list(example.shape)),
        )
        # oneDNN computes y += conv(x), so a skip goes into y first. Its fused ReLU would turn NaN into 0.
        steps = list(node.epilogue)
        skip = steps.pop(0) if steps and isinstance(steps[0].op, ops.Add) else None
        # An activation commutes with the pool, after which there is less to do.
        last = [steps.pop()] if steps and steps[-1].op == ops.Activation("relu") else []

        def launch() -> None:
            if skip:
                y.copy_(reference.operand(skip, values, shape))
            else:
                y.zero_()
            source = reference.padded(x, op, shape.hw)[0].contiguous(memory_format=torch.channels_last)
            torch.ops.mkldnn._convolution_pointwise_.binary(
                y, source, weight, op.bias, *geometry, "add", 1.0, None, [], None
            )
            _apply_in_place(steps, y, values, shape)
            if node.pool:
                _pool_into(out, y, node.pool.window)
            _apply_in_place(last, out, values, shape)

        return launch

    def _is_onednn(self, node: Node) -> bool:
        return (
            isinstance(node.op, ops.Conv)
            and self.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
        )


def _apply_in_place(steps: list[Step], y: Tensor, values: Mapping[Node, Tensor], shape: Shape) -> None:
    for step in steps:
        match step.op:
            case ops.Add():
                y.add_(reference.operand(step, values, shape))
            case ops.Mul():
                y.mul_(reference.operand(step, values, shape))
            case ops.Activation("relu"):
                y.relu_()
            case _:
                y.copy_(reference.apply(step.op, [y], shape))


def _pool_into(out: Tensor, y: Tensor, window: int) -> None:
    """Overwrites `y`. torch's own max pool allocates its result, and an index for each value."""
    for axis in (2, 3):  # whole rows first, which are contiguous
        first, *others = (y.movedim(axis, 0)[tap::window][: out.shape[axis]] for tap in range(window))
        for other in others:
            torch.maximum(first[: len(other)], other, out=first[: len(other)])
        y = first.movedim(0, axis)
    out.copy_(y)
