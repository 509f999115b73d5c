"""A U-Net (Ronneberger et al., 2015) that is small enough to train on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jsnorm.core.errors import InvalidInputError
from jsnorm.models.options import ModelOptions


class UNet(nn.Module):
    """Returns logits at half the input's resolution, which takes a quarter of the time."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        if options.stochastic_depth:
            raise InvalidInputError("unet has no residual blocks for stochastic depth to drop")
        self.stem = _create_block(3, 16, stride=2)
        self.encoder = nn.ModuleList(
            [_create_block(16, 32), _create_block(32, 64), _create_block(64, 64)]
        )
        self.decoder = nn.ModuleList(
            [_create_block(64 + 64, 32), _create_block(32 + 32, 16), _create_block(16 + 16, 16)]
        )
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.dropout = nn.Dropout(options.dropout)
        self.head = nn.Conv2d(16, options.class_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for block in self.encoder:
            skips.append(x)
            x = block(self.pool(x))
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            x = functional.interpolate(x, skip.shape[2:], mode="nearest-exact")
            x = block(torch.cat([x, skip], 1))
        logits: Tensor = self.head(self.dropout(x))
        return logits


def _create_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
        nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )
