"""Any node, through the reference: the fallback, and FP16 on a CPU."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends.base import Backend, Launch, Memory
from fastseg.ir import Graph, Node, ops


class TorchBackend(Backend):
    """Computes in FP32. With FP16 it rounds weights and results where the GPU kernels do."""

    name = "torch"

    def takes_slices(self, node: Node) -> bool:
        return True

    def build(self, node: Node, memory: Memory) -> Launch:
        moved = self.moved(node)
        sources = {source: memory.buffers[source].nchw for source in node.sources}
        out, overflow = memory.buffers[node], memory.overflow
        result, spare = out.nchw, out.data[..., out.channels :]

        def launch() -> None:
            result.copy_(reference.evaluate(moved, {source: x.float() for source, x in sources.items()}))
            if spare.numel():
                spare.zero_()
            if overflow is not None and result.dtype == torch.float16:
                overflow.bitwise_or_(~result.isfinite().all())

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

                def pack() -> Tensor:
                    return weight.to(device, self.dtype).float().contiguous(memory_format=torch.channels_last)

                return replace(
                    value,
                    weight=self.weights.get(weight, ("torch", self.dtype), pack),
                    bias=self._moved(bias),
                )
            case Graph():
                return value.map(self.moved)
            case Tensor():
                return self.weights.get(value, "device", lambda: value.to(device))
            case torch.device():  # the model was traced on the CPU
                return device
            case tuple():
                return tuple(map(self._moved, value))
        if is_dataclass(value) and type(value).__module__ == ops.__name__ and not isinstance(value, type):
            return replace(value, **{f.name: self._moved(getattr(value, f.name)) for f in fields(value)})
        return value
