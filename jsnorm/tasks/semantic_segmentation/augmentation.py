"""Batched crops, flips and rescaling, which move each mask with its image."""

import torch
from torch import Tensor
from torch.nn import functional

from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.semantic_segmentation import IGNORE_LABEL

RANDOM_VALUE_COUNT = 4
"""Two for the offset, one for the flip and one for the scale."""
MAX_SCALE = 2.0
"""`scale` is log-uniform between the reciprocal of this and this."""


def augment_pairs(
    images: Tensor, masks: Tensor, random_values: Tensor, spec: TrainSpec
) -> tuple[Tensor, Tensor]:
    """Augment uint8 (N, H, W, 3) and (N, H, W), and crop them to at most `spec.crop_size`.

    Padding is black, and ignored in the mask.
    """
    if "flip" in spec.augment:
        is_flipped = (random_values[:, 2] < 0.5).view(-1, 1, 1)
        images = torch.where(is_flipped[..., None], images.flip(2), images)
        masks = torch.where(is_flipped, masks.flip(2), masks)
    if not (spec.crop_size or "crop" in spec.augment or "scale" in spec.augment):
        return images, masks
    height, width = masks.shape[1:]
    crop_size = spec.crop_size or (height, width)
    crop_height, crop_width = min(crop_size[0], height), min(crop_size[1], width)
    scales = MAX_SCALE ** ((2 * random_values[:, 3:4] - 1) * ("scale" in spec.augment))
    padding = ("crop" in spec.augment) * min(crop_height, crop_width) // 8
    rows = _compute_source_coordinates(height, crop_height, scales, padding, random_values[:, 0:1])
    columns = _compute_source_coordinates(width, crop_width, scales, padding, random_values[:, 1:2])
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), -1)
    is_inside = (columns.abs() < 1)[:, None, :] & (rows.abs() < 1)[:, :, None]
    pixels = functional.grid_sample(
        images.permute(0, 3, 1, 2).float(), grid, "bilinear", "border", align_corners=False
    )
    labels = functional.grid_sample(
        masks[:, None].float(), grid, "nearest", "border", align_corners=False
    )
    return (
        pixels.round_().to(images.dtype).permute(0, 2, 3, 1) * is_inside[..., None],
        labels[:, 0].to(masks.dtype).masked_fill_(~is_inside, IGNORE_LABEL),
    )


def _compute_source_coordinates(
    size: int, crop_size: int, scales: Tensor, padding: int, random_values: Tensor
) -> Tensor:
    """Return (N, crop_size) coordinates of a random window on the scaled axis from -1 to 1."""
    scaled_sizes = (size * scales).round()
    excess = scaled_sizes - crop_size
    offset_count = excess.abs() + 2 * padding + 1
    offsets = excess.clamp(max=0) - padding + (random_values * offset_count).floor()
    centers = torch.arange(crop_size, device=scales.device) + 0.5
    return (centers + offsets) * 2 / scaled_sizes - 1
