"""torchvision's segmentation models, and HRNetV2 on timm's backbone."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
lazy from torchvision import models

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.models import ModelDefinition, get_model
from jsnorm.models.options import ModelOptions
from jsnorm.models.third_party import build_timm_model, get_torchvision_weights

_HRNET_STRIDE = 32
_HRNET_CLASSIFICATION_HEAD = "incre_modules", "downsamp_modules", "final_layer", "classifier"


def build_torchvision_model(options: ModelOptions, definition: ModelDefinition) -> nn.Module:
    """Build it without the auxiliary head. `pretrained` loads the COCO weights."""
    _reject_stochastic_depth(options, definition)
    name = definition.architecture
    model: nn.Module = models.get_model(
        name, weights_backbone=None, num_classes=options.class_count
    )
    if options.pretrained:
        pretrained_state = get_torchvision_weights(name, options.offline).get_state_dict(
            progress=False, check_hash=True
        )
        # The head's shape depends on class_count; if it differs, the head keeps its own values.
        model.load_state_dict(
            {
                key: pretrained_state[key] if pretrained_state[key].shape == value.shape else value
                for key, value in model.state_dict().items()
            }
        )
    layers = [module for module in model.modules() if isinstance(module, nn.Dropout)]
    if options.dropout and not layers:
        raise InvalidInputError(f"{definition.name} has no dropout layer; omit train.dropout")
    for layer in layers:
        layer.p = options.dropout
    return model


class HRNetV2(nn.Module):
    """Wang et al. (2020): a 1x1 head on the concatenated branches of all four resolutions."""

    def __init__(self, options: ModelOptions, definition: ModelDefinition) -> None:
        super().__init__()
        _reject_stochastic_depth(options, definition)
        (width,) = definition.arguments
        self.backbone: Any = build_timm_model(
            replace(options, dropout=0), get_model(f"timm/hrnet_w{width}")
        )
        # Without these, `forward_features` returns the branches.
        for name in _HRNET_CLASSIFICATION_HEAD:
            setattr(self.backbone, name, None)
        channel_count = width * (1 + 2 + 4 + 8)
        self.head = nn.Sequential(
            nn.Conv2d(channel_count, channel_count, 1),
            nn.BatchNorm2d(channel_count),
            nn.ReLU(),
            nn.Dropout(options.dropout),
            nn.Conv2d(channel_count, options.class_count, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2], x.shape[3]
        # timm fuses the branches by fixed scale factors, so each size must halve exactly.
        padding = 0, -width % _HRNET_STRIDE, 0, -height % _HRNET_STRIDE
        x = functional.pad(x, padding, "replicate")
        first, *others = self.backbone.forward_features(x)
        others = [functional.interpolate(y, first.shape[2:], mode="bilinear") for y in others]
        logits = self.head(torch.cat([first, *others], 1))
        return functional.interpolate(logits, x.shape[2:], mode="bilinear")[:, :, :height, :width]


def _reject_stochastic_depth(options: ModelOptions, definition: ModelDefinition) -> None:
    if options.stochastic_depth:
        raise InvalidInputError(f"{definition.name} has no stochastic depth")
