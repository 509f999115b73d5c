"""Batched augmentation: crop, flip and RandAugment (Cubuk et al., 2020).

Each image has its own operation, but the code does not branch on it. Every image passes through
the geometric, blending and lookup stages; a stage without its operation leaves it unchanged.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from jsnorm.spec.train import TrainSpec

OPERATIONS = (
    "identity",
    *("shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "color", "contrast", "sharpness"),
    *("posterize", "solarize", "autocontrast", "equalize"),
)
RANDOM_VALUE_COUNT = 7
"""Two for the crop, one for the flip, and an operation and a sign for each RandAugment round."""

type OperationMask = Callable[[str], Tensor]
"""Maps an operation's name to a boolean (N, 1, 1, 1) mask of the images that it applies to."""


def augment_images(images: Tensor, random_values: Tensor, spec: TrainSpec) -> Tensor:
    """Augment uint8 (N, H, W, 3). Row `i` of `random_values` is for image `i`."""
    crop, flip = "crop" in spec.augment, "flip" in spec.augment
    if crop or flip:
        padding = crop * min(images.shape[1:3]) // 8
        offsets = (random_values[:, :2] * (2 * padding + 1)).long()
        images = _crop_and_flip(images, padding, offsets, random_values[:, 2:3] < 0.5 * flip)
    if "randaugment" in spec.augment and spec.regularization:
        strength = spec.randaugment_magnitude * spec.regularization / 30
        for column in 3, 5:
            operations = (random_values[:, column] * len(OPERATIONS)).long()
            signs = torch.where(random_values[:, column + 1] < 0.5, -1.0, 1.0)
            images = apply_operations(images, operations, signs, strength)
    return images


def _crop_and_flip(images: Tensor, padding: int, offsets: Tensor, is_flipped: Tensor) -> Tensor:
    """Pad with zeros, and crop each image at its (top, left) offset."""
    count, height, width, _ = images.shape
    samples, rows, columns = (torch.arange(n, device=images.device) for n in (count, height, width))
    rows = rows + offsets[:, :1]
    columns = torch.where(is_flipped, width - 1 - columns, columns) + offsets[:, 1:]
    padded = functional.pad(images, (0, 0, padding, padding, padding, padding))
    return padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]]


def apply_operations(images: Tensor, operations: Tensor, signs: Tensor, strength: float) -> Tensor:
    """Apply `OPERATIONS[operations[i]]` to uint8 (H, W, 3) image `i`. `strength` is in [0, 1]."""
    get_mask, signs = create_operation_mask(operations), signs.view(-1, 1, 1, 1)
    angle, shear = signs * math.radians(30 * strength), 0.3 * strength * signs
    shifts = [signs * int(150 / 331 * strength * images.shape[axis]) for axis in (2, 1)]
    x = images.permute(0, 3, 1, 2).contiguous().float()
    x = warp_images(x, get_mask, angle, shear, shifts, "nearest")
    x = _blend_images(x, get_mask, 0.9 * strength * signs)
    x = remap_values(x.long(), get_mask, round(4 * strength), 255 * (1 - strength))
    return x.permute(0, 2, 3, 1).contiguous()


def create_operation_mask(operations: Tensor) -> OperationMask:
    return lambda name: (operations == OPERATIONS.index(name)).view(-1, 1, 1, 1)


def warp_images(
    x: Tensor,
    get_mask: OperationMask,
    angle: Tensor,
    shear: Tensor,
    shifts: Sequence[Tensor],
    interpolation: str,
) -> Tensor:
    """Apply the geometric operations to (N, 3, H, W). `shifts` are horizontal, then vertical."""
    height, width = x.shape[2:]
    row = torch.arange(height, device=x.device).view(-1, 1) + 0.5
    column = torch.arange(width, device=x.device) + 0.5
    dy, dx = row - height / 2, column - width / 2
    angle = get_mask("rotate") * angle
    # Each pixel's source coordinates, relative to the center.
    source_x = dx * angle.cos() - dy * angle.sin() + get_mask("shear_x") * shear * row
    source_y = dx * angle.sin() + dy * angle.cos() + get_mask("shear_y") * shear * column
    source_x = source_x - get_mask("translate_x") * shifts[0]
    source_y = source_y - get_mask("translate_y") * shifts[1]
    grid = torch.stack([source_x[:, 0] * (2 / width), source_y[:, 0] * (2 / height)], -1)
    return functional.grid_sample(x, grid, interpolation, align_corners=False)


def _blend_images(x: Tensor, get_mask: OperationMask, factor: Tensor) -> Tensor:
    """Extrapolate by `factor` from a black, grayscale, constant or blurred version of the image."""
    gray = (0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]).floor()
    row_sums = x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]
    window_sums = row_sums[..., :-2] + row_sums[..., 1:-1] + row_sums[..., 2:]
    blurred = x.clone()
    blurred[..., 1:-1, 1:-1] = ((window_sums + 4 * x[..., 1:-1, 1:-1]) / 13).round()
    base = torch.where(get_mask("sharpness"), blurred, x)
    colorless = get_mask("color") * gray + get_mask("contrast") * gray.mean((2, 3), keepdim=True)
    is_colorless = get_mask("brightness") | get_mask("color") | get_mask("contrast")
    base = torch.where(is_colorless, colorless, base)
    return (x + factor * (x - base)).clamp(0, 255)


def remap_values(
    x: Tensor, get_mask: OperationMask, dropped_bits: int | Tensor, threshold: float | Tensor
) -> Tensor:
    """Apply a lookup table for each image and channel."""
    values = x.flatten(2).unsqueeze(2)
    levels = torch.arange(256, device=x.device)
    counts = values.new_zeros(*values.shape[:3], 256)
    counts.scatter_add_(3, values, torch.ones_like(values))
    low = torch.where(counts > 0, levels, 255).amin(3, keepdim=True)
    high = torch.where(counts > 0, levels, 0).amax(3, keepdim=True)
    step = (values.shape[3] - counts.gather(3, high)) // 255
    equalized = (counts.cumsum(3) - counts + step // 2) // step.clamp(min=1)
    stretched = (levels - low) * 255 // (high - low).clamp(min=1)
    tables = {
        "posterize": levels - levels % 2**dropped_bits,
        "solarize": torch.where(levels >= threshold, 255 - levels, levels),
        "autocontrast": torch.where(high > low, stretched, levels),
        "equalize": torch.where(step > 0, equalized, levels),
    }
    table = levels
    for name, candidate in tables.items():
        table = torch.where(get_mask(name), candidate, table)
    return table.clamp(0, 255).to(torch.uint8).gather(3, values).view(x.shape)
