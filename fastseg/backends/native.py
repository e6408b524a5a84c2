"""Preprocessing and the mask on the CUDA C++ kernels, or on the same code compiled for the CPU."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg import extension
from fastseg.backends import layouts, masks
from fastseg.backends.base import Backend, Launch, Memory
from fastseg.backends.layouts import Taps
from fastseg.extension import native
from fastseg.ir import Node, Shape, Step, Yuv, describe, ops


@dataclass(frozen=True)
class Jobs:
    jobs: list[extension.Job]
    backend: Backend
    tables: list[Tensor]  # the jobs hold only their addresses

    def __call__(self) -> None:
        for job in self.jobs:
            extension.run(job, self.backend.target.device, self.backend.chained)


def native_step(step: Step, shape: Shape, image: Callable[[Node], native.Image]) -> native.Step:
    kind = step.op.kind if isinstance(step.op, ops.Activation) else type(step.op).__name__.lower()
    mode, origin, steps, centre = (step.operand and layouts.sampling(step, shape)) or (
        "crop",
        (0, 0),
        (1, 1),
        0,
    )
    return native.Step(
        native.Operation.__members__[kind],
        image(step.operand) if step.operand else native.Image(),
        step.operand is not None and step.operand.shape.c < shape.c,
        native.Sampling.__members__[mode],
        *origin,
        *steps,
        centre,
        *(step.op.numbers if isinstance(step.op, ops.Activation) else (0, 0)),
    )


def native_yuv(yuv: Yuv | None) -> native.Yuv:
    if yuv is None:
        return native.Yuv()
    return native.Yuv(
        *yuv.size, *yuv.chroma_size, *yuv.halvings, yuv.interleaved, *yuv.orientation, *yuv.colours
    )


class NativeBackend(Backend):
    handles: ClassVar[tuple[type, ...]] = (ops.Normalise, ops.Mask)
    uses_crew = True

    @property
    def name(self) -> str:
        return "cuda" if self.target.card else "c++"

    def refusal(self, node: Node) -> str | None:
        return self.target.cuda_problem

    def takes_slices(self, node: Node) -> bool:
        return True

    def configuration(self, node: Node, launch: Launch) -> Hashable | None:
        if self.target.card is None:
            return None
        x, before = node.inputs[0], _picture_size(node)
        size = node.op.size if isinstance(node.op, ops.Normalise) else node.shape.hw
        enlarges, shrinks = min(size[0] // before[0], size[1] // before[1]) >= 2, size < before
        deconvolves = (
            isinstance(node.op, ops.Mask) and masks.route(node, False, self.weights).deconv is not None
        )
        kind = describe(node), getattr(x.op, "dtype", None), x.shape.c, deconvolves
        return *kind, size == before, enlarges, shrinks

    def build(self, node: Node, memory: Memory) -> Launch:
        op, (x,) = node.op, node.inputs
        tables: list[Tensor] = []

        def address(table: Tensor) -> int:
            tables.append(table.to(self.target.device))
            return tables[-1].data_ptr()

        def table(starts: Tensor, weights: Tensor) -> native.Taps:
            used = (weights.any(2) * torch.arange(1, weights.shape[1] + 1, dtype=torch.int32)).amax(1)
            return native.Taps(address(torch.cat([starts, used])), address(weights), *weights.shape[:2])

        frame, result = memory.buffers[x].data, memory.buffers[node].data
        source, out = extension.image(frame, x.shape.c), extension.image(result, result.shape[3])
        on_cpu = self.target.card is None and self.dtype == torch.float32
        if isinstance(op, ops.Normalise):
            rows, columns = (
                table(*Taps.resize(_picture_size(node)[i], op.size[i], op.antialias).banded()) for i in (0, 1)
            )
            gain, offset = (
                address(torch.tensor(v + (0,) * 8, dtype=torch.float32)) for v in (op.gain, op.offset)
            )
            overflow = extension.address(memory.overflow)
            paired = native.Paired(op.pairing.stride, *op.pairing.padding) if op.pairing else native.Paired()
            job: extension.Job = native.PreprocessJob(
                source,
                out,
                native_yuv(op.yuv),
                paired,
                rows,
                columns,
                gain,
                offset,
                op.swap_red_and_blue,
                overflow,
                on_cpu and frame.dtype != torch.float32,
            )
        else:
            assert isinstance(op, ops.Mask)
            way = masks.route(node, on_cpu, self.weights)
            deconv = self._deconv(way.deconv) if way.deconv else native.Deconv()
            classes = op.classes, op.threshold is not None, op.threshold or 0
            job = native.MaskJob(
                source, out, table(*way.rows), table(*way.columns), deconv, *classes, way.in_runs, way.for_cpu
            )
        return Jobs([job], self, tables)

    def _deconv(self, op: ops.Deconv) -> native.Deconv:
        def pack() -> list[Tensor]:
            multiple = 8 if len(op.bias) <= 32 else 32  # the kernel takes up to 32 classes at a time
            spare = -len(op.bias) % multiple
            tensors = (layouts.phases(op).permute(0, 3, 4, 2, 1), op.bias)
            return [F.pad(tensor, (0, spare)).contiguous().to(self.target.device) for tensor in tensors]

        weight, bias = self.weights.get((op.weight, op.bias), ("mask", op.stride), pack)
        return native.Deconv(
            weight.data_ptr(), bias.data_ptr(), len(bias), *op.stride, *weight.shape[1:3], *op.padding
        )


def _picture_size(node: Node) -> tuple[int, int]:
    return (
        node.op.yuv.upright if isinstance(node.op, ops.Normalise) and node.op.yuv else node.inputs[0].shape.hw
    )
