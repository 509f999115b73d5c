"""The building blocks of the residual networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class StochasticDepth(nn.Module):
    """In training, drops the residual branch of each sample with probability `rate`.

    torchvision's equivalent draws other masks for a seed, and its import takes over a second.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        keep_mask = torch.rand(x.shape[0], 1, 1, 1, device=x.device) >= self.rate
        return x * (keep_mask / (1 - self.rate)).to(x.dtype)


def compute_drop_rates(final_rate: float, block_count: int) -> list[float]:
    return [final_rate * (index + 1) / block_count for index in range(block_count)]


def create_conv3x3(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)


def initialize_weights(model: nn.Module, last_norms: Sequence[nn.BatchNorm2d]) -> None:
    """He initialization, with the branches scaled so that their sum does not grow with depth.

    With zero scales, the channels that a padded shortcut adds would get no gradient through ReLU.
    """
    for norm in last_norms:
        nn.init.constant_(norm.weight, len(last_norms) ** -0.5)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
