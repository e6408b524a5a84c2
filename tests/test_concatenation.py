"""Parts are written into their places, and copied only where they cannot be."""

import pytest
import torch
import torch.nn.functional as F
from support import Net, compiled, eager, error
from torch import nn


def skip_connection(net, x):
    y = net.a(x)
    return net.pair(torch.cat([F.interpolate(net.b(F.max_pool2d(y, 2)), y.shape[2:]), y], 1))


def dense_block(net, x):
    first = net.a(x)
    second = net.b(first)
    return torch.cat([first, second, net.pair(torch.cat([first, second], 1))], 1)


def other_orders(net, x):
    y, z = net.a(x), net.a(-x)
    return net.pair(torch.cat([y, z], 1)) + net.pair(torch.cat([z, y], 1))


def a_part_as_a_skip(net, x):
    y = net.a(x)
    whole = torch.cat([y, net.a(-x)], 1)
    return net.pair(whole).relu() * (net.b(net.pair(whole)) + y) + net.pair(whole)


# The function, and its copies on a CPU and on a GPU.
CASES = {
    "skip connection": (skip_connection, 0, 0),
    "dense block": (dense_block, 0, 0),
    "a part as a skip": (a_part_as_a_skip, 0, 0),
    "other orders": (other_orders, 2, 2),
    "one part twice": (lambda net, x: torch.cat([y := net.a(x), y], 1), 1, 1),
    "odd width last": (lambda net, x: torch.cat([net.a(x), net.odd(x)], 1), 0, 0),
    "odd width first": (lambda net, x: torch.cat([net.odd(x), net.a(x)], 1), 0, 2),
    "the input": (lambda net, x: torch.cat([net.a(x), x], 1).relu(), 1, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_concatenation(case, target):
    function, *copies = CASES[case]
    layers = {"a": (3, 8), "b": (8, 8), "pair": (16, 8), "odd": (3, 5)}
    model = Net(function, **{name: nn.Conv2d(*widths, 3, padding=1) for name, widths in layers.items()})
    fast, x = compiled(model, target), torch.randn(2, 3, 5, 7)
    assert error(fast(x), eager(model, x)) < 1e-5
    assert fast.explain(x).count("copy channels") == copies[target.card is not None]
