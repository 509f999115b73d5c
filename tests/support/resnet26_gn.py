"""A user-defined architecture: the pre-activation ResNet-26 with GroupNorm of `resnet26_gn.pt`."""

import torch
from torch import nn
from torch.nn import functional as F


class PreActivationBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.is_downsampling = out_channels != in_channels
        self.bn1 = nn.GroupNorm(8, in_channels)
        self.conv1 = nn.Conv2d(
            in_channels, out_channels, 3, 2 if self.is_downsampling else 1, 1, bias=False
        )
        self.bn2 = nn.GroupNorm(8, out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)

    def forward(self, x):
        residual = self.conv2(F.relu(self.bn2(self.conv1(F.relu(self.bn1(x))))))
        if self.is_downsampling:
            x = F.avg_pool2d(x, 2)
            x = torch.cat([x, torch.zeros_like(x)], 1)
        return x + residual


def create_stage(in_channels, out_channels):
    return nn.Sequential(
        PreActivationBlock(in_channels, out_channels),
        *(PreActivationBlock(out_channels, out_channels) for _ in range(3)),
    )


class ResNet26GN(nn.Module):
    """Takes images in [0, 1]."""

    def __init__(self, classes=10):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.layer1, self.layer2, self.layer3 = (
            create_stage(16, 16),
            create_stage(16, 32),
            create_stage(32, 64),
        )
        self.bn = nn.GroupNorm(8, 64)
        self.fc = nn.Linear(64, classes)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(self.conv1((x - 0.5) / 0.5))))
        return self.fc(F.relu(self.bn(x)).mean((2, 3)))


def load_resnet26_gn(path):
    """Return the trained model, in evaluation mode."""
    saved = torch.load(path, map_location="cpu", weights_only=True)
    model = ResNet26GN()
    model.load_state_dict(saved.get("net", saved))
    return model.eval()
