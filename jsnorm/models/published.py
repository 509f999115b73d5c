"""Load a classifier with the weights, classes and preprocessing that its library publishes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
lazy import timm
lazy from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
lazy from torchvision import models

from jsnorm.core.errors import DataMissingError, NotInstalledError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES
from jsnorm.core.input_statistics import InputStatistics
from jsnorm.core.registries.models import ModelDefinition
from jsnorm.models.third_party import (
    check_timm_name,
    get_cached_timm_weights,
    get_torchvision_weights,
)


class PublishedModel(NamedTuple):
    network: nn.Module
    statistics: InputStatistics
    input_size: int
    crop_ratio: float
    interpolation: str
    class_count: int
    class_names: Sequence[str] | None
    """The WordNet id of each output, if they are ImageNet's."""
    crop_mode: str = "center"


def load_torchvision_model(definition: ModelDefinition, tag: str, offline: bool) -> PublishedModel:
    weights = get_torchvision_weights(definition.architecture, offline, tag or "DEFAULT")
    with _report_download_errors(definition):
        network = models.get_model(definition.architecture, weights=weights, progress=False)
    transform = weights.transforms()
    return PublishedModel(
        network,
        (tuple(transform.mean), tuple(transform.std)),
        transform.crop_size[0],
        transform.crop_size[0] / transform.resize_size[0],
        transform.interpolation.value,
        len(IMAGENET_CLASSES),
        IMAGENET_CLASSES,
    )


def load_timm_model(definition: ModelDefinition, tag: str, offline: bool) -> PublishedModel:
    """`tag` is empty, since a timm model's name includes it."""
    name = definition.architecture
    check_timm_name(name)
    config: Any = timm.get_pretrained_cfg(name)
    if not (config and config.has_weights and config.num_classes):
        alternatives = timm.list_pretrained(f"{name.partition('.')[0]}.*in1k")
        raise NotInstalledError(
            f"{definition.name} has no published weights with a classifier"
            + "".join(f"; timm/{alternative} has" for alternative in alternatives[:1])
        )
    overlay = {"file": get_cached_timm_weights(name)} if offline else None
    with _report_download_errors(definition):
        network: Any = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    subset = infer_imagenet_subset(network)
    return PublishedModel(
        network,
        (tuple(config.mean), tuple(config.std)),
        config.input_size[-1],
        config.crop_pct,
        config.interpolation,
        network.num_classes,
        ImageNetInfo(subset).label_names() if subset else None,
        config.crop_mode,
    )


@contextmanager
def _report_download_errors(definition: ModelDefinition) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # The libraries' HTTP clients and readers raise many types.
        raise DataMissingError(
            f"the weights of {definition.name} could not be downloaded or read on this worker: "
            f"{type(error).__name__}: {error}"
        ) from error
