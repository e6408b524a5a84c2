"""The model in data/version-1.fastseg. That file, and its results beside it, are never written again."""

import torch
import torch.nn.functional as F
from torch import nn


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.grouped = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4)
        self.norm, self.up = nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 4, 2, 1)
        self.head, self.dense = nn.Conv2d(12, 5, 3), nn.Linear(32, 3)
        self.eval()

    def forward(self, x):
        fine = self.stem(x)
        pooled, winners = F.max_pool2d(fine, 2, return_indices=True)
        y = F.leaky_relu(self.norm(self.grouped(pooled)), 0.1)
        y = y * y.mean((2, 3), keepdim=True).sigmoid() + F.avg_pool2d(y, 3, 1, 1).clamp(max=0.5)
        parts = [
            self.up(y),
            F.max_unpool2d(y, winners, 2)[:, 2:6],
            F.interpolate(y[:, :4], scale_factor=2.0, mode="bilinear"),
        ]
        scores = self.head(F.pad(torch.cat(parts, 1), (1, 1, 1, 1), "reflect"))
        foreign = scores[:, :, 1:].softmax(1).cumsum(3).max(2).values * (scores[:, :, 0] > 0).float()
        labels = self.dense(F.adaptive_avg_pool2d(y, 2).flatten(1))
        return {"out": scores, "more": (labels, [foreign, None]), "mask": scores.argmax(1)}
