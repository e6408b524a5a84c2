"""Depthwise convolutions on their own Triton kernel. Those that it refuses run as grouped ones."""

from fastseg.backends.base import Memory
from fastseg.backends.gpu import TritonBackend
from fastseg.ir import Node, ops
from fastseg.kernels import depthwise
from fastseg.kernels.launch import Launch
from fastseg.kernels.tiles import Tile


class DepthwiseBackend(TritonBackend):
    name = "depthwise"
    handles = (ops.Conv,)

    def refusal(self, node: Node) -> str | None:
        op = node.op
        assert isinstance(op, ops.Conv)
        if not 1 < op.groups == node.shape.c == node.inputs[0].shape.c:
            return "the layer is not depthwise"
        if node.pool or node.shortcut:
            return "the depthwise kernel takes no pool and no shortcut"
        return "the window is too tall for the registers" if op.window[0] > depthwise.MOST_ROWS else None

    def tiles(self, node: Node) -> list[Tile]:
        return []

    def scratch_bytes(self, node: Node) -> int:
        return 0

    def _launch(self, node: Node, memory: Memory) -> Launch:
        op, device = node.op, self.target.device
        assert isinstance(op, ops.Conv)
        weights = self.weights.get(
            (op.weight, op.bias),
            "depthwise",
            lambda: depthwise.pack(op.weight.to(device), op.bias.to(device)),
        )
        x, out = (memory.buffers[value].data for value in (node.inputs[0], node))
        cells, steps = memory.cells.data if memory.cells else None, self._steps(node, memory)
        return depthwise.depthwise(
            x, out, cells, weights, op.stride, op.padding, op.dilation, steps, memory.overflow
        )
