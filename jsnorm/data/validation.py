"""Serve a validation split of the training samples in place of the test split."""

from functools import cached_property
from hashlib import sha256

import numpy as np

from jsnorm.data.arrays import Labels, Samples, Targets, release_pages
from jsnorm.data.cache import CacheKey
from jsnorm.data.image_sizes import ImageSizes
from jsnorm.data.importers.labels import create_permutation
from jsnorm.data.suite import Suite
from jsnorm.schemas.datasets import SplitFiles
from jsnorm.schemas.records import CLEAN
from jsnorm.schemas.tuning import ValidationSplit

MAX_RESIDENT_BYTES = 2**25


def split_indices(targets: Targets, split: ValidationSplit) -> tuple[Labels, Labels]:
    """Return the training and the validation indices, stratified if `targets` are class labels."""
    order = create_permutation(len(targets), split.seed)
    validation_count = min(split.max_count, max(1, round(split.fraction * len(targets))))
    by_class = order
    if targets.ndim == 1 and targets.dtype.kind in "iu":
        by_class = order[np.argsort(targets[order], kind="stable")]
    # Evenly spaced positions give each class its proportion, to within one sample.
    positions = (2 * np.arange(validation_count) + 1) * len(targets) // (2 * validation_count)
    is_validation = np.zeros(len(targets), bool)
    is_validation[by_class[positions]] = True
    # Shuffled, since an adapter reads the validation samples in order.
    return np.flatnonzero(~is_validation), order[is_validation[order]]


class ValidationSuite(Suite):
    """A view of `source` whose only samples are held out from `sample_range` of `source_split`.

    They are served as the split `test`, so that scoring cannot reach a real test sample.
    """

    def __init__(
        self,
        source: Suite,
        source_split: str,
        sample_range: tuple[int, int],
        validation: ValidationSplit,
    ) -> None:
        vars(self).update(vars(source))
        self._source, self._source_split, self._range = source, source_split, sample_range
        targets = source.map_targets(source_split, CLEAN, 0, *sample_range)
        self.training_indices, self._indices = split_indices(targets, validation)
        """The indices are relative to `sample_range`."""
        self.info = source.info.model_copy(update={"test_size": len(self._indices)})
        files = source._get_split_files(source_split)
        content = files.digest.encode() + (self._indices + sample_range[0]).astype("<i8").tobytes()
        self._files = files.model_copy(
            update={"size": len(self._indices), "digest": sha256(content).hexdigest()[:16]}
        )

    @cached_property
    def _clean_samples(self) -> Samples:
        samples = self._source.images(self._source_split, CLEAN, 0, *self._range)
        return self._select_rows(samples, "samples")

    @cached_property
    def _targets(self) -> Targets:
        targets = self._source.map_targets(self._source_split, CLEAN, 0, *self._range)
        return self._select_rows(targets, "targets")

    def _select_rows(self, array: Samples, name: str) -> Samples:
        """Return the held-out rows. If they are large, memory-map a copy in the cache."""
        if len(self._indices) * array[0].nbytes <= MAX_RESIDENT_BYTES:
            return array[self._indices]

        def read_block(start: int, stop: int) -> Samples:
            block = array[self._indices[start:stop]]
            release_pages(array)
            return block

        key = CacheKey(self.info.name, f"validation-{self._files.digest}-{name}", CLEAN, 0)
        return self._cache.load_samples(
            key, 0, len(self._indices), array.shape[1:], read_block, array.dtype
        )

    def get_image_sizes(self, split: str, start: int = 0, stop: int | None = None) -> ImageSizes:
        sizes = self._source.get_image_sizes(self._source_split, *self._range)
        return None if sizes is None else sizes[self._indices[start:stop]]

    def images(
        self, split: str, corruption: str, severity: int, start: int = 0, stop: int | None = None
    ) -> Samples:
        if corruption == CLEAN:
            return self._clean_samples[start:stop]
        return super().images(split, corruption, severity, start, stop)

    def get_source_positions(self, start: int, stop: int) -> Labels:
        """The held-out samples have no sequence of their own, so they keep their stored order."""
        return np.arange(start, stop)

    def _map_clean_targets(self, split: str) -> Targets:
        return self._targets

    def _get_split_files(self, split: str) -> SplitFiles:
        return self._files

    def _find_precomputed(self, corruption: str, split: str) -> None:
        return None
