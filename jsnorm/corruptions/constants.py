"""Select a benchmark's constants. This module loads neither Numba nor OpenCV."""

from typing import Literal

from jsnorm.core.errors import create_unknown_name_error

Constants = Literal["cifar", "imagenet"]

MIN_IMAGENET_SIZE = 96
"""The short side, in pixels, from which `auto` selects ImageNet-C's constants."""


def resolve_constants(constants: str, height: int, width: int) -> Constants:
    """Resolve `auto` to the benchmark whose images are nearer in size."""
    if constants == "auto":
        return "imagenet" if min(height, width) >= MIN_IMAGENET_SIZE else "cifar"
    if constants == "cifar":
        return "cifar"
    if constants == "imagenet":
        return "imagenet"
    raise create_unknown_name_error("constants", str(constants), ["auto", "cifar", "imagenet"])
