"""Apply a registered corruption to a batch of samples."""

import hashlib
import secrets
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import CorruptionDefinition
from jsnorm.corruptions.base import ImageCorruption, Uint8Array, get_thread_count, map_threads
from jsnorm.corruptions.constants import Constants
from jsnorm.corruptions.random_values import RandomStreams
lazy from jsnorm.corruptions.digital import apply_jpeg_round_trip

_IMAGENET_C_JPEG_QUALITY = 85

_CHUNK_PIXELS = 2**17
"""The pixels in one thread's chunk: few enough for its temporaries to stay in the CPU cache."""

_MAX_CONCURRENT_PIXELS = 2**22
"""The pixels in all threads' chunks, which bounds the memory on machines with many cores."""

# Freeing a large block raises glibc's mmap threshold. Otherwise it unmaps each chunk's temporaries,
# and their page faults take four times as long as a blur. The block is never accessed.
np.empty(2**24, np.uint8)


def corrupt_samples(
    samples: NDArray[Any], definition: CorruptionDefinition, severity: int, seed: int | None
) -> NDArray[Any]:
    """Apply a per-sample corruption function to each row of `samples`.

    Each row's seed is derived from its bytes, so the result is independent of the batch.
    """
    function = resolve_name(definition.implementation)
    shape = definition.get_output_shape(samples.shape[1:], severity)
    output = np.empty((len(samples), *shape), samples.dtype)
    for index, sample in enumerate(samples):
        if seed is None:
            sample_seed = secrets.randbits(32)
        else:
            salt = f"{definition.name} {severity} {int(seed)} ".encode()
            sample_seed = int.from_bytes(hashlib.sha256(salt + sample.tobytes()).digest()[:4])
        result = np.asarray(function(np.array(sample), severity, sample_seed))
        if (result.shape, result.dtype) != (shape, sample.dtype):
            raise InvalidInputError(
                f"corruption {definition.name!r} returned {result.dtype} {result.shape} for a "
                f"sample of {sample.dtype} {sample.shape}; it must keep the dtype and shape"
            )
        output[index] = result
    return output


def corrupt_images(
    images: Uint8Array,
    definition: CorruptionDefinition,
    severity: int,
    seed: int | None,
    constants: Constants,
    *,
    resave: bool = False,
    thread_count: int | None = None,
    frost_images: tuple[bytes, ...] = (),
) -> Uint8Array:
    """Corrupt uint8 (N, H, W, C) images with 1, 3 or 4 channels, in parallel chunks.

    `frost_images` has the contents of the image files, if `definition` requires them.
    """
    image_count, height, width, _ = images.shape
    implementation = resolve_name(definition.implementation)
    salt = None if seed is None else _create_salt(images, definition, severity, seed)

    def corrupt_rgb(rgb: Uint8Array) -> Uint8Array:
        if not isinstance(implementation, ImageCorruption):
            return corrupt_samples(rgb, definition, severity, seed)
        function = implementation.function
        if definition.requires_frost_images:
            function = partial(function, frost_images=frost_images)
        parameters = implementation.get_parameters(constants, severity)
        return function(rgb, RandomStreams(rgb, salt), *parameters)

    output = np.empty(images.shape, np.uint8)
    chunk_size = max(1, _CHUNK_PIXELS // (height * width))

    def corrupt_chunk(start: int) -> None:
        chunk = images[start : start + chunk_size]
        rgb = corrupt_rgb(_copy_as_rgb(chunk))
        if resave:
            rgb = apply_jpeg_round_trip(rgb, _IMAGENET_C_JPEG_QUALITY)
        _restore_channels(rgb, chunk, output[start : start + chunk_size])

    max_threads = max(1, _MAX_CONCURRENT_PIXELS // (chunk_size * height * width))
    thread_count = min(thread_count or get_thread_count(), max_threads)
    map_threads(corrupt_chunk, range(0, image_count, chunk_size), thread_count)
    return output


def warp_masks(
    masks: Uint8Array,
    images: Uint8Array,
    definition: CorruptionDefinition,
    severity: int,
    seed: int,
    constants: Constants,
) -> Uint8Array:
    """Move (N, H, W) `masks` as `corrupt_images` moves the pixels of the clean RGB `images`."""
    assert definition.mask_implementation is not None
    implementation: ImageCorruption = resolve_name(definition.mask_implementation)
    parameters = implementation.get_parameters(constants, severity)
    salt = _create_salt(images, definition, severity, seed)
    output = np.empty(masks.shape, np.uint8)

    def warp_mask(index: int) -> None:
        rows = slice(index, index + 1)
        random_streams = RandomStreams(images[rows], salt)
        channels = _copy_as_rgb(masks[rows, ..., None])
        output[rows] = implementation.function(channels, random_streams, *parameters)[..., 0]

    map_threads(warp_mask, range(len(masks)))
    return output


def _create_salt(
    images: Uint8Array, definition: CorruptionDefinition, severity: int, seed: int
) -> str:
    return f"{definition.name} {severity} {int(seed)} {images.shape[1]} {images.shape[2]}"


def _copy_as_rgb(chunk: Uint8Array) -> Uint8Array:
    """Always copy, so that Numba compiles one signature for writable and read-only inputs."""
    return chunk.repeat(3, axis=3) if chunk.shape[3] == 1 else chunk[..., :3].copy()


def _restore_channels(rgb: Uint8Array, chunk: Uint8Array, output: Uint8Array) -> None:
    if chunk.shape[3] == 1:
        # The mean of the three channels would reduce the noise's variance.
        output[..., 0] = rgb[..., 1]
    else:
        output[..., :3] = rgb
        output[..., 3:] = chunk[..., 3:]
