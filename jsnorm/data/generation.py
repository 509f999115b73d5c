"""Install a registered dataset from its generator."""

from collections.abc import Mapping
from pkgutil import resolve_name

import numpy as np

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.datasets import DatasetDefinition
from jsnorm.data.arrays import Samples, Targets
from jsnorm.data.catalog import get_image_size
from jsnorm.data.store import DataStore
from jsnorm.schemas.datasets import Manifest, Split

type GeneratedSplits = Mapping[Split, tuple[Samples, Targets]]


def ensure_generated_dataset(store: DataStore, definition: DatasetDefinition) -> Manifest:
    """Return the dataset's manifest, after running its generator if it is not installed."""
    assert definition.generator is not None
    with store.create_lock(f"install-{definition.name}"):
        if manifest := store.get_manifest(definition.name):
            return manifest
        splits = _validate_splits(definition, resolve_name(definition.generator)())
        height, width = get_image_size(definition)
        manifest = Manifest(
            name=definition.name,
            task=definition.task,
            class_names=definition.class_names,
            height=height,
            width=width,
            sample_shape=definition.sample_shape,
            splits={
                split: store.put_split(
                    definition.name, targets, definition.sample_shape, [samples], samples.dtype
                )
                for split, (samples, targets) in splits.items()
            },
        )
        store.put_manifest(manifest)
        return manifest


def _validate_splits(definition: DatasetDefinition, splits: GeneratedSplits) -> GeneratedSplits:
    """Return the non-empty splits. Jobs were validated against the sizes in `definition`."""
    sizes: dict[Split, int] = {"train": definition.train_size, "test": definition.test_size}
    is_image = get_image_size(definition) != (None, None)
    validated = {}
    for split, size in sizes.items():
        if not size:
            continue
        prefix = f"The generator {definition.generator} of dataset {definition.name!r} returned"
        if split not in splits:
            raise InvalidInputError(f"{prefix} no split {split!r}")
        samples, targets = map(np.asarray, splits[split])
        expected_shape = (size, *definition.sample_shape)
        if samples.shape != expected_shape or targets.shape[:1] != (size,):
            raise InvalidInputError(
                f"{prefix} samples of shape {samples.shape} and targets of shape {targets.shape} "
                f"for split {split!r}; expected {expected_shape} and {size} targets"
            )
        if {samples.dtype.kind, targets.dtype.kind} - set("biuf") or (
            is_image and samples.dtype != np.uint8
        ):
            raise InvalidInputError(
                f"{prefix} {samples.dtype} samples and {targets.dtype} targets for split "
                f"{split!r}; both must be numeric, and images must be uint8"
            )
        validated[split] = samples, targets
    return validated
