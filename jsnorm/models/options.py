"""The arguments of a model's builder, and the defaults for the model's input."""

from dataclasses import dataclass
from typing import NamedTuple

from jsnorm.core.input_statistics import InputStatistics


@dataclass(frozen=True)
class ModelOptions:
    class_count: int = 10
    image_size: tuple[int, int] = (32, 32)
    dropout: float = 0.0
    stochastic_depth: float = 0.0
    """The drop probability of the last residual block; it increases linearly with depth."""
    pretrained: bool = False
    offline: bool = False
    """Whether pretrained weights must already be downloaded."""
    input_size: int | None = None
    """The size to which images are resized, if specified. `image_size` then equals it."""
    antialias: bool = True
    """Whether images are low-pass filtered when they are downscaled."""
    transform_input: bool = False
    """torchvision's option of googlenet and inception_v3, which `pretrained` implies."""
    sample_shape: tuple[int, ...] = ()
    """The shape of one model input, for a task whose samples are not images."""


class InputDefaults(NamedTuple):
    statistics: InputStatistics
    native_size: int | None
    """The image size to resize to if the model rejects the dataset's."""
