"""What the quantising pass makes INT8, and that each plan computes what the quantised graph means."""

import copy
from dataclasses import replace

import pytest
import torch
from networks import RandomNetwork
from support import CPU, H100, SIMULATED, Net, eager, error
from test_random_networks import seeds
from torch import nn

from fastseg import CompiledModel, Preprocess, passes, reference
from fastseg.backends import TorchBackend, cpu_int8
from fastseg.bench.untrained import enliven
from fastseg.ir import ops
from fastseg.network import ModuleNetwork
from fastseg.passes import quantise
from fastseg.quantise.record import Calibration
from fastseg.runner import Options, Runner
from fastseg.signature import TensorRequest


def quantised(model, inputs, target=CPU):
    """The compiled model with scales from these very inputs, and its runner."""
    network, request = ModuleNetwork(model, target.device), TensorRequest.of(tuple(inputs), {})[0]
    static = network.traced(request)
    graph, scales = passes.optimise(static.graph, static.weights), {}
    names = quantise.layer_names(graph)

    def compute(node, values):
        if node in names and (top := float(values[node.inputs[0]].abs().max())):
            scales[names[node]] = max(0.9 * top / 127, scales.get(names[node], 0))
        return reference.evaluate(node, values)

    reference.run(graph, *inputs, compute=compute)
    options = Options(
        target, "int8", "auto", True, calibration=Calibration(1.0, 1, 1, 0, tuple(scales.items()))
    )
    fast = CompiledModel(network, options, Preprocess(), None)
    runner = fast._runners.get(request, fast._builder.runner)
    return fast, runner


def assert_follows_its_graph(fast, runner, inputs, tolerance):
    """By the mean, because a sum that lands between two levels may take either."""
    outputs = fast(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for actual, expected in zip(outputs, reference.run(runner.graph, *inputs), strict=True):
        assert (actual - expected).abs().mean() < tolerance * expected.abs().mean()
        assert error(actual, expected) < 0.05


def conv(inputs, outputs, window=3, **options):
    return nn.Conv2d(inputs, outputs, window, **{"padding": window // 2} | options)


def projected(m, x):
    x = m.a(x).relu()
    x = (m.c(m.b(x).relu()) + m.d(x)).relu()
    return m.e((m.f(x) + x).relu())


def joined(m, x):
    skip = m.a(x).relu()
    deep = m.c(m.b(nn.functional.max_pool2d(skip, 2)))
    return m.d(torch.cat([deep, skip, skip], 1))


def blended(m, x):
    x, small = m.a(x), [m.c(x), m.d(x)]
    up = [nn.functional.interpolate(y, x.shape[2:], mode="bilinear") for y in small]
    return m.e(m.b(x) + up[0] + up[1])


def chain(*layers):
    return nn.Sequential(conv(3, 128), nn.ReLU(), *layers)


# Each model, its number of INT8 layers, and its number of quantising copies.
MODELS = {
    "a narrow projection": (
        lambda: Net(projected, a=conv(3, 64), b=conv(64, 128), c=conv(128, 128), d=conv(64, 128, 1),
                    e=conv(128, 5, 1), f=conv(128, 128)),
        5, 0,
    ),
    "a concatenation": (
        lambda: Net(joined, a=conv(3, 128), b=conv(128, 16), c=nn.ConvTranspose2d(16, 16, 2, 2),
                    d=conv(272, 8)),
        2, 0,
    ),
    "blends": (
        lambda: Net(blended, a=conv(3, 128), b=conv(128, 128, 1), c=conv(3, 128, stride=2),
                    d=conv(3, 128, stride=3), e=conv(128, 8, 1)),
        2, 0,
    ),
    "a constant border": (
        lambda: nn.Sequential(conv(3, 128, padding=9), nn.ReLU(), nn.MaxPool2d(2), conv(128, 128),
                              nn.MaxPool2d(2), conv(128, 8)),
        2, 0,
    ),
    "an overlapping pool": (lambda: chain(nn.MaxPool2d(3, 2, 1), conv(128, 8, stride=2, dilation=2)), 1, 0),
    "one channel": (lambda: chain(conv(128, 1, 7)), 1, 0),
    "a copy that pays": (lambda: chain(conv(128, 128, groups=128), conv(128, 256)), 1, 1),
    "a copy that does not": (lambda: chain(conv(128, 128, groups=128), conv(128, 256, 1)), 0, 0),
    "narrow values": (lambda: nn.Sequential(conv(3, 64), conv(64, 136), conv(136, 8)), 0, 0),
}  # fmt: skip


@pytest.fixture(params=[True, False], ids=["oneDNN", "converting"])
def either_cpu_method(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(cpu_int8, "has_exact_products", lambda: False)


@pytest.mark.parametrize("name", MODELS)
def test_what_is_quantised(name, monkeypatch):
    make, layers, copies = MODELS[name]
    model, x = enliven(make()), torch.randn(2, 3, 8, 12)
    fast, runner = quantised(model, [x])
    assert quantise.census(runner.graph)[0] == layers
    assert sum(isinstance(n.op, ops.Identity) and not n.epilogue for n in runner.graph.nodes) == copies
    assert_follows_its_graph(fast, runner, [x], 1e-3)
    assert error(fast(x), eager(model, x)) < 0.1
    monkeypatch.setattr(cpu_int8, "has_exact_products", lambda: False)
    assert_follows_its_graph(copy.deepcopy(fast), runner, [x], 1e-3)

    pytest.importorskip("triton")
    for target in (H100, SIMULATED):
        plans = [
            Runner(
                runner.static, replace(fast._options, target=target, calibration=c), runner._policy, print
            ).plan
            for c in (fast.calibration, None)
        ]
        assert len(plans[0].tasks) == len(plans[1].tasks) + copies
        assert not any(
            isinstance(task.backend, TorchBackend) and task.node.has_int8 for task in plans[0].tasks
        )
        assert error(reference.run(plans[0].graph, x)[0], reference.run(runner.graph, x)[0]) < 0.02


def test_a_module_that_is_used_twice_has_a_name_of_its_own():
    def names(function):
        model = Net(function, a=conv(3, 128), b=conv(128, 128))
        return [name for name, _ in quantised(model, [torch.randn(1, 3, 4, 4)])[0].calibration.scales]

    assert names(lambda m, x: m.b(m.a(x))) == ["b 128x128x3x3"]
    assert names(lambda m, x: m.b(m.b(m.a(x)))) == ["b 128x128x3x3 2 times"]


@pytest.fixture
def narrow_pays(monkeypatch):
    for name in ("PAYING_CHANNELS", "FEWEST_CHANNELS"):
        monkeypatch.setattr(quantise, name, 16)
    monkeypatch.setattr(quantise, "PAYING_PRODUCTS", 64)


def check_random(seed, target, tolerance, blocks):
    net = RandomNetwork(seed, blocks, continuous=True, widths=[16, 16, 32, 32, 48])
    fast, runner = quantised(net, net.inputs, target)
    assert_follows_its_graph(fast, runner, net.inputs, tolerance)


@pytest.mark.parametrize("seed", seeds([0, 4], 100))
def test_random_networks_on_the_cpu(seed, narrow_pays, either_cpu_method):
    check_random(seed, CPU, 2e-3, 8)


@pytest.mark.parametrize("seed", seeds([], 32))
def test_random_networks_on_triton(seed, narrow_pays, gpu):
    check_random(seed, gpu, 2e-2, 4)


@pytest.mark.parametrize("seed", seeds([], 32))
def test_random_networks_on_hopper(seed, narrow_pays, hopper):
    check_random(seed, hopper, 2e-2, 4)
