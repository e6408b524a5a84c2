"""Classifiers as models that give class maps."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from support import CPU, ROOT, Net, compiled, eager, error, normalised
from torch import nn

from fastseg import ModelError
from fastseg.bench.untrained import enliven
from fastseg.models import convolutionalize

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def norm(channels):
    layer = nn.BatchNorm1d(channels)
    for values in (layer.weight.data, layer.bias.data, layer.running_mean):
        values.normal_()
    return layer


def classifier(head, *dense):
    """Six channels at a stride of 2, with no padding, so that a crop of the image is a crop of them."""
    return Net(
        lambda self, x: self.dense(head(self.conv(x))),
        conv=nn.Conv2d(3, 6, 2, 2),
        dense=nn.Sequential(*dense),
    )


def counted(x):
    features = 1
    for side in x.size()[1:]:
        features *= side
    return x.view(-1, features)


def gated():
    def forward(self, x):
        y = self.conv(x)
        batch, channels, _, _ = y.size()
        gate = self.gate(F.adaptive_avg_pool2d(y, 1).view(batch, channels)).sigmoid()
        return self.dense((y * gate.view(batch, channels, 1, 1)).mean((2, 3)))

    return Net(forward, conv=nn.Conv2d(3, 6, 2, 2), gate=nn.Linear(6, 6), dense=nn.Linear(6, 5))


# For 8 x 12 images, which give 6 x 4 x 6 features.
HEADS = {
    "flatten": (lambda x: torch.flatten(x, 1), lambda: [nn.Linear(144, 7), nn.ReLU(True), nn.Linear(7, 5)]),
    "view": (lambda x: x.view(x.size(0), -1), lambda: [nn.Dropout(), nn.Linear(144, 5, bias=False)]),
    "len": (lambda x: x.reshape(len(x), -1).relu(), lambda: [nn.Linear(144, 5), nn.Softmax(-1)]),
    "counted": (counted, lambda: [nn.Linear(144, 7), norm(7), nn.PReLU(7), nn.Linear(7, 5)]),
    "norm first": (torch.clone, lambda: [nn.Flatten(), norm(144), nn.Dropout(), nn.Linear(144, 5)]),
    "mean": (lambda x: x.mean([-2, -1]), lambda: [nn.Linear(6, 5), nn.LogSoftmax(1)]),
    "two means": (lambda x: x.mean(3).mean(2), lambda: [nn.Linear(6, 5)]),
    "flat mean": (lambda x: x.flatten(2).mean(-1), lambda: [norm(6), nn.Linear(6, 5)]),
    "whole pool": (lambda x: F.avg_pool2d(x, x.shape[2:]).squeeze(-1).squeeze(-1), lambda: [nn.Linear(6, 5)]),
    "two pools": (
        lambda x: torch.cat([F.adaptive_max_pool2d(x, 1).flatten(1), x.mean((2, 3))], dim=-1),
        lambda: [nn.Linear(12, 5)],
    ),
    "no dense layer": (torch.clone, lambda: [nn.Conv2d(6, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)).flatten(1), lambda: [nn.Linear(36, 5)]),
}


@pytest.mark.parametrize("name", HEADS)
def test_each_cell_is_the_classifier_on_its_window(name):
    head, dense = HEADS[name]
    model, x = classifier(head, *dense()), torch.randn(2, 3, 16, 24)
    maps, stride = convolutionalize(model, (8, 12)), 4 if name == "adaptive" else 2
    windows = x.unfold(2, 8, stride).unfold(3, 12, stride).permute(0, 2, 3, 1, 4, 5)
    expected = eager(model, windows.flatten(0, 2)).unflatten(0, windows.shape[:3]).permute(0, 3, 1, 2)
    assert error(eager(maps, x), expected) < 1e-5
    assert maps(torch.randn(1, 3, 3, 4)).shape == (1, 5, 1, 1)
    assert not any(isinstance(layer, nn.Linear) for layer in maps.modules())


def test_the_classifier_is_left_alone_and_the_copy_can_be_trained_and_pickled():
    model = classifier(counted, nn.Linear(144, 7), norm(7), nn.Linear(7, 5)).double().train()
    before, x = copy.deepcopy(model), torch.randn(2, 3, 12, 12).double()
    maps = pickle.loads(pickle.dumps(convolutionalize(model, (8, 12))))
    maps.train()(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in maps.parameters())
    torch.optim.SGD(maps.parameters(), 1.0).step()
    assert model.training and str(model) == str(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_gate_inside_the_trunk_stays_global():
    model, x = gated(), torch.randn(2, 3, 16, 24)
    assert error(eager(convolutionalize(model, pool=False), x).mean((2, 3)), eager(model, x)) < 1e-5
    assert error(eager(convolutionalize(model), x).flatten(1), eager(model, x)) < 1e-5


def test_the_size_is_found():
    model, x = classifier(lambda x: x.view(-1, 96), nn.Linear(96, 5)), torch.randn(1, 3, 8, 8)
    assert error(eager(convolutionalize(model), x).flatten(1), eager(model, x)) < 1e-5


@pytest.mark.parametrize(
    ("head", "dense", "message"),
    [
        (counted, [nn.Linear(100, 5)], "size= that it was trained on; at 8 x 12 it fails"),
        (torch.clone, [], r"give \(2, 6, 4, 6\), not 2 x classes"),
        (counted, [nn.Linear(144, 7), nn.LayerNorm(7)], "the layer classifier.dense.1 fails"),
        (lambda x: x.permute(0, 2, 3, 1).flatten(1), [nn.Linear(144, 5)], "dense_0.* fails"),
        (lambda x: F.normalize(x.mean((2, 3)), dim=-1), [nn.Linear(6, 5)], "other scores"),
        (lambda x: x.sum((2, 3)), [], "no pool or flattening that can slide"),
        (lambda x: F.adaptive_avg_pool2d(x, 3).flatten(1), [nn.Linear(54, 5)], "no one window"),
        (lambda x: x.flatten(1) if x.sum() > 0 else None, [nn.Linear(144, 5)], "values of a tensor"),
    ],
)
def test_what_cannot_be_converted(head, dense, message):
    with pytest.raises(ModelError, match=f"cannot convolutionalize Net: .*{message}"):
        convolutionalize(classifier(head, *dense), (8, 12))


def test_own_kernels_and_one_trace():
    maps = convolutionalize(
        classifier(counted, nn.Linear(144, 7), norm(7), nn.ReLU(), nn.Linear(7, 5)), (8, 12)
    )
    fast = compiled(maps, CPU)
    for x in (torch.randn(1, 3, 21, 30), torch.randn(2, 3, 8, 12), torch.randn(1, 3, 3, 40)):
        assert error(fast(x), eager(maps, x)) < 1e-5
    assert len(fast._network.traces) == 1


LIBRARY_MODELS = {
    **{
        name: partial(torchvision.models.get_model, name)
        for name in ["alexnet", "vgg11_bn", "resnet18", "mobilenet_v2", "mobilenet_v3_small",
                     "efficientnet_b0", "densenet121", "squeezenet1_1", "convnext_tiny"]
    },
    "googlenet": partial(torchvision.models.googlenet, transform_input=True, init_weights=False),
    **{
        f"timm {name}": partial(timm.create_model, name)
        for name in ["mobilenetv2_050", "tf_mobilenetv3_small_075", "seresnet18", "efficientnet_b0"]
    },
}  # fmt: skip


@pytest.mark.parametrize("name", [n if n == "mobilenet_v3_small" else exhaustive(n) for n in LIBRARY_MODELS])
def test_library_models(name):
    model, x = enliven(LIBRARY_MODELS[name](), 64), torch.randn(1, 3, 224, 224)
    maps = convolutionalize(model)
    assert error(eager(maps, x).flatten(1), eager(model, x)) < 1e-4
    rows, columns = maps.to("meta")(torch.empty(1, 3, 288, 352, device="meta")).shape[2:]
    assert (rows, columns) == ((5, 9) if "squeezenet" in name else (3, 5))


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", exhaustive("vgg16.tv_in1k")])
def test_real_weights(name):
    try:
        model = timm.create_model(name, pretrained=True)
    except OSError as cause:
        pytest.skip(f"needs timm/{name} from Hugging Face: {cause}")
    image = np.array(Image.open(ROOT / "docs" / "street.jpg"))
    maps, x, wide = convolutionalize(model), normalised(image, (224, 224)), normalised(image, (224, 290))
    assert error(eager(maps, x), eager(model, x)[..., None, None]) < 1e-5
    assert error(compiled(maps, CPU)(wide), eager(maps, wide)) < 1e-4


@pytest.mark.exhaustive
def test_the_example(tmp_path):
    command = [sys.executable, ROOT / "examples" / "class_maps.py", ROOT / "docs" / "street.jpg", "out.png"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    before, after = (np.array(Image.open(path)) for path in (command[2], tmp_path / "out.png"))
    assert 0.01 < (before != after).any(2).mean() < 0.99
    assert len(done.stdout.splitlines()) == 3
