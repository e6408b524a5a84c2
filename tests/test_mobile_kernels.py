"""GPU kernels for grouped and depthwise layers, squeeze-excite blocks, activations and channel slices."""

from dataclasses import replace

import pytest
import torch
from ir_layers import (
    ACTIVATIONS,
    act,
    add,
    conv,
    deconv,
    depthwise,
    engine_for,
    inverted_residual,
    mean,
    mul,
    pool,
    resize,
    source,
    squeeze_excite,
)

from fastseg import reference
from fastseg.backends import Buffer, Memory
from fastseg.ir import Graph, Node, Shape, describe, ops

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3}
exhaustive = pytest.mark.exhaustive


def run(engine, x):
    engine._arena.fill_(255)
    results = engine.run(x.permute(0, 2, 3, 1), torch.clone)
    return results and results[0].float().cpu()


def check(output, target, dtype=torch.float16):
    """The tasks of a graph that agrees with the reference, less the one that narrows its input."""
    graph, engine = Graph((output,)), engine_for(output, target, dtype)
    x = torch.randn(graph.input.shape) + torch.randn(*graph.input.shape[:2], 1, 1)
    (expected,) = reference.run(graph, x)
    assert (run(engine, x) - expected).abs().max() < TOLERANCE[dtype] * expected.abs().max()
    assert not any(task.fallback for task in engine.plan.tasks)
    return engine.plan.tasks[dtype == torch.float16 :]


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """A self-check would run each kernel once more."""
    monkeypatch.setattr("fastseg.engine.selfcheck._check", lambda *_: None)


@pytest.mark.parametrize("op", ACTIVATIONS, ids=lambda op: op.kind)
def test_activation_is_exact_near_zero_and_keeps_nan(op, gpu):
    sizes = torch.cat([torch.logspace(-8, 1.5, 60), torch.tensor([100.0, 1e4, torch.nan])])
    x = torch.cat([sizes, -sizes]).view(1, 6, 3, 7)
    output = Node(op, (source(*x.shape),), Shape(*x.shape))
    expected = reference.apply(op, [x.double()], output.shape).float()
    found = run(engine_for(output, gpu, torch.float32), x)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
    torch.testing.assert_close(found[x.abs() < 1], expected[x.abs() < 1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("op", ACTIVATIONS, ids=lambda op: op.kind)
def test_activation_on_hopper(op, hopper):
    x = source(1, 40, 5, 6)
    (task,) = check(pool(act(add(conv(x, 40), x), op.kind), 2, 2), hopper)
    assert task.backend.name == "hopper"


def test_an_activation_that_falls_stays_after_the_pool(hopper):
    assert len(check(act(pool(conv(source(1, 40, 5, 6), 8), 2, 2), "silu"), hopper)) == 2


DEPTHWISE = {
    "3x3": lambda: act(depthwise(source(2, 20, 9, 5), 3, 1, 1), "clamp"),
    "5x5, strided": lambda: depthwise(source(1, 72, 7, 17), 5, 2, 2),
    "dilated, three channels": lambda: depthwise(source(1, 3, 11, 6), (3, 2), (1, 2), (12, 0), (12, 3)),
    "7x7, with a skip": lambda: add(depthwise(x := source(1, 8, 6, 5), 7, 1, 3), x),
    "cell sums": lambda: mean(act(depthwise(source(2, 12, 10, 11), 2), "sigmoid")),
}


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=exhaustive)], ids=str)
@pytest.mark.parametrize("case", DEPTHWISE)
def test_depthwise(case, dtype, gpu):
    first, *rest = check(DEPTHWISE[case](), gpu, dtype)
    assert (first.backend.name, bool(first.cells)) == ("depthwise", bool(rest))


@pytest.mark.parametrize(("column", "overflows"), [(2, True), (3, False)])
def test_depthwise_flags_only_overflows_that_are_stored(column, overflows, gpu):
    output, x = depthwise(source(1, 8, 3, 4), (1, 2)), torch.zeros(1, 8, 3, 4)
    output.op.weight.zero_()[..., 0] = 100
    x[0, 5, 2, column] = 1000
    assert (run(engine_for(output, gpu), x) is None) == overflows


GROUPED = {
    "ResNeXt": lambda: conv(source(1, 136, 5, 4), 136, 3, 2, 1, groups=34),
    "two wide groups": lambda: conv(source(1, 144, 3, 4), 160, 2, groups=2),
    "odd widths, dilated": lambda: conv(source(2, 75, 4, 5), 105, 2, 1, 1, 2, groups=15),
    "multiplier, pooled": lambda: pool(conv(source(1, 35, 6, 5), 70, 3, 1, 1, groups=35), 2, 2),
    "depthwise, pooled": lambda: pool(depthwise(source(1, 72, 4, 5), 2), 2, 2),
    "depthwise, tall": lambda: depthwise(source(1, 16, 9, 3), (9, 1), 1, (4, 0)),
    "with a shortcut": lambda: add(conv(x := source(1, 80, 3, 4), 80, 3, 1, 1, groups=10), conv(x, 80)),
}


@pytest.mark.parametrize("case", GROUPED)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("triton", torch.float16),
        pytest.param("triton", torch.float32, marks=exhaustive),
        ("hopper", torch.float16),
    ],
    ids=str,
)
def test_grouped(case, backend, dtype, request):
    (task,) = check(
        GROUPED[case](), request.getfixturevalue("gpu" if backend == "triton" else backend), dtype
    )
    assert task.backend.name == backend


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_groups_of_a_picture(dtype, gpu):
    check(conv(source(1, 4, 5, 4), 6, 3, groups=2), gpu, dtype)


def test_inverted_residual_takes_four_launches(hopper):
    tasks = check(inverted_residual(source(2, 16, 9, 4), 72, 6), hopper)
    assert [describe(task.node) for task in tasks] == [
        "conv 1x1, silu",
        "conv 3x3 groups 72, hardswish",
        "mean, conv 1x1, silu, conv 1x1, sigmoid",
        "mul gate, conv 1x1, add skip",
    ]
    assert tasks[1].cells


@pytest.mark.parametrize(
    ("shape", "hidden", "last", "dtype", "launches"),
    [
        ((2, 20, 9, 8), 3, "hardsigmoid", torch.float32, 2),
        ((1, 136, 2, 3), 130, "sigmoid", torch.float16, 2),  # the second layer takes several rounds
        ((1, 264, 2, 1), 256, "sigmoid", torch.float16, 3),  # and here too many
        ((1, 8, 2, 3), 3, "relu", torch.float16, 3),  # the product could overflow
        pytest.param((2, 2056, 2, 1), 4, "sigmoid", torch.float16, 2, marks=exhaustive),  # a split sum
    ],
    ids=str,
)
def test_squeeze_excite(shape, hidden, last, dtype, launches, gpu):
    x = source(*shape)
    assert len(check(conv(mul(x, squeeze_excite(x, hidden, last)), 5), gpu, dtype)) == launches


@pytest.mark.parametrize(("window", "stride", "padding"), [((4, 7), (3, 60), 2), ((2, 5), (4, 30), 1)])
def test_max_pool_of_any_window(window, stride, padding, gpu):
    output, x = pool(source(1, 40, 9, 70), window, stride, padding), torch.randn(1, 40, 9, 70) - 9
    x[0, 3, 4, 61] = torch.nan
    found, (expected,) = run(engine_for(output, gpu, torch.float32), x), reference.run(Graph((output,)), x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def upsampled_onto(skip, window=4):
    return add(deconv(pool(skip, 2, 2), skip.shape.c, window, window // 2 - 1), skip)


ON_HOPPER = {
    "deconv": lambda: deconv(source(2, 70, 9, 10), 72),
    "deconv, odd": lambda: deconv(source(1, 16, 5, 9), 9, (3, 5), (0, 3), less=1),
    "deconv and skip": lambda: act(upsampled_onto(source(2, 40, 18, 20)), "relu"),
    "deconv and steps": lambda: mul(deconv(x := source(1, 40, 4, 9), 40, 2, 0), resize(x, (8, 18))),
    "deconv, split sum": lambda: deconv(source(1, 1030, 2, 3), 8),
    "deconv of 32 channels": lambda: deconv(source(2, 32, 5, 10), 13),
    "deconv of 16 channels": lambda: deconv(source(1, 16, 3, 12), 3, (3, 6), (1, 0)),
    "16 channels": lambda: act(add(conv(x := source(2, 16, 9, 36), 16, 3, 1, 1), x), "relu"),
    "skip after a ReLU": lambda: add(act(conv(x := source(1, 520, 9, 3), 520), "relu"), x),
    "16 channels, steps": lambda: mul(add(act(conv(x := source(1, 13, 9, 12), 13), "relu"), x), x),
    "16 channels, odd width": lambda: conv(source(1, 16, 9, 11), 21, 3, 1, 1),
    "21 channels, uneven window": lambda: conv(source(1, 21, 9, 10), 5, (2, 5), (2, 1), (1, 3)),
    "one class": lambda: act(conv(source(1, 16, 9, 12), 1, 3, 1, 1), "sigmoid"),
    "one class, odd width": lambda: conv(source(2, 32, 9, 11), 3, 3, 1, 1),
}


@pytest.mark.parametrize("multiprocessors", [3, pytest.param(132, marks=exhaustive)])
@pytest.mark.parametrize("case", ON_HOPPER)
def test_hopper_takes_transposed_and_narrow_layers(case, multiprocessors, hopper):
    target = replace(hopper, card=replace(hopper.card, multiprocessors=multiprocessors))
    assert check(ON_HOPPER[case](), target)[-1].backend.name == "hopper"


def test_several_resized_maps_are_blended_apart(gpu):
    x = source(1, 8, 6, 4)
    one = add(conv(x, 8), resize(pool(x, 2, 2), (6, 4)))
    assert describe(check(one, gpu)[-1].node) == "conv 1x1, add skip (bilinear resize)"
    assert check(add(one, resize(pool(x, 3, 1), (6, 4))), gpu)[-1].node.op == ops.Identity()


def residual(x, *geometry):
    return act(add(conv(x, x.shape.c, *geometry), pool(x, 1, 1)), "relu")


SLICED = {
    "window": lambda: residual(source(2, 24, 3, 4), 3, 1, 1),
    "descriptors": lambda: pool(residual(source(1, 64, 3, 4)), 2, 2),
    "rows of taps": lambda: conv(source(1, 16, 4, 6), 8, 3),
    "shortcut": lambda: add(conv(x := source(1, 40, 3, 4), 8, 2), conv(pool(x, 2, 1), 8)),
    "resized operand": lambda: mul(conv(x := source(1, 40, 4, 5), 40), resize(pool(x, 2, 2), (4, 5))),
    "deconv": lambda: upsampled_onto(source(1, 16, 4, 6)),
    "grouped": lambda: conv(source(1, 72, 3, 3), 72, 2, groups=9),
    "inverted residual": lambda: inverted_residual(source(2, 16, 3, 4), 24, 8),
}


@pytest.mark.parametrize("fixture", ["gpu", "hopper"])
@pytest.mark.parametrize("case", SLICED)
def test_any_value_may_be_a_slice(case, fixture, request):
    """Each launch runs again with all its values among NaN, and must give the same and leave that alone."""
    engine = engine_for(SLICED[case](), request.getfixturevalue(fixture))
    engine._arena.fill_(255)
    engine._buffers[engine.plan.graph.input].data.normal_()
    for task, launch in zip(engine.plan.tasks, engine.launches, strict=True):
        assert task.backend.takes_slices(task.node)
        buffers, wholes = dict(engine._buffers), {}
        for i, value in enumerate({*task.node.sources, task.node}):
            data, pitch = buffers[value].data, buffers[value].data.shape[3]
            if not isinstance(value.op, ops.Cells):
                wholes[value] = data.new_full((*data.shape[:3], pitch + 16 + 8 * i), torch.nan)
                buffers[value] = Buffer(wholes[value][..., 8 : 8 + pitch].copy_(data), value.shape.c)
        sliced, cells = buffers[task.node].data.fill_(torch.nan), buffers.get(task.cells)
        task.backend.build(task.node, Memory(buffers, engine._arena[task.scratch], None, cells))()
        launch()
        torch.testing.assert_close(sliced, engine._buffers[task.node].data, rtol=2e-3, atol=2e-3)
        assert wholes[task.node].isfinite().sum() == sliced.numel()
