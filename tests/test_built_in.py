"""The models of `fastseg.models`, and their names on the command line."""

import importlib
import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from support import CPU, STREET, Net, assert_best_class, compiled, eager, error, normalised, picture
from torch import nn

import fastseg
from fastseg import Preprocess, models
from fastseg.bench import untrained
from fastseg.cli import main
from fastseg.models.catalogue import BUILT_IN, Choices
from fastseg.models.layers import bilinear_deconv
from fastseg.models.loading import load_model
from fastseg.models.weights import read_weights

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
VGG_FCNS = {
    "fcn32s_vgg16": models.FCN32s,
    "fcn16s_vgg16": models.FCN16s,
    "fcn8s_vgg16": models.FCN8s,
    "fcn8s_atonce_vgg16": models.FCN8sAtOnce,
}
SMALL = {
    **{name: partial(kind, 5, width=4, dense=16) for name, kind in VGG_FCNS.items()},
    "fcn32s_alexnet": partial(models.FCN32sAlexNet, 5),
    "fcn32s_googlenet": partial(models.FCN32sGoogLeNet, 5),
    "deconvnet": partial(models.DeconvNet, 5, width=4, dense=16),
    "segnet": partial(models.SegNet, 5, width=4),
    "saliency": partial(models.Saliency, width=4),
}
CONVOLUTIONS = [[f"conv{s}_{i + 1}" for i in range(depth)] for s, depth in enumerate([2, 2, 3, 3, 3], 1)]
# As published: each deconvolution, and the skip (layer, pool, crop) that is added to it; then the last crop.
SKIP4, SKIP3 = ("score_pool4", 4, 5), ("score_pool3", 3, 9)
DECODERS = {
    "fcn32s_vgg16": ([("upscore", 32, None)], 19),
    "fcn16s_vgg16": ([("upscore2", 2, SKIP4), ("upscore16", 16, None)], 27),
    "fcn8s_vgg16": ([("upscore2", 2, SKIP4), ("upscore_pool4", 2, SKIP3), ("upscore8", 8, None)], 31),
}
DECODERS["fcn8s_atonce_vgg16"] = DECODERS["fcn8s_vgg16"]


@pytest.fixture
def narrow(monkeypatch):
    """Makes the names build small models."""
    for kind in (*VGG_FCNS.values(), models.DeconvNet):
        monkeypatch.setattr(kind.__init__, "__defaults__", (21, 4, 16))
    monkeypatch.setattr(models.SegNet.__init__, "__defaults__", (21, 4))
    monkeypatch.setattr(models.Saliency.__init__, "__defaults__", (1, 4))
    monkeypatch.setattr(models.StreetLabels.__init__, "__defaults__", (66, 16))


def published_shapes(name, classes, width, dense):
    weights, inputs = {}, 3
    for stage, factor in zip(CONVOLUTIONS, [1, 2, 4, 8, 8], strict=True):
        for layer in stage:
            weights[layer], inputs = (factor * width, inputs, 3, 3), factor * width
    weights |= {"fc6": (dense, inputs, 7, 7), "fc7": (dense, dense, 1, 1), "score_fr": (classes, dense, 1, 1)}
    for deconv, stride, skip in DECODERS[name][0]:
        weights[deconv] = (classes, classes, 2 * stride, 2 * stride)
        if skip:
            weights[skip[0]] = (classes, 2 ** (skip[1] - 1) * width, 1, 1)
    biases = {f"{layer}.bias": shape[:1] for layer, shape in weights.items() if not layer.startswith("up")}
    return {f"{layer}.weight": shape for layer, shape in weights.items()} | biases


def published_scores(name, state, image):
    def conv(layer, x, padding=0):
        return F.conv2d(x, state[f"{layer}.weight"], state[f"{layer}.bias"], padding=padding)

    bgr = image[..., ::-1] - np.array([104.00698793, 116.66876762, 122.67891434])
    pools = [torch.from_numpy(bgr).float().permute(2, 0, 1)[None]]
    for stage in CONVOLUTIONS:
        y = pools[-1]
        for layer in stage:
            y = conv(layer, y, 100 if layer == "conv1_1" else 1).relu()
        pools.append(F.max_pool2d(y, 2, ceil_mode=True))
    y = conv("score_fr", conv("fc7", conv("fc6", pools[5]).relu()).relu())
    steps, offset = DECODERS[name]
    for deconv, stride, skip in steps:
        y = F.conv_transpose2d(y, state[f"{deconv}.weight"], stride=stride)
        if skip:
            layer, pool, start = skip
            scale = {4: 0.01, 3: 0.0001}[pool] if "atonce" in name else 1
            y = y + conv(layer, pools[pool] * scale).narrow(2, start, y.shape[2]).narrow(3, start, y.shape[3])
    return y[0].narrow(1, offset, image.shape[0]).narrow(2, offset, image.shape[1])


def random_checkpoint(name, classes):
    shapes = published_shapes(name, classes, 4, 16)
    return {key: torch.randn(shape) * (2 / np.prod(shape[1:])) ** 0.5 for key, shape in shapes.items()}


@pytest.mark.parametrize("name", VGG_FCNS)
def test_a_published_fcn_checkpoint(name, narrow, tmp_path):
    state, image = random_checkpoint(name, 21), picture(37, 50)
    checkpoint = {"epoch": 3, "arch": "FCN", "model_state_dict": state, "best_mean_iu": np.float64(0.6)}
    torch.save(checkpoint, tmp_path / "model_best.pth.tar", _use_new_zipfile_serialization=False)
    model, card = load_model(name, tmp_path / "model_best.pth.tar")
    assert card.classes[15] == "person" and card.preprocess == model.preprocess
    scores = fastseg.compile(model, device="cpu", backend="torch").segment(image, output="scores")
    assert error(torch.from_numpy(scores), published_scores(name, state, image)) < 1e-5
    with torch.device("meta"):
        full = VGG_FCNS[name](21, 64, 4096).state_dict()
    assert {key: value.shape for key, value in full.items()} == published_shapes(name, 21, 64, 4096)


def test_a_checkpoint_from_python_2_and_numpy_1(tmp_path):
    torch.save(
        {"best": "score", "model": {"a": torch.ones(2)}},
        path := tmp_path / "old.pth",
        _use_new_zipfile_serialization=False,
    )
    scalar = b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\x02f8\x85RK\x03\x85bU\x08333333\xe3?\x86R"
    content, text = path.read_bytes(), pickle.BINUNICODE + b"\x05\0\0\0score"
    assert content.count(text) == 1
    path.write_bytes(content.replace(text, scalar))
    assert read_weights(path)["a"].tolist() == [1, 1]


def test_a_wrapper_keeps_the_preprocessing_unless_it_normalises():
    fcn = SMALL["fcn32s_vgg16"]()
    assert Preprocess.of(nn.Sequential(fcn, nn.Softmax(1))).order == "bgr"
    normalising = Net(lambda self, x: self.fcn((x.flip(1) - 0.45) * 255), fcn=fcn)
    assert fastseg.compile(normalising, device="cpu").preprocess == Preprocess(mean=0, std=1)
    assert fastseg.compile(fcn, device="cpu", preprocess=Preprocess()).preprocess == Preprocess()


@pytest.mark.parametrize("stride", [2, 8])
def test_a_deconvolution_starts_bilinear(stride):
    x, half = torch.randn(1, 3, 4, 5), stride // 2
    expected = F.interpolate(x, scale_factor=stride, mode="bilinear")[..., half:-half, half:-half]
    assert (
        error(eager(bilinear_deconv(3, 2 * stride, stride), x)[..., stride:-stride, stride:-stride], expected)
        < 1e-6
    )


@pytest.mark.parametrize("name", [name for name in SMALL if name.startswith("fcn")])
def test_an_output_pixel_lies_over_its_input_pixel(name):
    """When every layer averages, a picture of each pixel's own column or row comes out as it went in."""
    model = SMALL[name]().eval()
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.MaxPool2d):
            module.forward = partial(averaged, module)
        elif isinstance(module, nn.BatchNorm2d):
            module.forward = lambda x: x
    model.score_fr.forward = lambda x: x.mean(1, keepdim=True).expand(-1, 5, -1, -1)
    ramp = torch.arange(900.0).expand(1, 1, 900, 900)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(F, "max_pool2d", F.avg_pool2d)
        for x in (ramp, ramp.mT):
            terms = model(torch.ones_like(x))  # each skip adds one
            assert (model(x.clone()) / terms - x)[..., 420:480, 420:480].abs().max() < 0.01


def averaged(layer, x):
    down, across = nn.modules.utils._pair(layer.padding)
    padded = F.pad(x.mean(1, keepdim=True), (across, across, down, down))
    return F.avg_pool2d(padded, layer.kernel_size, layer.stride, ceil_mode=getattr(layer, "ceil_mode", False))


@pytest.mark.parametrize("name", SMALL)
def test_any_size(name):
    with torch.device("meta"):
        model = SMALL[name]().eval()
    model.to_empty(device="cpu")
    for size in [*((side, 66 - side) for side in range(1, 34)), (1, 1), (223, 225), (1080, 1921)]:
        expected = (0, 1, 256, 256) if name == "saliency" else (0, 5, *size)
        assert model(torch.empty(0, 3, *size)).shape == expected


def test_googlenet_starts_from_the_classifier():
    classifier = untrained.enliven(torchvision.models.googlenet(aux_logits=False, init_weights=False), 32)
    x, seen = torch.randn(1, 3, 32, 32), []
    classifier.avgpool.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model = models.FCN32sGoogLeNet(classifier=classifier)
    classifier(F.pad(x, (16,) * 4))
    assert error(eager(model.features, x), seen[0].detach()) < 1e-4
    assert model.preprocess == Preprocess() and classifier.conv1.conv.padding == (3, 3)
    with pytest.raises(fastseg.InputError, match="torchvision's AlexNet, not GoogLeNet"):
        models.FCN32sAlexNet(classifier=classifier)


def test_alexnet_starts_from_the_classifier():
    classifier, x = torchvision.models.alexnet().eval(), torch.randn(1, 3, 27, 27)
    features = models.FCN32sAlexNet(classifier=classifier).features.eval()
    with torch.no_grad():
        assert error(classifier.classifier[6](features(x).flatten(1)), classifier(F.pad(x, (98,) * 4))) < 1e-5


def test_the_street_classifier_gives_66_flags():
    model, image = models.StreetLabels(dense=16), picture(90, 120)
    flags = fastseg.compile(model, device="cpu", strict=True).segment(image)
    np.testing.assert_array_equal(flags, eager(model, normalised(image, (576, 768)))[0] > 0.5)
    assert flags.shape == (66,) and 0 < flags.sum() < 66


def test_the_saliency_head_takes_13_maps():
    with torch.device("meta"):
        maps = models.Saliency().features(torch.empty(2, 3, 224, 224))
        assert [x.shape[2] for x in maps] == [224] * 2 + [112] * 2 + [56] * 3 + [28] * 3 + [14] * 3
        assert models.SaliencyHead()(maps).shape == (2, 1, 256, 256)


@pytest.mark.parametrize(
    "name", [name if name in ("fcn8s_atonce_vgg16", "segnet") else exhaustive(name) for name in SMALL]
)
def test_own_kernels_and_one_trace(name):
    model = untrained.enliven(SMALL[name](), 256 if name == "deconvnet" else 64)
    fast = compiled(model, CPU)
    for shape in [(1, 3, 45, 70), (2, 3, 64, 33), (1, 3, 250, 231), (1, 3, 1, 1)]:
        x = torch.randn(shape)
        assert error(fast(x), eager(model, x)) < 1e-4
    assert len(fast._network.traces) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model fcn8s_vgg16", "fcn8s_vgg16 has no trained weights, .* --weights"),
        ("--model pan --encoder-weights imagenet", "beyond its encoder's, .* --weights"),
        ("--num-classes 3", "no trained weights for these classes"),
        ("--model fcn9s", "unknown model 'fcn9s': give .*fcn8s_vgg16.*segnet.*pan"),
        ("--model segnet --encoder resnet18", "--encoder does not apply to the model segnet"),
        ("--model linknet --decoder-channels 8", "--decoder-channels does not apply"),
        ("--model support:tiny_fcn --num-classes 3", "--num-classes does not apply"),
    ],
)
def test_run_refuses(arguments, message, monkeypatch, capsys):
    importlib.import_module("fastseg.cli.run")  # which makes an empty module of its own
    monkeypatch.setattr(nn.Module, "__init__", lambda _: pytest.fail("a model was built"))
    assert main(["run", str(STREET / "street.mp4"), *arguments.split()]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_run_takes_the_classes_and_the_preprocessing_of_a_checkpoint(narrow, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    state, image = random_checkpoint("fcn16s_vgg16", 4), picture(37, 50)
    torch.save(state, "from_caffe.pth")
    Image.fromarray(image).save("in.png")
    command = "run in.png --model fcn16s_vgg16 --weights from_caffe.pth --masks mask.png --stats s --strict"
    assert main([*command.split(), "--precision", "fp32"]) == 0
    assert_best_class(np.array(Image.open("mask.png")), published_scores("fcn16s_vgg16", state, image))
    assert "background" not in (tmp_path / "s").read_text(), "these are not VOC's classes"
    assert main(command.replace("16s", "8s").split()) == 1
    assert "do not fit the model" in capsys.readouterr().err


def test_pan_by_name(tmp_path):
    choices = Choices(encoder="resnet18", decoder_channels=[12])
    model = load_model("pan", None, False, replace(choices, num_classes=3))[0]
    assert model.segmentation_head[0].weight.shape[:2] == (3, 12) and len(model.encoder.layer1) == 2
    torch.save(model.state_dict(), tmp_path / "pan.pth")
    loaded = load_model("pan", tmp_path / "pan.pth", True, choices)[0]
    assert torch.equal(loaded.segmentation_head[0].weight, model.segmentation_head[0].weight)
    with pytest.raises(fastseg.ModelError, match="for unet takes 5 numbers, not 1"):
        load_model("unet", None, False, choices)


def test_a_folder_beats_a_name(tmp_path, monkeypatch):
    shutil.copytree(STREET / "pan", tmp_path / "pan")
    monkeypatch.chdir(tmp_path)
    assert load_model("pan")[1].classes[3] == "road"


@pytest.mark.exhaustive
def test_bench_keeps_a_pretrained_encoder():
    choices = Choices(encoder="tu-resnet18.a1_in1k", encoder_weights="imagenet")
    model, card = load_model("pan", None, False, choices)
    before = {key: value.clone() for key, value in model.encoder.state_dict().items() if value.ndim}
    untrained.centre(untrained.enliven(model), normalised(picture(128, 128)))
    assert all(torch.equal(value, model.encoder.state_dict()[key]) for key, value in before.items())
    assert card.preprocess == Preprocess() and before["model.bn1.running_mean"].any()


@pytest.mark.filterwarnings("ignore::fastseg.errors.FallbackWarning")
@pytest.mark.parametrize("name", [name if name == "street_labels" else exhaustive(name) for name in BUILT_IN])
def test_bench_and_explain_take_every_name(name, narrow, capsys):
    model = ["--model", name, "--device", "cpu", *["--size", "128x128"] * (name != "street_labels")]
    assert main(["explain", *model]) == 0
    assert "launches" in capsys.readouterr().out
    assert main(["bench", *model, "--peers", "none", "--seconds", "0.01", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["untrained"] and result["classes_in_mask"] > 1


def test_the_models_import_no_other_library():
    code = "import fastseg, sys; fastseg.models.FCN8s; assert not {'torchvision', 'timm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
