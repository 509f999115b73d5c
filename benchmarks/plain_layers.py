"""The papers' layers as anyone would first write them: the formulas, left to autograd.

They share no code with the library, so they serve as its oracle and as the benchmarks' baseline.
They take (N, C, H, W) unless stated.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def shrink(t: Tensor, dim: int) -> Tensor:
    channels = t.shape[dim]
    if channels < 3:
        return t
    spread = t.var(dim, correction=0, keepdim=True)
    return (1 - (channels - 2) * spread / t.square().sum(dim, keepdim=True)) * t


class Affine(nn.Module):
    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def affine(self, y: Tensor) -> Tensor:
        return self.weight[:, None, None] * y + self.bias[:, None, None]


class PlainJSBatchNorm2d(Affine):
    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(channels, eps)
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            statistics = self.running_mean, self.running_var
            return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)
        mean = shrink(x.mean((0, 2, 3)), 0)
        var = shrink(x.var((0, 2, 3), correction=0), 0)
        with torch.no_grad():
            count = x.numel() / x.shape[1]
            self.running_mean += self.momentum * (mean - self.running_mean)
            self.running_var += self.momentum * (var * count / (count - 1) - self.running_var)
        return self.affine((x - mean[:, None, None]) / torch.sqrt(var[:, None, None] + self.eps))


class PlainJSLayerNorm(Affine):
    def forward(self, x: Tensor) -> Tensor:
        mean = shrink(x.mean((2, 3), keepdim=True), 1)
        var = shrink(x.var((2, 3), correction=0, keepdim=True), 1)
        return self.affine((x - mean) / torch.sqrt(var + self.eps))


class PlainRLayerNorm(Affine):
    def __init__(self, channels: int, eps: float = 1e-5, lambda_init: float = 0.01) -> None:
        super().__init__(channels, eps)
        self.noise_lambda = nn.Parameter(torch.tensor(lambda_init))

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((2, 3), keepdim=True)
        var = x.var((2, 3), correction=0, keepdim=True)
        residual = x - F.avg_pool2d(x, 3, stride=1, padding=1)
        noise = torch.log(1 + F.avg_pool2d(residual**2, 3, stride=1, padding=1))
        damping = (1 + self.noise_lambda * noise).clamp(min=0.01)
        return self.affine((x - mean) / (torch.sqrt(var + self.eps) * damping))


class PlainRLayerNormTokens(PlainRLayerNorm):
    """The form for (N, C) and (N, L, C)."""

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        var = x.var(-1, correction=0, keepdim=True)
        damping = (1 + self.noise_lambda * torch.log(1 + var)).clamp(min=0.01)
        return self.weight * (x - mean) / (torch.sqrt(var + self.eps) * damping) + self.bias


class PlainRLayerNormSets(PlainRLayerNorm):
    """The form for unordered positions."""

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((2, 3), keepdim=True)
        var = x.var((2, 3), correction=0, keepdim=True)
        damping = (1 + self.noise_lambda * torch.log(1 + var)).clamp(min=0.01)
        return self.affine((x - mean) / (torch.sqrt(var + self.eps) * damping))


class PlainDynamicTanh(Affine):
    def __init__(self, channels: int, alpha_init: float = 0.5) -> None:
        super().__init__(channels)
        self.alpha = nn.Parameter(torch.tensor(alpha_init))

    def forward(self, x: Tensor) -> Tensor:
        return self.affine(torch.tanh(self.alpha * x))


PLAIN_NORMS = {
    "batch": nn.BatchNorm2d,
    "js_batch": PlainJSBatchNorm2d,
    "js_layer": PlainJSLayerNorm,
    "r_layer": PlainRLayerNorm,
    "dyt": PlainDynamicTanh,
    "instance": partial(nn.InstanceNorm2d, affine=True),
    "group": partial(nn.GroupNorm, 8),
    "layer": partial(nn.GroupNorm, 1),
}
"""Each takes the channel count."""
