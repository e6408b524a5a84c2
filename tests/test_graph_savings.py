"""The constant border, the pyramid and the mask's shortcut: each fires, holds back, and keeps the numbers."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CPU, Net, assert_best_class, compiled, eager, error, normalised, picture
from torch import nn

from fastseg import passes, reference
from fastseg.ir import Graph, Node, Pool, Shape, Step, ops


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_borders_keep_the_numbers_of_any_stack(data):
    def pair(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    x = torch.randn(2, 2, *pair(1, 12))
    nodes = [Node(ops.Input(), (), Shape(*x.shape))]
    for depth in range(data.draw(st.integers(1, 5))):
        padding = pair(-1, 2) if depth else pair(0, 30)
        op = ops.Conv(torch.randn(2, 2, *pair(1, 3)), torch.randn(2), pair(1, 2), padding, pair(1, 2))
        room = [nodes[-1].shape.hw[i] + 2 * padding[i] - op.reach(i, 1) for i in (0, 1)]
        size = tuple(max(room[i], 0) // op.stride[i] + 1 for i in (0, 1))
        pool = data.draw(st.sampled_from([None, Pool(2, 2, 0, size)]))
        shape = Shape(2, 2, *(-(-side // 2) for side in size)) if pool else Shape(2, 2, *size)
        steps = data.draw(st.sampled_from([(), (Step(ops.Activation("relu")),)]))
        nodes.append(Node(op, (nodes[-1],), shape, epilogue=steps, pool=pool))
    graph = Graph((nodes[-1], data.draw(st.sampled_from(nodes[1:]))))
    for actual, wanted in zip(reference.run(passes.optimise(graph), x), reference.run(graph, x), strict=True):
        assert torch.allclose(actual, wanted, 1e-4, 1e-4)


def padded(padding, bias=None):
    first = nn.Conv2d(3, 5, 3, padding=padding)
    if bias:
        nn.init.constant_(first.bias, bias)
    return nn.Sequential(
        *(first, nn.ReLU(), nn.Conv2d(5, 6, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)),
        *(nn.Conv2d(6, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True), nn.Conv2d(4, 3, 1)),
    )


@pytest.mark.parametrize(("padding", "borders"), [(1, 0), (3, 0), (17, 2)])
def test_border_stays_right_from_call_to_call(padding, borders, target):
    model = padded(padding)
    fast = compiled(model, target)
    for x in torch.randn(2, 2, 3, 6, 9):
        assert error(fast(x), eager(model, x)) < 1e-5
    assert fast.explain(x).count("inside a constant border") == borders


def test_a_border_past_the_range_of_fp16_selects_fp32(gpu):
    model, x = padded(17, bias=1e7), torch.randn(1, 3, 4, 4)
    fast = compiled(model, gpu, "auto")
    assert error(fast(x), eager(model, x)) < 1e-5
    assert "in FP32" in fast.explain(x)


def pyramid(ending=lambda net, x, top, y: y, inputs=5, first=3):
    def forward(net, x):
        top = net.first(x).relu()
        low = net.low(F.max_pool2d(top, 3, 2, 1)).sigmoid()
        return ending(net, x, top, net.last(top) * F.interpolate(low, top.shape[2:], mode="bilinear"))

    return Net(
        forward,
        first=nn.Conv2d(inputs, 1, first, (2, 1), first // 2),
        low=nn.Conv2d(1, 1, (5, 2), 1, 2, (1, 2)),
        last=nn.Conv2d(1, 1, 7, padding=3),
        other=nn.Conv2d(inputs, 1, 1, (2, 1)),
    )


PYRAMIDS = {
    "whole": (pyramid, 5, "pyramid of 4 layers"),
    "after a long sum": (lambda: pyramid(inputs=90, first=7), 90, "conv 1x7"),
    "an inner value is read outside": (lambda: pyramid(lambda net, x, top, y: (y, top)), 5, None),
    "a second input": (lambda: pyramid(lambda net, x, top, y: y + net.other(x.relu())), 5, None),
}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("auto", 3e-3)])
@pytest.mark.parametrize("case", PYRAMIDS)
def test_pyramid(case, precision, tolerance, gpu):
    make, channels, shown = PYRAMIDS[case]
    model, x = make(), torch.randn(2, channels, 13, 7)
    fast = compiled(model, gpu, precision)
    for actual, wanted in zip(fast(x), eager(model, x), strict=True):
        assert error(actual, wanted) < tolerance
    assert ("pyramid of" in fast.explain(x)) == bool(shown)
    assert (shown or "") in fast.explain(x)


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
def test_a_pyramid_too_large_for_shared_memory(gpu):
    model = nn.Sequential(
        nn.Conv2d(1, 1, 1), nn.AvgPool2d(16), nn.Conv2d(1, 1, 3), nn.ReLU(), nn.Conv2d(1, 1, 3)
    )
    x = torch.randn(2, 1, 1200, 1200)
    fast = compiled(model, replace(gpu, triton_problem="the interpreter is too slow for this"), strict=False)
    assert error(fast(x), eager(model, x)) < 1e-5
    task = fast.engine(x).plan.tasks[-1]
    assert isinstance(task.node.op, ops.Pyramid) and task.scratch.stop > task.scratch.start


def test_a_pyramid_flags_an_overflow(gpu):
    model, x = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)), torch.randn(1, 1, 3, 3)
    for layer in model:
        nn.init.constant_(layer.weight, 1000)
    assert error(compiled(model, gpu, "auto")(x), eager(model, x)) < 1e-5


@pytest.mark.parametrize("classes", [3, 8, 300])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((150, 70), {"mode": "bilinear"}),
        ((33, 131), {"mode": "bilinear", "align_corners": True}),
        ((64, 64), {"mode": "nearest"}),
    ],
)
def test_mask_of_regions_with_thin_classes_between_them(size, options, classes, target):
    """Class 0 wins at no coarse pixel, yet it wins between any two regions."""
    image = picture(*size)
    regions = torch.randint(1, classes, (1, 3, 4)).repeat_interleave(3, 1).repeat_interleave(3, 2)
    coarse = F.one_hot(regions, classes).permute(0, 3, 1, 2) + torch.rand(1, classes, 9, 12) / 100
    coarse[:, 0] = 0.7

    def forward(net, x):
        return F.interpolate(net.coarse + 0 * net.mean(x.mean((2, 3), keepdim=True)), (40, 48), **options)

    model = Net(forward, coarse=coarse, mean=nn.Conv2d(3, classes, 1))
    scores = F.interpolate(eager(model, normalised(image)), size, mode="bilinear")[0]
    assert_best_class(compiled(model, target).segment(image), scores, 1e-5)


def residuals(function):
    return Net(function, **{name: nn.Conv2d(72, 72, 3, padding=1) for name in "abcde"})


def block(first, second, x):
    return (second(first(x).relu()) + x).relu()


@pytest.mark.parametrize("kernels", ["cpu", "gpu", "hopper"])
@pytest.mark.parametrize(
    ("function", "overwritten"),
    [
        (lambda n, x: block(n.d, n.e, block(n.b, n.c, n.a(x))), 2),
        (lambda n, x: n.b(y := n.a(x)) + y, 0),
        (lambda n, x: n.d(block(n.b, n.c, y := n.a(x))) * y, 0),
    ],
    ids=["two blocks", "the skip is convolved too", "the skip is read later"],
)
def test_a_result_overwrites_only_a_skip_that_nothing_else_needs(function, overwritten, kernels, request):
    model, x = residuals(function), torch.randn(1, 72, 9, 10)
    fast = compiled(model, CPU if kernels == "cpu" else request.getfixturevalue(kernels), "auto")
    assert error(fast(x), eager(model, x)) < 3e-3
    offsets = fast.engine(x).plan.offsets
    assert sum(offsets[node] == offsets.get(node.skip) for node in offsets) == overwritten
