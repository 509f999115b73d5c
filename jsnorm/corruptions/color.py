"""Brightness, contrast and saturation."""

import numpy as np

from jsnorm.corruptions.base import FloatArray, Uint8Array, compile_kernel, define_corruption
from jsnorm.corruptions.random_values import RandomStreams

_UNIT_VALUES = np.arange(256) / 255


@define_corruption(cifar=[0.05, 0.1, 0.15, 0.2, 0.3], imagenet=[0.1, 0.2, 0.3, 0.4, 0.5])
def brightness(
    images: Uint8Array, random_streams: RandomStreams, value_offset: float
) -> Uint8Array:
    return _adjust_hsv(images, value_offset=value_offset)


@define_corruption(cifar=[0.75, 0.5, 0.4, 0.3, 0.15], imagenet=[0.4, 0.3, 0.2, 0.1, 0.05])
def contrast(images: Uint8Array, random_streams: RandomStreams, factor: float) -> Uint8Array:
    pixels = images.reshape(len(images), -1, 3)
    output = np.empty_like(pixels)
    _scale_about_mean(pixels, _UNIT_VALUES, factor, output)
    return output.reshape(images.shape)


@define_corruption(
    cifar=[(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
    imagenet=[(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
)
def saturate(
    images: Uint8Array, random_streams: RandomStreams, gain: float, offset: float
) -> Uint8Array:
    return _adjust_hsv(images, gain=gain, offset=offset)


def _adjust_hsv(
    images: Uint8Array, gain: float = 1, offset: float = 0, value_offset: float = 0
) -> Uint8Array:
    planes = np.ascontiguousarray(images.reshape(-1, 3).T)
    output = np.empty_like(images)
    _transform_hsv(planes, float(gain), float(offset), float(value_offset), output.ravel())
    return output


@compile_kernel
def _scale_about_mean(
    pixels: Uint8Array, unit_values: FloatArray, factor: float, output: Uint8Array
) -> None:
    table = np.empty(256, np.uint8)
    for n in range(pixels.shape[0]):
        for c in range(3):
            mean = 0.0
            for i in range(pixels.shape[1]):
                mean += unit_values[pixels[n, i, c]]
            mean /= pixels.shape[1]
            for level in range(256):
                table[level] = np.int32(((unit_values[level] - mean) * factor + mean) * 255)
            for i in range(pixels.shape[1]):
                output[n, i, c] = table[pixels[n, i, c]]


@compile_kernel
def _transform_hsv(
    planes: Uint8Array, gain: float, offset: float, value_offset: float, output: Uint8Array
) -> None:
    """The published bytes depend on this order of operations, which is scikit-image's."""
    for i in range(planes.shape[1]):
        red, green, blue = planes[0, i] / 255, planes[1, i] / 255, planes[2, i] / 255
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        start = 4.0 if blue == value else 2.0 if green == value else 0.0
        difference = (
            red - green if blue == value else blue - red if green == value else green - blue
        )
        hue = (start + difference / chroma) / 6 if chroma > 0 else 0.0
        hue = (hue + 1 if hue < 0 else hue) * 6
        saturation = min((chroma / value if chroma > 0 else 0.0) * gain + offset, 1.0)
        value = min(value + value_offset, 1.0)

        sector = np.floor(hue)
        fraction = hue - sector
        low = value * (1 - saturation)
        falling = value * (1 - fraction * saturation)
        rising = value * (1 - (1 - fraction) * saturation)
        for c in range(3):
            # Each channel has the same waveform, shifted by two sectors from the previous one.
            phase = sector - 2 * c
            phase = phase + 6 if phase < 0 else phase
            level = falling if phase == 1 else rising if phase == 4 else value
            output[3 * i + c] = np.int32((low if 2 <= phase <= 3 else level) * 255)
