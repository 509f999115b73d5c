"""Batched random resized crop, AugMix (Hendrycks et al., 2020) and mixup (Zhang et al., 2018).

Their parameters are drawn on the host, with torchvision's distributions. Applying them does not
branch or synchronize, so a CUDA graph can replay it.
"""

import math

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from jsnorm.tasks.image_classification import augmentation

CROP_ATTEMPTS = 10
MAX_ASPECT_RATIO = 4 / 3
CHAIN_COUNT = CHAIN_DEPTH = 3
AUGMIX_SEVERITY = 3
AUGMIX_MAX_LEVEL = 9
AUGMIX_OPERATIONS = (
    *("shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("posterize", "solarize", "autocontrast", "equalize"),
)
"""As in the paper, without those that resemble a test corruption, such as contrast."""
PARAMETER_COUNTS = {
    "random_resized_crop": 4,
    "augmix": 1 + CHAIN_COUNT + 3 * CHAIN_COUNT * CHAIN_DEPTH,
    "mixup": 1,
}


def draw_crop_boxes(
    rng: Generator, count: int, height: int, width: int, min_area: float
) -> NDArray[np.float64]:
    """Return each image's top, left, height and width."""
    size, shape = np.array([height, width]), (count, CROP_ATTEMPTS)
    areas = rng.uniform(min_area, 1, shape) * height * width
    ratios = np.exp(rng.uniform(-1, 1, shape) * math.log(MAX_ASPECT_RATIO))
    sizes = np.sqrt(np.stack([areas / ratios, areas * ratios], -1)).round()
    is_valid = ((sizes > 0) & (sizes <= size)).all(-1)
    sizes = sizes[np.arange(count), is_valid.argmax(1)]
    offsets = np.floor(rng.random((count, 2)) * (size - sizes + 1))
    # Without a valid attempt, take the largest central box that has a valid aspect ratio.
    central_size = np.minimum(size, (size[::-1] * MAX_ASPECT_RATIO).round())
    central_box = np.concatenate([(size - central_size) // 2, central_size])
    return np.where(is_valid.any(1, keepdims=True), np.hstack([offsets, sizes]), central_box)


def resize_crops(images: Tensor, boxes: Tensor) -> Tensor:
    """Enlarge each box of uint8 (N, H, W, 3) `images` to the whole image, bilinearly."""

    def compute_coordinates(start: Tensor, length: Tensor, size: int) -> Tensor:
        centers = (torch.arange(size, device=images.device) + 0.5) * length / size
        return (start + torch.minimum(centers.clamp(min=0.5), length - 0.5)) * (2 / size) - 1

    top, left, box_height, box_width = boxes[:, :, None].unbind(1)
    y = compute_coordinates(top, box_height, images.shape[1])[:, :, None]
    x = compute_coordinates(left, box_width, images.shape[2])[:, None, :]
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    resized = functional.grid_sample(images.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return resized.permute(0, 2, 3, 1).round().to(torch.uint8).contiguous()


def draw_augmix_parameters(rng: Generator, count: int) -> NDArray[np.float64]:
    """Return the weights of the image and its chains, then the operations, levels and signs."""
    image_weights = rng.random((count, 1))
    chain_weights = rng.dirichlet(np.ones(CHAIN_COUNT), count) * (1 - image_weights)
    shape = count, CHAIN_COUNT, CHAIN_DEPTH
    operations = rng.choice(list(map(augmentation.OPERATIONS.index, AUGMIX_OPERATIONS)), shape)
    depths = rng.integers(1, CHAIN_DEPTH + 1, (count, CHAIN_COUNT, 1))
    operations[np.arange(CHAIN_DEPTH) >= depths] = augmentation.OPERATIONS.index("identity")
    steps = np.stack([operations, rng.integers(AUGMIX_SEVERITY, size=shape)], -1)
    steps = np.concatenate([steps, rng.choice([-1, 1], (*shape, 1))], -1)
    return np.hstack([image_weights, chain_weights, steps.reshape(count, -1)])


def apply_augmix(images: Tensor, parameters: Tensor) -> Tensor:
    """Mix uint8 (N, H, W, 3) `images` with their chains of operations, and return floats."""
    count, height, width, _ = images.shape
    weights, steps = parameters[:, : 1 + CHAIN_COUNT], parameters[:, 1 + CHAIN_COUNT :]
    originals = images.permute(0, 3, 1, 2)[:, None]
    chains = originals.expand(-1, CHAIN_COUNT, -1, -1, -1).reshape(-1, 3, height, width)
    for step in steps.reshape(-1, CHAIN_DEPTH, 3).unbind(1):
        operations, levels, signs = step.reshape(-1, 3, 1, 1, 1).unbind(1)
        get_mask = augmentation.create_operation_mask(operations)
        strength = levels / AUGMIX_MAX_LEVEL
        shifts = [signs * (levels * size // (3 * AUGMIX_MAX_LEVEL)) for size in (width, height)]
        angle, shear = math.radians(30) * strength * signs, 0.3 * strength * signs
        x = augmentation.warp_images(chains.float(), get_mask, angle, shear, shifts, "bilinear")
        dropped_bits = 4 + (4 * strength).round().long()
        chains = augmentation.remap_values(
            x.round_().long(), get_mask, dropped_bits, 255 * (1 - strength)
        )
    versions = torch.cat([originals, chains.view(count, CHAIN_COUNT, 3, height, width)], 1)
    mixed = (versions * weights.view(count, -1, 1, 1, 1)).sum(1)
    return mixed.permute(0, 2, 3, 1).contiguous()


def apply_mixup(
    images: Tensor, labels: Tensor, weight: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Mix each image with its predecessor, and return floats and class probabilities."""
    one_hot = labels[:, None] == torch.arange(class_count, device=labels.device)
    mixed_images, probabilities = (
        values.float().roll(1, 0).lerp_(values.float(), weight) for values in (images, one_hot)
    )
    return mixed_images, probabilities
