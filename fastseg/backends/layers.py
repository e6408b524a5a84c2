"""Pools, norms, resizes and copies on the CUDA C++ kernels, or on the same code compiled for the CPU."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fastseg import extension
from fastseg.backends.base import Launch, Memory
from fastseg.backends.native import Jobs, NativeBackend, native_step
from fastseg.backends.windows import Windows, unchanged, windows
from fastseg.extension import native
from fastseg.ir import Node, Shape, Step, describe, ops
from fastseg.target import Target

SMALL_WINDOW = 32  # pixels. A larger window is taken along the rows first, and then down them.
LONG_SIDE, FEW_VALUES = 16, 2**20  # when a GPU's threads share each window
SLAB, MOST_SLABS = 256, 256  # the fewest pixels that a group norm sums at a time, and the most such sums

WINDOWED = (ops.AvgPool, ops.MaxPool, ops.Resample, ops.Extend, ops.Mean, ops.Gate)


class LayerBackend(NativeBackend):
    handles: ClassVar[tuple[type, ...]] = (
        ops.AvgPool, ops.MaxPool, ops.Resample, ops.Extend, ops.Winners, ops.Unpool, ops.GroupNorm,
        ops.AcrossChannels, ops.Channels,
    )  # fmt: skip

    def refusal(self, node: Node) -> str | None:
        if len(node.epilogue) > native.Result.most_steps:
            return f"the kernel fuses at most {native.Result.most_steps} steps"
        match node.op:
            case ops.MaxPool(window) if self.target.card and math.prod(window) <= SMALL_WINDOW:
                return "small max pools are Triton's"
            case ops.Unpool() if self.dtype != torch.float32 and not all(x.inputs for x in node.inputs):
                return "no kernel for unpooling values of another precision than their winners"
        return super().refusal(node)

    def scratch_bytes(self, node: Node) -> int:
        return 4 * sum(_floats(shape, self.target) for shape in _temporaries(node))

    def configuration(self, node: Node, launch: Launch) -> Hashable | None:
        if self.target.card is None:
            return None
        sources = tuple((x.shape.c <= 4, not x.inputs) for x in node.sources)  # which settle their layouts
        shares = [_is_shared(*each) for each in _passes(node)]
        whole_vectors = node.shape.c % 8 == getattr(node.op, "start", 0) % 8 == 0
        return describe(node), sources, *shares, whole_vectors

    def build(self, node: Node, memory: Memory) -> Launch:
        site = _Site(node, memory, self.target)
        return Jobs(self._jobs(node, site), self, site.tables)

    def _jobs(self, node: Node, site: "_Site") -> list[extension.Job]:
        x = site.image(node.inputs[0])
        match node.op:
            case ops.Winners() as pool:
                return [native.WinnersJob(x, _window(pool), site.output())]
            case ops.Unpool(pool, size):
                return [native.UnpoolJob(x, site.image(node.inputs[1]), _window(pool), *size, site.output())]
            case ops.AcrossChannels(kind, eps):
                return [native.AcrossJob(x, native.Across.__members__[kind], eps, site.result())]
            case ops.GroupNorm(groups, eps):
                (_, sums), (statistics, _) = site.temporaries()
                moments = native.MomentsJob(x, _slab(node.shape), sums)
                return [
                    native.StatisticsJob(moments, statistics, groups, eps),
                    native.GroupNormJob(x, statistics, site.result()),
                ]
            case ops.Channels(start):
                return [native.ChannelsJob(site.image(node.inputs[0], start, node.shape.c), site.output())]
        jobs: list[extension.Job] = []
        ends = [(image, native.Result(output, [])) for image, output in site.temporaries()]
        for (rows, columns, shape), (image, result) in zip(
            _passes(node), [*ends, (x, site.result())], strict=False
        ):
            options = isinstance(node.op, ops.MaxPool), _is_shared(rows, columns, shape)
            taps = site.taps(rows), site.taps(columns), rows.dilation, columns.dilation
            jobs.append(native.WindowJob(x, *taps, *options, result))
            x = image
        return jobs


class CpuLayerBackend(LayerBackend):
    """For FP32. It also takes the layers that Triton has on a GPU."""

    handles = (*LayerBackend.handles, ops.Identity, ops.Resize, ops.Crop, ops.Mean, ops.Gate)

    def refusal(self, node: Node) -> str | None:
        if isinstance(node.op, ops.Gate) and node.op.excite:
            return "a launch costs too little for a second dense layer to share one"
        if isinstance(node.op, ops.AcrossChannels) and node.shape.c > native.AcrossJob.most_channels_on_cpu:
            return f"the kernel takes at most {native.AcrossJob.most_channels_on_cpu:,} channels"
        return super().refusal(node)

    def _jobs(self, node: Node, site: "_Site") -> list[extension.Job]:
        match node.op:
            case ops.Identity() | ops.Resize() | ops.Crop():
                read = Step(ops.Add(), node.inputs[0], None if isinstance(node.op, ops.Identity) else node.op)
                return [native.ViewJob(native_step(read, node.shape, site.image), site.result())]
            case ops.Channels(start) if site.memory.buffers[node].data.shape[3] == node.shape.c:
                part = site.image(node.inputs[0], start, node.shape.c)
                copy = native_step(Step(ops.Add(), node), node.shape, lambda _: part)
                return [native.ViewJob(copy, site.result())]
            case ops.Gate(weight, bias):

                def pack() -> Tensor:
                    rows = torch.cat([weight.flatten(1).T, bias[None]]).flatten()
                    return torch.cat([rows, torch.zeros(16)])  # the kernel reads whole vectors

                packed = self.weights.get((weight, bias), "dense", pack)[:-16].view(1, 1, -1, len(bias))
                means, _ = site.temporaries()[-1]
                dense = native.DenseJob(means, extension.image(packed, len(bias)), site.result())
                return [*super()._jobs(node, site), dense]
        return super()._jobs(node, site)


@dataclass
class _Site:
    """One node's memory, as the kernels take it."""

    node: Node
    memory: Memory
    target: Target
    tables: list[Tensor] = field(default_factory=list)

    def image(self, value: Node, start: int = 0, channels: int | None = None) -> native.Image:
        return extension.image(self.memory.buffers[value].data[..., start:], channels or value.shape.c)

    def output(self) -> native.Output:
        return self._output(self.memory.buffers[self.node].data, self.node.shape.c)

    def result(self) -> native.Result:
        steps = [native_step(step, self.node.shape, self.image) for step in self.node.epilogue]
        return native.Result(self.output(), steps)

    def temporaries(self) -> list[tuple[native.Image, native.Output]]:
        found, scratch = [], self.memory.scratch
        for shape in _temporaries(self.node):
            size = 4 * _floats(shape, self.target)
            data, scratch = scratch[:size].view(torch.float32).view(shape.n, *shape.hw, -1), scratch[size:]
            found.append((extension.image(data, shape.c), self._output(data, shape.c)))
        return found

    def taps(self, along: Windows) -> native.Taps:
        arrays = np.concatenate([along.first, along.used]).astype(np.int32), along.weights.astype(np.float32)
        starts, weights = (torch.from_numpy(array).to(self.target.device) for array in arrays)
        self.tables += starts, weights
        return native.Taps(starts.data_ptr(), weights.data_ptr(), *weights.shape)

    def _output(self, data: Tensor, channels: int) -> native.Output:
        padded, overflow = self.target.card is not None, extension.address(self.memory.overflow)
        return native.Output(extension.image(data, channels), data.shape[3], padded, overflow)


def _passes(node: Node) -> list[tuple[Windows, Windows, Shape]]:
    """The windows and the result of each launch that moves one."""
    if not isinstance(node.op, WINDOWED):
        return []
    x = node.inputs[0].shape
    shape = x.at(node.shape.hw)
    rows, columns = (windows(node.op, axis, x.hw[axis], shape.hw[axis]) for axis in (0, 1))
    if rows.longest * columns.longest <= max(SMALL_WINDOW, rows.longest, columns.longest):
        return [(rows, columns, shape)]
    return [(unchanged(x.h), columns, x._replace(w=shape.w)), (rows, unchanged(shape.w), shape)]


def _temporaries(node: Node) -> list[Shape]:
    """The FP32 values between a node's launches."""
    if isinstance(node.op, ops.GroupNorm):
        slabs = math.ceil(math.prod(node.shape.hw) / _slab(node.shape))
        return [node.shape.at((slabs, 2)), node.shape.at((1, 2))]
    shapes = [shape for *_, shape in _passes(node)]
    return shapes if isinstance(node.op, ops.Gate) else shapes[:-1]


def _is_shared(rows: Windows, columns: Windows, shape: Shape) -> bool:
    return max(rows.longest, columns.longest) >= LONG_SIDE and math.prod(shape) <= FEW_VALUES


def _slab(shape: Shape) -> int:
    return max(SLAB, math.ceil(shape.h * shape.w / MOST_SLABS))


def _floats(shape: Shape, target: Target) -> int:
    return math.prod(shape._replace(c=target.pitch(shape.c)))


def _window(pool: ops.Winners) -> native.Window:
    return native.Window(*pool.window, *pool.stride, *pool.padding)
