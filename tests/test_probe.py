"""What fastseg finds out about a model by itself, however the model is written or saved."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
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
from fastseg import InputError, ModelError, Preprocess

pytestmark = pytest.mark.filterwarnings("ignore::fastseg.FallbackWarning", "ignore:.*torch.jit")
EXAMPLE = torch.zeros(1, 3, 12, 14)
FORMS = {
    "module": lambda model: model,
    "exported": lambda model: torch.export.export(model, (EXAMPLE,)).module(),
    "torchscript": lambda model: torch.jit.trace(model, EXAMPLE),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("full_scale", [1, 255])
def test_a_model_that_normalises_is_not_normalised_twice(full_scale, form):
    mean, std = (full_scale * torch.tensor(v).view(3, 1, 1) for v in (Preprocess.mean, Preprocess.std))
    inner, image = tiny_fcn(), picture(12, 14)
    model = FORMS[form](
        Net(lambda net, x: net.inner((x - net.mean) / net.std), inner=inner, mean=mean, std=std)
    )
    fast = compiled(model, CPU, strict=False)
    for pixels in (image, image.astype("uint16") * 257):
        assert_best_class(fast.segment(pixels), expected_scores(inner, image))
    assert compiled(model, CPU, preprocess=Preprocess(mean=0.5, std=0.5)).preprocess.mean == (0.5,)


def test_a_batch_norm_on_the_input_is_no_preprocessing():
    model = nn.Sequential(nn.BatchNorm2d(3), tiny_fcn())
    model[0].running_mean += 0.2
    assert fastseg.compile(model).preprocess == Preprocess()


def test_a_model_exported_for_one_size_gets_a_resized_image():
    model, image = tiny_fcn(), picture(37, 45)
    assert_best_class(
        compiled(FORMS["exported"](model), CPU).segment(image), expected_scores(model, image, (12, 14))
    )


def test_pictures_turn_grey_for_grey_models_only():
    photo, preprocess = Image.fromarray(picture(6, 8)), Preprocess(mean=0, std=1)
    grey = nn.Conv2d(1, 2, 1)
    expected = eager(grey, torch.tensor(np.array(photo.convert("L")))[None] / 255)
    assert (
        error(
            torch.from_numpy(compiled(grey, CPU, preprocess=preprocess).segment(photo, output="scores")),
            expected,
        )
        < 1e-5
    )
    colour = Net(lambda net, x: net.last(net.first(x)), last=grey, first=nn.Conv2d(3, 1, 1))
    assert compiled(colour, CPU).segment(photo).shape == (6, 8)


@pytest.mark.parametrize(
    ("ending", "probability"),
    [
        (lambda y: y.sigmoid().clamp(1e-4, 1 - 1e-4), lambda y: y),
        (lambda y: (y.sigmoid() + y.flip(3).sigmoid()) / 2, lambda y: y),
        (lambda y: torch.stack([y.sigmoid(), (2 * y).sigmoid()]).mean(0), lambda y: y),
        (lambda y: F.softmax(y, 1), lambda y: y),
        (lambda y: F.log_softmax(y, 1), torch.exp),
        (lambda y: y * y.sigmoid(), torch.sigmoid),
        (lambda y: 8 * y.sigmoid() - 4, torch.sigmoid),
    ],
)
@pytest.mark.parametrize("form", ["module", "torchscript"])
def test_a_threshold_is_a_probability(ending, probability, form):
    model, image = (
        Net(lambda net, x: ending(net.conv(x)), conv=nn.Conv2d(3, 2, 1, bias=False)),
        picture(12, 14),
    )
    expected = probability(eager(model, normalised(image)))[0] > 0.52
    assert 0 < expected.float().mean() < 1
    np.testing.assert_array_equal(
        compiled(FORMS[form](model), CPU, strict=False).segment(image, threshold=0.52), expected
    )


def test_class_ids_are_not_taken_for_scores():
    model, x = Net(lambda _, x: x.argmax(1)), torch.randn(1, 3, 4, 4)
    assert torch.equal(fastseg.compile(model)(x), x.argmax(1))
    with pytest.raises(InputError, match="argmax"):
        fastseg.compile(model).segment(picture(4, 4))


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.features = tiny_fcn(), nn.Conv2d(8, 2, 1), {}
        self.body[1].register_forward_hook(lambda module, inputs, output: self.features.update(kept=output))

    def forward(self, x):
        self.body(x)
        return self.head(self.features["kept"])


def test_hooks_follow_the_copy():
    model, x = Hooked(), torch.randn(1, 3, 6, 6)
    expected = model(x).detach()
    model(-x)
    kept = model.features["kept"]
    assert error(compiled(model, CPU, strict=False)(x), expected) < 1e-5
    assert model.features["kept"] is kept


def test_a_model_that_cannot_be_copied():
    with pytest.raises(ModelError, match="cannot be copied"):
        fastseg.compile(Net(lambda _, x: x, lock=threading.Lock()))
