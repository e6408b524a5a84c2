"""Every kernel on awkward shapes, against eager PyTorch, with memory poisoned first."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, Net, compiled, eager, error
from torch import nn

from fastseg.ir import Shape
from fastseg.signature import TensorRequest

TOLERANCE = {"fp32": 1e-5, "auto": 3e-3}


def conv(*args, **kwargs):
    return nn.Conv2d(*args, **kwargs)


def chain(*layers):
    return nn.Sequential(*layers)


def resized(mode, **options):
    return lambda: Net(lambda _, x: F.interpolate(x, mode=mode, **options))


def skip_from(mode, **options):
    def forward(net, x):
        return net.fine(x).relu() + F.interpolate(net.coarse(x), x.shape[2:], mode=mode, **options)

    return lambda: Net(forward, fine=conv(5, 11, 1), coarse=conv(5, 11, 3, 3))


def gated(net, x):
    return net.conv(x) * net.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid()


CASES = {
    "3x3": (lambda: conv(5, 7, 3, padding=1), (2, 5, 9, 11)),
    "stem": (lambda: chain(conv(3, 40, 7, 2, 3), nn.ReLU()), (1, 3, 19, 13)),
    "one channel": (lambda: conv(1, 1, 5, padding=2), (3, 1, 4, 5)),
    "one pixel": (lambda: conv(9, 3, 3, padding=1), (1, 9, 1, 1)),
    "wide": (lambda: conv(70, 131, 1, bias=False), (1, 70, 5, 7)),
    "unequal": (lambda: conv(6, 9, (2, 5), (3, 1), (0, 3)), (2, 6, 11, 6)),
    "dilated": (lambda: conv(12, 4, 3, 2, 4, (2, 3)), (1, 12, 9, 10)),
    "same, even": (lambda: conv(3, 6, 4, padding="same"), (1, 3, 7, 6)),
    "much padding": (lambda: conv(3, 4, 3, padding=9), (1, 3, 2, 3)),
    "split sum": (lambda: chain(conv(72, 1, 7, padding=3), nn.Sigmoid()), (2, 72, 5, 7)),
    "split sum, pooled": (lambda: chain(conv(80, 70, 5, padding=2), nn.MaxPool2d(2)), (1, 80, 5, 4)),
    "residual": (
        lambda: Net(lambda net, x: (net.conv(x) + x).relu(), conv=conv(10, 10, 3, padding=1)),
        (2, 10, 7, 5),
    ),
    "pool, odd edge": (lambda: chain(conv(3, 9, 3), nn.MaxPool2d(2, ceil_mode=True)), (2, 3, 9, 13)),
    "pool 4, floor": (lambda: chain(conv(3, 5, 3), nn.ReLU(), nn.MaxPool2d(4)), (1, 3, 13, 17)),
    "pool 8, then relu": (
        lambda: chain(conv(3, 5, 1), nn.MaxPool2d(8, ceil_mode=True), nn.ReLU()),
        (1, 3, 9, 17),
    ),
    "dense": (lambda: chain(conv(3, 6, 3), nn.Flatten(), nn.Linear(6 * 20, 37)), (3, 3, 6, 7)),
    "deconv": (lambda: nn.ConvTranspose2d(5, 6, 4, 2, 1), (2, 5, 5, 7)),
    "deconv, uneven": (lambda: nn.ConvTranspose2d(3, 9, (5, 2), (2, 3), (2, 0), (1, 2)), (1, 3, 4, 3)),
    "deconv, grouped and dilated": (
        lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, groups=2, dilation=2),
        (1, 6, 3, 4),
    ),
    "deconv, split sum": (lambda: nn.ConvTranspose2d(520, 3, 4, 2), (1, 520, 2, 2)),
    "deconv, crop and skip": (
        lambda: Net(
            lambda net, x: net.up(net.down(x))[..., 3:10, 1:7] + x[..., 2:9, 2:8],
            down=conv(5, 4, 2, 2),
            up=nn.ConvTranspose2d(4, 5, 4, 2),
        ),
        (2, 5, 10, 9),
    ),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), (2, 70, 9, 6)),
    "max pool, ceil": (lambda: nn.MaxPool2d((2, 3), 2, (0, 1), (2, 1), ceil_mode=True), (1, 3, 8, 8)),
    "max pool, negative edge": (
        lambda: Net(lambda _, x: F.max_pool2d(x - 10, 2, 2, ceil_mode=True)),
        (1, 2, 5, 5),
    ),
    "bilinear": (resized("bilinear", size=(13, 4)), (2, 5, 5, 9)),
    "bilinear, corners": (resized("bilinear", size=(1, 17), align_corners=True), (1, 3, 5, 6)),
    "bilinear, factor": (resized("bilinear", scale_factor=1.5), (1, 3, 3, 3)),
    "nearest": (resized("nearest", scale_factor=(2.6, 0.7)), (1, 9, 5, 7)),
    "nearest-exact": (resized("nearest-exact", size=(11, 3)), (1, 2, 7, 8)),
    "bilinear skip": (skip_from("bilinear", align_corners=True), (2, 5, 10, 7)),
    "nearest skip": (skip_from("nearest"), (2, 5, 10, 7)),
    "pad and crop": (lambda: Net(lambda _, x: F.pad(x, (2, -1, -2, 3))), (2, 5, 6, 7)),
    "mean": (lambda: Net(lambda _, x: x.mean((2, 3))), (2, 37, 23, 19)),
    "gate": (lambda: Net(gated, conv=conv(45, 35, 1), gate=conv(45, 35, 1)), (2, 45, 17, 18)),
    "wide gate": (lambda: Net(gated, conv=conv(4, 260, 1), gate=conv(4, 260, 1)), (1, 4, 3, 3)),
    "one-channel map": (
        lambda: Net(lambda net, x: net.map(x) * x + net.map(x), map=conv(9, 1, 1)),
        (2, 9, 5, 3),
    ),
    "constants": (
        lambda: Net(
            lambda net, x: (x - net.shift) / 3 * net.ramp, shift=torch.randn(5, 1, 1), ramp=torch.randn(7)
        ),
        (2, 5, 3, 7),
    ),
    "square": (lambda: Net(lambda _, x: x * x - 2 * x), (1, 3, 4, 5)),
}


def check(model, shape, target, precision):
    x = torch.randn(shape)
    fast = compiled(model, target, precision)
    runner = fast._runners.get(TensorRequest((Shape(*shape),)), fast._builder.runner)
    runner.build()._arena.fill_(255)  # NaN in both precisions
    first = fast(x)
    assert error(first, eager(model, x)) < TOLERANCE[precision]
    assert runner._rerun is None
    return fast, x, first


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("case", CASES)
def test_triton_agrees_with_eager(case, precision, gpu):
    make, shape = CASES[case]
    check(make(), shape, gpu, precision)


@pytest.mark.parametrize("case", CASES)
def test_cpu_agrees_with_eager(case):
    make, shape = CASES[case]
    check(make(), shape, CPU, "fp32")


@pytest.mark.parametrize("tile", [1, -1])
@pytest.mark.parametrize("pool", [1, 2])
def test_large_tiles(tile, pool, gpu, monkeypatch):
    monkeypatch.setattr("fastseg.kernels.tiles.choose", lambda menu, *_: menu[tile])
    model = Net(
        lambda net, x: F.max_pool2d((net.a(x) + net.b(x)).relu(), pool, ceil_mode=True),
        a=conv(24, 136, 3, padding=1),
        b=conv(24, 136, 1),
    )
    check(model, (2, 24, 9, 11), gpu, "auto")


@pytest.mark.parametrize("case", ["split sum", "split sum, pooled", "deconv, split sum", "mean", "gate"])
def test_split_sums_are_split_and_repeat_exactly(case, gpu):
    make, shape = CASES[case]
    fast, x, first = check(make(), shape, gpu, "auto")
    plan = fast._runners.get(TensorRequest((Shape(*shape),)), None).plan
    assert any(task.scratch.stop > task.scratch.start for task in plan.tasks)
    assert torch.equal(fast(x), first)


@pytest.mark.parametrize("case", ["pool, odd edge", "max pool", "stem"])
def test_nan_spreads_as_in_eager(case, target):
    make, shape = CASES[case]
    model, x = make(), torch.randn(shape)
    x[0, 0, 4, 4] = torch.nan
    assert torch.equal(compiled(model, target, "auto")(x).isnan(), eager(model, x).isnan())


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("gpu", marks=pytest.mark.exhaustive)])
def test_a_deconvolution_by_32_with_negative_padding(kernels, request):
    model, x = chain(nn.ConvTranspose2d(2, 2, 64, 32), nn.ConstantPad2d(-32, 0)), torch.randn(1, 2, 2, 3)
    fast = compiled(model, request.getfixturevalue("gpu") if kernels == "gpu" else CPU)
    assert error(fast(x), eager(model, x)) < 1e-5
    assert "1 launches" in fast.explain(x)
