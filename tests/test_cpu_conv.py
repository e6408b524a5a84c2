"""The CPU's convolutions against the reference, on every instruction set that this processor has."""

import math
import random
from dataclasses import replace
from typing import get_args, get_type_hints

import neon
import pytest
import torch
import torch.nn.functional as F
from support import CPU, Net, compiled, eager, error, normalised, picture
from torch import nn

from fastseg import reference
from fastseg.backends import Buffer, CpuBackend, Memory
from fastseg.backends.cpu import Convolution
from fastseg.errors import InputError
from fastseg.extension import native
from fastseg.ir import Node, Pool, Shape, Step, ops
from fastseg.kernels import cpu
from fastseg.weights import Weights

SETS = {kernels.name: kernels for kernels in native.cpu.supported_kernels()}
RELU = Step(ops.Activation("relu"))
KINDS = get_args(get_type_hints(ops.Activation)["kind"])


@pytest.fixture(params=[*SETS, pytest.param("neon", marks=pytest.mark.exhaustive)])
def backend(request):
    if request.param == "neon":
        return request.getfixturevalue("emulated_neon")
    return CpuBackend(CPU, torch.float32, Weights(), kernels=SETS[request.param])


@pytest.fixture(scope="module")
def emulated_neon(tmp_path_factory):
    return neon.backend(tmp_path_factory.mktemp("neon"))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def value(*shape):
    return Node(ops.Input(), (), Shape(*shape))


def pair(number):
    return number if isinstance(number, tuple) else (number, number)


def conv(shape, outputs, window, stride=1, padding=None, dilation=1, groups=1, size=None):
    x, window, stride, dilation = value(*shape), pair(window), pair(stride), pair(dilation)
    padding = tuple(window[i] // 2 * dilation[i] for i in (0, 1)) if padding is None else pair(padding)
    weight = torch.randn(outputs, shape[1] // groups, *window)
    op = ops.Conv(weight / weight[0].numel() ** 0.5, torch.randn(outputs), stride, padding, dilation, groups)
    size = size or [max((shape[2 + i] + 2 * padding[i] - op.reach(i, 1)) // stride[i] + 1, 1) for i in (0, 1)]
    return Node(op, (x,), Shape(shape[0], outputs, *size))


def deconv(shape, outputs, window, stride, padding=0, spare=0):
    window, stride, padding = pair(window), pair(stride), pair(padding)
    op = ops.Deconv(torch.randn(outputs, shape[1], *window) / 4, torch.randn(outputs), stride, padding)
    size = [max((shape[2 + i] - 1) * stride[i] + window[i] - 2 * padding[i] + spare, 1) for i in (0, 1)]
    return Node(op, (value(*shape),), Shape(shape[0], outputs, *size))


def pooled(node, window, stride=None, padding=0, rounding=math.ceil):
    stride = stride or window
    size = [max(rounding((side + 2 * padding - window) / stride) + 1, 1) for side in node.shape.hw]
    size = [n - ((n - 1) * stride - padding >= side) for n, side in zip(size, node.shape.hw, strict=True)]
    return replace(node, shape=node.shape.at(tuple(size)), pool=Pool(window, stride, padding, node.shape.hw))


def then(node, *steps):
    return replace(node, epilogue=(*node.epilogue, *steps))


def residual(node):
    return then(node, Step(ops.Add(), value(*node.shape)), RELU)


def operands(node):
    """A step for each way to read one."""
    n, c, h, w = node.shape
    return [
        Step(ops.Mul(), value(n, c, 1, 1)),
        Step(ops.Add(), value(n, c, 3, 4), ops.Resize("bilinear", (h + 1, w + 2), origin=(1, 1))),
        Step(ops.Mul(), value(n, 1, 5, 3), ops.Resize("bilinear", (h, w), align_corners=True)),
        Step(ops.Add(), value(n, c, 4, 3), ops.Resize("nearest", (h, w))),
        Step(ops.Add(), value(n, c, h, w + 1), ops.Crop((-1, 2))),
        Step(ops.Mul(), value(1, 1, h, w)),
        Step(ops.Add(), value(1, c, h, 1)),
        Step(ops.Add(), value(n, c, h, w)),
    ]


def surrounded(shape, margin, frame=0):
    """NaN, and a buffer inside it. It ends as the engine's buffers do, in 64 spare bytes."""
    n, c, h, w = shape
    sides = n, h + 2 * frame, w + 2 * frame, c + 2 * margin
    whole = torch.full((math.prod(sides) + 16,), math.nan)
    inner = whole[:-16].view(sides)[:, frame : frame + h, frame : frame + w, margin : margin + c]
    return whole, Buffer(inner, c)


def run(backend, node, margin=0, frame=0, in_place=False, values=None):
    """The launch, its result and the reference's. It must write nothing beside its result."""
    values = values or {source: torch.randn(source.shape) for source in node.sources}
    buffers = {source: surrounded(source.shape, margin)[1] for source in node.sources}
    whole, buffers[node] = surrounded(node.shape, margin, frame)
    if in_place:
        buffers[node.skip] = buffers[node]
    for source, x in values.items():
        buffers[source].nchw.copy_(x)
    launch = backend.build(node, Memory(buffers, torch.empty(0), None))
    launch()
    result = buffers[node].nchw.clone()
    buffers[node].data.fill_(math.nan)
    assert whole.isnan().all()
    return launch, result, reference.evaluate(node, values)


def check(backend, node, method=None, **placement):
    launch, result, expected = run(backend, node, **placement)
    assert launch.method == method or method is None
    assert error(result, expected) < 2e-5


WINOGRAD = {
    "3x3": lambda: conv((2, 37, 19, 23), 83, 3),
    "valid": lambda: conv((1, 32, 18, 22), 32, 3, padding=0),
    "cropped": lambda: conv((1, 32, 25, 27), 21, 3, padding=(-2, 5), size=(19, 35)),
    "dilated": lambda: conv((1, 48, 31, 23), 40, 3, dilation=(2, 3)),
    "slabs": lambda: conv((1, 530, 15, 16), 70, 3),
    "grouped": lambda: conv((1, 72, 19, 23), 90, 3, groups=2),
    "stride 2": lambda: conv((1, 64, 39, 49), 128, 3, 2),
    "8x8": lambda: conv((1, 3, 47, 49), 32, 8),
    "4x4": lambda: conv((1, 33, 20, 17), 24, 4),
    "5x5": lambda: conv((1, 33, 15, 17), 24, 5),
    "stem": lambda: conv((2, 3, 57, 83), 64, 7, 2),
}
DIRECT = {
    "1x1": lambda: conv((2, 300, 9, 13), 83, 1),
    "strided": lambda: conv((1, 19, 17, 22), 35, 3, (2, 1)),
    "uneven": lambda: conv((2, 3, 21, 19), 16, (8, 5), (1, 3), (3, -1)),
    "atrous": lambda: conv((1, 280, 14, 15), 20, 3, dilation=12),
    "one channel": lambda: conv((1, 70, 9, 10), 1, 7),
    "dense": lambda: conv((1, 24, 5, 7), 130, (5, 7), padding=0),
    "narrow groups": lambda: conv((1, 24, 11, 13), 24, 3, 2, groups=6),
    "multiplier": lambda: conv((1, 5, 11, 13), 15, 2, groups=5),
}
DEPTHWISE = {
    "3x3 depthwise": lambda: conv((2, 83, 13, 17), 83, 3, groups=83),
    "5x5 depthwise": lambda: conv((1, 8, 19, 14), 8, 5, 2, dilation=2, groups=8),
}
NARROW = {
    "3x3 head": lambda: conv((2, 16, 19, 23), 1, 3),
    "deep head": lambda: conv((1, 560, 9, 13), 1, 1),
    "uneven head": lambda: conv((1, 48, 19, 23), 1, (3, 2), (2, 1), dilation=(1, 3)),
}
METHODS = {"winograd": WINOGRAD, "direct": DIRECT, "depthwise": DEPTHWISE, "narrow": NARROW}
LAYERS = [
    pytest.param(make, method, id=name) for method, layers in METHODS.items() for name, make in layers.items()
]


@pytest.mark.parametrize(("make", "method"), LAYERS)
def test_a_layer(backend, make, method):
    node = make()
    check(backend, node, method)
    check(backend, residual(node), margin=3)
    check(backend, residual(node), frame=1)
    check(backend, residual(node), in_place=True)
    check(backend, then(node, *operands(node), RELU), margin=1)
    check(backend, pooled(residual(node), 2), frame=2)
    check(backend, pooled(then(node, RELU), 4, rounding=math.floor))
    check(backend, pooled(node, 3, 2, 1), margin=2)


@pytest.mark.parametrize(
    "geometry", [(4, 2, 1), (2, 2), (3, 2, 1, 1), (16, 8, 11), ((3, 1), (1, 3), (0, 1)), (6, 2, 2), (3, 1, 1)]
)
def test_a_deconvolution(backend, geometry):
    node = deconv((2, 21, 9, 11), 19, *geometry)
    check(backend, node)
    check(backend, residual(node), margin=3)
    check(backend, then(node, *operands(node)))


@pytest.mark.parametrize("outputs", [2, 3, 4])
@pytest.mark.parametrize("depth", [16, 64])
def test_few_outputs(backend, depth, outputs):
    check(backend, residual(conv((2, depth, 7, 11), outputs, 3)), in_place=True)
    check(backend, conv((1, depth, 7, 11), outputs, 1), margin=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [(1, 2**20), (2**20, 1), (1, 1), (5, 70_001)])
def test_extreme_sides(size):
    backend = CpuBackend(CPU, torch.float32, Weights())
    for outputs, groups in [(16, 1), (1, 1), (16, 16)]:
        check(backend, conv((1, 16, *size), outputs, 3, groups=groups))
    check(backend, pooled(conv((1, 3, *size), 32, 7, 2), 3, 2, 1))


def drawn(draw):
    """Any layer, with any ending."""
    pick, between = draw.choice, draw.randint

    def twice(low, high):
        return pick([pair(between(low, high))] * 3 + [(between(low, high), between(low, high))])

    groups = pick([1, 1, 1, 2, 3, 20])
    depth, channels = (pick([1, 2, 3, 8, 17, 32, 40, 70][: 4 if groups > 3 else 8]) for _ in range(2))
    shape = between(1, 2), depth * groups, between(1, 30), between(1, 30)
    if draw.random() < 0.15:
        node = deconv(shape, channels, twice(1, 6), twice(1, 3), twice(0, 3), between(0, 2))
    else:
        slide = pick([3, twice(1, 8)]), pick([1, twice(1, 3)]), twice(0, 4), pick([1, 1, twice(1, 4)])
        node = conv(shape, channels * groups, *slide, groups)
    node = then(node, *draw.sample([*operands(node), Step(ops.Activation("silu"))], between(0, 2)))
    if isinstance(node.op, ops.Conv) and draw.random() < 0.3:
        node = pooled(node, *pick([(2,), (4,), (8,), (3, 2, 1), (3, 3), (2, 3), (1, 2)]))
    return node


@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.exhaustive)])
def test_drawn_layers(backend, count):
    draw = random.Random(count)
    for _ in range(count):
        check(backend, drawn(draw), margin=draw.choice([0, 0, 5]))


@pytest.mark.parametrize("kind", KINDS)
def test_an_activation(backend, kind):
    step = Step(ops.Activation(kind, (-0.25, 0.75)))
    check(backend, then(conv((1, 32, 11, 13), 37, 3), step), "winograd")
    check(backend, pooled(then(conv((1, 5, 11, 13), 7, 1), step), 2))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_shortcut_joins_the_sum(backend, groups):
    node, projection = conv((2, 18, 7, 9), 70, 1, groups=groups), conv((2, 600, 13, 18), 70, 1, 2)
    node = then(node, Step(ops.Add(), projection.inputs[0], projection.op))
    check(backend, then(node, RELU), margin=2)
    check(backend, residual(node), in_place=True)


@pytest.mark.parametrize(("make", "method"), LAYERS)
@pytest.mark.parametrize("pool", [(1,), (2,), (3, 2, 1)])
def test_relu_and_pools_keep_nan(backend, make, method, pool):
    """Winograd spreads it over a tile, and narrow groups over a vector."""
    node = then(make(), RELU)
    node = pooled(node, *pool) if pool != (1,) else node
    x = torch.randn(node.inputs[0].shape)
    x[0, :, 4, 4] = math.nan
    _, result, expected = run(backend, node, values={node.inputs[0]: x})
    assert expected.isnan().any()
    assert result[expected.isnan()].isnan().all()


@pytest.mark.parametrize(("make", "method"), LAYERS)
def test_threads_change_no_bit(backend, make, method, set_threads):
    node = residual(make())
    values, results = {source: torch.randn(source.shape) for source in node.sources}, []
    for threads in (1, 3, 16):
        set_threads(threads)
        results.append(run(backend, node, values=values)[1])
    assert all(torch.equal(result, results[0]) for result in results)


def layer_of(node):
    return CpuBackend(CPU, torch.float32, Weights(), kernels=SETS["baseline"]).choose(node)


@pytest.mark.parametrize(
    ("shape", "outputs", "geometry", "method"),
    [
        ((1, 64, 128, 128), 64, {}, "winograd"),
        ((1, 256, 32, 32), 256, {"dilation": 4}, "winograd"),
        ((1, 256, 32, 32), 256, {"dilation": 24}, "direct"),  # its sub-grids have at most 2 x 2 pixels
        ((1, 256, 2, 2), 256, {}, "direct"),  # reading the weights takes longer than the products
        ((1, 1, 128, 128), 64, {}, "direct"),  # the transforms take longer than the products
    ],
)
def test_the_cost_rule(shape, outputs, geometry, method):
    assert layer_of(conv(shape, outputs, 3, **geometry))[1] == method


@pytest.mark.parametrize("threads", [2, 5, 16, 64])
@pytest.mark.parametrize(("side", "channels", "window"), [(32, 256, 3), (128, 64, 3), (16, 512, 1)])
def test_every_thread_has_work(side, channels, window, threads):
    layer, method = layer_of(conv((1, channels, side, side), channels, window))
    patch, patches, panels = cpu.cut(layer, method, threads)
    blocks = math.ceil(math.ceil(side / patch[0]) * math.ceil(side / patch[1]) / patches)
    shares = blocks * math.ceil(layer.panels / panels)
    assert shares / math.ceil(shares / threads) >= 0.9 * threads


@pytest.mark.parametrize("window", [1, 3, 7])
def test_a_larger_image_takes_no_more_weights_or_scratch(window):
    backend = CpuBackend(CPU, torch.float32, Weights())
    node, launches = conv((1, 32, 1, 1), 64, window), []
    for size in [(540, 960), (2160, 3840)]:
        x = value(1, 32, *size)
        sized = replace(node, inputs=(x,), shape=node.shape.at(size))
        buffers = {v: Buffer(torch.empty(1, *size, v.shape.c, device="meta"), v.shape.c) for v in (x, sized)}
        launches.append(backend.build(sized, Memory(buffers, torch.empty(0), None)))
    assert launches[0].weights[0] is launches[1].weights[0]
    small, large = (backend.kernels.scratch_bytes(launch.make_job(1)) for launch in launches)
    assert large < 1.5 * small  # for 16 times the pixels


@pytest.mark.parametrize(("channels", "side", "threads"), [(512, 64, 8), (512, 64, 16), (1024, 48, 4)])
def test_more_threads_take_no_more_scratch(channels, side, threads, set_threads):
    fast, x = compiled(nn.Conv2d(channels, 256, 3), CPU), torch.empty(1, channels, side, side)
    set_threads(threads)
    engine = fast.engine(x)
    scratch = engine.memory_bytes - engine.plan.arena_bytes - x.nbytes
    assert cpu.SCRATCH / 2 < scratch < 1.1 * cpu.SCRATCH


@pytest.mark.parametrize("geometry", [{"dilation": 2}, {"stride": 2}, {"padding": 2}, {"groups": 2}])
def test_one_weight_serves_layers_of_different_geometry(backend, geometry):
    plain, other = (
        conv((1, 32, 31, 33), 64, 3),
        conv((1, 32 * geometry.get("groups", 1), 31, 33), 64, 3, **geometry),
    )
    check(backend, plain)
    check(backend, replace(other, op=replace(other.op, weight=plain.op.weight)))


@pytest.mark.parametrize("geometry", [(7, 2), (3, 1), (8, 1)])
def test_a_stem_on_pixels_that_are_not_centred(backend, geometry):
    """Filters that sum to zero cancel the mean, and keep its rounding."""
    node = conv((1, 3, 57, 83), 64, *geometry, padding=0)
    node.op.weight.sub_(node.op.weight.mean((1, 2, 3), keepdim=True))
    x = 200 + 10 * torch.randn(node.inputs[0].shape)
    _, result, expected = run(backend, node, values={node.inputs[0]: x})
    assert error(result, expected) < 5e-5


def test_the_caller_keeps_its_denormals(backend):
    check(backend, conv((1, 3, 5, 5), 4, 3))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_which_fusions_a_cpu_takes():
    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = (self.narrow(x) + self.joined(x)).relu()
        x = (self.wide(x) + self.apart(x)).relu()
        return F.max_pool2d(self.last(x), 3, 2, 1)

    layers = {name: nn.Conv2d(32, 32, 1) for name in ("narrow", "joined", "apart", "last")}
    model = Net(forward, stem=nn.Conv2d(3, 32, 7, 2, 3), wide=nn.Conv2d(32, 32, 3, padding=1), **layers)
    fast, x = compiled(model, CPU), torch.randn(2, 3, 61, 75)
    assert error(fast(x), eager(model, x)) < 2e-5
    nodes = [task.node for task in fast.engine(x).plan.tasks]
    assert [node.name for node in nodes if node.pool] == ["stem"]
    assert [node.name for node in nodes if node.shortcut] == ["narrow"]


def test_trained_logits_on_the_instruction_set_that_is_asked_for(street, monkeypatch):
    fast = compiled(street, CPU)
    for i, name in enumerate(SETS):
        monkeypatch.setenv("FASTSEG_CPU", name)
        x = normalised(picture(144, 176 + 16 * i))  # each size has its own plan
        assert error(fast(x), eager(street, x)) < 2e-5
        launches = [launch for launch in fast.engine(x).launches if isinstance(launch, Convolution)]
        used = {(launch.kernels.name, launch.method) for launch in launches}
        assert used == {(name, "winograd"), (name, "direct")}


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FASTSEG_CPU", "mmx")
    with pytest.raises(InputError, match=r"FASTSEG_CPU is 'mmx'.*baseline"):
        compiled(nn.Conv2d(3, 4, 1), CPU)(torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize("padding", [1, 20])
def test_unpooling_breaks_ties_in_a_flat_region_as_torch_does(padding):
    def forward(net, x):
        y = net.last(F.interpolate(F.max_pool2d(net.first(x), 2), scale_factor=2))
        return F.max_unpool2d(*F.max_pool2d(y, 2, return_indices=True), 2)

    model = Net(forward, first=nn.Conv2d(32, 64, 3, padding=padding), last=nn.Conv2d(64, 64, 3, padding=1))
    x = torch.randn(1, 32, 1, 1).repeat(1, 1, 32, 32)
    assert error(compiled(model, CPU)(x), eager(model, x)) < 1e-5
