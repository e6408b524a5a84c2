"""Compiles models' Triton kernels for a card that is not here, and prints what came out, as JSON.

It is a program of its own because the tests' process runs Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import ir_layers as ir
import torch
import triton
from support import compiled
from torch import nn
from torchvision.models.resnet import BasicBlock
from triton.backends.compiler import GPUTarget

from fastseg.backends import Buffer, Memory
from fastseg.engine import selfcheck
from fastseg.kernels import conv, filters
from fastseg.kernels.launch import Launch
from fastseg.target import Card, Target

CARDS = {
    80: Card("A100", 80, 108, 166912),
    89: Card("L40S", 89, 142, 101376),
    90: Card("H100", 90, 132, 232448),
    120: Card("RTX 5090", 120, 170, 101376),
}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def absent(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    selfcheck._check = lambda *_: None  # nothing can run
    return Target(torch.device("cpu"), CARDS[capability])


def chain_every_launch():
    from fastseg.backends.gpu import TritonBackend

    build = TritonBackend.build
    TritonBackend.build = lambda self, *args: build(replace(self, chained=True), *args)


def launches_of(fast, shape):
    return [launch for launch in fast.engine(torch.zeros(shape)).launches if isinstance(launch, Launch)]


def pooled_into_rectangles(card):
    """At even and odd pixels of buffers of even and odd widths, where a pixel is 8 bytes."""
    weights = filters.pack(torch.zeros(1, 4, 8, 1, 1), torch.zeros(4), 8, (1, 1), torch.float16)
    geometry = conv.Geometry(2, (6, 6), (3, 3), pool=2)
    x, scratch = torch.zeros(2, 6, 6, 8).half(), torch.zeros(0)
    for left, width in [(0, 3), (1, 6), (2, 7)]:
        out = torch.zeros(2, 4, width, 4).half()[:, :3, left : left + 3]
        yield conv.conv(
            x, None, out, weights, geometry, conv.choices(weights, geometry, card)[0], [], scratch, None
        )


def kernels_of(launches):
    """By hash, with the constants that each was compiled for."""
    return {
        kernel.hash: (kernel, variant.constants)
        for launch in launches
        for kernel, variant in zip(launch.compile(), (launch, *launch.alternatives), strict=True)
    }


def report(kernel, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "constants": constants,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "mma": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)\b", ptx))),
        "async_copies": "cp.async" in ptx,
        "bulk_copies": "cp.async.bulk.tensor" in ptx,
        "operands_in_registers": bool(re.search(r"wgmma\.mma_async[^;]*\},\s*\{", ptx)),
        "driver_scratch": kernel.metadata.global_scratch_size,
        "barriers": len(re.findall(r"\bbar(?:rier)?\.sync", ptx)),
        "gated": "%gate:" in kernel.asm["ttir"],
        "narrow_loads": len(re.findall(r"ld\.global\.b16", ptx)),
        "stores": sorted(set(re.findall(r"st\.global\.(\S+)", ptx))),
        "dependent": kernel.metadata.launch_pdl,
        "opening": re.findall(r"\b(?:griddepcontrol\.\w+|\w+\.global|cp\.async|atom\.)", ptx)[:2],
    }


def wide_shortcut():
    return nn.Sequential(
        nn.Conv2d(3, 64, 1), BasicBlock(64, 128, 2, nn.Conv2d(64, 128, 1, 2)), nn.MaxPool2d(2)
    )


def mobile(batch, side):
    """Depthwise layers of each tile, groups, squeeze-excite blocks and a pool that grows with the image."""
    x = ir.act(ir.depthwise(ir.source(batch, 32, side, side), 5, 2, 2), "gelu")
    x = ir.act(ir.conv(ir.inverted_residual(x, 64, 240), 128, 3, 1, 1, groups=8), "mish")
    return ir.pool(x, min(x.shape.h, 5), 1)


def on_slices(engine):
    """Its last launch, with every value among other channels."""
    task, buffers = engine.plan.tasks[-1], {}
    for value in (task.node, *task.node.sources):
        *pixels, pitch = engine.plan.layouts[value].shape
        buffers[value] = Buffer(torch.zeros(*pixels, pitch + 16).half()[..., 8:-8], value.shape.c)
    return task.backend.build(task.node, Memory(buffers, torch.zeros(0), engine._overflow))


def main(capability):
    from miniatures import MiniFCN, MiniPAN, WideTrunk

    target, found, sizes_that_compiled = absent(capability), {"auto": {}, "fp32": {}}, []
    if capability == 90:
        chain_every_launch()
    for model in [MiniPAN(), MiniFCN(), WideTrunk(), wide_shortcut()]:
        for precision in ["auto", "fp32"] if isinstance(model, MiniFCN) else ["auto"]:
            fast = compiled(model, target, precision)
            found[precision] |= kernels_of(launches_of(fast, (1, 3, 64, 64)))
            for shape in [(1, 3, 80, 112), (3, 3, 512, 768)]:
                if kernels_of(launches_of(fast, shape)).keys() - found[precision].keys():
                    sizes_that_compiled.append((type(model).__name__, shape))
    sizes = [kernels_of(ir.engine_for(mobile(*size), target).launches) for size in [(1, 6), (3, 200)]]
    if sizes[1].keys() - sizes[0].keys():
        sizes_that_compiled.append("mobile")
    x = ir.source(1, 24, 8, 8)
    found["auto"] |= sizes[0] | kernels_of(
        [on_slices(ir.engine_for(ir.add(ir.conv(x, 24, 3, 1, 1), x), target))]
    )
    found["rectangles"] = kernels_of(pooled_into_rectangles(target.card))
    reports = {group: [report(*kernel) for kernel in kernels.values()] for group, kernels in found.items()}
    print(
        json.dumps(
            {
                **reports,
                "sizes_that_compiled": sizes_that_compiled,
                "shared_memory": target.card.shared_memory,
            }
        )
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
