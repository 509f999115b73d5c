"""Noise that is independent for each channel value.

A noisy byte depends only on the clean byte, so each noise is a 256 x 256 table of probabilities,
clipping and truncation included. The alias method samples it with one lookup per value.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, pdtr

from jsnorm.corruptions.base import FloatArray, Uint8Array, compile_kernel, define_corruption
from jsnorm.corruptions.random_values import RandomStreams

_CLEAN_VALUES = np.arange(256.0)[:, None]
_BIN_EDGES = np.arange(1.0, 256.0)

NoiseCdf = Callable[[float], FloatArray]
"""Returns, for each clean byte, the probability that the noisy value is below 1, 2, ... 255."""


@define_corruption(cifar=[0.04, 0.06, 0.08, 0.09, 0.10], imagenet=[0.08, 0.12, 0.18, 0.26, 0.38])
def gaussian_noise(images: Uint8Array, random_streams: RandomStreams, std: float) -> Uint8Array:
    return _sample_noise(images, random_streams, _compute_gaussian_cdf, std)


@define_corruption(cifar=[500, 250, 100, 75, 50], imagenet=[60, 25, 12, 5, 3])
def shot_noise(
    images: Uint8Array, random_streams: RandomStreams, photon_count: float
) -> Uint8Array:
    return _sample_noise(images, random_streams, _compute_shot_cdf, photon_count)


@define_corruption(cifar=[0.01, 0.02, 0.03, 0.05, 0.07], imagenet=[0.03, 0.06, 0.09, 0.17, 0.27])
def impulse_noise(images: Uint8Array, random_streams: RandomStreams, fraction: float) -> Uint8Array:
    return _sample_noise(images, random_streams, _compute_impulse_cdf, fraction)


@define_corruption(cifar=[0.06, 0.1, 0.12, 0.16, 0.2], imagenet=[0.15, 0.2, 0.35, 0.45, 0.6])
def speckle_noise(images: Uint8Array, random_streams: RandomStreams, std: float) -> Uint8Array:
    return _sample_noise(images, random_streams, _compute_speckle_cdf, std)


def _compute_gaussian_cdf(std: float) -> FloatArray:
    return ndtr((_BIN_EDGES - _CLEAN_VALUES) / (255 * std))


def _compute_speckle_cdf(std: float) -> FloatArray:
    return ndtr((_BIN_EDGES - _CLEAN_VALUES) / np.maximum(_CLEAN_VALUES * std, 1e-9))


def _compute_shot_cdf(photon_count: float) -> FloatArray:
    levels = np.arange(photon_count + 1) / photon_count * 255
    return pdtr(np.searchsorted(levels, _BIN_EDGES) - 1.0, _CLEAN_VALUES / 255 * photon_count)


def _compute_impulse_cdf(fraction: float) -> FloatArray:
    return fraction / 2 + (1 - fraction) * (_CLEAN_VALUES < _BIN_EDGES)


def _sample_noise(
    images: Uint8Array, random_streams: RandomStreams, cdf: NoiseCdf, strength: float
) -> Uint8Array:
    noisy = np.empty_like(images)
    bits = random_streams.sample_bits(*images.shape[1:])
    _sample_alias_table(
        images.ravel(), bits.ravel(), _build_alias_table(cdf, strength), noisy.ravel()
    )
    return noisy


@cache
def _build_alias_table(cdf: NoiseCdf, strength: float) -> NDArray[np.uint32]:
    """Pack a 24-bit acceptance threshold and an 8-bit alias for each (clean, candidate) pair."""
    bin_capacity = 2**24
    cumulative_mass = np.rint(cdf(strength) * 256 * bin_capacity).astype(np.int64)
    mass = np.diff(cumulative_mass, prepend=0, append=256 * bin_capacity)
    rows = np.arange(256)
    table = np.tile(rows, (256, 1))
    for _ in range(255):
        lightest, heaviest = mass.argmin(axis=1), mass.argmax(axis=1)
        lightest_mass = mass[rows, lightest]
        is_underfull = lightest_mass < bin_capacity
        table[rows[is_underfull], lightest[is_underfull]] = (
            lightest_mass[is_underfull] << 8 | heaviest[is_underfull]
        )
        mass[rows, heaviest] -= bin_capacity - lightest_mass
        mass[rows, lightest] = bin_capacity
    return table.astype(np.uint32)


@compile_kernel
def _sample_alias_table(
    clean: Uint8Array, bits: NDArray[np.uint32], table: NDArray[np.uint32], output: Uint8Array
) -> None:
    for i in range(len(clean)):
        candidate = bits[i] & 255
        entry = table[clean[i], candidate]
        output[i] = candidate if bits[i] >> 8 < entry >> 8 else entry & 255
