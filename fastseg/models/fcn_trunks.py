"""FCN-32s on torchvision's AlexNet and GoogLeNet."""

import copy
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from fastseg.errors import InputError
from fastseg.models.layers import bilinear_deconv, crop, dense_as_conv
from fastseg.preprocess import Preprocess

IMAGENET = Preprocess()
# What GoogLeNet's layers see after `transform_input`, which torchvision's weights need.
TRANSFORMED = Preprocess(mean=0.5, std=0.5)


class _FCN32s(nn.Module):
    def __init__(self, features: nn.Module, channels: int, classes: int, first_centre: int) -> None:
        """`first_centre` is the input pixel that the first cell of `features` is centred on."""
        super().__init__()
        self.features, self.score_fr = features, nn.Conv2d(channels, classes, 1)
        self.upscore, self._offset = bilinear_deconv(classes, 63, 32), 31 - first_centre

    def forward(self, x: Tensor) -> Tensor:
        return crop(self.upscore(self.score_fr(self.features(x))), self._offset, x)


class FCN32sAlexNet(_FCN32s):
    """`classifier` is a torchvision AlexNet to start from. All its layers but the last are copied."""

    def __init__(self, classes: int = 21, classifier: nn.Module | None = None) -> None:
        from torchvision.models import AlexNet

        source = _copy_of(classifier, AlexNet)
        features = source.features
        features[0].padding = (100, 100)  # leaves room for the 6 x 6 layer at any size
        for pool in (features[2], features[5], features[12]):
            pool.ceil_mode = True
        for dense, window in [(source.classifier[1], (6, 6)), (source.classifier[4], (1, 1))]:
            features.extend([dense_as_conv(dense.weight, dense.bias, window), nn.ReLU(True), nn.Dropout2d()])
        super().__init__(features.train(), 4096, classes, first_centre=13)


class FCN32sGoogLeNet(_FCN32s):
    """`classifier` is a torchvision GoogLeNet to start from. Its layers up to the average pool are copied."""

    def __init__(self, classes: int = 21, classifier: nn.Module | None = None) -> None:
        from torchvision.models import GoogLeNet

        source = _copy_of(classifier, GoogLeNet, aux_logits=False, transform_input=True, init_weights=False)
        trunk = ("conv", "maxpool", "inception")
        layers = OrderedDict(child for child in source.named_children() if child[0].startswith(trunk))
        layers["conv1"].conv.padding = (19, 19)  # 16 more than its own, for the pools at any size
        features = nn.Sequential(layers | {"dropout": source.dropout})
        super().__init__(features.train(), 1024, classes, first_centre=6)
        self.preprocess = TRANSFORMED if source.transform_input else IMAGENET


def _copy_of(classifier: nn.Module | None, kind: type, **options: bool) -> Any:
    if classifier is None:
        return kind(**options)
    if not isinstance(classifier, kind):
        raise InputError(f"classifier must be torchvision's {kind.__name__}, not {type(classifier).__name__}")
    return copy.deepcopy(classifier).to("cpu").float()
