"""Small networks that give every pass something to do."""

import torch
from torch import nn
from torch.nn import functional


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16))
        self.depthwise, self.grouped = nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.Conv2d(16, 8, 1, groups=2)
        self.head = nn.Linear(24 * 5 * 4, 7)
        for norm in (self.stem[1], self.block[1]):
            for values in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
                nn.init.uniform_(values, 0.5, 1.5)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        y = torch.cat([functional.relu6(self.depthwise(y)), self.grouped(y)], 1)
        return self.head(y.flatten(1)), y.mean((2, 3))

    def example(self, batch=2):
        return torch.randn(batch, 3, 19, 15)


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(24, 24) for _ in range(4))
        self.scale, self.norm = nn.Parameter(torch.rand(24)), nn.LayerNorm(24)
        self.register_buffer("mask", torch.ones(9, 9).triu(1))

    def forward(self, x):
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale.exp()
        q, k, v = (layer(h).view(len(x), 9, 3, 8).transpose(1, 2) for layer in (self.q, self.k, self.v))
        shares = (q @ k.mT / 8**0.5 + self.mask * -1e9).softmax(-1)
        mixed = (shares @ v).transpose(1, 2).reshape(x.shape)
        return self.norm(functional.gelu(self.out(mixed)) + x.tanh()) - x.tanh()

    def example(self, batch=2):
        return torch.randn(batch, 9, 24)
