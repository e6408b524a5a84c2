"""Code as people write it, at several sizes, before and after saving."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, SIMULATED, Net, compiled, eager
from torch import nn

import fastseg
from fastseg import InputError
from fastseg.ir import ops
from fastseg.trace import export

pytestmark = pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
SHAPES = [(2, 3, 9, 14), (1, 3, 6, 5)]


def after_a_convolution(function):
    return Net(
        lambda net, x: function(net, net.first(x)),
        first=nn.Conv2d(3, 8, 3, padding=1),
        norm=nn.BatchNorm2d(8),
        narrow=nn.Conv2d(8, 1, 1),
        wide=nn.Conv2d(16, 2, 3, padding=1),
    )


def assert_agrees(fast, model, shapes=SHAPES):
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), eager(model, x), atol=1e-5, rtol=1e-5)


def padded_to_its_skip(net, y):
    up = F.interpolate(F.max_pool2d(y, 2), scale_factor=2)
    down, across = y.shape[2] - up.shape[2], y.shape[3] - up.shape[3]
    return net.wide(torch.cat([y, F.pad(up, [across // 2, across - across // 2, 0, down])], 1))


def without_autocast(net, y):
    with torch.autocast("cpu", enabled=False):
        return net.narrow(y.float())


ON_OWN_KERNELS = {
    "a pad by the difference in size": padded_to_its_skip,
    "an average pool of the map's size": lambda _, y: y * F.avg_pool2d(y, y.size()[2:]),
    "a max pool of the map's size": lambda _, y: y + F.max_pool2d(y, y.shape[2:], stride=y.shape[2:]),
    "an expanded gate": lambda _, y: y * y.mean((2, 3), keepdim=True).sigmoid().expand_as(y),
    "an expanded map": lambda net, y: net.narrow(y).sigmoid().expand_as(y) * y,
    "an expanded row": lambda net, y: net.wide(torch.cat([y, y[:, :, :1].expand(y.shape)], 1)),
    "dropout in place": lambda net, y: net.narrow(F.dropout2d(y, training=False, inplace=True)),
    "bare colons": lambda _, y: y[:, 0, :, :][:, None] * y,
    "a block without autocast": without_autocast,
    "a constant among the outputs": lambda _, y: (y, torch.tensor(0.5)),
    "the ids of a maximum": lambda _, y: (y, y.max(1)[1]),
}


@pytest.mark.parametrize("case", ON_OWN_KERNELS)
def test_on_own_kernels_at_any_size(case, tmp_path):
    model = after_a_convolution(ON_OWN_KERNELS[case])
    fast = compiled(model, CPU)
    assert_agrees(fast, model)
    assert "fallbacks: none" in compiled(fast._network, SIMULATED, "fp16").explain(torch.randn(SHAPES[0]))
    fast.save(tmp_path / "m.fastseg")
    assert_agrees(fastseg.load(tmp_path / "m.fastseg", device="cpu"), model, [(3, 3, 7, 11)])


def assigning(net, y):
    y = net.norm(y)
    y[:, :2] += y[:, 6:]
    return net.narrow(y) * (2 if y.shape[2] > 7 else 3)


IN_REGIONS = {
    "an assignment": assigning,
    "a pool that only looks global": lambda _, y: F.avg_pool2d(y, y.shape[2:], 1, 1).flip(1),
    "two expanded maps": lambda net, y: net.narrow(y).expand_as(y) * net.narrow(-y).expand_as(y),
    "colours of a map": lambda net, y: net.narrow(y).permute(0, 2, 3, 1) * torch.tensor([1.0, 2, 3]),
    "a write to a product": lambda _, y: torch.einsum("nchw,dc->ndhw", y, torch.eye(8)).relu_() + y,
    "one bias for all": lambda _, y: F.linear(y.mean((2, 3)), torch.ones(3, 8), torch.ones(1)),
    "a slice that is empty at one size": lambda _, y: torch.cat([y[:, :, 6:], y[:, :, :6]], 2),
}


@pytest.mark.parametrize("case", IN_REGIONS)
def test_in_regions_and_not_as_a_whole(case, tmp_path):
    model = after_a_convolution(IN_REGIONS[case])
    fast = compiled(model, CPU, strict=False)
    assert_agrees(fast, model)
    fast.save(tmp_path / "m.fastseg")
    assert_agrees(fastseg.load(tmp_path / "m.fastseg", device="cpu"), model)


@pytest.mark.parametrize(
    "alias", [lambda y: y.type_as(y), lambda y: torch.einsum("nchw->ncwh", y), torch.atleast_2d]
)
def test_a_write_through_a_view_that_torch_does_not_declare(alias):
    def forward(net, y):
        y[:, 0] = 1
        part = y[:, :4]
        alias(y).relu_()
        return part

    model = after_a_convolution(forward)
    assert_agrees(compiled(model, CPU, strict=False), model, SHAPES[:1])


def test_autocast_that_is_on_stays_on():
    def forward(net, y):
        with torch.autocast("cpu", torch.bfloat16):
            return net.narrow(y).float()

    model = after_a_convolution(forward)
    assert_agrees(compiled(model, CPU, strict=False), model, SHAPES[:1])


def test_a_constant_beside_an_upsampling_is_narrowed_before_its_convolution(gpu):
    grid = torch.randn(1, 8, 8, 10)
    model = after_a_convolution(lambda net, y: net.wide(torch.cat([F.interpolate(y, (8, 10)), grid], 1)))
    fast, x = compiled(model, gpu, "fp16"), torch.randn(1, 3, 4, 5)
    torch.testing.assert_close(fast(x), eager(model, x), atol=5e-3, rtol=0)
    convolutions = [task.node for task in fast.engine(x).plan.tasks if task.node.convolutions]
    assert not any(isinstance(node.inputs[0].op, ops.Constant) for node in convolutions)


def test_a_tensor_that_leaves_a_convolution_no_pixels():
    fast = compiled(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3)), CPU)
    with pytest.raises(InputError, match="the next size that it accepts is 5 x 9"):
        fast(torch.randn(1, 3, 4, 9))


def test_no_export_is_repeated(monkeypatch):
    exports, run = [], export._export
    monkeypatch.setattr(export, "_export", lambda *arguments: exports.append(0) or run(*arguments))
    model = Net(lambda _, x: x * 2 if x.shape[0] > 1 else x + 1)
    fast = compiled(model, CPU)
    assert_agrees(fast, model, SHAPES[::-1])
    assert len(exports) == 2


def test_a_saved_model_may_flatten_a_large_picture(tmp_path):
    compiled(Net(lambda _, x: x.flatten(2).cumsum(2).view(x.shape)), CPU).save(tmp_path / "m.fastseg")
    loaded = fastseg.load(tmp_path / "m.fastseg", device="cpu")
    assert "cumsum" in loaded.explain(torch.empty(1, 3, 1080, 1920))
