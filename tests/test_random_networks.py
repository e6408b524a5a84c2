"""Eager PyTorch, the optimised graph and each backend agree on seeded random networks."""

import pytest
from networks import RandomNetwork
from support import CPU, compiled, eager, error

from fastseg import passes, reference
from fastseg.ir import Binding
from fastseg.signature import TensorRequest
from fastseg.trace import trace


def seeds(quick, all_of_them):
    return [
        pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed not in quick))
        for seed in range(all_of_them)
    ]


def assert_agree(outputs, net, tolerance):
    for actual, expected in zip(outputs, eager(net, *net.inputs), strict=True):
        assert error(actual, expected) < tolerance


@pytest.mark.parametrize("seed", seeds(range(16), 400))
def test_the_optimised_graph_and_the_cpu(seed, monkeypatch):
    net = RandomNetwork(seed)
    shapes, signature, _ = TensorRequest.of(tuple(net.inputs), {})[0]
    traced = trace(net, *shapes, signature=signature)
    graph = passes.optimise(passes.fold_weights(traced.graph).static(Binding(*shapes)))
    assert_agree(reference.run(graph, *net.inputs), net, 1e-4)
    monkeypatch.setattr("fastseg.trace.trace", lambda *_, **__: traced)
    assert_agree(compiled(net, CPU)(*net.inputs), net, 1e-4)


@pytest.mark.parametrize("seed", seeds([1, 7], 64))
def test_triton(seed, gpu):
    net = RandomNetwork(seed, blocks=4)
    assert_agree(compiled(net, gpu)(*net.inputs), net, 1e-4)


@pytest.mark.parametrize("seed", seeds([5, 6], 64))
def test_hopper(seed, hopper):
    net = RandomNetwork(seed, blocks=4, continuous=True, widths=[8, 24, 64, 64])
    assert_agree(compiled(net, hopper, "fp16")(*net.inputs), net, 1e-2)
