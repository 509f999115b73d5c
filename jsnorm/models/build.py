"""Build a model by name."""

from collections.abc import Callable
from pkgutil import resolve_name

from torch import nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.models import get_model
from jsnorm.models.options import ModelOptions


def build_model(name: str, options: ModelOptions | None = None) -> nn.Module:
    """Build the network with its original norms, initialized from PyTorch's global generator."""
    definition, options = get_model(name), options or ModelOptions()
    builder: Callable[..., nn.Module] = resolve_name(definition.builder)
    if definition.is_third_party:
        return builder(options, definition)
    if options.pretrained:
        raise InvalidInputError(
            f"{name} has no pretrained weights; torchvision/ and timm/ models do"
        )
    return builder(options, *definition.arguments)
