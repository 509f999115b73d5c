"""Reference implementations, for one image, on the libraries that the benchmarks' authors used.

The random ones sample from `random_streams`, so their output is comparable byte for byte.
"""

from io import BytesIO
from math import ceil, cos, radians, sin

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.color import hsv2rgb, rgb2hsv
from skimage.filters import gaussian


def convert_to_uint8(x):
    return (np.clip(x, 0, 1) * 255).astype(np.uint8)


def zoom_center(x, factor):
    height, width = x.shape[:2]
    rows, columns = ceil(height / factor), ceil(width / factor)
    top, left = (height - rows) // 2, (width - columns) // 2
    crop = x[top : top + rows, left : left + columns]
    large = ndimage.zoom(crop, (factor, factor, 1), order=1, mode="nearest")
    top, left = (large.shape[0] - height) // 2, (large.shape[1] - width) // 2
    return large[top : top + height, left : left + width]


def apply_motion_filter(image, radius, std, degrees):
    steps = np.arange(2 * radius + 1)
    weights = np.exp(-(steps**2) / (2 * std**2))
    rows, columns = np.indices(image.shape[:2])
    total = 0
    for step, weight in zip(steps, weights / weights.sum(), strict=True):
        y_offset, x_offset = (
            ceil(step * function(radians(degrees)) - 0.5) for function in (sin, cos)
        )
        coordinates = (
            (rows + y_offset).clip(0, rows.max()),
            (columns + x_offset).clip(0, columns.max()),
        )
        total = total + weight * image[coordinates]
    return (np.rint(total * 257) // 257).astype(np.uint8)


def defocus_blur(image, random_streams, radius, alias_std):
    axis = np.arange(-max(8, radius), max(8, radius) + 1)
    disc = (np.hypot(*np.meshgrid(axis, axis)) <= radius).astype(np.float32)
    kernel = cv2.GaussianBlur(disc / disc.sum(), (3, 3) if radius <= 8 else (5, 5), alias_std)
    return convert_to_uint8(ndimage.correlate(image / 255, kernel[..., None], mode="mirror"))


def gaussian_blur(image, random_streams, std):
    return convert_to_uint8(gaussian(image / 255, std, channel_axis=-1))


def glass_blur(image, random_streams, std, max_offset, pass_count):
    image = gaussian_blur(image, random_streams, std)
    height, width, _ = image.shape
    for _ in range(pass_count):
        halves = random_streams.sample_bits(height, width, 1)[0].view(np.uint16)
        offsets = np.floor(halves / 2**16 * 2 * max_offset).astype(int) - max_offset
        for y in range(height - max_offset, max_offset, -1):
            for x in range(width - max_offset, max_offset, -1):
                image[y, x] = image[y + offsets[y, x, 0], x + offsets[y, x, 1]]
    return gaussian_blur(image, random_streams, std)


def motion_blur(image, random_streams, radius, std):
    return apply_motion_filter(image, radius, std, random_streams.sample_uniform(-45, 45)[0])


def zoom_blur(image, random_streams, step, zoom_count):
    x = (image / 255).astype(np.float32)
    total = sum(zoom_center(x, factor) for factor in np.arange(1, 2, step)[:zoom_count])
    return convert_to_uint8((x + total) / (zoom_count + 1))


def snow(image, random_streams, mean, std, zoom, threshold, radius, motion_std, weight):
    field = zoom_center(random_streams.sample_normal(mean, std, *image.shape[:2], 1)[0], zoom)
    field[field < threshold] = 0
    flakes = (
        apply_motion_filter(
            convert_to_uint8(field), radius, motion_std, random_streams.sample_uniform(-135, -45)[0]
        )
        / 255
    )
    x = image / 255
    gray = (x @ [0.299, 0.587, 0.114])[..., None]
    x = weight * x + (1 - weight) * np.maximum(x, 1.5 * gray + 0.5)
    return convert_to_uint8(x + flakes + np.rot90(flakes, 2))


def brightness(image, random_streams, value_offset):
    return convert_to_uint8(
        hsv2rgb(np.clip(rgb2hsv(image / 255) + np.array([0, 0, value_offset]), 0, 1))
    )


def saturate(image, random_streams, gain, offset):
    hsv = rgb2hsv(image / 255) * [1, gain, 1] + [0, offset, 0]
    return convert_to_uint8(hsv2rgb(np.clip(hsv, 0, 1)))


def contrast(image, random_streams, factor):
    x = image / 255
    return convert_to_uint8((x - x.mean(axis=(0, 1))) * factor + x.mean(axis=(0, 1)))


def elastic_transform(image, random_streams, *fractions):
    height, width, _ = image.shape
    amplitude, std, jitter = np.multiply(fractions, min(height, width))
    x, y, u = width // 2, height // 2, min(height, width) // 3
    corners = np.float32([[x + u, y + u], [x + u, y - u], [x - u, y - u]])
    moved = np.float32(corners + random_streams.sample_uniform(-jitter, jitter, 3, 2)[0])
    rows, columns = np.indices((height, width))
    inverse_transform = cv2.getAffineTransform(moved, corners)
    x_offset, y_offset = np.tensordot(inverse_transform, [columns, rows, np.ones_like(rows)], 1)
    planes = image.transpose(2, 0, 1) * 1.0
    planes = [
        ndimage.map_coordinates(p, [y_offset, x_offset], order=1, mode="mirror") for p in planes
    ]
    x_offset, y_offset = (
        amplitude * ndimage.gaussian_filter(field, std, mode="reflect", truncate=3)
        for field in random_streams.sample_uniform(-1, 1, 2, height, width)[0]
    )
    coordinates = [rows + y_offset, columns + x_offset]
    planes = [ndimage.map_coordinates(p, coordinates, order=1, mode="reflect") for p in planes]
    return (np.dstack(planes) + 1e-9).astype(np.uint8)


def pixelate(image, random_streams, scale):
    pil_image = Image.fromarray(image)
    small = pil_image.resize(
        [max(1, int(image_size * scale)) for image_size in pil_image.size], Image.BOX
    )
    return np.asarray(small.resize(pil_image.size, Image.BOX))


def jpeg_compression(image, random_streams, quality):
    Image.fromarray(image).save(file := BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def spatter(image, random_streams, mean, std, smoothing, threshold, strength, is_mud):
    field = gaussian(random_streams.sample_normal(mean, std, *image.shape[:2])[0], smoothing)
    field[field < threshold] = 0
    if is_mud:
        mask = gaussian(1.0 * (field > threshold), strength)[..., None]
        mask[mask < 0.8] = 0
        return (image * (1 - mask) + mask * [63, 42, 20]).astype(np.uint8)
    drops = (field * 255).astype(int).astype(np.uint8)
    distance = cv2.distanceTransform(255 - cv2.Canny(drops, 50, 150), cv2.DIST_L2, 5)
    relief = cv2.equalizeHist(cv2.blur(distance.clip(0, 20), (3, 3)).astype(np.uint8))
    relief = cv2.filter2D(relief, cv2.CV_8U, np.float32([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]]))
    water = 1.0 * drops * cv2.blur(relief, (3, 3))
    water = water[..., None] * (strength / (water.max() or 1))
    return (image + water * [175, 238, 238]).clip(0, 255).astype(np.uint8)
