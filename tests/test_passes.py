"""Each rule fires, does not fire where it must not, and keeps the numbers."""

import pytest
import torch
import torch.nn.functional as F
from support import Net, eager, error
from torch import nn

from fastseg import passes, reference
from fastseg.ir import Binding, Graph, Node, Shape, Step, describe, format_graph, ops, verify
from fastseg.trace import trace


def batch_norm():
    layer = nn.BatchNorm2d(4)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        nn.init.normal_(tensor)  # some scales are negative
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer


def up(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear")


def shared(y, use):
    return use(y), y


CASES = {
    "batch norm": (lambda m, x: m.norm(m.a(x)), ["conv 3x3"]),
    "batch norm of a deconvolution": (lambda m, x: m.norm(m.deconv(x)), ["deconv 4x4 stride 2"]),
    "batch norm of a shared value": (
        lambda m, x: shared(m.a(x), m.norm),
        ["conv 3x3", "copy, mul constant, add constant"],
    ),
    "batch norm after relu": (
        lambda m, x: m.norm(m.a(x).relu()),
        ["conv 3x3, relu, mul constant, add constant"],
    ),
    "batch norm after a pool": (
        lambda m, x: m.norm(F.max_pool2d(m.a(x), 2)),
        ["conv 3x3, maxpool 2x2", "copy, mul constant, add constant"],
    ),
    "one layer under two norms": (
        lambda m, x: m.a(x) + 1 + m.a(x.relu()).relu() * 2,
        ["copy, relu", "conv 3x3, relu, mul constant", "conv 3x3, add skip"],
    ),
    "constants": (lambda m, x: (m.a(x) - m.norm.bias.exp().view(4, 1, 1)) / 3, ["conv 3x3"]),
    "constant that varies by column": (lambda m, x: m.a(x) * torch.arange(10.0), ["conv 3x3, mul constant"]),
    "computed weights": (lambda m, x: F.conv2d(x, m.a.weight.flip(2) * 2), ["conv 3x3"]),
    "padding": (lambda m, x: m.a(F.pad(x, (1, 2, 0, 3))), ["conv 3x3"]),
    "crop before a window that stays inside": (lambda m, x: m.point(x[..., 1:-2, 3:]), ["conv 1x1"]),
    "crop before a window that leaves it": (lambda m, x: m.a(x[..., 1:, :]), ["crop", "conv 3x3"]),
    "crop at the end only": (lambda m, x: m.a(x[..., :-1]), ["crop", "conv 3x3"]),
    "padding before a pool": (
        lambda m, x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2),
        ["crop", "maxpool 2x2 stride 2"],
    ),
    "crop of a convolution": (lambda m, x: m.strided(x)[..., -3:, 1:4], ["conv 3x3 stride 2"]),
    "crop of a resize": (
        lambda m, x: F.interpolate(x, scale_factor=2, mode="bilinear")[..., 3:, 5:9],
        ["bilinear resize"],
    ),
    "padding of a convolution": (lambda m, x: F.pad(m.a(x), (1, 0)), ["conv 3x3", "crop"]),
    "padding of a crop": (lambda m, x: F.pad(x[..., 2:], (2, 0)), ["crop", "crop"]),
    "dead branch": (lambda m, x: (m.b(x).cumsum(0).long(), m.a(x))[1], ["conv 3x3"]),
    "conv-ReLU-pool": (
        lambda m, x: F.max_pool2d((m.a(x) + x).relu(), 2, ceil_mode=True),
        ["conv 3x3, add skip, relu, maxpool 2x2"],
    ),
    "pool, then relu": (lambda m, x: F.max_pool2d(m.a(x), 2).relu(), ["conv 3x3, relu, maxpool 2x2"]),
    "pool of a shared value": (
        lambda m, x: shared(m.a(x), nn.MaxPool2d(2)),
        ["conv 3x3", "maxpool 2x2 stride 2"],
    ),
    "overlapping pool": (lambda m, x: F.max_pool2d(m.a(x), 3, 2), ["conv 3x3", "maxpool 3x3 stride 2"]),
    "relu of a shared value": (lambda m, x: shared(m.a(x), F.relu), ["conv 3x3", "copy, relu"]),
    "deconvolution, crop and skip": (
        lambda m, x: m.point(x)[..., 1:8, 2:9] + m.deconv(m.strided(x))[..., 2:9, 3:10],
        ["conv 3x3 stride 2", "conv 1x1", "deconv 4x4 stride 2, add skip"],
    ),
    "upsample and skip": (
        lambda m, x: up(m.strided(x), x) + m.a(x),
        ["conv 3x3 stride 2", "conv 3x3, add skip (bilinear resize)"],
    ),
    "upsample and a stored skip": (
        lambda m, x: x + up(m.strided(x), x),
        ["conv 3x3 stride 2", "bilinear resize, add skip"],
    ),
    "gate": (
        lambda m, x: m.a(x) * m.point(x.mean((2, 3), keepdim=True)).sigmoid(),
        ["mean, conv 1x1, sigmoid", "conv 3x3, mul gate"],
    ),
    "gate with padding": (lambda m, x: m.a(F.adaptive_avg_pool2d(x, 1)), ["mean", "conv 3x3"]),
    "reshapes that cancel": (lambda m, x: m.a(x.flatten(2).tanh().view_as(x)), ["copy, tanh", "conv 3x3"]),
    "pool, then an activation that falls": (
        lambda m, x: F.silu(F.max_pool2d(m.a(x), 2)),
        ["conv 3x3, maxpool 2x2", "copy, silu"],
    ),
    "swish": (lambda m, x: (y := m.a(x)) * y.sigmoid(), ["conv 3x3, silu"]),
    "sigmoid of another value": (lambda m, x: x * m.a(x).sigmoid(), ["conv 3x3, sigmoid, mul skip"]),
    "two gates on one value": (
        lambda m, x: x * x.mean((2, 3), keepdim=True) + x * m.a(x),
        ["mean", "conv 3x3, add pooled, mul skip"],
    ),
    "average of the whole image": (lambda m, x: F.avg_pool2d(x, x.shape[2:]), ["mean"]),
    "average of most of the image": (lambda m, x: F.avg_pool2d(x, 9), ["avgpool 9x9 stride 9"]),
    "grid of positions": (
        lambda m, x: m.a(x) + torch.linspace(0, 1, x.shape[3]).view(1, 1, 1, -1).sin(),
        ["conv 3x3, add constant"],
    ),
    "sum of a stack": (lambda m, x: torch.stack([m.a(x), x, x]).sum(0), ["conv 3x3, add skip, add skip"]),
    "deconvolution of stride 1": (
        lambda m, x: F.conv_transpose2d(x, m.a.weight, groups=2),
        ["conv 3x3 groups 2"],
    ),
    "channels last": (
        lambda m, x: F.linear(F.layer_norm(x.permute(0, 2, 3, 1), (4,)), m.point.weight.flatten(1)).permute(
            0, 3, 1, 2
        ),
        ["layer_norm", "conv 1x1"],
    ),
    "nested concatenation": (
        lambda m, x: torch.cat([x, torch.cat([m.a(x), x[:, :0], x], 1)], 1),
        ["conv 3x3", "concat"],
    ),
    "1x1 after upsampling": (
        lambda m, x: m.point(up(m.strided(x), x)),
        ["conv 3x3 stride 2", "conv 1x1", "bilinear resize"],
    ),
    "1x1 after shrinking": (
        lambda m, x: m.point(F.interpolate(x, (5, 5))),
        ["nearest resize", "conv 1x1"],
    ),
    "1x1 after upsampling and concatenation": (
        lambda m, x: m.wide(torch.cat([up(y := m.strided(x), x), x, up(y.relu(), x)], 1)).relu(),
        [
            "conv 3x3 stride 2",
            "copy, relu",
            "concat",
            "conv 1x1",
            "conv 1x1, add skip (bilinear resize), relu",
        ],
    ),
    "1x1 of a shared concatenation": (
        lambda m, x: shared(torch.cat([up(m.strided(x), x), x, x], 1), m.wide),
        ["conv 3x3 stride 2", "bilinear resize", "concat", "conv 1x1"],
    ),
    "padded 1x1 after upsampling": (
        lambda m, x: m.point(F.pad(F.interpolate(x, scale_factor=2), (1, 0))),
        ["nearest resize", "conv 1x1"],
    ),
    "3x3 after doubling": (lambda m, x: m.a(F.interpolate(x, scale_factor=2)), ["deconv 4x4 stride 2"]),
    "3x3 after a bilinear doubling": (
        lambda m, x: m.a(F.interpolate(x, scale_factor=2, mode="bilinear")),
        ["bilinear resize", "conv 3x3"],
    ),
    "3x3 after nearly doubling": (
        lambda m, x: m.a(F.interpolate(x, (18, 19))),
        ["nearest resize", "conv 3x3"],
    ),
    "flatten": (lambda m, x: m.dense(x.view(x.size(0), -1)), ["conv 9x10"]),
}


@pytest.mark.parametrize("case", CASES)
def test_rule(case):
    function, launches = CASES[case]
    model = Net(
        function,
        a=nn.Conv2d(4, 4, 3, padding=1),
        b=nn.Conv2d(4, 4, 3, padding=1),
        point=nn.Conv2d(4, 4, 1),
        wide=nn.Conv2d(12, 4, 1),
        strided=nn.Conv2d(4, 4, 3, 2, 1),
        deconv=nn.ConvTranspose2d(4, 4, 4, 2),
        dense=nn.Linear(360, 3),
        norm=batch_norm(),
    ).requires_grad_(False)
    x = torch.randn(2, 4, 9, 10)
    expected, bind = eager(model, x), Binding(Shape(*x.shape))
    traced = trace(model, Shape(*x.shape)).graph
    optimised = passes.optimise(passes.fold_weights(traced).static(bind))
    assert sorted(describe(node) for node in optimised.nodes if node.inputs) == sorted(launches)
    for graph in (traced.static(bind), optimised):
        for actual, wanted in zip(
            reference.run(graph, x), expected if isinstance(expected, tuple) else [expected], strict=True
        ):
            assert error(actual.reshape(wanted.shape), wanted) < 1e-5


def test_printer_shows_symbolic_sizes():
    text = format_graph(trace(nn.MaxPool2d(2), Shape(1, 3, 8, 8)).graph)
    assert text.splitlines() == [
        "%0: nx3xhxw = input ()",
        "%1: nx3xfloordiv(h, 2)xfloordiv(w, 2) = maxpool 2x2 stride 2 (%0)",
        "return %1",
    ]


X = Node(ops.Input(), (), Shape(1, 3, 4, 4))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node(ops.Conv(torch.ones(2, 5, 1, 1), torch.ones(2)), (X,), Shape(1, 2, 4, 4)), "does not follow"),
        (Node(ops.Add(), (X,), X.shape), "number of inputs"),
        (Node(ops.Crop(), (X,), Shape(1, 3, 0, 4)), "positive"),
        (Node(ops.Crop(), (X,), Shape(1, 3, 2, 4), epilogue=(Step(ops.Add(), X),)), "does not broadcast"),
        (Node(ops.Resize("nearest", (8, 8), origin=(1, 0)), (X,), Shape(1, 3, 8, 8)), "does not follow"),
    ],
)
def test_verifier_rejects(node, message):
    with pytest.raises(AssertionError, match=message):
        verify(Graph((node,)))
