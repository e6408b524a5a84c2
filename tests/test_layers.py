"""Pools, norms, resizes and copies in both layouts, against torch and the reference, among NaN neighbours."""

from dataclasses import replace
from functools import partial
from typing import get_args, get_type_hints

import pytest
import torch
import torch.nn.functional as F
from one_node import constant, given, launch, noise, poisoned
from support import CPU, GPU, Net, compiled
from torch import nn

from fastseg import FastsegError, reference
from fastseg.backends import CpuLayerBackend, LayerBackend
from fastseg.extension import native
from fastseg.ir import Node, Shape, Step, ops
from fastseg.target import Trust
from fastseg.weights import Weights

ON_CPU = CpuLayerBackend(CPU, torch.float32, Weights())
BACKENDS = {
    "cpu": ON_CPU,
    "gpu, fp16": LayerBackend(GPU, torch.float16, Weights()),
    "gpu, fp32": LayerBackend(GPU, torch.float32, Weights()),
}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3}
CHANNELS = (1, 3, 8, 21, 70)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


def run(backend, node, sliced=False):
    """The node's result, and its sources' values."""
    buffers, values = {}, {}
    for value in (*node.sources, node):
        dtype = backend.dtype if value.inputs else torch.float32
        around = (0, 0, None)
        if sliced:
            around = (8, 16, value.shape.c + -value.shape.c % 8) if backend.target.card else (3, 2, None)
        buffers[value], whole = poisoned(backend, value.shape, dtype, *around)
        if value is not node:
            values[value] = (value.inputs or [value])[0].op.value
            buffers[value].data.fill_(6e4)  # padding may hold anything finite
            buffers[value].nchw.copy_(values[value])
    overflowed, out = launch(backend, node, buffers), buffers[node]
    assert overflowed == (backend.dtype == torch.float16 and not out.nchw.isfinite().all())
    assert not out.data[..., out.channels :].any()
    assert whole.isnan().sum() - out.data.isnan().sum() == whole.numel() - out.data.numel()
    return out.nchw.float().cpu(), values


def check(backend, node, expected=None):
    for sliced in (False, True):
        actual, values = run(backend, node, sliced)
        for wanted in (reference.evaluate(node, values), *([] if expected is None else [expected])):
            limit = TOLERANCE[backend.dtype] * float(wanted.nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(actual, wanted, rtol=0, atol=limit, equal_nan=True)


def check_op(backend, op, function, x):
    expected = function(x)
    check(backend, Node(op, (given(x),), Shape(*expected.shape)), expected)


def average(window, stride, padding=(0, 0), count_padding=True, ceil_mode=False):
    op = ops.AvgPool(window, stride, padding, count_padding, ceil_mode)
    return op, lambda x: F.avg_pool2d(x, window, stride, padding, ceil_mode, count_padding)


def maximum(window, stride, padding=(0, 0), dilation=(1, 1), ceil_mode=False):
    op = ops.MaxPool(window, stride, padding, dilation)
    return op, lambda x: F.max_pool2d(x, window, stride, padding, dilation, ceil_mode)


def adaptive(size):
    return ops.Resample("area"), partial(F.adaptive_avg_pool2d, output_size=size)


def resample(mode, size=None, factors=None, corners=False, antialias=False):
    op = ops.Resample(mode, corners, factors, antialias)
    return op, lambda x: F.interpolate(x, size, factors, mode, corners, antialias=antialias)


def resize(mode, size, corners=None):
    return ops.Resize(mode, size, bool(corners)), lambda x: F.interpolate(x, size, None, mode, corners)


def extend(mode):
    return ops.Extend(mode, (2, 5)), lambda x: F.pad(x, (5, 1, 2, 3), mode)


def layer_norm(x):
    return F.layer_norm(x.movedim(1, 3), x.shape[1:2], eps=1e-3).movedim(3, 1)


# Each with the size of its input.
LAYERS = {
    "average": (*average((2, 2), (2, 2)), (7, 9)),
    "average, padded": (*average((3, 4), (2, 1), (1, 2)), (6, 7)),
    "average, padding not counted": (*average((3, 3), (2, 2), (1, 1), False, True), (6, 7)),
    "average, ceil": (*average((3, 5), (2, 3), (1, 1), True, True), (8, 8)),
    "average, large": (*average((7, 17), (3, 9), (3, 2), True, True), (9, 27)),
    "adaptive": (*adaptive((3, 6)), (8, 13)),
    "adaptive, long": (*adaptive((1, 2)), (19, 67)),
    "adaptive, tall": (*adaptive((2, 2)), (70, 2)),
    "adaptive, larger": (*adaptive((6, 6)), (2, 5)),
    "max": (*maximum((3, 3), (2, 2), (1, 1)), (9, 6)),
    "max, dilated": (*maximum((2, 3), (2, 2), (1, 1), (3, 2), True), (8, 9)),
    "max, large": (*maximum((7, 7), (1, 2), (3, 3)), (5, 11)),
    "max, global": (*maximum((17, 19), (17, 19)), (17, 19)),
    "bicubic": (*resample("bicubic", (11, 4)), (5, 9)),
    "bicubic, corners": (*resample("bicubic", (1, 13), corners=True), (4, 6)),
    "bicubic, factor": (*resample("bicubic", factors=(1.1, 1.7)), (5, 3)),
    "bicubic, antialiased": (*resample("bicubic", (3, 9), antialias=True), (19, 7)),
    "antialiased": (*resample("bilinear", (4, 3), antialias=True), (9, 29)),
    "antialiased, corners": (*resample("bilinear", (4, 12), corners=True, antialias=True), (9, 7)),
    "antialiased, factor": (*resample("bilinear", factors=(1.1, 0.4), antialias=True), (5, 13)),
    "reflect": (*extend("reflect"), (4, 6)),
    "replicate": (*extend("replicate"), (1, 3)),
    "circular": (*extend("circular"), (3, 5)),
    "softmax": (ops.AcrossChannels("softmax"), lambda x: x.softmax(1), (5, 7)),
    "log softmax": (ops.AcrossChannels("log_softmax"), lambda x: x.log_softmax(1), (5, 7)),
    "layer norm": (ops.AcrossChannels("layer_norm", 1e-3), layer_norm, (5, 7)),
    "one group": (ops.GroupNorm(1, 1e-3), lambda x: F.group_norm(x, 1, eps=1e-3), (17, 31)),
}
CPU_LAYERS = {
    "bilinear": (*resize("bilinear", (13, 40), False), (5, 9)),
    "bilinear, corners": (*resize("bilinear", (3, 17), True), (5, 6)),
    "nearest": (*resize("nearest", (11, 33)), (5, 7)),
    "nearest-exact": (*resize("nearest-exact", (11, 3)), (7, 8)),
    "crop": (ops.Crop((1, 2)), lambda x: x[..., 1:4, 2:39], (5, 41)),
    "pad": (ops.Crop((-1, -2)), lambda x: F.pad(x, (2, 33, 1, -1)), (5, 7)),
    "broadcast": (ops.Identity(), lambda x: x.expand(-1, -1, 3, 35), (3, 1)),
    "mean": (ops.Mean(), lambda x: x.mean((2, 3), keepdim=True), (23, 19)),
    "small mean": (ops.Mean(), lambda x: x.mean((2, 3), keepdim=True), (3, 2)),
}


@pytest.mark.parametrize("case", LAYERS)
def test_layer(case, backend):
    op, function, size = LAYERS[case]
    for channels in CHANNELS:
        check_op(backend, op, function, noise(2, channels, *size))


@pytest.mark.parametrize("case", LAYERS | CPU_LAYERS)
def test_layer_on_each_cpu(case, vectors):
    op, function, size = (LAYERS | CPU_LAYERS)[case]
    for channels in CHANNELS:
        check_op(ON_CPU, op, function, noise(2, channels, *size))


@pytest.mark.parametrize(
    "case", ["average", "adaptive, long", "max", "max, global", "reflect", "softmax", "one group"]
)
def test_nan_spreads_as_in_torch(case, backend):
    op, function, size = LAYERS[case]
    x = noise(2, 11, *size)
    x[0, 9, 2, 3] = torch.nan
    check_op(backend, op, function, x)


@pytest.mark.parametrize("case", ["average", "max", "bilinear", "mean", "one group"])
def test_more_channels_than_a_strip_holds(case):
    op, function, size = (LAYERS | CPU_LAYERS)[case]
    check_op(ON_CPU, op, function, noise(1, 4099, *size))


@pytest.mark.parametrize("case", ["softmax", "log softmax", "layer norm"])
def test_many_channels_far_from_zero(case, backend):
    op, function, _ = LAYERS[case]
    x = (200 + 30 * noise(1, 771, 3, 5)).round()
    check_op(backend, op, function, x)


@pytest.mark.parametrize(("channels", "groups"), [(128, 32), (21, 21), (21, 3), (2, 2)])
def test_group_norm(channels, groups, backend):
    x = noise(2, channels, 19, 29) + noise(2, channels, 1, 1).round()
    check_op(backend, ops.GroupNorm(groups, 1e-5), partial(F.group_norm, num_groups=groups), x.half().float())


def test_group_norm_of_a_large_mean_is_accurate_and_repeats(backend):
    x = (noise(1, 6, 40, 50) + 1000).half().float()
    node = Node(ops.GroupNorm(2, 1e-5), (given(x),), Shape(*x.shape))
    first, _ = run(backend, node)
    limit = max(TOLERANCE[backend.dtype] * 4, 2**-14)  # the second is an FP32 step of the mean
    assert (first - F.group_norm(x.double(), 2)).abs().max() < limit
    assert torch.equal(run(backend, node)[0], first)


POOLS = {
    "2x2": (((2, 2), (2, 2), (0, 0)), (7, 9), (7, 9)),
    "padded": (((3, 2), (3, 2), (1, 1)), (8, 7), (8, 7)),
    "gaps": (((2, 2), (3, 4), (0, 0)), (8, 11), (8, 11)),
    "to another size": (((2, 2), (2, 2), (0, 0)), (6, 8), (7, 9)),
}


@pytest.mark.parametrize("case", POOLS)
def test_unpooling(case, backend):
    geometry, size, unpooled = POOLS[case]
    for channels in CHANNELS:
        x = noise(2, channels, *size).round()  # with ties
        x[0, 0, 1, 1] = torch.nan
        pooled, indices = F.max_pool2d(x, *geometry, return_indices=True)
        winners = Node(ops.Winners(*geometry), (given(x),), Shape(*pooled.shape))
        check(backend, winners)
        expected = F.max_unpool2d(pooled, indices, *geometry, unpooled)
        inputs = given(pooled), given(run(backend, winners)[0])
        check(backend, Node(ops.Unpool(winners.op, size), inputs, Shape(*expected.shape)), expected)


def test_unpooling_ignores_winners_that_name_no_pixel(backend):
    winners = torch.tensor([-1, 4, 0.5, 6e4, -6e4, torch.nan]).view(1, 1, 2, 3).repeat(1, 9, 1, 1)
    op = ops.Unpool(ops.Winners((2, 2), (2, 2)), (4, 6))
    assert not run(backend, Node(op, (given(noise(1, 9, 2, 3)), given(winners)), Shape(1, 9, 4, 6)))[0].any()


@pytest.mark.parametrize("source", [given, constant])
@pytest.mark.parametrize(("channels", "spare"), [(1, 0), (3, 1), (16, 0), (21, 0), (21, 6)])
def test_channels_are_copied_at_any_offset(channels, spare, source, backend):
    x = source(noise(2, 40, 3, 5))
    values = (x.inputs or [x])[0].op.value
    for start, before, after in [(0, 0, 0), (8, 8, 8), (5, 0, 3), (0, 3, 0), (13, 6, 1), (2, 11, 2)]:
        node = Node(ops.Channels(start), (x,), x.shape._replace(c=channels))
        after += -(before + channels + spare + after) % 8 * (before > 0)
        out, whole = poisoned(backend, node.shape, backend.dtype, before, after, channels + spare)
        buffer, _ = poisoned(backend, x.shape, backend.dtype if x.inputs else torch.float32)
        buffer.nchw.copy_(values)
        assert not launch(backend, node, {x: buffer, node: out})
        expected = F.pad(values[:, start : start + channels].movedim(1, 3), (0, spare))
        expected = F.pad(expected, (before, after), value=torch.nan)
        torch.testing.assert_close(whole.float().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def every_step(shape):
    n, c, h, w = shape
    coarse = [given(noise(n, c, 2 + i % 3, 1 + i)) for i in range(12)]
    return (
        Step(ops.Mul(), constant(noise(1, c, 1, 1))),
        Step(ops.Add(), given(noise(*shape))),
        Step(ops.Activation("leaky_relu", (0.1, 0))),
        Step(ops.Mul(), given(noise(n, 1, h, w))),
        Step(ops.Add(), given(noise(n, 1, 2, 3)), ops.Resize("bilinear", (h, w), True)),
        Step(ops.Mul(), given(noise(n, c, 1, 1))),
        Step(ops.Add(), given(noise(n, c, h, w + 1)), ops.Crop((-1, 2))),
        Step(ops.Add(), given(noise(1, c, 3, 2)), ops.Resize("nearest", (h + 2, w + 1), origin=(2, 1))),
        *(Step(ops.Add(), x, ops.Resize("bilinear", (h, w))) for x in coarse),
        Step(ops.Activation("silu")),
    )


@pytest.mark.parametrize("case", ["average", "adaptive, long", "bicubic", "layer norm", "one group"])
def test_epilogue(case, backend):
    op, function, size = LAYERS[case]
    for channels in (1, 3, 21):
        x = noise(2, channels, *size)
        shape = Shape(*function(x).shape)
        check(backend, Node(op, (given(x),), shape, epilogue=every_step(shape)))


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (45, 35), (6, 256)])
def test_gate(inputs, outputs, vectors):
    op, shape = ops.Gate(noise(outputs, inputs, 1, 1), noise(outputs)), Shape(2, outputs, 1, 1)
    steps = Step(ops.Add(), given(noise(*shape))), Step(ops.Activation("sigmoid"))
    for size in [(1, 2), (9, 11)]:
        check(ON_CPU, Node(op, (given(noise(2, inputs, *size)),), shape, epilogue=steps))


def test_threads_share_a_layer():
    x, before = noise(1, 21, 40, 130), torch.get_num_threads()
    node = Node(ops.GroupNorm(3, 1e-5), (given(x),), Shape(*x.shape), epilogue=every_step(x.shape))
    try:
        torch.set_num_threads(3)
        check(ON_CPU, node)
    finally:
        torch.set_num_threads(before)


def test_result_past_fp16_sets_the_flag():
    x = torch.ones(1, 9, 3, 3)
    steps = (Step(ops.Mul(), constant(torch.tensor([1.0] * 8 + [7e4]).view(1, 9, 1, 1))),)
    node = Node(ops.Extend("replicate", (0, 0)), (given(x),), Shape(*x.shape), epilogue=steps)
    assert run(BACKENDS["gpu, fp16"], node)[0].isinf().any()
    copy = Node(ops.Channels(), (steps[0].operand,), Shape(1, 9, 1, 1))
    assert run(BACKENDS["gpu, fp16"], copy)[0].isinf().any()


def test_limits_are_refused(backend):
    x = given(noise(1, 1, 1, 1))
    steps = (Step(ops.Activation("relu")),) * native.Result.most_steps
    node = Node(ops.GroupNorm(1, 1.0), (x,), x.shape, epilogue=steps)
    assert backend.refusal(node) is None
    assert "at most" in backend.refusal(replace(node, epilogue=steps + steps[:1]))
    assert "at most" in ON_CPU.refusal(Node(ops.AcrossChannels("softmax"), (x,), x.shape._replace(c=5000)))


@pytest.mark.parametrize("kind", get_args(get_type_hints(ops.Activation)["kind"]))
@pytest.mark.parametrize("layout", ["cpu", "gpu, fp32"])
def test_activation(kind, layout, vectors):
    sizes = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 12, 1201), torch.arange(80.0, 110)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).view(1, -1, 1, 1)
    op = ops.Activation(
        kind, {"clamp": (-1.0, 6.0), "leaky_relu": (0.2, 0.0), "elu": (1.5, 0.0)}.get(kind, (0, 0))
    )
    node = Node(ops.Extend("replicate", (0, 0)), (given(x),), Shape(*x.shape), epilogue=(Step(op),))
    expected = reference.apply(op, [x.double()], node.shape).float()
    torch.testing.assert_close(run(BACKENDS[layout], node)[0], expected, rtol=2e-6, atol=3e-7, equal_nan=True)


def test_self_check_catches_unpooling_that_gives_zeros(gpu, monkeypatch):
    pool, unpool = nn.MaxPool2d(3, return_indices=True), nn.MaxUnpool2d(3)
    model, x = Net(lambda _, x: unpool(*pool(x))), noise(1, 3, 6, 9)
    assert torch.equal(compiled(model, replace(gpu, trust=Trust()))(x).cpu(), model(x))
    build = LayerBackend.build

    def broken(backend, node, memory):
        return (
            memory.buffers[node].data.zero_
            if isinstance(node.op, ops.Unpool)
            else build(backend, node, memory)
        )

    monkeypatch.setattr(LayerBackend, "build", broken)
    with pytest.raises(FastsegError, match="unpool is wrong"):
        compiled(model, replace(gpu, trust=Trust()))(x)
