"""Any node or region, through the reference: the last resort, and FP16 on a CPU."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends.base import Backend, Buffer, Launch, Memory
from fastseg.ir import ANCHORS, Graph, Node, ops
from fastseg.ir.parts import with_parts


class TorchBackend(Backend):
    """Computes in FP32. With FP16 it rounds the weights of convolutions, and what it stores."""

    name = "torch"

    def takes_slices(self, node: Node) -> bool:
        return True

    def build(self, node: Node, memory: Memory) -> Launch:
        moved = self.moved(node)
        sources = {source: memory.buffers[source] for source in node.sources}
        outputs = memory.results or (memory.buffers[node],)
        places = [(out, out.data[..., out.channels :]) for out in outputs]

        def launch() -> None:
            values = {source: x.read() for source, x in sources.items()}
            if isinstance(moved.op, ops.Region):
                results = reference.run(moved.op.graph, *(values[x] for x in node.inputs))
            else:
                results = [reference.evaluate(moved, values)]
            for (place, spare), result in zip(places, results, strict=True):
                place.write(result)
                if spare.numel():
                    spare.zero_()
            flag_overflow(outputs, memory.overflow)

        return launch

    def moved(self, node: Node) -> Node:
        """The node with its weights on the device."""
        steps = tuple(replace(step, view=self._moved(step.view)) for step in node.epilogue)
        return replace(node, op=self._moved(node.op), epilogue=steps)

    def _moved(self, value: Any) -> Any:
        """An op, or any part of one, with its tensors on the device."""
        device = self.target.device
        match value:
            case ops.Conv(weight, bias) | ops.Deconv(weight, bias):
                rounding = self.dtype if getattr(value, "scales", None) is None else torch.float32

                def pack() -> Tensor:
                    return weight.to(device, rounding).float().contiguous(memory_format=torch.channels_last)

                return replace(
                    value,
                    weight=self.weights.get(weight, ("torch", self.dtype), pack),
                    bias=self._moved(bias),
                )
            case ops.Constant(constant):  # it may belong to one input size, and must not outlive that
                return ops.Constant(constant.to(device))
            case Graph():
                return value.map(self.moved)
            case Tensor():
                return self.weights.get(value, "device", lambda: value.to(device))
            case torch.device():  # the model was traced on the CPU
                return device
        return with_parts(value, self._moved)


class RoundingBackend(TorchBackend):
    """FP16 on a CPU. It stands for the GPU's kernels, so it rounds each result and is no fallback."""

    name = "cpu"
    handles = (*ANCHORS, ops.MaxPool, ops.Winners, ops.Unpool, ops.Channels)

    def takes_int8(self, node: Node) -> bool:
        return True


def flag_overflow(outputs: Iterable[Buffer], flag: Tensor | None) -> None:
    for out in outputs:
        if flag is not None and out.data.dtype == torch.float16:
            flag.bitwise_or_(~out.nhwc.isfinite().all())
