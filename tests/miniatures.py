"""A PAN and an FCN that have every pattern of the real ones, small enough for Triton's interpreter."""

import torch.nn.functional as F
from segmentation_models_pytorch.decoders.pan.decoder import FPABlock, GAUBlock
from suite import enliven
from torch import nn
from torchvision.models.resnet import BasicBlock


class MiniPAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        )
        self.block = BasicBlock(8, 12, 2, nn.Sequential(nn.Conv2d(8, 12, 1, 2), nn.BatchNorm2d(12)))
        self.fpa, self.gau, self.head = FPABlock(12, 6), GAUBlock(8, 6), nn.Conv2d(6, 5, 3, padding=1)
        enliven(self)

    def forward(self, x):
        fine = self.stem(x)
        y = self.head(self.gau(fine, self.fpa(self.block(fine))))
        return F.interpolate(y, scale_factor=4, mode="bilinear", align_corners=True)


class MiniFCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=9), nn.ReLU(True), nn.MaxPool2d(4, ceil_mode=True)
        )
        self.two = nn.Sequential(
            nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2, ceil_mode=True)
        )
        self.dense = nn.Sequential(nn.Conv2d(12, 16, 3), nn.ReLU(True), nn.Dropout2d(), nn.Conv2d(16, 5, 1))
        self.score = nn.Conv2d(8, 5, 1)
        self.up2, self.up4 = nn.ConvTranspose2d(5, 5, 4, 2), nn.ConvTranspose2d(5, 5, 8, 4, bias=False)
        enliven(self)

    def forward(self, x):
        fine = self.one(x)
        y = self.up2(self.dense(self.two(fine)))
        y = y + 0.5 * self.score(fine)[:, :, 1 : 1 + y.shape[2], 1 : 1 + y.shape[3]]
        return self.up4(y)[:, :, 5 : 5 + x.shape[2], 5 : 5 + x.shape[3]].contiguous()


class WideTrunk(nn.Module):
    """Layers that get the largest tiles, and a mean on its own."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner = nn.Conv2d(3, 64, 3), nn.Conv2d(64, 128, 1)
        self.outer = nn.Conv2d(128, 128, 3, padding=1)

    def forward(self, x):
        y = self.inner(F.max_pool2d(self.stem(x).relu(), 2))
        return (self.outer(y) + y).relu().mean((2, 3))
