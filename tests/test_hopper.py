"""The Hopper convolution against eager PyTorch: on the card if there is one, else on the simulator."""

import shutil
from dataclasses import replace

import pytest
import simulator
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, SIMULATED, Net, compiled, eager, error
from torch import nn
from torch.nn import Conv2d

from fastseg import UnsupportedError
from fastseg.backends import HopperBackend
from fastseg.kernels import hopper as layout
from fastseg.kernels.hopper import Tile
from fastseg.kernels.hopper_tiles import SHAPES
from fastseg.target import Trust


def seldom(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def few_multiprocessors(target):
    """So that each block takes several tiles, and the rings wrap."""
    return replace(target, card=replace(target.card, multiprocessors=3))


def check(model, shape, target, on_hopper=1):
    """Also that a launch writes nothing but its results, and that a second run repeats the first."""
    x = torch.randn(shape)
    fast = compiled(model, target, "auto")
    engine = fast.engine(x)
    engine._arena.fill_(255)
    first = fast(x)
    assert error(first, eager(model, x)) < 3e-3
    assert fast._runners.get(fast._request((x,), {}), None)._rerun is None
    assert sum(task.backend.name == "hopper" for task in engine.plan.tasks) == on_hopper
    for task, launch in zip(engine.plan.tasks, engine.launches, strict=True):
        expected = engine._arena.clone()
        launch()
        for value in {task.node, task.cells} & engine.plan.offsets.keys():
            written = slice(start := engine.plan.offsets[value], start + engine.plan.layouts[value].size)
            expected[written] = engine._arena[written]
        assert task.backend.name != "hopper" or torch.equal(engine._arena, expected)
    assert torch.equal(fast(x), first)
    return fast.explain(x)


def force(monkeypatch, tile):
    monkeypatch.setattr(HopperBackend, "tiles", lambda *_: [tile])


def residual(channels, window=3, dilation=1, pool=lambda y: y):
    conv = Conv2d(channels, channels, window, padding=window // 2 * dilation, dilation=dilation)
    return Net(lambda net, x: pool((net.conv(x) + x).relu()), conv=conv)


def projected(inputs, outputs, stride, window=3):
    return Net(
        lambda net, x: (net.second(net.first(x).relu()) + net.shortcut(x)).relu(),
        first=Conv2d(inputs, outputs, 1, stride),
        second=Conv2d(outputs, outputs, window, padding=window // 2),
        shortcut=Conv2d(inputs, outputs, 1, stride),
    )


def attended(inputs, outputs):
    def forward(net, x):
        coarse = net.coarse(x)
        gate = net.gate(F.adaptive_avg_pool2d(coarse, 1)).sigmoid()
        return net.fine(x).relu() * gate + F.interpolate(
            coarse, x.shape[2:], mode="bilinear", align_corners=True
        )

    return Net(
        forward,
        coarse=Conv2d(inputs, outputs, 1, 2),
        gate=Conv2d(outputs, outputs, 1),
        fine=Conv2d(inputs, outputs, 3, padding=1),
    )


def stepped(function):
    layers = {"a": Conv2d(40, 12, 1), "small": Conv2d(40, 12, 1, 3), "map": Conv2d(40, 1, 1)}
    return Net(function, **layers, shift=torch.randn(12, 1, 1), ramp=torch.randn(11))


def stem(*args, pool=(), **kwargs):
    return nn.Sequential(Conv2d(*args, **kwargs), nn.ReLU(), *([nn.MaxPool2d(*pool)] if pool else []))


# Each with how many of its launches are the Hopper kernel's, and what `explain` must show.
CASES = {
    "unequal": (lambda: Conv2d(70, 131, (2, 5), (3, 1), (0, 3)), (2, 70, 11, 6), 1, ""),
    "strided": (lambda: Conv2d(32, 9, 3, 2, 1), (3, 32, 19, 17), 1, ""),
    "a halo too large to fit": (lambda: Conv2d(64, 40, 3, padding=24, dilation=24), (1, 64, 9, 10), 1, ""),
    "cropped": (
        lambda: Net(lambda net, x: net.a(x)[..., 3:, 2:-1], a=Conv2d(33, 8, 3)),
        (1, 33, 15, 15),
        1,
        "",
    ),
    "rows of taps as lines": (lambda: Conv2d(13, 20, (3, 4), (2, 3)), (2, 13, 12, 33), 1, ""),
    "ResNet stem": (lambda: stem(3, 64, 7, 2, 3, pool=(3, 2, 1)), (2, 3, 67, 45), 1, "maxpool 3x3 stride 2"),
    "AlexNet pool": (lambda: stem(3, 24, 5, pool=(3, 2, 0, 1, False, True)), (1, 3, 40, 23), 1, "stride 2"),
    "VGG stem": (lambda: stem(3, 64, 3, padding=1), (1, 3, 21, 18), 1, "rows in pairs"),
    "grey stem": (lambda: stem(1, 16, 8, padding="same", pool=(4,)), (1, 1, 37, 22), 1, "maxpool 4x4"),
    "pool of negatives": (
        lambda: Net(lambda net, x: F.max_pool2d(net.a(x) - 9, 3, 2, 1), a=Conv2d(32, 8, 1)),
        (1, 32, 9, 16),
        1,
        "maxpool 3x3",
    ),
    "skip, then a pool": (
        lambda: residual(72, pool=nn.MaxPool2d(2, ceil_mode=True)),
        (2, 72, 37, 11),
        1,
        "maxpool",
    ),
    "pool 8": (lambda: residual(32, pool=nn.MaxPool2d(8, ceil_mode=True)), (1, 32, 17, 25), 1, "maxpool"),
    "shortcut": (lambda: projected(200, 72, 2), (2, 200, 21, 17), 2, "add skip (conv 1x1 stride 2)"),
    "shortcut of a bottleneck": (lambda: projected(64, 136, 1, 1), (1, 64, 19, 9), 2, "add skip (conv 1x1)"),
    "attention": (lambda: attended(72, 21), (2, 72, 35, 19), 2, "cell sums"),
    "a skip and a mean": (
        lambda: residual(136, pool=lambda y: y.mean((2, 3))),
        (2, 136, 17, 20),
        1,
        "cell sums",
    ),
    "constants": (
        lambda: stepped(lambda n, x: (n.a(x).relu() + n.shift) * n.ramp),
        (2, 40, 9, 11),
        1,
        "constant",
    ),
    "map": (lambda: stepped(lambda n, x: (n.a(x) * n.map(x)).sigmoid()), (2, 40, 9, 11), 1, "mul map"),
    "nearest": (
        lambda: stepped(lambda n, x: n.a(x) + F.interpolate(n.small(x), (9, 11))),
        (2, 40, 9, 11),
        2,
        "nearest",
    ),
    "padded operand": (
        lambda: stepped(lambda n, x: n.a(x) + F.pad(n.small(x), (2, 5, -1, 7))),
        (2, 40, 9, 11),
        2,
        "(crop)",
    ),
    "constant border": (
        lambda: nn.Sequential(*stem(3, 32, 3, padding=14), *stem(32, 40, 3, padding=1, pool=(2,))),
        (2, 3, 13, 10),
        2,
        "constant border",
    ),
}


@pytest.mark.parametrize("crowded", [seldom(False), True])
@pytest.mark.parametrize("case", CASES)
def test_layer(case, crowded, hopper):
    make, shape, launches, shown = CASES[case]
    assert shown in check(make(), shape, few_multiprocessors(hopper) if crowded else hopper, launches)


@pytest.mark.parametrize("halo", [seldom(0), 1])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_tile(shape, halo, hopper, monkeypatch):
    force(monkeypatch, Tile(*shape, 1, halo))
    channels = 32 if shape[2] == 32 else shape[2] + 8
    check(residual(channels, dilation=2), (2, channels, 33, 9), few_multiprocessors(hopper))


@pytest.mark.parametrize(("groups", "splits"), [(1, 2), seldom(2, 2), seldom(1, 4), (2, 8)])
@pytest.mark.parametrize(
    ("make", "launches"),
    [
        (lambda: residual(520, 1, pool=nn.MaxPool2d(3, 2, 1)), 1),
        (lambda: residual(520, 1, pool=lambda y: y.mean((2, 3))), 1),
        (lambda: attended(520, 40), 2),
        (
            lambda: Net(
                lambda net, x: net.a(x) + net.b(x[:, :, 1:, 1:]), a=Conv2d(520, 7, 2), b=Conv2d(520, 7, 1)
            ),
            2,
        ),
    ],
    ids=["skip and pool", "mean", "attention", "few channels"],
)
def test_split_sums(make, launches, groups, splits, hopper, monkeypatch):
    force(monkeypatch, Tile(groups, 1, 64, 1, 1, splits))
    check(make(), (1, 520, 10, 9), hopper, launches)


def test_split_sum_with_a_shorter_shortcut(hopper, monkeypatch):
    tiles = HopperBackend.tiles
    split = [Tile(1, 1, 64, 1, 1, 4)]
    monkeypatch.setattr(
        HopperBackend, "tiles", lambda self, node: split if node.shortcut else tiles(self, node)
    )
    check(projected(72, 256, 1), (1, 72, 9, 7), hopper, 2)


@pytest.mark.parametrize("rows", [7, 40, seldom(75)])
@pytest.mark.parametrize(
    ("make", "launches"),
    [(lambda: residual(136, 1), 1), (lambda: projected(136, 392, 1, 1), 2)],
    ids=["skip", "long"],
)
def test_alternating_groups(make, launches, rows, hopper, monkeypatch):
    force(monkeypatch, Tile(2, 2, 128, 1, 0, alternate=1))
    check(make(), (1, 136, rows, 9), few_multiprocessors(hopper), launches)


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_layer_on_any_of_its_tiles(hopper, monkeypatch, data):
    def pair(most, least=1):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    channels = data.draw(st.sampled_from([32, 50, 130])), data.draw(st.sampled_from([5, 33, 140]))
    conv = Conv2d(*channels, pair(4), pair(3), pair(4, 0), pair(3))
    pool = data.draw(st.sampled_from([nn.Identity(), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)]))
    pick = data.draw(st.integers(0, 99))
    monkeypatch.setattr(
        HopperBackend, "tile", lambda self, node: (tiles := self.tiles(node))[pick % len(tiles)]
    )
    target = data.draw(st.sampled_from([hopper, few_multiprocessors(hopper)]))
    check(nn.Sequential(conv, pool), (data.draw(st.integers(1, 2)), channels[0], *pair(30, 13)), target)


@pytest.mark.parametrize("tile", [Tile(1, 1, 64, 1, 1), Tile(1, 1, 64, 1, 1, 2)], ids=["registers", "split"])
@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_leads_to_the_rerun(sign, tile, hopper, monkeypatch):
    force(monkeypatch, tile)
    model, x = Conv2d(128, 8, 1), torch.randn(1, 128, 3, 3)
    nn.init.constant_(model.weight[5], sign)
    x[0, :, 2, 1] = 1000
    result = compiled(model, hopper, "auto")(x)
    assert abs(result[0, 5, 2, 1]) > 65504
    assert error(result, eager(model, x)) < 1e-5


def test_a_branch_starts_early_only_once_its_input_is_certainly_complete(hopper):
    def forward(net, x):
        y = net.trunk(x)
        z = net.next(y)
        return net.late(y) * net.early(y) * net.pooled(F.max_pool2d(z, 3, 1, 1))

    model = Net(
        lambda net, x: forward(net, x),
        **{name: Conv2d(32, 32, 1) for name in ("trunk", "next", "late", "early", "pooled")},
    )
    tasks = compiled(model, hopper, "auto").engine(torch.zeros(1, 32, 5, 5)).plan.tasks
    order = [task.node.name for task in tasks]
    pool = next(i for i, task in enumerate(tasks) if "MaxPool" in repr(task.node.op))
    for i, task in enumerate(tasks):
        if task.backend.name == "hopper":
            assert task.settled == (task.node.name in ("late", "early") and i > pool), order
    assert any(task.settled for task in tasks if task.backend.name == "hopper")
    check(model, (1, 32, 9, 9), hopper, 5)


def test_shared_memory_fits_as_often_as_a_tile_claims():
    layer = layout.Layer(1, (64, 64), 256, (layout.Term(4, (3, 3)), layout.Term(2)), stepped=True)
    cuts = [(n, layout.cut(layer, Tile(*shape, n, 1), 232448)) for shape in SHAPES for n in (1, 2, 3)]
    assert {n for n, cut in cuts if cut} == {1, 2, 3}
    assert all(n * (cut.shared.size + 1024) <= 228 * 1024 for n, cut in cuts if cut)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the card runs the kernel instead")
def test_the_simulator_notices_a_slot_that_is_released_too_early(gpu, monkeypatch, tmp_path):
    source = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / "hopper" / "pipeline.h"
    source.write_text(source.read_text().replace("wait_for_products<1>()", "wait_for_products<2>()"))
    simulator.simulate_hopper(monkeypatch, tmp_path / "csrc")
    with pytest.raises(UnsupportedError, match="operands changed"):
        check(residual(136), (1, 136, 9, 9), replace(SIMULATED, trust=Trust()))
