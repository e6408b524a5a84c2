"""INT8 on the Hopper convolution against the reference: on the card if there is one, else simulated."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from ir_layers import NUMBERS, conv, deconv, pool, source
from test_hopper import few_multiprocessors, force, seldom

from fastseg import reference
from fastseg.backends import Buffer, HopperBackend, Memory, TorchBackend
from fastseg.engine.base import Engine
from fastseg.ir import Graph, Node, Pool, Step, ops
from fastseg.kernels.hopper import Tile
from fastseg.kernels.hopper_tiles import INT8_SHAPES
from fastseg.plan.choice import Policy
from fastseg.plan.planner import plan
from fastseg.weights import Weights

IN, SKIP, OUT = 0.021, 0.017, 0.019  # scales at which a few values saturate
MIXES = list(itertools.product((IN, None), (SKIP, None), (OUT, None)))
GUARD = 16  # channels on each side of a slice


def value(*shape, scale=IN):
    return replace(source(*shape), scale=scale)


def act(kind):
    return Step(ops.Activation(kind, NUMBERS.get(kind, (0.0, 0.0))))


RELU = act("relu")


def plus(node, scale=SKIP):
    return Step(ops.Add(), value(*node.shape, scale=scale))


def rounded(op, scales):
    per_channel = scales.view(-1, 1, 1, 1)
    return replace(op, weight=(op.weight / per_channel).round().clamp(-127, 127) * per_channel, scales=scales)


def layer(x, *geometry, **options):
    node = conv(x, *geometry, **options)
    scales = node.op.weight.abs().amax((1, 2, 3)) / 127
    return replace(node, op=rounded(node.op, scales)) if x.scale else node


def then(node, *steps, scale=OUT, pooled=None):
    node = replace(node, epilogue=steps, scale=scale)
    if pooled:
        node = replace(node, shape=pool(node, *pooled).shape, pool=Pool(*pooled, node.shape.hw))
    return node


def residual(x, outputs, window=3, skip=SKIP, **options):
    node = layer(x, outputs, window, padding=window // 2)
    return then(node, plus(node, skip), RELU, **options)


def projected(inputs, outputs):
    node, x = layer(value(2, 144, 9, 7), outputs, 3, padding=1), value(2, inputs, 17, 13, scale=SKIP)
    shortcut = rounded(conv(x, outputs, 1, 2).op, node.op.scales * IN / SKIP)
    return then(node, Step(ops.Add(), x, shortcut), RELU)


def attended(x, outputs, scale=OUT):
    node = layer(x, outputs, 3, padding=1)
    gate, coarse = value(x.shape.n, outputs, 1, 1, scale=None), value(x.shape.n, outputs, 4, 5, scale=SKIP)
    enlarged = Step(ops.Add(), coarse, ops.Resize("bilinear", node.shape.hw))
    return then(node, RELU, Step(ops.Mul(), gate), enlarged, plus(node, 2 * SKIP), scale=scale)


def check(node, target, sliced=False, framed=False, in_place=False, cells=False, settled=False):
    """Also that nothing around the result is written. Returns the launch's configuration."""
    device, wholes = target.device, {}

    def buffer(x):
        n, c, h, w = x.shape
        side, border = GUARD * sliced, int(framed and x is node)
        shape = (n, h + 2 * border, w + 2 * border, target.pitch(c) + 2 * side)
        wholes[x] = torch.ones(shape, dtype=torch.int8 if x.scale else torch.float16, device=device)
        data = wholes[x][:, border : border + h, border : border + w, side : side + target.pitch(c)]
        return Buffer(data, c, x.scale)

    buffers = {x: buffer(x) for x in (*node.sources, node)}
    for x in node.sources:
        buffers[x].write(torch.randn(x.shape, device=device))
    if in_place:
        buffers[node], wholes[node] = replace(buffers[node.skip], scale=node.scale), wholes[node.skip]
    pytorch = TorchBackend(target, torch.float16, Weights())
    expected = reference.evaluate(pytorch.moved(node), {x: buffers[x].read() for x in node.sources})

    n, c, h, w = node.shape
    sums = Buffer(torch.zeros(n, math.ceil(h / 8), math.ceil(w / 8), c, device=device), c) if cells else None
    overflow = torch.zeros(1, dtype=torch.int32, device=device)
    backend = HopperBackend(target, torch.float16, Weights())
    assert backend.takes_int8(node)
    assert not backend.refusal(node)
    launch = backend.build(node, Memory(buffers, torch.empty(0), overflow, sums, settled))
    launch()

    found = buffers[node].read()
    if node.scale:
        apart = ((found - expected) / node.scale).round().abs()
        assert apart.max() <= 1
        assert apart.mean() < 1e-3
    else:
        assert (found - expected).abs().max() < 1e-3 * expected.abs().max()
    if sums:
        torch.testing.assert_close(sums.nchw.mean((2, 3)), found.mean((2, 3)))
    assert not overflow
    assert (wholes[node] != 1).sum() == (buffers[node].data != 1).sum()
    return backend.configuration(node, launch)


def skip_after_relu(node):
    return then(node, RELU, plus(node))


CASES = {
    "unequal": lambda: then(layer(value(2, 176, 11, 6), 144, (2, 5), (3, 1), (0, 3))),
    "dilated": lambda: then(layer(value(1, 128, 9, 10), 48, 3, padding=4, dilation=4), RELU),
    "classifier": lambda: layer(value(2, 272, 5, 9), 21),
    "rows of taps as lines": lambda: then(layer(value(1, 32, 9, 21), 32, (3, 4), (2, 3)), RELU),
    "widened": lambda: residual(value(2, 32, 9, 12), 16),
    "widened, to FP16": lambda: layer(value(1, 16, 9, 16), 3, 3, padding=1),
    "widened, from FP16": lambda: residual(value(1, 24, 9, 12, scale=None), 32),
    "pool": lambda: residual(value(2, 64, 19, 11), 144, pooled=(2, 2, 0)),
    "pool of negatives": lambda: then(layer(value(1, 40, 9, 16, scale=None), 64), pooled=(3, 2, 1)),
    "pool, to FP16": lambda: residual(value(1, 144, 9, 9), 48, 1, scale=None, pooled=(2, 2, 0)),
    "shortcut": lambda: projected(272, 80),
    "attention": lambda: attended(value(2, 80, 11, 9), 144),
    "attention, to FP16": lambda: attended(value(1, 80, 11, 9), 32, None),
    "skip after a ReLU": lambda: skip_after_relu(layer(value(1, 144, 9, 9), 80)),
    "transposed": lambda: skip_after_relu(deconv(value(1, 40, 5, 6, scale=None), 80)),
    "grouped": lambda: skip_after_relu(layer(value(1, 144, 9, 9, scale=None), 144, 3, groups=6)),
    **{
        kind: lambda kind=kind: then(layer(value(1, 144, 3, 5), 48), act(kind))
        for kind in ("clamp", "hardswish", "silu", "leaky_relu")
    },
}


@pytest.mark.parametrize("sliced", [False, seldom(True)])
@pytest.mark.parametrize("case", CASES)
def test_layer(case, sliced, hopper):
    check(CASES[case](), few_multiprocessors(hopper), sliced)


@pytest.mark.parametrize(
    "tile",
    [Tile(2, 1, 128, 1, 0), Tile(1, 1, 64, 1, 0, 2), *(seldom(Tile(*s, 1, 0)) for s in INT8_SHAPES)],
    ids=str,
)
def test_every_mix_of_types_runs_and_has_a_self_check_of_its_own(tile, hopper, monkeypatch):
    force(monkeypatch, tile)
    nodes = [residual(value(1, 144, 17, 9, scale=x), 144, 1, skip, scale=out) for x, skip, out in MIXES]
    assert len({check(node, few_multiprocessors(hopper), sliced=True) for node in nodes}) == len(MIXES)


@pytest.mark.parametrize("halo", [seldom(0), 1])
@pytest.mark.parametrize("shape", INT8_SHAPES, ids=str)
def test_every_tile_overwrites_its_skip(shape, halo, hopper, monkeypatch):
    force(monkeypatch, Tile(*shape, 1, halo))
    node = residual(value(1, 144, 33, 9), shape[2] + 16)
    check(node, few_multiprocessors(hopper), in_place=True, cells=True, settled=shape[0] == 1)


@pytest.mark.parametrize("splits", [2, seldom(4), 8])
def test_split_sums(splits, hopper, monkeypatch):
    force(monkeypatch, Tile(1, 1, 128, 1, 1, splits))
    check(residual(value(1, 1040, 9, 5), 80, 1), hopper, cells=True)
    check(residual(value(1, 1040, 5, 5), 144, 1, pooled=(2, 2, 0)), hopper)


@pytest.mark.parametrize("rows", [40, seldom(75)])
def test_alternating_groups(rows, hopper, monkeypatch):
    force(monkeypatch, Tile(2, 2, 128, 1, 0, alternate=1))
    check(residual(value(1, 144, rows, 9), 272, 1), few_multiprocessors(hopper), in_place=True)


def test_a_rectangle_of_a_larger_buffer(hopper):
    check(CASES["pool"](), hopper, framed=True)


@pytest.mark.parametrize("steps", [(), (act("leaky_relu"),)], ids=["registers", "stepped"])
def test_ties_go_to_the_even_level_and_large_values_saturate(steps, hopper):
    bias = torch.cat([torch.arange(-28, 28) + 0.5, torch.tensor([127.5, 1e5, 3e7, 1e30] * 2)])
    bias[-4:] *= -1
    node = layer(value(1, 128, 2, 2), 64)
    node = replace(node, op=replace(node.op, weight=0 * node.op.weight, bias=bias, scales=0 * node.op.scales))
    check(then(node, *steps, scale=1.0), hopper)


def test_groups_of_an_int8_input_are_left_to_others(hopper):
    node = layer(value(1, 48, 5, 5), 48, 3, groups=6)
    assert not HopperBackend(hopper, torch.float16, Weights()).takes_int8(node)


def test_a_planned_network_stays_on_the_kernel_and_passes_its_self_checks(hopper):
    x = then(layer(source(1, 40, 9, 10), 48, 3, padding=1), RELU, scale=IN)
    inner = then(layer(x, 144), RELU, scale=SKIP)
    block = then(layer(then(layer(inner, 32), RELU), 144, 3, padding=1), Step(ops.Add(), inner), RELU)
    joined = Node(ops.Concat(), (x, then(layer(block, 80), scale=IN)), x.shape._replace(c=128), scale=IN)
    graph, picture = Graph((layer(joined, 21),)), torch.randn(1, 40, 9, 10).half().float()
    planned = plan(graph, hopper, torch.float16, Weights(), {}, Policy())
    assert [task.backend.name for task in planned.tasks[1:]] == ["hopper"] * 6
    (found,) = Engine(planned, True).run(picture.permute(0, 2, 3, 1), torch.clone)
    (expected,) = reference.run(graph, picture)
    assert (found.cpu() - expected).abs().mean() < 2e-2 * expected.abs().mean()
