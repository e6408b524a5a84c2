"""From an image to a mask, on the C++ kernels in both of their memory layouts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CPU,
    Net,
    assert_best_class,
    compiled,
    eager,
    error,
    expected_scores,
    normalised,
    picture,
    tiny_fcn,
)
from torch import nn

import fastseg
from fastseg import InputError, Preprocess
from fastseg.backends.layouts import Taps
from fastseg.ir import ops


def network_input(target, image, preprocess, precision="fp32", **options):
    return torch.from_numpy(
        compiled(nn.Identity(), target, precision, preprocess).segment(image, output="scores", **options)
    )


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [None, (9, 40), (50, 7), (1, 1)])
def test_preprocessing(size, antialias, target):
    image = picture(23, 31)
    actual = network_input(target, image, Preprocess(size, antialias=antialias))
    assert error(actual, normalised(image, size, antialias=antialias)[0]) < 1e-5


def test_preprocessing_rounds_to_fp16_as_torch_does(target):
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256, 1)
    for scale in (1.0, 2.0**-30):  # the second reaches the subnormal numbers
        actual = network_input(target, ramp, Preprocess(mean=300 * scale, std=0.5, scale=scale), "fp16")
        assert torch.equal(
            actual[0], ((torch.from_numpy(ramp[..., 0]).float() - 300) * 2 * scale).half().float()
        )


@pytest.mark.parametrize("frame_order", ["rgb", "bgr"])
@pytest.mark.parametrize("model_order", ["rgb", "bgr"])
def test_channel_order(frame_order, model_order, target):
    rgba = np.array([[[10, 20, 30, 40]]], np.uint8)
    frame = rgba if frame_order == "rgb" else rgba[..., [2, 1, 0, 3]]
    preprocess = Preprocess(mean=(1, 2, 3, 4), std=1, scale=1, order=model_order)
    actual = network_input(target, frame, preprocess, order=frame_order).flatten().tolist()
    assert actual == ([9, 18, 27, 36] if model_order == "rgb" else [29, 18, 7, 36])


def test_16_bits_give_what_8_do(target):
    image = picture(6, 7)
    assert error(network_input(target, image.astype(np.uint16) * 257, None), normalised(image)[0]) < 1e-5


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([("bilinear", True), ("bilinear", False), ("nearest", None), ("nearest-exact", None)]),
    st.integers(1, 700),
    st.integers(1, 2000) | st.sampled_from([0.3, 0.5, 1.5, 2.0, 2.7, 8.0]),
)
def test_taps_sample_where_torch_does(kind, source, to):
    (mode, corners), ramp = kind, torch.arange(float(source)).view(1, 1, -1, 1).repeat(1, 1, 1, 2)
    factor = (to, 2.0) if isinstance(to, float) else None
    size = int(source * to) if factor else to
    if size:
        expected = F.interpolate(ramp, None if factor else (size, 4), factor, mode, corners)[0, 0, :, 0]
        starts, weights = Taps.of(
            ops.Resize(mode, (size, 4), bool(corners), factor), 0, source, size
        ).banded()
        index = starts[:, None] + torch.arange(weights.shape[1])
        assert 0 <= index.min() <= index.max() < source
        torch.testing.assert_close((index * weights[..., 0]).sum(1), expected, atol=2e-4, rtol=0)


ENDINGS = {
    "bilinear": lambda c: nn.Upsample(scale_factor=4, mode="bilinear"),
    "corners": lambda c: nn.UpsamplingBilinear2d(scale_factor=4),
    "nearest": lambda c: nn.Upsample(scale_factor=4),
    "deconv": lambda c: nn.ConvTranspose2d(c, c, 8, 4, 2),
    "deconv and crop": lambda c: nn.Sequential(
        nn.ConvTranspose2d(c, c, 7, 4), nn.ConstantPad2d((-1, -2, -3, 0), 0)
    ),
    "none": lambda c: nn.Identity(),
}


@pytest.mark.parametrize("size", [None, (12, 20), (64, 80)])
@pytest.mark.parametrize(
    ("ending", "classes"), [*zip(ENDINGS, [3, 11, 8, 21, 5, 4], strict=True), ("deconv", 13), ("deconv", 37)]
)
def test_mask(ending, classes, size, target):
    model, image = (
        nn.Sequential(nn.Conv2d(3, classes, 4, 4, bias=False), ENDINGS[ending](classes)),
        picture(28, 36),
    )
    mask = compiled(model, target, preprocess=Preprocess(size)).segment(image)
    assert mask.dtype == np.uint8
    assert_best_class(
        mask, F.interpolate(eager(model, normalised(image, size)), (28, 36), mode="bilinear")[0]
    )


def test_class_299_does_not_wrap(target):
    model = nn.Conv2d(3, 300, 1)
    model.bias.data[299] = 50
    assert (compiled(model, target).segment(picture(3, 5)) == 299).all()


def test_a_tie_goes_to_the_first_class(target):
    model = nn.Conv2d(3, 13, 1)
    model.weight.data[:], model.bias.data[:] = 0, -5
    model.bias.data[[6, 7, 12]] = -1
    assert (compiled(model, target).segment(picture(3, 5)) == 6).all()


@pytest.mark.parametrize(
    ("classes", "sigmoid", "threshold"),
    [(1, None, None), (1, "last", 0.55), (5, "last", None), (5, "first", None), (5, None, 0.55)],
)
@pytest.mark.parametrize("size", [None, (8, 8)])
def test_threshold(classes, sigmoid, threshold, size, target):
    layers = [nn.Conv2d(3, classes, 2, 2, bias=False), nn.Upsample(scale_factor=2, mode="bilinear")]
    if sigmoid:
        layers.insert(1 if sigmoid == "first" else 2, nn.Sigmoid())
    model, image = nn.Sequential(*layers), picture(12, 14)
    scores = expected_scores(model, image, size)
    expected = (scores if sigmoid else scores.sigmoid()) > (threshold or 0.5)
    assert 0 < expected.float().mean() < 1
    mask = compiled(model, target, preprocess=Preprocess(size)).segment(image, threshold=threshold)
    np.testing.assert_array_equal(mask, expected.squeeze(0).byte().numpy(), strict=True)


def classifier(*ending):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4 * 3 * 5, 9), *ending)


@pytest.mark.parametrize("size", [(8, 12), (12, 8), (5, 5), (9, 13), (100, 41)])
def test_a_fixed_size_model_gets_a_resized_image(size, target):
    model, image = classifier(nn.Sigmoid()), picture(*size)
    fast = compiled(model, target)
    fast.prepare(torch.zeros(1, 3, 8, 12))
    expected = eager(model, normalised(image, (8, 12)))[0]
    assert error(torch.from_numpy(fast.segment(image, output="scores")), expected) < 1e-5
    assert fast.segment(image).tolist() == (expected > 0.5).tolist()


def test_a_classifier_gives_one_class_for_each_image():
    model, images = classifier(), np.stack([picture(8, 12, seed=seed) for seed in range(3)])
    expected = [int(eager(model, normalised(image)).argmax()) for image in images]
    assert compiled(model, CPU).segment(images).tolist() == expected


def test_a_fixed_size_that_is_unknown_is_asked_for():
    with pytest.raises(InputError, match=r"Preprocess\(size="):
        compiled(classifier(), CPU).segment(picture(100, 41))


@pytest.mark.parametrize(
    ("size", "padded"),
    [((112, 112), (128, 128)), ((130, 130), (144, 144)), ((20, 201), (128, 208)), ((128, 160), (128, 160))],
)
def test_pan_is_padded_to_the_smallest_size_that_it_accepts(size, padded, street):
    image, fast = picture(*size), fastseg.compile(street, precision="fp32")
    expected = expected_scores(street, image, padded=padded)
    assert_best_class(fast.segment(image), expected)
    assert error(torch.from_numpy(fast.segment(image, output="scores")), expected) < 1e-4


@pytest.mark.exhaustive
def test_pan_on_a_full_hd_frame(street):
    image = picture(1080, 1920)
    mask = fastseg.compile(street, precision="fp32").segment(image)
    assert_best_class(mask, expected_scores(street, image, padded=(1088, 1920)))


def test_skips_that_do_not_line_up_set_the_padding(target):
    model = Net(
        lambda net, x: net.fine(x) + F.interpolate(net.coarse(x), scale_factor=4),
        fine=nn.Conv2d(3, 4, 1),
        coarse=nn.Conv2d(3, 4, 5, 4, 2),
    )
    image = picture(9, 14)
    assert_best_class(compiled(model, target).segment(image), expected_scores(model, image, padded=(12, 16)))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((8, 8), np.uint8), {}, "H x W x C .*not 8 x 8"),
        (np.zeros((8, 8, 3)), {}, "uint8 or uint16, not float64"),
        (np.zeros((8, 8, 4), np.uint8), {}, "4 channels"),
        (np.zeros((3, 8, 8), np.uint8), {}, "8 channels"),
        (np.zeros((0, 8, 3), np.uint8), {}, "empty"),
        (np.array([["a"]]), {}, "cannot be read"),
        (None, {}, "not NoneType"),
        (picture(8, 8), {"order": "brg"}, "order must be"),
        (picture(8, 8), {"output": "logits"}, "output must be"),
        (picture(8, 8), {"threshold": 50}, "between 0 and 1"),
    ],
)
def test_bad_image(image, options, message):
    with pytest.raises(InputError, match=message):
        fastseg.compile(tiny_fcn()).segment(image, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 512},
        {"size": (0, 4)},
        {"std": 0},
        {"mean": "a"},
        {"mean": (1, 2)},
        {"scale": -1},
        {"order": "RGBA"},
    ],
)
def test_bad_preprocess(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Preprocess(**options)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_overlay(dtype, target):
    frame, palette = torch.from_numpy(picture(5, 37)), [(255, 0, 0), (0, 200, 9), (1, 2, 3)]
    mask = torch.randint(7, (5, 37)).to(dtype)
    expected = 0.75 * frame + 0.25 * torch.tensor(palette)[mask.long() % 3]
    painted = fastseg.overlay(frame.to(target.device), mask, palette, opacity=0.25)
    assert (painted.cpu() - expected).abs().max() <= 0.5


def test_overlay_of_labels_leaves_unlabelled_pixels_alone():
    frame, labels = np.full((1, 3, 3), 100, np.uint8), np.array([[[0, 1, 0]], [[0, 1, 1]]], np.uint8)
    painted = fastseg.overlay(frame, labels, [(0, 0, 0), (200, 200, 200)])
    assert painted[0, :, 0].tolist() == [100, 50, 150]
    with pytest.raises(InputError, match="height and width"):
        fastseg.overlay(frame, labels[..., :2])
