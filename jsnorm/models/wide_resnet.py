"""Zagoruyko and Komodakis's Wide ResNets, with the layer names of RobustBench's checkpoints."""

from collections import OrderedDict

from torch import Tensor, nn

from jsnorm.models.options import ModelOptions
from jsnorm.models.residual import (
    StochasticDepth,
    compute_drop_rates,
    create_conv3x3,
    initialize_weights,
)


class WideBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, stride: int, dropout: float, drop_rate: float
    ) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = create_conv3x3(in_channels, out_channels, stride)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = create_conv3x3(out_channels, out_channels)
        self.drop = StochasticDepth(drop_rate)
        self.convShortcut = (
            None
            if in_channels == out_channels
            else nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu()
        branch = self.conv2(self.dropout(self.bn2(self.conv1(activated)).relu()))
        shortcut = x if self.convShortcut is None else self.convShortcut(activated)
        output: Tensor = self.drop(branch) + shortcut
        return output


class WideResNet(nn.Module):
    def __init__(self, options: ModelOptions, depth: int, width_factor: int) -> None:
        super().__init__()
        block_count = (depth - 4) // 6
        rates = iter(compute_drop_rates(options.stochastic_depth, 3 * block_count))

        def build_stage(in_channels: int, width: int, stride: int) -> nn.Module:
            shapes = [(in_channels, width, stride), *[(width, width, 1)] * (block_count - 1)]
            layer = nn.Sequential(*(WideBlock(*s, options.dropout, next(rates)) for s in shapes))
            return nn.Sequential(OrderedDict(layer=layer))

        self.conv1 = create_conv3x3(3, 16)
        self.block1 = build_stage(16, 16 * width_factor, 1)
        self.block2 = build_stage(16 * width_factor, 32 * width_factor, 2)
        self.block3 = build_stage(32 * width_factor, 64 * width_factor, 2)
        self.bn1 = nn.BatchNorm2d(64 * width_factor)
        self.fc = nn.Linear(64 * width_factor, options.class_count)
        initialize_weights(
            self, [block.bn2 for block in self.modules() if isinstance(block, WideBlock)]
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        logits: Tensor = self.fc(self.bn1(x).relu().mean((2, 3)))
        return logits
