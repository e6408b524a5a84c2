"""A classifier that says which of 66 things a street scene holds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastseg.preprocess import Preprocess


class StreetLabels(nn.Module):
    """Two conv-ReLU-pool stages and two dense layers, from 576 x 768 to a probability for each label."""

    preprocess = Preprocess(size=(576, 768))

    def __init__(self, classes: int = 66, dense: int = 1024) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 16, 8, padding="same"), nn.Conv2d(16, 24, 4, padding="same")
        self.fc1, self.fc2 = nn.Linear(24 * 36 * 48, dense), nn.Linear(dense, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 4)
        x = F.max_pool2d(F.relu(self.conv2(x)), 4)
        return torch.sigmoid(self.fc2(F.relu(self.fc1(x.flatten(1)))))
