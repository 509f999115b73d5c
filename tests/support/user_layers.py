"""Norm layers as users write them, with no PyTorch norm among their base classes."""

import torch
from torch import nn


class MyBN(nn.Module):
    """BatchNorm, with nonstandard attribute names."""

    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels))
        self.beta = nn.Parameter(torch.zeros(channels))
        self.register_buffer("mu", torch.zeros(channels))
        self.register_buffer("sigma2", torch.ones(channels))

    def forward(self, x):
        return nn.functional.batch_norm(
            x, self.mu, self.sigma2, self.gamma, self.beta, self.training
        )


class MyNorm(MyBN):
    pass


class ChannelGain(nn.Module):
    """Not a norm layer."""

    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        return self.gamma * x


class GainNorm(ChannelGain):
    pass


class Standardize(ChannelGain):
    """LayerNorm over the channels."""

    def forward(self, x):
        variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
        return self.gamma * (x - mean) / (variance + 1e-5).sqrt()
