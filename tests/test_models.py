"""Whole networks: the miniatures on both plans, and the real ones under strict=True."""

import re

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import suite
import torch
from miniatures import MiniFCN, MiniPAN
from PIL import Image
from support import (
    CPU,
    GPU,
    H100,
    ROOT,
    SIMULATED,
    assert_best_class,
    compiled,
    eager,
    error,
    expected_scores,
    needs_gpu,
    normalised,
    picture,
)
from torchvision.models.segmentation import fcn_resnet50, fcn_resnet101

from fastseg import InputError
from fastseg.models import FCN8s


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 5e-3)])
@pytest.mark.parametrize(("make", "size"), [(MiniPAN, (64, 72)), (MiniFCN, (29, 37))])
def test_miniature(make, size, precision, tolerance, target):
    model, image = make(), picture(*size)
    fast = compiled(model, target, precision)
    x = torch.randn(2, 3, *size)
    assert error(fast(x), eager(model, x)) < tolerance
    assert_best_class(fast.segment(image), expected_scores(model, image), tolerance)


def pan(encoder, stride):
    return lambda: suite.enliven(
        smp.PAN(encoder, encoder_weights=None, encoder_output_stride=stride, classes=7), 8 * stride
    )


REAL = {
    **{
        f"pan-resnet{depth}-{stride}": (pan(f"resnet{depth}", stride), (8 * stride, 9 * stride))
        for depth in (18, 34, 50)
        for stride in (16, 32)
    },
    "fcn-resnet50": (lambda: suite.enliven(fcn_resnet50(weights_backbone=None), 64), (57, 70)),
    "fcn-resnet101": (lambda: suite.enliven(fcn_resnet101(weights_backbone=None), 64), (57, 70)),
    "fcn8s-vgg16": (lambda: suite.build("fcn8s-vgg16"), (45, 70)),
    "street-labels": (lambda: suite.build("street-labels"), (576, 768)),
}


def backends(explanation):
    return set(re.findall(r"^\d+ +\S+ +[\dx]+ +(\S+)", explanation, re.MULTILINE))


QUICK = ("pan-resnet18-16", "pan-resnet50-32", "fcn-resnet50", "fcn8s-vgg16", "street-labels")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in QUICK)) for name in REAL]
)
def test_real_model(name):
    """Random weights amplify rounding, so the yardstick is eager's own distance from FP64."""
    make, size = REAL[name]
    model, image = make(), picture(*size)
    x = normalised(image)
    main = lambda y: y["out"] if isinstance(y, dict) else y  # noqa: E731
    rounded = main(eager(model, x))
    fast = compiled(model, GPU if GPU.device.type == "cuda" else CPU)
    on_triton, on_hopper = (compiled(model, target, "auto").explain(image) for target in (H100, SIMULATED))
    exact = main(eager(model.double(), x.double()))
    assert error(main(fast(x)), exact) < max(1e-5, 4 * error(rounded, exact))
    assert backends(on_triton) == {"triton-tma", "triton", "cuda"}
    assert {"hopper"} < backends(on_hopper) <= {"hopper", "triton-tma", "triton", "cuda"}
    assert "fallbacks: none" in on_triton and "fallbacks: none" in on_hopper


def test_pan_resnet34_shows_the_three_fusions_in_60_launches():
    explanation = compiled(suite.build("pan-resnet34"), H100, "auto").explain(picture(512, 512))
    assert int(re.search(r"(\d+) launches", explanation)[1]) <= 60
    assert re.search(r"\d+ conv-ReLU-pool, \d+ skip-add-upsample, 4 attention-multiply", explanation)
    assert "conv 3x3, relu, mul gate, add skip (bilinear resize)" in explanation
    assert "conv 1x1, relu, mul map (bilinear resize), add pooled" in explanation
    assert "1x21x512x512" not in explanation, "full-size logits"


def test_pan_on_hopper_has_every_graph_level_fusion():
    explanation = compiled(suite.build("pan-resnet18"), SIMULATED, "auto").explain(picture(512, 512))
    assert "relu, maxpool 3x3 stride 2" in explanation
    assert explanation.count("add skip (conv 1x1") == 3
    assert explanation.count("cell sums") == 4
    assert "pyramid of 8 layers" in explanation
    assert "31 launches" in explanation


def test_trained_pan_on_hopper(street, hopper):
    image = np.array(Image.open(ROOT / "docs" / "street.jpg").resize((300, 130)))[:, :150]
    scores = expected_scores(street, image, padded=(144, 160))
    assert_best_class(compiled(street, hopper, "auto").segment(image), scores, 3e-3)


def test_fcn8s_fuses_its_pools_skips_and_last_deconvolution():
    explanation = compiled(FCN8s(width=4, dense=8), H100, "auto").explain(picture(500, 500))
    assert explanation.count("conv 3x3, relu, maxpool 2x2") == 5
    assert explanation.count("deconv 4x4 stride 2, add skip") == 2
    assert "deconv 16x16 stride 8, argmax" in explanation
    assert explanation.count("inside a constant border") == 4
    assert "698x698" not in explanation
    assert "22 launches" in explanation


def test_auxiliary_head_is_returned_but_not_computed_for_a_mask():
    model = fcn_resnet50(weights_backbone=None, aux_loss=True)
    fast, x = compiled(model, CPU), torch.randn(1, 3, 33, 40)
    result = fast(x)
    assert type(result) is type(eager(model, x))
    assert list(result) == ["out", "aux"]
    assert error(result["aux"], eager(model, x)["aux"]) < 1e-4
    assert "aux_classifier" in fast.explain(x)
    assert "aux_classifier" not in fast.explain(picture(33, 40))


def test_a_value_past_32_bit_offsets_is_refused():
    fast = compiled(MiniFCN(), H100, "auto")
    with pytest.raises(InputError, match="too large"):
        fast.explain(torch.empty(1, 3, 1, 1).expand(8, 3, 8192, 8192))


@needs_gpu
@pytest.mark.parametrize("case", suite.SUITE, ids=str)
@pytest.mark.parametrize("kernels", ["gpu", "hopper"])
def test_suite_at_full_size(case, kernels, request):
    model, image = suite.build(case.model).cuda(), picture(case.height, case.width)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = eager(model, normalised(image).cuda())
    expected = (expected["out"] if isinstance(expected, dict) else expected)[0].cpu()
    fast = compiled(model, request.getfixturevalue(kernels), "auto")
    scores = torch.from_numpy(fast.segment(image, output="scores"))
    assert (scores - expected).norm() < 0.05 * expected.norm()
    first = fast.segment(image)
    assert all((fast.segment(image) == first).all() for _ in range(100))
