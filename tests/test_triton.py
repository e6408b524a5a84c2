"""What the Triton kernels do beyond single ops: shortcuts, rectangles, chains, gates and tiles."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import H100, Net, compiled, eager, error
from torch import nn

from fastseg.backends import Backend
from fastseg.ir import ops

pytest.importorskip("triton")

from fastseg.backends.gpu import TritonBackend
from fastseg.backends.tma import TmaBackend
from fastseg.kernels import conv, conv_tma, epilogue, filters, gate

TOLERANCE = {"fp32": 1e-5, "auto": 3e-3}
DTYPES = {"fp32": torch.float32, "auto": torch.float16}


@pytest.fixture
def sm_90(gpu):
    if gpu.card.capability != 90:
        pytest.skip("needs sm_90")
    return gpu


def checked(model, shape, target, precision="auto"):
    """The tasks and launches of a model that agrees with eager, on memory that was poisoned first."""
    x = torch.randn(shape)
    engine = compiled(model, target, precision).engine(x)
    engine._arena.fill_(255)
    (y,) = engine.run(x.permute(0, 2, 3, 1), torch.clone)
    assert error(y, eager(model, x)) < TOLERANCE[precision]
    return list(zip(engine.plan.tasks, engine.launches, strict=True))


def block(inputs, middle, outputs, window=3, stride=1, pool=1):
    def forward(net, x):
        y = (net.second(net.first(x)) + net.shortcut(x)).relu()
        return F.max_pool2d(y, pool, ceil_mode=True) if pool > 1 else y

    return Net(
        forward,
        first=nn.Conv2d(inputs, middle, 1, stride),
        second=nn.Conv2d(middle, outputs, window, padding=window // 2),
        shortcut=nn.Conv2d(inputs, outputs, 1, stride),
    )


def padded_shortcut():
    return Net(
        lambda net, x: net.conv(x) + net.shortcut(F.pad(x, (0, 2, 0, 2))),
        conv=nn.Conv2d(5, 6, 3, padding=2),
        shortcut=nn.Conv2d(5, 6, 1),
    )


SHORTCUTS = {
    "three channels": (lambda: block(3, 9, 7), (2, 3, 5, 7)),
    "strided and pooled": (lambda: block(70, 5, 35, stride=(2, 3), pool=2), (2, 70, 9, 7)),
    "past its input": (padded_shortcut, (2, 5, 3, 4)),
    "split, mostly the window": (lambda: block(9, 80, 5, 5, 2, pool=2), (1, 9, 5, 7)),
    "split, mostly the shortcut": (lambda: block(2050, 5, 3), (1, 2050, 2, 3)),
}


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("case", SHORTCUTS)
def test_shortcut_joins_the_sum(case, precision, gpu):
    make, shape = SHORTCUTS[case]
    task, launch = checked(make(), shape, gpu, precision)[-1]
    assert task.node.shortcut
    assert launch.split == case.startswith("split")


def test_one_layer_serves_with_and_without_a_shortcut(gpu):
    layers = {"conv": nn.Conv2d(5, 5, 3, padding=1), "shortcut": nn.Conv2d(5, 5, 1)}
    model = Net(lambda net, x: net.conv(net.conv(x)) + net.shortcut(x), **layers)
    assert checked(model, (1, 5, 4, 3), gpu)[-1][0].node.shortcut


@pytest.mark.parametrize(
    ("kernel", "channels", "left", "precision"),
    [
        (conv, 4, 1, "auto"),
        (conv, 4, 2, "auto"),
        (conv, 4, 1, "fp32"),
        (conv, 24, 3, "auto"),
        (conv_tma, 72, 3, "auto"),
    ],
)
def test_pool_writes_a_rectangle_and_nothing_else(kernel, channels, left, precision, request):
    gpu = request.getfixturevalue("sm_90" if kernel is conv_tma else "gpu")
    layer, x, dtype = nn.Conv2d(64, channels, 3), torch.randn(2, 64, 7, 9), DTYPES[precision]
    expected = F.max_pool2d(eager(layer, x), 2, ceil_mode=True).permute(0, 2, 3, 1)
    layer.requires_grad_(False).to(gpu.device)
    weights = filters.pack(layer.weight[None], layer.bias, 64, (1, 1), dtype)
    geometry = conv.Geometry(2, (5, 7), (3, 4), pool=2)
    whole = torch.full((2, 6, 9, channels), 7.0, dtype=dtype, device=gpu.device)
    x, out = x.permute(0, 2, 3, 1).contiguous().to(whole), whole[:, 2:5, left : left + 4]
    tile = kernel.choices(weights, geometry, gpu.card)[0]._replace(splits=1)
    kernel.conv(x, None, out, weights, geometry, tile, [], x.new_empty(0, dtype=torch.float32), None)()
    assert error(out, expected) < TOLERANCE[precision]
    out.fill_(7.0)
    assert (whole == 7.0).all()


@pytest.mark.parametrize(
    ("side", "channels", "outputs", "split"),
    [(16, 32, 21, False), (3, 72, None, False), (4, 72, 21, True), (23, 32, 21, True), (23, 8, None, True)],
)
def test_gate_takes_fp32_cells(side, channels, outputs, split, gpu):
    cells = torch.randn(2, side, side, channels) + torch.randn(channels)
    layer = nn.Linear(channels, outputs) if outputs else nn.Identity()
    expected = eager(layer, cells.mean((1, 2))).sigmoid()
    layer.requires_grad_(False).to(gpu.device)
    dense = gate.pack(layer.weight, layer.bias) if outputs else None
    plan = gate.schedule(2, side * side, channels, dense, gpu.card)
    out = torch.full((2, 1, 1, gpu.pitch(expected.shape[1])), torch.nan, device=gpu.device).half()
    scratch = torch.empty(plan.scratch_bytes // 4, device=gpu.device)
    launch = gate.gate(cells.to(gpu.device), out, dense, plan, [epilogue.Step("sigmoid")], scratch, None)
    launch()
    assert launch.split == split == bool(plan.scratch_bytes)
    assert error(out[:, 0, 0, : expected.shape[1]], expected) < TOLERANCE["auto"]


def test_only_gates_run_ahead_in_a_chain(sm_90, monkeypatch):
    build = TritonBackend.build
    monkeypatch.setattr(TritonBackend, "build", lambda self, *args: build(replace(self, chained=True), *args))
    model = Net(lambda net, x: F.max_pool2d(net.conv(x), 3, 2).mean((2, 3), True), conv=nn.Conv2d(3, 5, 3))
    for task, launch in checked(model, (1, 3, 7, 8), sm_90):
        assert launch.constants["launch_pdl"]
        assert replace(task.backend, chained=True).runs_ahead(task.node) == (task.node.op == ops.Mean())
        assert not replace(task.backend, chained=False).runs_ahead(task.node)


def test_configurations_differ_only_where_the_code_does(gpu):
    def configuration(model, side, precision="auto"):
        engine = compiled(model, gpu, precision).engine(torch.zeros(1, 8, side, side))
        task = engine.plan.tasks[-1]
        return task.backend.configuration(task.node, engine.launches[-1])

    mean, layer = nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 3)
    assert configuration(mean, 5) == configuration(mean, 16)
    assert configuration(layer, 5) == configuration(nn.Conv2d(8, 8, 3, 2), 16)
    different = [
        configuration(mean, 5),
        configuration(mean, 64),
        configuration(mean, 5, "fp16"),
        configuration(mean, 5, "fp32"),
        configuration(layer, 5),
        configuration(nn.Sequential(layer, nn.ReLU()), 5),
    ]
    assert len(set(different)) == len(different)


def gated(net, x):
    return net.conv(x).relu() * net.gate(x.mean((2, 3), True)).sigmoid()


def residual():
    return Net(lambda net, x: (net.conv(x) + x).relu(), conv=nn.Conv2d(64, 64, 3, padding=1))


DESCRIBED = {
    "residual": (residual, (2, 64, 9, 11)),
    "dilated and oblong": (lambda: nn.Conv2d(125, 70, (2, 3), 1, (3, 0), (2, 3)), (1, 125, 4, 17)),
    "strided": (lambda: nn.Conv2d(64, 130, 1, (2, 3)), (2, 64, 17, 7)),
    "cropped": (
        lambda: Net(lambda net, x: net.conv(x)[..., 2:5, 1:4], conv=nn.Conv2d(64, 64, 3)),
        (1, 64, 8, 7),
    ),
    "shortcut and pool": (lambda: block(128, 64, 72, stride=2, pool=2), (2, 128, 17, 9)),
    "pool, negative edge": (
        lambda: nn.Sequential(nn.Conv2d(64, 64, 1), nn.MaxPool2d(8, ceil_mode=True)),
        (1, 64, 9, 9),
    ),
    "pool 4, floor": (lambda: nn.Sequential(nn.Conv2d(64, 64, 1), nn.MaxPool2d(4)), (2, 64, 11, 19)),
    "gate": (lambda: Net(gated, conv=nn.Conv2d(64, 65, 1), gate=nn.Conv2d(64, 65, 1)), (2, 64, 3, 9)),
    "constant first": (
        lambda: Net(
            lambda net, x: net.conv(x) + net.shift, conv=nn.Conv2d(64, 64, 1), shift=torch.randn(64, 3, 9)
        ),
        (1, 64, 3, 9),
    ),
}


@pytest.mark.parametrize("case", DESCRIBED)
def test_descriptors_agree_with_eager(case, sm_90):
    make, shape = DESCRIBED[case]
    assert checked(make(), shape, sm_90)[-1][0].backend.name == "triton-tma"


@pytest.mark.parametrize(("shift", "overflows"), [(0, True), (1, False)])
def test_descriptors_flag_only_overflows_that_are_stored(shift, overflows, sm_90):
    """The large value lands in the last column, or just past it."""
    layer, x = nn.Conv2d(64, 64, (1, 2)).requires_grad_(False), torch.zeros(1, 64, 3, 4)
    layer.weight.zero_()[:, 0, 0, 0] = 100
    x[0, 0, 1, 2 + shift] = 1000
    engine = compiled(layer, sm_90, "auto").engine(x)
    assert engine.plan.tasks[-1].backend.name == "triton-tma"
    assert (engine.run(x.permute(0, 2, 3, 1), torch.clone) is None) == overflows


@pytest.mark.parametrize(
    ("layer", "precision", "capability"),
    [
        ((64, 64, 3), "fp32", 90),
        ((64, 64, 3), "auto", 120),
        ((72, 64, 3), "auto", 90),
        ((64, 32, 3), "auto", 90),
        ((64, 64, 3, 2), "auto", 90),
        ((64, 64, 1, 2, 1), "auto", 90),
        ((576, 64, 3), "auto", 90),
    ],
    ids=str,
)
def test_pointers_take_what_descriptors_refuse(layer, precision, capability):
    target = replace(H100, card=replace(H100.card, capability=capability))
    engine = compiled(nn.Conv2d(*layer), target, precision).engine(torch.zeros(1, layer[0], 6, 6))
    assert engine.plan.tasks[-1].backend.name == "triton"


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net.conv(x.mean((2, 3), True).relu()),
        lambda net, x: net.conv(x) * x + x,
        lambda net, x: net.conv(x) + F.interpolate(F.max_pool2d(x, 2), (6, 6), mode="bilinear"),
    ],
)
def test_descriptors_refuse_means_and_epilogues_that_would_spill(forward):
    engine = compiled(Net(forward, conv=nn.Conv2d(64, 64, 1)), H100, "auto").engine(torch.zeros(1, 64, 6, 6))
    last = engine.plan.tasks[-1]
    assert (type(last.node.op), last.backend.name) == (ops.Conv, "triton")


@pytest.mark.parametrize(
    ("inputs", "middle", "outputs", "kind", "choices"),
    [
        (8, 8, 64, TritonBackend, 2),
        (8, 8, 72, TritonBackend, 3),
        (8, 232, 5, TritonBackend, 3),
        (64, 64, 64, TmaBackend, 2),
        (64, 64, 72, TmaBackend, 3),
    ],
)
def test_a_timed_tile_replaces_the_chosen_one(inputs, middle, outputs, kind, choices, sm_90, monkeypatch):
    model, shape = block(inputs, middle, outputs, pool=2), (1, inputs, 9, 3)
    task, launch = checked(model, shape, sm_90)[-1]
    tiles, code = task.backend.tiles(task.node), {(launch.configuration, launch.grid)}
    assert type(task.backend) is kind
    for tile in tiles[1:]:
        timed = {task.backend.layer(task.node): list(tile)}
        monkeypatch.setattr(
            kind, "tile", lambda self, node, timed=timed: Backend.tile(replace(self, timed=timed), node)
        )
        launch = checked(model, shape, sm_90)[-1][1]
        code.add((launch.configuration, launch.grid))
    assert len(code) == len(tiles) == choices
