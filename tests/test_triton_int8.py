"""INT8 in the Triton kernels."""

from dataclasses import replace

import pytest
import torch
from ir_layers import conv, deconv, depthwise

from fastseg import reference
from fastseg.backends import TorchBackend
from fastseg.ir import Node, ops
from fastseg.weights import Weights

pytest.importorskip("triton")

import int8_layers as q
from int8_layers import backend_for, half, identity, int8, layer, memory_for, rounded, then

CASES = q.WIDE | q.OTHERS | q.ACTIVATED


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
