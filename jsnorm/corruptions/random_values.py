"""Random values that are determined by an image's bytes, and independent of library versions."""

import hashlib
from functools import cache, cached_property
from math import prod

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from jsnorm.corruptions.base import FloatArray, Uint8Array, compile_kernel

Words = NDArray[np.uint64]


class RandomStreams:
    """One stream for each image. Row `i` of every result belongs to image `i`."""

    def __init__(self, images: Uint8Array, salt: str | None) -> None:
        """If `salt` is None, the streams are unseeded and differ even for equal images."""
        self._images = images.reshape(len(images), -1)
        self._salt = salt
        self._position = 0

    @cached_property
    def _keys(self) -> Words:
        count, length = self._images.shape
        if self._salt is None:
            return np.random.default_rng().integers(0, 2**64, count, np.uint64)
        padded_bytes = np.zeros((count, -(-length // 8) * 8), np.uint8)
        padded_bytes[:, :length] = self._images
        salt = int.from_bytes(hashlib.sha256(self._salt.encode()).digest()[:8])
        keys = np.empty(count, np.uint64)
        _hash_rows(padded_bytes.view("<u8"), np.uint64(salt), keys)
        return keys

    def sample_bits(self, *shape: int) -> NDArray[np.uint32]:
        count = prod(shape)
        words = np.empty((len(self._images), (count + 1) // 2), np.uint64)
        _fill_words(self._keys, self._position, words)
        self._position += words.shape[1]
        return np.ascontiguousarray(words.view(np.uint32)[:, :count]).reshape(len(words), *shape)

    def sample_uniform(self, low: float, high: float, *shape: int) -> FloatArray:
        return self.sample_bits(*shape) * ((high - low) / 2**32) + low

    def sample_normal(self, mean: float, std: float, *shape: int) -> FloatArray:
        return _compute_normal_quantiles().take(self.sample_bits(*shape) >> 16) * std + mean


@cache
def _compute_normal_quantiles() -> FloatArray:
    return ndtri((np.arange(2**16) + 0.5) / 2**16)


@compile_kernel
def _compute_splitmix64(key: np.uint64, position: int) -> np.uint64:
    z = key + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compile_kernel
def _hash_rows(rows: Words, salt: np.uint64, keys: Words) -> None:
    for n in range(rows.shape[0]):
        key = np.uint64(0)
        for i in range(rows.shape[1]):
            key += _compute_splitmix64(rows[n, i] ^ _compute_splitmix64(salt, i), i)
        keys[n] = key


@compile_kernel
def _fill_words(keys: Words, position: int, words: Words) -> None:
    for n in range(words.shape[0]):
        key = keys[n]
        for i in range(words.shape[1]):
            words[n, i] = _compute_splitmix64(key, position + i)
