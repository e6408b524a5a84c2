"""Models of several inputs, and outputs that are not images."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, Net, compiled, eager, error, picture
from torch import nn

import fastseg
from fastseg import FallbackWarning, InputError


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.depth = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(1, 8, 1)
        self.style, self.head = nn.Linear(5, 8), nn.Conv2d(16, 4, 1)

    def forward(self, image, depth=None, *, style=None, flip=False):
        y = self.colour(image)
        z = y if depth is None else F.interpolate(self.depth(depth), image.shape[2:], mode="bilinear")
        y = y if style is None else y * self.style(style)[:, :, None, None]
        return self.head(torch.cat([z, y] if flip else [y, z], 1))


def test_positional_and_named_arguments(target):
    model = Fusion().requires_grad_(False)
    fast, image, depth = compiled(model, target), torch.randn(2, 3, 6, 7), torch.randn(2, 1, 3, 4)
    for args, kwargs in [
        ((image, depth), {"style": torch.randn(2, 5), "flip": True}),
        ((), {"depth": depth, "image": image}),
    ]:
        assert error(fast(*args, **kwargs), model(*args, **kwargs)) < 1e-5


def test_a_constant_argument_is_part_of_the_trace():
    model, image, depth = Fusion().requires_grad_(False), torch.randn(1, 3, 6, 7), torch.randn(1, 1, 6, 7)
    fast = compiled(model, CPU)
    for flip in (False, True, False):
        assert error(fast(image, depth, flip=flip), model(image, depth, flip=flip)) < 1e-5


def test_one_trace_serves_other_sizes_of_a_list_of_inputs(monkeypatch):
    model = Net(
        lambda net, maps: net.a(maps[0]) + F.interpolate(maps[2], maps[0].shape[2:]), a=nn.Conv2d(2, 3, 1)
    )
    maps = [torch.randn(1, 2, 8, 9), torch.randn(1, 1, 2, 2), torch.randn(1, 3, 4, 4)]  # one is not read
    fast = fastseg.compile(model, (maps,), device="cpu", strict=True)
    monkeypatch.setattr("fastseg.trace.trace", None)
    maps = [torch.randn(3, 2, 11, 5), torch.randn(3, 1, 7, 2), torch.randn(3, 3, 2, 3)]
    assert error(fast(maps), model(maps).detach()) < 1e-5
    assert "conv 1x1, add skip (nearest resize)" in fast.explain(maps)


def test_arguments_that_the_model_rejects():
    fast = compiled(Fusion(), CPU)
    with pytest.raises(InputError, match="1x3x6x7 and 1x2x6x7"):
        fast(torch.randn(1, 3, 6, 7), torch.randn(1, 2, 6, 7))
    with pytest.raises(InputError, match="unexpected keyword argument 'colour'"):
        fast(torch.randn(1, 3, 6, 7), colour=True)


def test_an_integer_tensor_sends_the_call_to_pytorch():
    class Conditioned(nn.Embedding):
        def forward(self, image, label):
            return image * super().forward(label)[..., None, None]

    model, inputs = Conditioned(4, 3), (torch.randn(2, 3, 4, 4), torch.tensor([3, 1]))
    with pytest.warns(FallbackWarning, match="one of its arguments is a torch.int64 tensor"):
        assert error(compiled(model, CPU, strict=False)(*inputs), eager(model, *inputs)) < 1e-6


@pytest.mark.parametrize(
    "ending",
    [
        lambda y: y[:, 1].sigmoid(),
        lambda y: y.flatten(1),
        lambda y: y.flatten(2),
        lambda y: y.unflatten(1, (2, 2)),
        lambda y: y.flatten(2).mean(-1),
        lambda y: y.argmax(1),
        lambda y: y.softmax(1).argmax(1, keepdim=True),
    ],
)
def test_outputs_of_any_shape(ending):
    model, x = Net(lambda net, x: ending(net.a(x)), a=nn.Conv2d(3, 4, 1)), torch.randn(2, 3, 5, 6)
    actual, expected = compiled(model, CPU)(x), eager(model, x)
    assert actual.dtype == expected.dtype
    assert error(actual, expected) < 1e-6


def test_a_model_of_one_channel_may_drop_that_axis():
    layer, image = nn.Conv2d(3, 1, 3, padding=1, bias=False), picture(12, 10)
    mask = compiled(Net(lambda net, x: net.a(x).squeeze(1), a=layer), CPU).segment(image)
    assert (mask == compiled(layer, CPU).segment(image)).all()
    assert 0 < mask.mean() < 1
