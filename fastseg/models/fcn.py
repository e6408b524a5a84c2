"""FCN-32s, 16s and 8s on VGG-16 (Long, Shelhamer and Darrell, 2015).

The layers have the names of the published Caffe models, which wkentaro/pytorch-fcn's checkpoints keep.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from fastseg.models.layers import bilinear_deconv, crop, vgg16_stages
from fastseg.preprocess import Preprocess

VOC_CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip


class VGGFCN(nn.Module):
    """100 pixels of padding leave room for `fc6` at any size, and each crop takes their shift out again."""

    preprocess = Preprocess(mean=(104.00698793, 116.66876762, 122.67891434), std=1.0, scale=1.0, order="bgr")

    def __init__(self, classes: int, width: int, dense: int) -> None:
        super().__init__()
        self._stages: list[list[str]] = []
        for number, stage in enumerate(vgg16_stages(width), 1):
            self._stages.append([f"conv{number}_{i + 1}" for i in range(len(stage))])
            for name, (inputs, outputs) in zip(self._stages[-1], stage, strict=True):
                self.add_module(name, nn.Conv2d(inputs, outputs, 3, padding=100 if name == "conv1_1" else 1))
        self.fc6, self.fc7 = nn.Conv2d(8 * width, dense, 7), nn.Conv2d(dense, dense, 1)
        self.dropout = nn.Dropout2d()
        self.score_fr = nn.Conv2d(dense, classes, 1)

    def trunk(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features at strides 8 and 16, and the class scores at stride 32."""
        pools = []
        for stage in self._stages:
            for name in stage:
                x = F.relu(getattr(self, name)(x), inplace=True)
            x = F.max_pool2d(x, 2, ceil_mode=True)
            pools.append(x)
        for layer in (self.fc6, self.fc7):
            x = self.dropout(F.relu(layer(x), inplace=True))
        return pools[2], pools[3], self.score_fr(x)


class FCN32s(VGGFCN):
    def __init__(self, classes: int = 21, width: int = 64, dense: int = 4096) -> None:
        super().__init__(classes, width, dense)
        self.upscore = bilinear_deconv(classes, 64, 32)

    def forward(self, x: Tensor) -> Tensor:
        return crop(self.upscore(self.trunk(x)[2]), 19, x)


class FCN16s(VGGFCN):
    def __init__(self, classes: int = 21, width: int = 64, dense: int = 4096) -> None:
        super().__init__(classes, width, dense)
        self.score_pool4 = nn.Conv2d(8 * width, classes, 1)
        self.upscore2, self.upscore16 = bilinear_deconv(classes, 4, 2), bilinear_deconv(classes, 32, 16)

    def forward(self, x: Tensor) -> Tensor:
        _, pool4, y = self.trunk(x)
        y = self.upscore2(y)
        return crop(self.upscore16(y + crop(self.score_pool4(pool4), 5, y)), 27, x)


class FCN8s(VGGFCN):
    def __init__(self, classes: int = 21, width: int = 64, dense: int = 4096) -> None:
        super().__init__(classes, width, dense)
        self.score_pool3 = nn.Conv2d(4 * width, classes, 1)
        self.score_pool4 = nn.Conv2d(8 * width, classes, 1)
        self.upscore2, self.upscore_pool4 = bilinear_deconv(classes, 4, 2), bilinear_deconv(classes, 4, 2)
        self.upscore8 = bilinear_deconv(classes, 16, 8)

    def forward(self, x: Tensor) -> Tensor:
        pool3, pool4, y = self.trunk(x)
        y = self.upscore2(y)
        y = self.upscore_pool4(y + crop(self.score_pool4(pool4), 5, y))
        return crop(self.upscore8(y + crop(self.score_pool3(pool3), 9, y)), 31, x)


class FCN8sAtOnce(FCN8s):
    """FCN-8s with its skips scaled down, so that it trains in one stage. Its weights have the same names."""

    def trunk(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pool3, pool4, scores = super().trunk(x)
        return pool3 * 0.0001, pool4 * 0.01, scores
