"""INT8 in the Triton kernels."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from ir_layers import conv, deconv, depthwise
from support import ROOT

from fastseg import reference
from fastseg.backends import TorchBackend
from fastseg.engine import selfcheck
from fastseg.engine.base import Engine
from fastseg.ir import Graph, Node, ops
from fastseg.plan.choice import Policy
from fastseg.plan.planner import plan
from fastseg.weights import Weights

pytest.importorskip("triton")

import int8_layers as q
from int8_layers import backend_for, half, identity, int8, layer, memory_for, rounded, then

from fastseg.kernels.epilogue import scaling

CASES = q.WIDE | q.OTHERS | q.ACTIVATED
exhaustive = pytest.mark.exhaustive


def agrees(backend, node, memory):
    assert backend.takes_int8(node)
    assert backend.refusal(node) is None
    values = {source: memory.buffers[source].read() for source in node.sources}
    expected = reference.evaluate(TorchBackend(backend.target, backend.dtype, Weights()).moved(node), values)
    launch = backend.build(node, memory)
    launch()
    difference = (memory.buffers[node].read() - expected).abs()
    if node.scale:
        assert expected.unique().numel() > 16
        assert difference.max() < 1.001 * node.scale
        assert (difference > 0).float().mean() < 0.02
    else:
        assert difference.max() < 1e-3 * expected.abs().max()
    assert not memory.overflow
    return launch


def check(backend, node, margin=0):
    memory, around = memory_for(backend, node, margin)
    launch = agrees(backend, node, memory)
    written = around != -128 if node.scale else around.isfinite()
    assert written.sum() == memory.buffers[node].data.numel()
    return launch


def backend_or_skip(gpu, descriptors):
    if descriptors and gpu.card.capability != 90:
        pytest.skip("needs sm_90")
    return backend_for(gpu, descriptors)


@pytest.mark.parametrize("margin", [0, 1], ids=["whole", "slices"])
@pytest.mark.parametrize("case", q.WIDE | q.OTHERS)
def test_pointers(case, margin, gpu):
    assert check(backend_for(gpu), CASES[case](), margin).split == case.endswith("split")


@pytest.mark.parametrize("margin", [0, 1], ids=["whole", "slices"])
@pytest.mark.parametrize("case", q.WIDE)
def test_descriptors(case, margin, gpu):
    check(backend_or_skip(gpu, True), CASES[case](), margin)


@pytest.mark.parametrize("case", q.ACTIVATED)
def test_activations(case, gpu):
    check(backend_for(gpu), CASES[case]())


@pytest.mark.parametrize("descriptors", [False, True])
def test_every_tile(descriptors, gpu):
    backend, node = backend_or_skip(gpu, descriptors), CASES["shortcut and pool"]()
    tiles = backend.tiles(node)
    launches = [check(replace(backend, timed={backend.layer(node): tile}), node) for tile in tiles]
    assert len({launch.configuration for launch in launches}) == len(tiles) == 3


@pytest.mark.parametrize("descriptors", [False, True])
def test_pool_writes_a_rectangle_and_nothing_else(descriptors, gpu):
    backend, node = backend_or_skip(gpu, descriptors), rounded(q.pooled(layer(int8(2, 128, 5, 7), 80)))
    memory, _ = memory_for(backend, node)
    around = torch.full((2, 6, 9, 80), -128, dtype=torch.int8, device=gpu.device)
    memory.buffers[node] = replace(memory.buffers[node], data=around[:, 2:5, 3:7])
    agrees(backend, node, memory)
    assert (around != -128).sum() == 2 * 3 * 4 * 80


def test_split_sums_are_exact(gpu):
    """Each half of the sum is far past 2**24, where FP32 stops counting, and they differ by little."""
    levels = torch.randint(100, 128, (1, 16384, 1, 1)).float()
    weight = torch.randint(100, 128, (16, 16384, 1, 1)).float()
    weight, x = torch.cat([weight, -weight.flip(1)], 1), int8(1, 32768, 1, 1, scale=1.0)
    weight[:, 0, 0, 0] -= torch.arange(16)
    levels[0, 0] = 1
    node = replace(conv(x, 16), op=ops.Conv(weight, torch.zeros(16), scales=torch.ones(16)), scale=1.0)
    backend = backend_for(gpu)
    memory, _ = memory_for(backend, node)
    memory.buffers[x].write(torch.cat([levels, levels.flip(1)], 1))
    launch = backend.build(node, memory)
    launch()
    assert launch.split
    assert memory.buffers[node].data.flatten().tolist() == [-i for i in range(16)]


def test_ties_go_to_the_even_level_and_the_ends_saturate(gpu):
    values = [0.5, 1.5, 2.5, 0.75, 126.5, 127.5, 300, 6e4]
    levels = [0, 2, 2, 1, 126, 127, 127, 127]
    backend, node = backend_for(gpu), then(identity(half(1, 16, 1, 1)), scale=0.25)
    memory, _ = memory_for(backend, node)
    memory.buffers[node.inputs[0]].write(torch.tensor(values + [-x for x in values]).view(1, 16, 1, 1) / 4)
    backend.build(node, memory)()
    assert memory.buffers[node].data.flatten().tolist() == levels + [-x for x in levels]


@pytest.mark.parametrize("descriptors", [False, True])
@pytest.mark.parametrize("scale", [None, 0.1])
def test_only_fp16_results_overflow(scale, descriptors, gpu):
    backend, node = backend_or_skip(gpu, descriptors), then(layer(int8(1, 128, 2, 2), 64), scale=scale)
    node.op.bias[5] = 1e5
    memory, _ = memory_for(backend, node)
    backend.build(node, memory)()
    assert bool(memory.overflow) == (scale is None)


def test_configurations_tell_the_mixes_apart_but_not_the_scales(gpu):
    def configuration(node):
        return backend.configuration(node, backend.build(node, memory_for(backend, node)[0]))

    kinds = [(x, skip) for x in (half, int8) for skip in (half, int8)]
    for backend in (backend_for(gpu), backend_for(gpu, True)):  # noqa: B007
        mixes = [[then(q.residual(*kind), scale=s) for kind in kinds] for s in (None, 0.1, 1.0)]
        wide, narrow, coarse = ({configuration(node) for node in nodes} for nodes in mixes)
        assert len(wide | narrow) == 8
        assert narrow == coarse


def test_what_takes_no_int8(gpu):
    x = half(1, 32, 4, 4)
    for node in [
        rounded(depthwise(x, 3)),
        rounded(conv(x, 32, groups=2)),
        rounded(Node(ops.Project(conv(x, 32).op), (x, half(1, 32, 1, 1)), x.shape)),
        deconv(int8(1, 32, 4, 4), 8),
        layer(int8(1, 4096, 6, 6), 1, 6),  # its sum could pass INT32
    ]:
        assert not backend_for(gpu).takes_int8(node)


def engine_for(output, gpu):
    """With a self-check of every kernel."""
    target = replace(gpu, trust=type(gpu.trust)())
    return Engine(plan(Graph((output,)), target, torch.float16, Weights(), {}, Policy()), True)


def test_a_network_with_a_concatenation(gpu):
    x = half(1, 5, 6, 7)
    first = rounded(conv(x, 128, 3, 1, 1), q.RELU)
    second = rounded(layer(first, 128, 3, 1, 1), q.RELU)
    parts = rounded(layer(second, 128), q.plus(first)), rounded(layer(second, 16))
    output = layer(rounded(Node(ops.Concat(), parts, x.shape._replace(c=144))), 7)
    engine, image = engine_for(output, gpu), torch.randn(x.shape)
    (found,) = engine.run(image.permute(0, 2, 3, 1), torch.clone)
    (expected,) = reference.run(Graph((output,)), image)
    assert (found.cpu() - expected).abs().max() < 0.02 * expected.abs().max()
    assert all(task.backend.name.startswith("triton") for task in engine.plan.tasks)
    assert len(engine.plan.slices) == 2


@pytest.mark.parametrize(("kind", "scale"), [("FP16", 3e-4), ("FP16", 20.0), ("INT8", 3e-4), ("INT8", 0.1)])
def test_the_self_check_sees_a_small_fault_at_any_scale(kind, scale, gpu, monkeypatch):
    x = half(1, 32, 4, 5)
    x = then(identity(x), scale=0.01) if kind == "INT8" else x
    node = then(layer(x, 32), scale=scale)
    node.op.bias.zero_()
    output = identity(node)
    engine = engine_for(output, gpu)
    (task,) = (task for task in engine.plan.tasks if task.node.convolutions)
    selfcheck._fill_sources(task.node, engine._buffers, TorchBackend(gpu, torch.float16, Weights()))
    engine.launches[engine.plan.tasks.index(task)]()
    levels = engine._buffers[task.node].data.abs()
    assert levels.max() >= 16
    assert (levels == 127).float().mean() <= 0.25

    steps = q.TritonBackend._steps

    def faulty(self, node, memory):
        return steps(self, node, memory) + [scaling(1.1)] * len(node.convolutions)

    monkeypatch.setattr(q.TritonBackend, "_steps", faulty)
    with pytest.raises(selfcheck.KernelFailure, match="conv is wrong"):
        engine_for(output, gpu)


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (80, ["residual", "max pool"]),
        (90, ["residual", "views"]),
        *(pytest.param(capability, [], marks=exhaustive) for capability in (80, 89, 90, 120)),
    ],
    ids=str,
)
def test_kernels_compile(capability, cases):
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, ROOT / "tests" / "codegen_int8.py", str(capability), *cases]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert ("conv_tma_kernel" in {kernel["name"] for kernel in kernels}) == (capability == 90)
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["fits"], kernel
        assert kernel["byte_accesses"] == 0 or kernel["name"] == "gate_kernel", kernel
        if kernel["name"].startswith("conv"):
            assert kernel["mma"] == ["wgmma.mma_async" if capability == 90 else "mma.sync"], kernel
            assert kernel["products"] == ["s32.s8.s8" if kernel["integer_input"] else "f32.f16.f16"], kernel
            assert kernel["async_copies"], kernel
            assert not kernel["operands_in_registers"], kernel
