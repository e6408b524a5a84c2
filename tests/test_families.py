"""The common decoders and encoders run wholly on our kernels, from one trace, and agree with eager."""

import copy
import itertools

import pytest
import segmentation_models_pytorch as smp
import torch
from support import CPU, H100, SIMULATED, compiled, eager, error
from torch.utils._pytree import tree_leaves
from torchvision import models

from fastseg import passes
from fastseg.bench.untrained import enliven
from fastseg.ir import Shape
from fastseg.plan import Policy, fallbacks, plan
from fastseg.signature import TensorRequest

DECODERS = ["Unet", "UnetPlusPlus", "FPN", "PSPNet", "Linknet", "DeepLabV3", "DeepLabV3Plus", "PAN"]
ENCODERS = [
    "resnet18",
    "resnext50_32x4d",
    "vgg11_bn",
    "mobilenet_v2",
    "tu-mobilenetv3_small_100",
    "efficientnet-b0",
]
PAIRS = [
    (decoder, encoder, {})
    for decoder, encoder in itertools.product(DECODERS, ENCODERS)
    if not (encoder.startswith("vgg") and decoder.startswith(("DeepLab", "PAN")))  # VGG cannot be dilated
]
SHALLOW = {"encoder_depth": 3, "decoder_channels": (24, 16, 8)}
QUICK = [
    ("UnetPlusPlus", "resnet18", {**SHALLOW, "in_channels": 4}),
    (
        "Unet",
        "efficientnet-b0",
        {**SHALLOW, "decoder_channels": (32, 16, 16), "decoder_attention_type": "scse"},
    ),
    ("FPN", "resnet18", {"activation": "softmax2d", "aux_params": {"classes": 3, "pooling": "max"}}),
    ("PSPNet", "tu-tf_mobilenetv3_small_100", {"activation": "argmax2d"}),
]
INTERPOLATIONS = ["bilinear", "bicubic", "area", "nearest-exact"]
ENDINGS = ["sigmoid", "softmax", "logsoftmax", "tanh", "clamp"]
MORE_ENCODERS = [
    "timm-efficientnet-b0", "timm-tf_efficientnet_lite0", "tu-tf_efficientnet_b0", "tu-efficientnetv2_rw_t",
    "timm-mobilenetv3_large_100", "densenet121", "se_resnext50_32x4d", "tu-convnext_atto",
]  # fmt: skip
OPTIONS = [
    *[("Unet", "resnet18", {**SHALLOW, "decoder_interpolation": mode}) for mode in INTERPOLATIONS],
    *[("Unet", "resnet18", {**SHALLOW, "activation": name}) for name in ENDINGS],
    *[("Unet", name, {}) for name in MORE_ENCODERS],
    ("Unet", "resnet34", {"decoder_use_norm": {"type": "instancenorm", "affine": True}, "in_channels": 1}),
    ("Unet", "vgg16", {"decoder_use_norm": False, "aux_params": {"classes": 2, "activation": "sigmoid"}}),
    ("UnetPlusPlus", "resnet18", {"decoder_attention_type": "scse", "decoder_interpolation": "bilinear"}),
    (
        "FPN",
        "resnet34",
        {"decoder_merge_policy": "cat", "decoder_interpolation": "bilinear", "upsampling": 1},
    ),
    ("PSPNet", "resnet18", {"encoder_depth": 5, "decoder_use_norm": False, "psp_out_channels": 100}),
    ("Linknet", "resnet18", {"encoder_depth": 4, "decoder_use_norm": False, "in_channels": 13}),
    ("DeepLabV3", "resnet18", {"decoder_aspp_separable": True, "decoder_atrous_rates": (2, 4, 6)}),
    ("DeepLabV3Plus", "resnet18", {"encoder_output_stride": 8, "decoder_channels": 50}),
]


def case(decoder, encoder, options, marks=()):
    name = "-".join([decoder, encoder, *(f"{value}" for value in options.values() if isinstance(value, str))])
    return pytest.param(decoder, encoder, options, id=name, marks=marks)


def assert_on_own_kernels(model, channels=3):
    """Random weights amplify rounding, so the oracle is FP64, and eager's own error is a yardstick."""
    model = enliven(model, channels=channels)
    fast, double = compiled(model, CPU), copy.deepcopy(model).double()
    for size in [(2, channels, 128, 160), (1, channels, 192, 128)]:
        x = torch.randn(size)
        outputs = map(tree_leaves, (fast(x), eager(model, x), eager(double, x.double())))
        for actual, rounded, exact in zip(*outputs, strict=True):
            assert actual.dtype == rounded.dtype
            if exact.is_floating_point():
                assert error(actual, exact) < max(1e-4, 4 * error(rounded, exact))
            else:
                assert (actual == exact).float().mean() > 0.999
                assert exact.unique().numel() > 1
    static = fast._network.traced(TensorRequest((Shape(1, channels, 512, 512),)))
    graph = passes.optimise(static.graph, static.weights)
    for target, dtype in [(SIMULATED, torch.float16), (H100, torch.float32)]:
        assert not fallbacks(plan(graph, target, dtype, static.weights, {}, Policy()))


@pytest.mark.parametrize(
    ("decoder", "encoder", "options"),
    [
        *(case(*quick) for quick in QUICK),
        *(case(*other, pytest.mark.exhaustive) for other in PAIRS + OPTIONS),
    ],
)
def test_segmentation_models_pytorch(decoder, encoder, options):
    model = getattr(smp, decoder)(encoder, encoder_weights=None, classes=5, **options)
    assert_on_own_kernels(model, options.get("in_channels", 3))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "deeplabv3_resnet50"]
)
def test_torchvision(name):
    assert_on_own_kernels(models.get_model(name, weights_backbone=None))
