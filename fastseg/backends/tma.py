"""Convolutions on the Triton kernel with tensor descriptors, where that beats the one with pointers."""

import torch

from fastseg.backends.gpu import TritonBackend
from fastseg.ir import Node, ops
from fastseg.kernels import conv_tma, tiles


class TmaBackend(TritonBackend):
    name = "triton-tma"
    handles = (ops.Conv,)
    choices, convolve = staticmethod(conv_tma.choices), staticmethod(conv_tma.conv)

    def refusal(self, node: Node) -> str | None:
        """The same at every image size, so that a new one compiles nothing."""
        op = node.op
        assert isinstance(op, ops.Conv)
        if self.dtype != torch.float16:
            return "the descriptor kernel takes no FP32"
        if op.groups > 1:
            return "the descriptor kernel takes one group"
        inputs = node.sources[: 2 if node.shortcut else 1]
        itemsize = 2 if op.scales is None else 1
        if any(self.target.pitch(x.shape.c) * itemsize % tiles.LINE for x in inputs):
            return f"descriptors load {tiles.LINE // itemsize} channels at a time"
        if op.stride != (1, 1) and (op.window, op.padding) != ((1, 1), (0, 0)):
            return "one descriptor cannot pad a strided window at odd sizes"
        if isinstance(inputs[0].op, ops.Mean | ops.Gate):
            return "a rectangular tile is wasted on one pixel"
        reads = [step for step in node.epilogue if step.operand and step is not node.shortcut]
        if len(reads) > 1 or any(isinstance(step.view, ops.Resize) for step in reads):
            return "the descriptor kernel has registers for one operand, and not for a resized one"
        if not tiles.tma_wins(node.shape.c, op.weight[0].numel(), self._card):
            return "descriptors are not known to be faster here"
        return super().refusal(node)

    def _crowds_int8(self, node: Node) -> bool:
        """Descriptors free enough registers for an operand, but not for a curved activation."""
        kinds = {step.op.kind for step in node.epilogue if isinstance(step.op, ops.Activation)}
        return bool(kinds - {"relu", "clamp", "leaky_relu"})
