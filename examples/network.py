"""A network for `module=` in `costmodel collect`, `tune`, `latency` and `passes`."""

import torch
from torch import nn

MODULE = nn.Sequential(
    nn.Conv2d(3, 16, 3, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 16, 3, padding=1),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(16, 10),
)
INPUTS = (torch.randn(2, 3, 32, 32),)
