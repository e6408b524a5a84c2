"""The network on a CPU: torch's oneDNN convolutions, with packed weights, writing into the arena."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends.base import Launch, Memory
from fastseg.backends.pytorch import TorchBackend
from fastseg.ir import ANCHORS, Node, Shape, Step, ops


class CpuBackend(TorchBackend):
    name = "cpu"
    handles = (*ANCHORS, ops.MaxPool)

    def scratch_bytes(self, node: Node) -> int:
        n, c, h, w = node.unpooled
        return 4 * n * c * h * w if node.pool and self._is_onednn(node) else 0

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
        geometry = (op.padding, op.stride, op.dilation, op.groups)
        weight = self.weights.get(
            op.weight,
            ("onednn", geometry),
            lambda: torch.ops.mkldnn._reorder_convolution_weight(op.weight, *geometry, list(x.shape)),
        )
        # oneDNN computes y += conv(x), so a skip goes into y first. Its fused ReLU would turn NaN into 0.
        steps = list(node.epilogue)
        skip = steps.pop(0) if steps and isinstance(steps[0].op, ops.Add) else None

        def launch() -> None:
            if skip:
                y.copy_(reference.operand(skip, values, shape))
            else:
                y.zero_()
            torch.ops.mkldnn._convolution_pointwise_.binary(
                y, x, weight, op.bias, *geometry, "add", 1.0, None, [], None
            )
            for step in steps:
                _apply_in_place(step, y, values, shape)
            if node.pool:
                _pool_into(out, y, node.pool.window)

        return launch

    def _is_onednn(self, node: Node) -> bool:
        """oneDNN is reached through calls that take FP32 and the same padding on both sides."""
        if not isinstance(node.op, ops.Conv) or self.dtype != torch.float32:
            return False
        return torch.backends.mkldnn.is_available() and reference.is_symmetric(
            node.op, node.inputs[0].shape.hw, node.unpooled.hw
        )


def _apply_in_place(step: Step, y: Tensor, values: Mapping[Node, Tensor], shape: Shape) -> None:
    match step.op:
        case ops.Add():
            y.add_(reference.operand(step, values, shape))
        case ops.Mul():
            y.mul_(reference.operand(step, values, shape))
        case ops.Activation(kind):
            y.relu_() if kind == "relu" else y.sigmoid_()


def _pool_into(out: Tensor, y: Tensor, window: int) -> None:
    """torch's own max pool allocates its result, and an index for each value."""
    height, width = out.shape[2:]
    for tap in range(window * window):
        part = y[:, :, tap // window :: window, tap % window :: window][:, :, :height, :width]
        reached = out[:, :, : part.shape[2], : part.shape[3]]
        torch.maximum(reached, part, out=reached) if tap else reached.copy_(part)
