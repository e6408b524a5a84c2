"""Convolutions and deconvolutions on a CPU, on the kernels in csrc/cpu. docs/cpu.md has the design."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg import extension
from fastseg.backends import layouts
from fastseg.backends.base import Backend, Launch, Memory
from fastseg.backends.native import native_step
from fastseg.errors import InputError
from fastseg.extension import native
from fastseg.ir import Node, Step, ops
from fastseg.kernels import cpu, cpu_weights
from fastseg.passes.fuse import POOL_WINDOWS


def instruction_set() -> native.cpu.Kernels:
    """The fastest that this processor has, or the one that FASTSEG_CPU names."""
    sets = {kernels.name: kernels for kernels in native.cpu.supported_kernels()}
    wanted = os.environ.get("FASTSEG_CPU") or next(iter(sets))
    if wanted not in sets:
        raise InputError(f"FASTSEG_CPU is {wanted!r}, but this processor runs only {', '.join(sets)}")
    return sets[wanted]


@dataclass(frozen=True)
class Convolution:
    """A launch. Its work is cut anew when torch's number of threads changes, which changes no result."""

    kernels: native.cpu.Kernels
    method: cpu.Method
    weights: list[Tensor]  # the jobs hold only their addresses
    make_job: Callable[[int], native.cpu.Job]
    jobs: dict[int, native.cpu.Job] = field(default_factory=dict)

    def __call__(self) -> None:
        threads = torch.get_num_threads()
        self.kernels.convolve(self.job(threads), threads)

    def job(self, threads: int) -> native.cpu.Job:
        if threads not in self.jobs:
            self.jobs[threads] = self.make_job(threads)
        return self.jobs[threads]


@dataclass(frozen=True, eq=False)
class CpuBackend(Backend):
    kernels: native.cpu.Kernels = field(default_factory=instruction_set)

    name = "cpu"
    handles = (ops.Conv, ops.Deconv)
    uses_crew = True

    def refusal(self, node: Node) -> str | None:
        """Of the fusions that `specialise` offers, those that would lose time."""
        if node.shortcut and self.choose(replace(node, epilogue=()))[1] != "direct":
            return "only a direct convolution takes a shortcut"
        if (pool := node.pool) and pool.window > max(POOL_WINDOWS):
            return "the pool's window is too large for a patch"
        if pool and pool.overlaps and (node.inputs[0].shape.c > 4 or pool.window > 2 * pool.stride):
            return "only a stem is cheap enough to compute twice where pool windows overlap"
        return None

    def takes_slices(self, node: Node) -> bool:
        return True

    def workspace_bytes(self, launch: Convolution) -> int:
        threads = torch.get_num_threads()
        return threads * launch.kernels.scratch_bytes(launch.job(threads))

    def build(self, node: Node, memory: Memory) -> Launch:
        def image(value: Node) -> native.Image:
            return extension.image(memory.buffers[value].data, value.shape.c)

        op, (layer, method) = node.op, self.choose(node)
        assert isinstance(op, ops.Conv | ops.Deconv)
        weight, bias = self._packed(node, layer, method)
        filters = native.cpu.Filters(weight.data_ptr(), bias.data_ptr(), layer.groups, layer.channels)
        term = _term(
            image(node.inputs[0]), layer, layer.depth, layer.depth if isinstance(op, ops.Conv) else 0
        )
        steps, shortcut = list(node.epilogue), None
        match node.shortcut:
            case Step(_, Node() as x, ops.Conv() as projection):
                shortcut = _term(image(x), projection, x.shape.c, 0)
                del steps[0]

        # The usual epilogue is one pass over the sums.
        bounds = _bounds(steps.pop()) if steps and _bounds(steps[-1]) else None
        skip = native.Image()
        if node.skip and len(steps) == 1 and not node.pool:
            skip, steps = image(node.skip), []
        out = memory.buffers[node].data
        result = native.cpu.Result(
            image(node), out.stride(1), out.stride(0), skip, *(bounds or (-math.inf, math.inf))
        )
        others = [native_step(step, node.unpooled, image) for step in steps]
        pool = native.cpu.Slide(*layer.pool, node.pool.padding if node.pool else 0, 1)
        phases = list(zip(op.stride, op.padding, strict=True)) if isinstance(op, ops.Deconv) else [(1, 0)] * 2

        def make_job(threads: int) -> native.cpu.Job:
            patch, patches, panels = cpu.cut(layer, method, threads)
            share = native.cpu.Share(patches, panels, cpu.SLAB)
            rows, columns = (
                native.cpu.Axis(size, pool, count, padding % count, side)
                for size, (count, padding), side in zip(layer.size, phases, patch, strict=True)
            )
            kind = native.cpu.Method.__members__[method]
            return native.cpu.Job(
                kind, layer.fold, term, shortcut, filters, rows, columns, result, others, share
            )

        return Convolution(self.kernels, method, [weight, bias], make_job)

    def choose(self, node: Node) -> tuple[cpu.Layer, cpu.Method]:
        op, x, shape = node.op, node.inputs[0].shape, node.unpooled
        assert isinstance(op, ops.Conv | ops.Deconv)
        pool = (node.pool.window, node.pool.stride) if node.pool else (1, 1)
        vectors = self.kernels.lanes, self.kernels.panel
        if isinstance(op, ops.Deconv):
            size, window, padding = zip(*(_phase(op, axis, shape.hw[axis]) for axis in (0, 1)), strict=True)
            slide = window, (1, 1), padding, (1, 1)
            layer = cpu.Layer(
                x.n, x.hw, size, x.c, shape.c, math.prod(op.stride), *slide, pool, size, *vectors
            )
            return layer, cpu.method(layer)

        def grouped(groups: int, depth: int) -> cpu.Layer:
            slide = op.window, op.stride, op.padding, op.dilation
            channels = shape.c // groups
            return cpu.Layer(
                x.n, x.hw, shape.hw, depth, channels, groups, *slide, pool, node.shape.hw, *vectors
            )

        if 1 < op.groups == x.c == shape.c:
            return grouped(1, 1), "depthwise"
        # Narrow groups share a vector.
        fitting = max(self.kernels.lanes * op.groups // shape.c, 1)
        groups = op.groups // max(n for n in range(1, fitting + 1) if op.groups % n == 0)
        layer = grouped(groups, x.c // groups)
        return layer, cpu.method(layer, op.keeps_ties)

    def _packed(self, node: Node, layer: cpu.Layer, method: cpu.Method) -> tuple[Tensor, Tensor]:
        op, projections = node.op, node.convolutions[1:]
        assert isinstance(op, ops.Conv | ops.Deconv)
        terms = [op, *projections]

        def pack() -> Tensor:
            if isinstance(op, ops.Deconv):
                weight = layouts.phases(op).flatten(0, 1)
            else:
                together = 1 if method == "depthwise" else op.groups // layer.groups
                weight = cpu_weights.joined(op.weight, op.groups, together)
            if method == "winograd":
                return cpu_weights.winograd(layer, weight)
            if method == "narrow":
                return cpu_weights.narrow(layer, weight)
            return cpu_weights.direct(layer, [weight, *(term.weight for term in projections)])

        form = ("cpu", self.kernels.name, method, op.stride, isinstance(op, ops.Conv) and op.groups)
        biases = tuple(term.bias for term in terms)
        return (
            self.weights.get(tuple(term.weight for term in terms), form, pack),
            # The kernels read whole vectors.
            self.weights.get(biases, "cpu bias", lambda: F.pad(torch.stack(biases).sum(0), (0, 16))),
        )


def _term(x: native.Image, op: ops.Conv | cpu.Layer, depth: int, group_step: int) -> native.cpu.Term:
    down, across = map(native.cpu.Slide, op.window, op.stride, op.padding, op.dilation)
    return native.cpu.Term(x, down, across, depth, group_step)


def _phase(op: ops.Deconv, axis: int, size: int) -> tuple[int, int, int]:
    """The outputs, taps and padding of the convolution that makes one phase of a deconvolution."""
    skipped, padding = divmod(op.padding[axis], op.stride[axis])
    taps = math.ceil(op.weight.shape[2 + axis] / op.stride[axis])
    return math.ceil((size + padding) / op.stride[axis]), taps, taps - 1 - skipped


def _bounds(step: Step) -> tuple[float, float] | None:
    match step.op:
        case ops.Activation("relu"):
            return 0.0, math.inf
        case ops.Activation("clamp", bounds):
            return bounds
    return None
