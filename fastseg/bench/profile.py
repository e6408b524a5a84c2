"""Each launch's time, beside the least that its arithmetic and its bytes allow."""

import math
import statistics
from collections.abc import Callable
from functools import partial

import torch

from fastseg.bench.comparison import Record
from fastseg.bench.graphs import graphed
from fastseg.bench.timing import interleaved, measuring
from fastseg.engine import Engine
from fastseg.ir import Node, Shape, describe, ops
from fastseg.plan import Plan

COPY_BYTES = 2**28  # well past any cache
REPEATS = 20  # in one CUDA graph
REPLAYS = 7


def profile(engine: Engine) -> Record:
    """The engine must have run. Launches are timed in order, so that each reads what a real call gives it."""
    plan, device = engine.plan, engine.plan.target.device
    with measuring(device):
        rate, bandwidth = ceilings(device, plan.dtype)
        times = []
        for task, launch in zip(plan.tasks, engine.launches, strict=True):
            op = task.node.op
            with engine.trial():
                times.append(_seconds(launch, device, not isinstance(op, ops.Region) or op.capturable))
            launch()
    launches = []
    for task, seconds in zip(plan.tasks, times, strict=True):
        flops, moved = demands(task.node, plan)
        floor = max(flops / rate, moved / bandwidth)
        launches.append(
            {
                "layer": task.node.name,
                "output": str(task.node.shape),
                "backend": task.backend.name,
                "work": describe(task.node),
                "operations": flops,
                "bytes": moved,
                "us": 1e6 * seconds,
                "share": seconds / sum(times),
                "floor_us": 1e6 * floor,
                "over_floor": seconds / floor,
                "bound": "arithmetic" if flops / rate > moved / bandwidth else "memory",
            }
        )
    return {"operations_per_s": rate, "bytes_per_s": bandwidth, "launches": launches}


def demands(node: Node, plan: Plan) -> tuple[int, int]:
    """The operations in a node's products with weights, and the bytes of all that it reads and writes."""
    layers: list[tuple[object, Shape]] = [(node.op, node.unpooled)]
    if node.shortcut:
        layers.append((node.shortcut.view, node.unpooled))
    if isinstance(node.op, ops.Project):
        layers.append((node.op.conv, node.shape))
    if isinstance(node.op, ops.Gate) and node.op.excite:
        layers.append((node.op.excite[1], node.shape))
    if isinstance(node.op, ops.Mask):
        layers.append((node.op.upsample, node.shape.at(node.op.size)))
    flops, moved = 0, sum(plan.layouts[value].size for value in {node, *node.sources})
    for op, shape in layers:
        if isinstance(op, ops.Conv | ops.Deconv | ops.Gate):
            phases = math.prod(op.stride) if isinstance(op, ops.Deconv) else 1
            flops += 2 * shape.n * shape.h * shape.w * op.weight.numel() // phases
            moved += op.weight.numel() * plan.dtype.itemsize
    return flops, moved


def ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Operations a second in a large matrix product, and bytes read and written a second in a large copy."""
    if device.type == "cuda":
        a = torch.randn(4096, 4096, device=device, dtype=dtype)
        product, flops = partial(torch.mm, a, a.T, out=torch.empty_like(a)), 2 * len(a) ** 3
    else:  # as a convolution, because torch's matrix product reaches half the rate of some processors
        x, weight = torch.randn(1, 130, 130, 256).permute(0, 3, 1, 2), torch.randn(256, 256, 3, 3)
        product, flops = partial(torch.conv2d, x, weight), 2 * 128 * 128 * weight.numel()
    source = torch.rand(COPY_BYTES // 4, device=device)
    copy = partial(torch.neg, source, out=torch.empty_like(source))  # a kernel, as the launches are
    return flops / _seconds(product, device), 2 * COPY_BYTES / _seconds(copy, device)


def _seconds(launch: Callable[[], object], device: torch.device, capturable: bool = True) -> float:
    if device.type != "cuda" or not capturable:
        return statistics.median(interleaved([launch], device, 0.02)[0])
    replay = graphed(lambda: [launch() for _ in range(REPEATS)])
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:  # the first replay is not timed, and lets the host get ahead
        replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3 / REPEATS
