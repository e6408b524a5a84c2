"""A region as ONNX. TensorRT's networks are strongly typed, so this decides each layer's precision."""

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastseg import reference
from fastseg.ir import Graph, Node, ops
from fastseg.ir.parts import tensors_in, with_tensors
from fastseg.onnx_export import onnx_file

# Under FP16, products run in FP16, ops that are as exact in it keep their inputs' type, and the rest run in
# FP32: norms, softmaxes, long sums, powers and whatever we do not know.
_PRODUCTS = re.compile(r"conv(_transpose)?\dd|linear|matmul|b?mm|einsum|scaled_dot_product_attention")
_EXACT = re.compile(
    r"permute|transpose|t|movedim|slice|select|split\w*|chunk|unbind|getitem|cat|stack|roll|flip|expand\w*"
    r"|repeat|pad|pixel_\w+|add|sub|mul|neg|maximum|minimum|amax|max_pool\dd"
)
_WIDE = (ops.GroupNorm, ops.AcrossChannels, ops.Mean, ops.Gate, ops.AvgPool, ops.Resample)


class Port(NamedTuple):
    """How an input or an output lies in memory: N x H x W x pitch."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Part:
    """All that an engine is built from."""

    graph: Graph
    dtype: torch.dtype
    inputs: Sequence[Port]
    outputs: Sequence[Port]

    @property
    def names(self) -> tuple[list[str], list[str]]:
        return [f"input_{i}" for i in range(len(self.inputs))], [
            f"output_{i}" for i in range(len(self.outputs))
        ]

    def onnx(self) -> AbstractContextManager[str]:
        inputs, outputs = self.names
        examples = (torch.empty(port.shape, dtype=port.dtype) for port in self.inputs)
        return onnx_file(_Module(self).eval(), dict(zip(inputs, examples, strict=True)), outputs)


class _Module(nn.Module):
    """Reads and writes our layout, so that TensorRT can fuse or drop the transpositions."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        half = part.dtype == torch.float16
        # Converted here, since the exporter would keep both the weights and their casts.
        halves = {node: _in_half(node) for node in part.graph.nodes if half and _may_narrow(node)}
        self.run = functools.partial(_run, part, halves)

    def forward(self, *buffers: Tensor) -> tuple[Tensor, ...]:
        with _PublicConvolution():
            return self.run(buffers)


class _PublicConvolution(TorchFunctionMode):
    """The exporter does not know the form that the reference calls."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.convolution(*args[:9]) if func is torch._convolution else func(*args, **kwargs or {})


def _run(part: Part, halves: Mapping[Node, Node], buffers: Sequence[Tensor]) -> tuple[Tensor, ...]:
    def compute(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        if isinstance(node.op, ops.Constant):
            return node.op.value
        varying = [values[x] for x in node.sources if not isinstance(x.op, ops.Constant)]
        narrow = node in halves and (_is_product(node) or all(x.dtype == torch.float16 for x in varying))
        dtype = torch.float16 if narrow else torch.float32
        return reference.evaluate(
            halves[node] if narrow else node, {x: values[x].to(dtype) for x in node.sources}
        )

    inputs = (x[..., : part.graph.inputs[i].shape.c].permute(0, 3, 1, 2) for i, x in enumerate(buffers))
    outputs = reference.run(part.graph, *inputs, compute=compute)
    return tuple(
        F.pad(y.to(dtype).permute(0, 2, 3, 1), (0, shape[3] - y.shape[1]))
        for y, (shape, dtype) in zip(outputs, part.outputs, strict=True)
    )


def _all_calls_match(pattern: re.Pattern[str], op: ops.Foreign) -> bool:
    return all(pattern.fullmatch(call.function.__name__.partition(".")[0].rstrip("_")) for call in op.calls)


def _is_product(node: Node) -> bool:
    if isinstance(node.op, ops.Foreign):
        return _all_calls_match(_PRODUCTS, node.op)
    return isinstance(node.op, ops.Conv | ops.Deconv | ops.Project)


def _may_narrow(node: Node) -> bool:
    if isinstance(node.op, ops.Foreign):
        suits = _is_product(node) or _all_calls_match(_EXACT, node.op)
    else:
        suits = bool(node.inputs) and not isinstance(node.op, _WIDE)
    constants = [x.op for x in node.sources if isinstance(x.op, ops.Constant)]
    return suits and all(
        map(_fits_half, tensors_in((node.op, *(step.view for step in node.epilogue), *constants)))
    )


def _fits_half(x: Tensor) -> bool:
    return not x.is_floating_point() or torch.equal(x.half().isinf(), x.isinf())


def _in_half(node: Node) -> Node:
    def half(x: Tensor) -> Tensor:
        return x.half() if x.is_floating_point() else x

    steps = tuple(replace(step, view=with_tensors(step.view, half)) for step in node.epilogue)
    return replace(node, op=with_tensors(node.op, half), epilogue=steps)
