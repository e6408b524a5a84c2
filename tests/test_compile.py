"""`compile` and `fast(x)`: what is traced, what falls back, and what stays untouched."""

import copy
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from miniatures import MiniFCN, MiniPAN
from support import CPU, Net, assert_best_class, compiled, eager, error, expected_scores, picture, tiny_fcn
from torch import nn

import fastseg
from fastseg import FallbackWarning, InputError, UnsupportedError
from fastseg.trace import trace


@pytest.fixture
def traces(monkeypatch):
    shapes = []
    monkeypatch.setattr(
        "fastseg.trace.trace", lambda model, shape, **kw: shapes.append(shape) or trace(model, shape, **kw)
    )
    return shapes


def test_the_model_is_not_changed_and_later_changes_do_not_reach_the_copy():
    model = MiniPAN().half().train()
    before, x = copy.deepcopy(model.state_dict()), torch.randn(1, 3, 64, 64)
    expected = eager(copy.deepcopy(model).float(), x)
    fast = fastseg.compile(model, x, precision="fp32")
    assert all(module.training for module in model.modules())
    assert all(
        torch.equal(v, before[k]) and v.dtype == before[k].dtype for k, v in model.state_dict().items()
    )
    nn.init.zeros_(model.head.weight)
    assert error(fast(x), expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_output_has_the_dtype_of_the_input(dtype):
    model, x = (
        tiny_fcn(),
        torch.randn(1, 3, 8, 12).to(dtype, memory_format=torch.channels_last).requires_grad_(),
    )
    y = fastseg.compile(model, precision="fp32")(x)
    assert (y.dtype, y.device, y.is_contiguous(), y.requires_grad) == (dtype, x.device, True, False)
    assert error(y, eager(model, x.float())) < 1e-2


Pair = namedtuple("Pair", "fine coarse")


def test_outputs_keep_their_structure():
    model = Net(lambda _, x: {"pair": Pair(x.relu(), x.mean((2, 3))), "none": None, "list": [x]})
    x = torch.randn(2, 3, 4, 5)
    y = compiled(model, CPU)(x)
    assert y["none"] is None
    assert torch.equal(y["pair"].fine, x.relu())
    assert error(y["pair"].coarse, x.mean((2, 3))) < 1e-6
    assert torch.equal(y["list"][0], x)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(MiniPAN, [(64, 64), (200, 72), (64, 136)]), (MiniFCN, [(30, 41), (7, 100), (64, 64)])],
)
def test_one_trace_serves_every_size_and_batch(make, sizes, traces):
    model = make()
    fast = compiled(model, CPU)
    for batch, size in enumerate(sizes, 1):
        x = torch.randn(batch, 3, *size)
        assert error(fast(x), eager(model, x)) < 1e-4
    # torch 2.11 follows the sizes of crops only in a trace that tells a batch of 1 from larger ones.
    assert len(traces) == (2 if make is MiniFCN and torch.__version__ < "2.12" else 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * 2 if x.shape[2] > 10 else x + 1,
        lambda _, x: x * 2 if x.shape[0] == 1 else x + 1,
        lambda _, x: x * 2 if x.shape[0] != 1 else x + 1,
        lambda _, x: x * 2 if x.shape[2] == x.shape[3] else x + 1,
        lambda _, x: x * 2 if x.shape[3] % 4 == 0 else x + 1,
        lambda _, x: F.max_pool2d(x, 2) * (2 if x.shape[2] % 2 else 3),
        lambda _, x: x * int(x.shape[2]),
        lambda _, x: x + torch.arange(x.shape[3]).float(),
        lambda _, x: F.interpolate(x, scale_factor=0.7, recompute_scale_factor=True),
        lambda _, x: x[..., -7:, : x.shape[3] // 2],
    ],
)
def test_code_that_depends_on_the_shape(function):
    model = Net(function)
    fast = compiled(model, CPU)
    for shape in [(2, 3, 8, 8), (1, 3, 12, 6), (3, 3, 5, 12), (1, 3, 8, 8)]:
        x = torch.randn(shape)
        assert error(fast(x), eager(model, x)) < 1e-6


def write_through_a_view(_, x):
    y = x * 2
    y[..., 1:3].relu_()
    return y


def write_under_a_view(_, x):
    y = x * 2
    part = y[..., 1:3]
    y.relu_()
    return part + 1


def write_through_dropout(_, x):
    y = x * 2
    F.dropout(y, training=False).relu_()
    return y + 1


def write_through_a_split(_, x):
    y = x * 2
    y.chunk(3, 1)[0].relu_()
    return y


def assign_to_a_slice(_, x):
    y = x * 2
    y[:, 0] = 0
    return y


def write_to_the_input(_, x):
    return x.relu_() + x


def write_to_a_constant(_, x):
    shift = torch.ones(3, 1, 1)
    y = x + shift
    shift += 1
    return y * shift


@pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view,
        write_under_a_view,
        write_through_dropout,
        write_through_a_split,
        assign_to_a_slice,
        write_to_the_input,
        write_to_a_constant,
        lambda _, x: F.hardtanh(x * 2, inplace=True),
        lambda _, x: x.squeeze() * 2,
        lambda _, x: x / x.shape[2],
        lambda _, x: 1 - x,
        lambda _, x: F.pad(x, (1, 1), value=3.0),
        lambda _, x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
        lambda _, x: x[:, 1:, ::2],
        lambda _, x: x.flatten(1),
        lambda _, x: x.half().float() * 1024 % 1,
        lambda _, x: x.permute(0, 2, 3, 1).softmax(-1),
        lambda _, x: F.interpolate(x, size=(3, 3), mode="bilinear", antialias=True),
    ],
)
def test_unusual_code_stays_right(function):
    model = Net(function)
    fast = compiled(model, CPU, strict=False)
    for batch in (2, 1):
        x = torch.randn(batch, 3, 5, 6)
        kept = x.clone()
        assert error(fast(x), eager(model, kept)) < 1e-6
        assert torch.equal(x, kept)


def with_unknown_ops():
    def forward(net, x):
        y = net.first(x)
        return net.last(torch.cat([y.cumsum(3), net.grouped(y)], 1))

    return Net(
        forward,
        first=nn.Conv2d(3, 6, 3, padding=1),
        grouped=nn.Conv2d(6, 6, 1, groups=3),
        last=nn.Conv2d(12, 4, 1),
    )


def test_an_op_without_a_kernel_runs_in_pytorch_with_one_warning(target):
    model, x = with_unknown_ops(), torch.randn(1, 3, 6, 7)
    fast = compiled(model, target, "auto", strict=False)
    with pytest.warns(FallbackWarning, match="no kernel for aten.cumsum"):
        assert error(fast(x), eager(model, x)) < 3e-3
    fast(torch.randn(1, 3, 5, 5))  # a second warning would be an error
    assert "fallback to PyTorch: cumsum: no kernel for aten.cumsum.default" in fast.explain(x)
    with pytest.raises(UnsupportedError, match="cumsum"):
        compiled(model, target)(x)


def test_a_branch_on_data_runs_whole_in_pytorch(target):
    model = Net(lambda net, x: net.inner(x if x.mean() > 0 else -x), inner=tiny_fcn())
    fast, image = compiled(model, target, "auto", strict=False), picture(10, 12)
    with pytest.warns(FallbackWarning, match="the whole model: torch.export cannot trace it"):
        assert_best_class(fast.segment(image), expected_scores(model, image))
    for x in (torch.rand(1, 3, 4, 4), -torch.rand(1, 3, 4, 4)):
        assert error(fast(x), eager(model, x)) < 1e-5
    with pytest.raises(UnsupportedError, match="whole model"):
        compiled(model, target)(x)


def test_the_torch_backend_needs_no_trace(traces):
    model, image, x = tiny_fcn(), picture(10, 12), torch.randn(1, 3, 6, 6)
    fast = fastseg.compile(model, backend="torch", strict=True)
    assert_best_class(fast.segment(image), expected_scores(model, image))
    assert error(fast(x), eager(model, x)) < 1e-5
    assert not traces


@pytest.mark.parametrize("problem", ["triton_problem", "cuda_problem"])
def test_a_card_that_cannot_run_some_kernels_uses_the_reference(problem, gpu):
    model, image = MiniFCN(), picture(21, 18)
    fast = compiled(model, replace(gpu, **{problem: "the driver is too old"}), "auto", strict=False)
    with pytest.warns(FallbackWarning, match="the driver is too old"):
        assert_best_class(fast.segment(image), expected_scores(model, image), 5e-3)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, 128, 128), "N x C x H x W"),
        (torch.zeros(1, 3, 0, 128), "not empty"),
        (torch.zeros(1, 3, 128, 128, dtype=torch.uint8), "floating-point"),
        (torch.zeros(1, 3, 128, 128).numpy(), "not ndarray"),
        (torch.zeros(1, 4, 128, 128), "1x4x128x128.*channel"),
        (torch.zeros(1, 3, 130, 130), "divisible by 16"),
        (torch.zeros(1, 3, 112, 112), "1x3x112x112.*accepts is 128 x 128"),
    ],
)
def test_bad_tensor(x, message, street):
    with pytest.raises(InputError, match=message):
        fastseg.compile(street)(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "precision must be"),
        ({"backend": "jax"}, "backend must be"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "meta"}, "runs on"),
        ({"preprocess": {}}, "Preprocess"),
        ({"model": {}}, "torch.nn.Module"),
    ],
)
def test_bad_option(options, message):
    with pytest.raises(InputError, match=message):
        fastseg.compile(**{"model": tiny_fcn(), **options})
