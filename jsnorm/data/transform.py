"""`jsnorm.corrupt`, and `jsnorm.Corrupt`, a transform in the style of torchvision's."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
lazy import torch

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import (
    IMAGE_MODALITY,
    CorruptionDefinition,
    check_severity,
    resolve_corruption,
)
from jsnorm.core.settings import Settings
from jsnorm.corruptions.apply import corrupt_images
from jsnorm.corruptions.constants import Constants, resolve_constants
from jsnorm.data.arrays import Images
lazy from jsnorm.data.frost import load_frost_images
lazy from jsnorm.data.images import convert_to_rgb


def corrupt(
    images: ArrayLike,
    corruption: str,
    severity: int = 3,
    seed: int | None = 0,
    *,
    constants: Constants | Literal["auto"] = "auto",
    resave: bool = False,
    threads: int | None = None,
    settings: Settings | None = None,
) -> Images:
    """Corrupt images. Each result depends only on that image's bytes and the arguments.

    Args:
        images: uint8 (N, H, W, C), (H, W, C) or (H, W), with 1, 3 or 4 channels. The alpha
            channel is unchanged.
        corruption: The name of an image corruption, such as `fog`.
        severity: An integer from 1 to 5.
        seed: The random seed, or None for different random values on every call.
        constants: The benchmark whose parameters are used. `auto` selects by image size.
        resave: Add the JPEG round trip that was applied to ImageNet-C's files.
        threads: The maximum thread count; by default `OMP_NUM_THREADS`, or every core.
        settings: Locates the frost images; by default read from the environment.

    Returns:
        A new uint8 array with the shape of `images`.

    Raises:
        InvalidInputError: An argument has an invalid value, dtype or shape.
        DataMissingError: The frost images are required and cannot be downloaded.
    """
    definition = _validate_arguments(corruption, severity, seed, constants)
    inputs = np.asarray(images)
    batch = _reshape_to_batch(inputs)
    return corrupt_images(
        batch,
        definition,
        severity,
        seed,
        resolve_constants(constants, batch.shape[1], batch.shape[2]),
        resave=resave,
        thread_count=threads,
        frost_images=load_frost_images(settings) if definition.requires_frost_images else (),
    ).reshape(inputs.shape)


@dataclass(frozen=True)
class Corrupt:
    """A picklable transform that applies `corrupt`.

    Args:
        corruption: The name of an image corruption, such as `fog`.
        severity: An integer from 1 to 5.
        seed: The random seed. For augmentation pass None, which gives different random values on
            every call and in every DataLoader worker.
        constants: The benchmark whose parameters are used. `auto` selects by image size.

    Raises:
        InvalidInputError: An argument has an invalid value.
    """

    corruption: str
    severity: int = 3
    seed: int | None = 0
    _: KW_ONLY
    constants: Constants | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        _validate_arguments(self.corruption, self.severity, self.seed, self.constants)

    def __call__[T: Image.Image | Images | torch.Tensor](self, image: T) -> T:
        """Corrupt an image or a batch.

        Args:
            image: A PIL image, a uint8 (H, W, C) array, or a (C, H, W) tensor of uint8 or of
                floats in [0, 1]. Arrays and tensors may have a leading batch axis.

        Returns:
            The corrupted image, of the same type as `image`.

        Raises:
            InvalidInputError: `image` has an unsupported type, shape or value range.
        """
        if isinstance(image, np.ndarray):
            return cast(T, self._corrupt_array(image))
        if isinstance(image, Image.Image):
            pixels = np.asarray(image if image.mode in ("L", "RGBA") else convert_to_rgb(image))
            return cast(T, Image.fromarray(self._corrupt_array(pixels)))
        return cast(T, self._corrupt_tensor(cast(torch.Tensor, image)))

    def _corrupt_array(self, images: Images) -> Images:
        return corrupt(images, self.corruption, self.severity, self.seed, constants=self.constants)

    def _corrupt_tensor(self, images: torch.Tensor) -> torch.Tensor:
        if not isinstance(images, torch.Tensor) or images.ndim not in (3, 4):
            raise InvalidInputError("image must be a PIL image, an array or a (C, H, W) tensor")
        pixels = images.detach().cpu()
        if images.is_floating_point():
            pixels = (pixels.float() * 255).round()
            if not ((pixels >= 0) & (pixels <= 255)).all():
                raise InvalidInputError(
                    "a float image must have values in [0, 1]: apply Corrupt before Normalize"
                )
            pixels = pixels.to(torch.uint8)
        corrupted = self._corrupt_array(pixels.movedim(-3, -1).numpy())
        output = torch.from_numpy(corrupted).movedim(-1, -3)
        return (output / 255 if images.is_floating_point() else output).to(images).contiguous()


def _validate_arguments(
    corruption: str, severity: int, seed: int | None, constants: str
) -> CorruptionDefinition:
    definition = resolve_corruption(corruption, IMAGE_MODALITY)
    check_severity(severity)
    resolve_constants(constants, 0, 0)
    if seed is not None and not isinstance(seed, Integral):
        raise InvalidInputError(f"seed must be an integer or None, not {seed!r}")
    return definition


def _reshape_to_batch(images: Images) -> Images:
    if images.dtype != np.uint8:
        raise InvalidInputError(
            f"images must be uint8 from 0 to 255, not {images.dtype}; "
            "for floats in [0, 1], pass (images * 255).round().astype('uint8')"
        )
    batch = images[..., None] if images.ndim == 2 else images
    batch = batch[None] if batch.ndim == 3 else batch
    if batch.ndim != 4 or batch.shape[3] not in (1, 3, 4) or 0 in batch.shape[1:3]:
        raise InvalidInputError(
            "images must be (N, H, W, C), (H, W, C) or (H, W), with 1, 3 or 4 channels last, "
            f"not {images.shape}"
        )
    return batch
