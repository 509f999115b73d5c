"""Snow, frost and fog."""

from functools import lru_cache

import cv2
import numpy as np

from jsnorm.corruptions.base import (
    FloatArray,
    Uint8Array,
    compile_kernel,
    convert_to_uint8,
    define_corruption,
)
from jsnorm.corruptions.filters import apply_motion_filter, blend_color, sum_zoomed_images
from jsnorm.corruptions.random_values import RandomStreams


@define_corruption(
    cifar=[
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    imagenet=[
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
        (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
        (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
    ],
)
def snow(
    images: Uint8Array,
    random_streams: RandomStreams,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    motion_std: float,
    image_weight: float,
) -> Uint8Array:
    field = sum_zoomed_images(
        random_streams.sample_normal(mean, std, *images.shape[1:3], 1).astype(np.float32), [zoom]
    )
    flakes = convert_to_uint8(field.astype(np.float64) * (field >= threshold))
    flakes = apply_motion_filter(
        flakes, radius, motion_std, random_streams.sample_uniform(-135, -45)
    ).reshape(len(images), -1)
    symmetric_flakes = np.add(flakes, flakes[:, ::-1], dtype=np.float32)
    output = np.empty_like(images)
    _blend_snow(images.ravel(), symmetric_flakes.ravel(), image_weight, output.ravel())
    return output


@define_corruption(
    cifar=[(1, 0.2, 0.2), (1, 0.3, 0.2), (0.9, 0.4, 0.2), (0.85, 0.4, 0.2), (0.75, 0.45, 0.2)],
    imagenet=[(1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)],
)
def frost(
    images: Uint8Array,
    random_streams: RandomStreams,
    image_weight: float,
    frost_weight: float,
    scale: float,
    *,
    frost_images: tuple[bytes, ...],
) -> Uint8Array:
    height, width = images.shape[1:3]
    textures = _create_frost_textures(frost_images, scale, height, width)
    crops = np.empty_like(images)
    for i, (choice, y_fraction, x_fraction) in enumerate(
        random_streams.sample_uniform(0, 1, 3).tolist()
    ):
        texture = textures[int(choice * len(textures))]
        top, left = (
            int(y_fraction * (texture.shape[0] - height)),
            int(x_fraction * (texture.shape[1] - width)),
        )
        crops[i] = texture[top : top + height, left : left + width]
    mixed = np.multiply(images, image_weight, dtype=np.float64)
    mixed += crops * frost_weight
    return np.minimum(mixed, 255, out=mixed).astype(np.uint8)


@define_corruption(
    cifar=[(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    imagenet=[(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
)
def fog(
    images: Uint8Array, random_streams: RandomStreams, density: float, decay: float
) -> Uint8Array:
    height, width = images.shape[1:3]
    # Square tiles cover the short side, so memory is proportional to the image's area.
    tile_size = max(2, 1 << (min(height, width) - 1).bit_length())
    maps = random_streams.sample_uniform(
        -1, 1, -(-height // tile_size) * tile_size, -(-width // tile_size) * tile_size
    )
    _apply_diamond_square(maps, tile_size, float(decay))
    low, high = maps.min(axis=(1, 2), keepdims=True), maps.max(axis=(1, 2), keepdims=True)
    peak = images.reshape(len(images), -1).max(axis=1)[:, None, None] / 255
    gain = peak / (peak + density)
    haze = (maps[:, :height, :width] - low) * (density * gain / (high - low))
    return blend_color(images, np.broadcast_to(gain, haze.shape).copy(), haze, (255, 255, 255))


@lru_cache(maxsize=2)
def _create_frost_textures(
    frost_images: tuple[bytes, ...], scale: float, height: int, width: int
) -> list[Uint8Array]:
    """Scale each frost image as the benchmark does, and mirror it where it is too small."""
    textures = []
    for frost_image in _decode_images(frost_images):
        texture = np.asarray(cv2.resize(frost_image, None, fx=scale, fy=scale), np.uint8)
        padding = np.maximum(np.array([height + 1, width + 1, 0]) - texture.shape, 0)
        textures.append(np.pad(texture, [(0, amount) for amount in padding], "symmetric"))
    return textures


@lru_cache(maxsize=1)
def _decode_images(frost_images: tuple[bytes, ...]) -> list[Uint8Array]:
    files = (np.frombuffer(content, np.uint8) for content in frost_images)
    return [np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR_RGB), np.uint8) for file in files]


@compile_kernel
def _blend_snow(
    values: Uint8Array, flakes: FloatArray, image_weight: float, output: Uint8Array
) -> None:
    for i in range(len(flakes)):
        gray = 0.299 * values[3 * i] + 0.587 * values[3 * i + 1] + 0.114 * values[3 * i + 2]
        for c in range(3):
            level = float(values[3 * i + c])
            level += (1 - image_weight) * max(1.5 * gray + 127.5 - level, 0.0) + flakes[i]
            output[3 * i + c] = np.int32(min(level, 255.0))


@compile_kernel
def _apply_diamond_square(maps: FloatArray, tile_size: int, decay: float) -> None:
    """Turn white noise in [-1, 1] into periodic height maps, in place."""
    image_count, height, width = maps.shape
    for n in range(image_count):
        grid = maps[n]
        grid[::tile_size, ::tile_size] = 0
        step, amplitude = tile_size, 1.0
        while step > 1:
            half = step // 2
            # A negative index wraps, so only the upper bounds need a modulo.
            for y in range(half, height, step):
                below = (y + half) % height
                for x in range(half, width, step):
                    right = x + half - width
                    neighbor_sum = grid[y - half, x - half] + grid[y - half, right]
                    neighbor_sum += grid[below, x - half] + grid[below, right]
                    grid[y, x] = neighbor_sum / 4 + grid[y, x] * amplitude
            for y in range(0, height, half):
                below = (y + half) % height
                for x in range((y + half) % step, width, step):
                    neighbor_sum = grid[y - half, x] + grid[below, x]
                    neighbor_sum += grid[y, x - half] + grid[y, x + half - width]
                    grid[y, x] = neighbor_sum / 4 + grid[y, x] * amplitude
            step, amplitude = half, amplitude / decay**2
