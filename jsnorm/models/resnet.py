"""ResNets for 32-pixel images, with the layer names that public checkpoints use."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional

from jsnorm.models.options import ModelOptions
from jsnorm.models.residual import (
    StochasticDepth,
    compute_drop_rates,
    create_conv3x3,
    initialize_weights,
)

type ShortcutFactory = Callable[[int, int], nn.Module]


class PaddedShortcut(nn.Module):
    """Subsamples by 2, and pads the channel axis with zeros on both sides."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.padding = (out_channels - in_channels) // 2

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))


def create_projection_shortcut(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, 2, bias=False), nn.BatchNorm2d(out_channels)
    )


class BasicBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, shortcut: ShortcutFactory, drop_rate: float
    ) -> None:
        super().__init__()
        is_downsampling = out_channels != in_channels
        self.conv1 = create_conv3x3(in_channels, out_channels, 2 if is_downsampling else 1)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = create_conv3x3(out_channels, out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.drop = StochasticDepth(drop_rate)
        self.shortcut = shortcut(in_channels, out_channels) if is_downsampling else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        output: Tensor = self.drop(branch) + self.shortcut(x)
        return output.relu_()


class ResNet(nn.Module):
    def __init__(
        self,
        options: ModelOptions,
        widths: Sequence[int],
        block_count: int,
        shortcut: ShortcutFactory,
    ) -> None:
        super().__init__()
        self.conv1 = create_conv3x3(3, widths[0])
        self.bn1 = nn.BatchNorm2d(widths[0])
        rates = iter(compute_drop_rates(options.stochastic_depth, len(widths) * block_count))
        self.stage_names = [f"layer{index + 1}" for index in range(len(widths))]
        for name, previous_width, width in zip(
            self.stage_names, [widths[0], *widths], widths, strict=False
        ):
            block_widths = [previous_width, *[width] * (block_count - 1)]
            stage = nn.Sequential(
                *(BasicBlock(n, width, shortcut, next(rates)) for n in block_widths)
            )
            self.add_module(name, stage)
        self.dropout = nn.Dropout(options.dropout)
        self.linear = nn.Linear(widths[-1], options.class_count)
        initialize_weights(
            self, [block.bn2 for block in self.modules() if isinstance(block, BasicBlock)]
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu()
        for name in self.stage_names:
            x = getattr(self, name)(x)
        logits: Tensor = self.linear(self.dropout(x.mean((2, 3))))
        return logits


def build_cifar_resnet(options: ModelOptions, depth: int) -> ResNet:
    return ResNet(options, (16, 32, 64), (depth - 2) // 6, PaddedShortcut)


def build_resnet18(options: ModelOptions) -> ResNet:
    return ResNet(options, (64, 128, 256, 512), 2, create_projection_shortcut)
