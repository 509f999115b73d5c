"""An image classifier: a network with the standardization and resizing of its input."""

from dataclasses import replace
from pkgutil import resolve_name

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.input_statistics import IDENTITY_STATISTICS, IMAGENET_STATISTICS, InputStatistics
from jsnorm.core.registries.models import ModelDefinition, get_model
from jsnorm.models.base import TaskModel
from jsnorm.models.build import build_model
from jsnorm.models.options import InputDefaults, ModelOptions


@fx.wrap
def _standardize_images(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Segmentation also passes crops and smaller images. Tracing cannot follow the slices."""
    window = ..., slice(x.shape[2]), slice(x.shape[3])
    return (x - mean[window]).div_(std[window])


class Classifier(TaskModel):
    """Takes (N, 3, H, W) input in [0, 1], which it standardizes and resizes for its network."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        image_size: tuple[int, int],
        statistics: InputStatistics = IDENTITY_STATISTICS,
        input_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        super().__init__(network, (3, *image_size))
        self.image_size, self.statistics = image_size, statistics
        self.input_size, self.antialias = input_size, antialias
        for name, values in zip(("mean", "std"), statistics, strict=True):
            # As large as an image, since broadcasting over three channels is not vectorized.
            image = torch.tensor(values, dtype=torch.float32).repeat(1, *image_size, 1)
            self.register_buffer(name, image.permute(0, 3, 1, 2), persistent=False)

    def preprocess_inputs(self, x: Tensor) -> Tensor:
        if self.statistics != IDENTITY_STATISTICS:
            x = _standardize_images(x, self.mean, self.std)
        if self.input_size is not None:
            # Antialiasing changes only the rounding when upscaling, and is slower.
            antialias = self.antialias and max(self.image_size) > self.input_size
            size = (self.input_size, self.input_size)
            x = functional.interpolate(x, size, mode="bilinear", antialias=antialias)
        return x.to(self.dtype)


def build_classifier(
    name: str,
    options: ModelOptions,
    statistics: InputStatistics | None = None,
    input_size: int | None = None,
) -> Classifier:
    """Build a model for `options.image_size`, resizing to its native size if it rejects that."""
    definition = get_model(name)
    height, width = options.image_size if input_size is None else (input_size, input_size)
    network = build_model(name, replace(options, image_size=(height, width), input_size=input_size))
    defaults = _get_input_defaults(definition, network, options)
    statistics = statistics or defaults.statistics
    model = Classifier(network, options.image_size, statistics, input_size, options.antialias)
    model.class_count = options.class_count
    if not definition.is_third_party:
        return model
    error = model.find_forward_error(model.create_example_input())
    if error and input_size is None and defaults.native_size:
        model.input_size = defaults.native_size
        error = model.find_forward_error(model.create_example_input())
    if error:
        raise InvalidInputError(f"{name} cannot take images of {height}x{width} pixels: {error}")
    return model


def _get_input_defaults(
    definition: ModelDefinition, network: nn.Module, options: ModelOptions
) -> InputDefaults:
    if definition.input_defaults_getter is None:
        statistics = IMAGENET_STATISTICS if definition.standardize else IDENTITY_STATISTICS
        return InputDefaults(statistics, definition.native_size)
    getter = resolve_name(definition.input_defaults_getter)
    defaults: InputDefaults = getter(definition, network, options)
    return defaults
