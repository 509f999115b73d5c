"""Serve a dataset's clean and corrupted samples."""

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from jsnorm.core.errors import DataMissingError, InvalidInputError, create_unknown_name_error
from jsnorm.core.progress import DataProgressCallback, convert_data_callback
from jsnorm.core.registries.corruptions import check_severity, get_corruption, resolve_corruption
from jsnorm.core.registries.tasks import get_task
from jsnorm.core.settings import Settings
from jsnorm.corruptions.constants import Constants, resolve_constants
from jsnorm.data.arrays import Labels, Samples, Targets, map_array
from jsnorm.data.cache import Cache, CacheKey
from jsnorm.data.catalog import get_dataset_info
from jsnorm.data.frost import load_frost_images
from jsnorm.data.image_sizes import ImageSizes, map_unpadded
from jsnorm.data.install import ensure_clean_dataset, ensure_published_corruption
from jsnorm.data.store import DataStore
from jsnorm.schemas.datasets import (
    Manifest,
    PrecomputedCell,
    PrecomputedCorruption,
    Split,
    SplitFiles,
)
from jsnorm.schemas.records import CLEAN, DataIdentity

# Cached cells need neither Numba nor OpenCV.
lazy from jsnorm.corruptions.apply import corrupt_images, corrupt_samples, warp_masks
lazy from jsnorm.data.importers.imagenet_c import decode_packed_cell
lazy from jsnorm.data.source_order import compute_source_positions

Origin = Literal["auto", "published", "generated"]


class Suite:
    """A dataset and its corruptions: any range of any cell, and the identity of that data.

    The origin is resolved once for each corruption, so the samples match their identity even if
    files are imported during a run. Corrupted training samples are always generated.

    Args:
        dataset: The name of a registered or imported dataset.
        origin: The source of corrupted test samples. `auto` uses precomputed files if they are
            installed and `constants` and `seed` have their default values.
        constants: The benchmark whose parameters image corruptions use. `auto` selects by size.
        seed: The random seed of generated corruptions.
        settings: Locates the data; by default read from the environment.
        progress: Called with a description of the phase and the fraction that is finished.

    Raises:
        InvalidInputError: `dataset`, `origin` or `constants` is unknown, or they conflict.
    """

    def __init__(
        self,
        dataset: str,
        origin: Origin = "auto",
        constants: Constants | Literal["auto"] = "auto",
        seed: int = 0,
        settings: Settings | None = None,
        progress: DataProgressCallback | None = None,
    ) -> None:
        if origin not in get_args(Origin):
            raise create_unknown_name_error("origin", origin, get_args(Origin))
        self._store = DataStore(settings)
        self.info = get_dataset_info(dataset, self._store.settings)
        self.modality = get_task(self.info.task).modality
        self.origin, self.seed = origin, int(seed)
        self.constants = self._resolve_constants(constants)
        """None unless the samples are images."""
        has_default_constants = self.constants == self._resolve_constants("auto")
        if origin == "published" and not has_default_constants:
            raise InvalidInputError(
                f"The published corruptions of {dataset} cannot have the {constants} constants; "
                "set origin to generated"
            )
        self._uses_precomputed = origin == "published" or (
            origin == "auto" and has_default_constants and seed == 0
        )
        self._progress_callback = convert_data_callback(progress)
        self._cache = Cache(self._store)
        self._manifest: Manifest | None = None
        self._dtype: np.dtype[Any] | None = None
        self._precomputed_by_name: dict[str, PrecomputedCorruption | None] = {}

    def ensure_corruptions(
        self, corruptions: Iterable[str], split: str = "test", severities: Iterable[int] = ()
    ) -> None:
        """Install the dataset and the files that `corruptions` require.

        Args:
            corruptions: Names of corruptions, or `clean`.
            split: `train` or `test`.
            severities: The severities that precomputed corruptions must have.

        Raises:
            DataMissingError: Required data is not installed and cannot be downloaded.
            InvalidInputError: A corruption, the split or a severity is invalid.
        """
        self._get_split_files(split)
        severities = list(severities)
        for corruption in corruptions:
            if precomputed := self._find_precomputed(corruption, split):
                for severity in severities:
                    self._get_precomputed_cell(precomputed, severity)
                continue
            self._get_clean_key(split)
            if corruption != CLEAN and get_corruption(corruption).requires_frost_images:
                load_frost_images(self._store.settings, self._progress_callback)

    def labels(self, split: str, start: int = 0, stop: int | None = None) -> Targets:
        """Read the targets of a range of samples.

        Args:
            split: `train` or `test`.
            start: The index of the first sample.
            stop: The index after the last sample; by default the size of the split.

        Returns:
            A new array with one row for each sample. Class labels are int64.

        Raises:
            DataMissingError: The split is not installed and cannot be downloaded.
            InvalidInputError: The split or the range is invalid.
        """
        start, stop = self._resolve_range(split, start, stop)
        return np.array(self._map_clean_targets(split)[start:stop])

    def images(
        self, split: str, corruption: str, severity: int, start: int = 0, stop: int | None = None
    ) -> Samples:
        """Memory-map a range of samples, of any modality. Only uncached ones are generated.

        Args:
            split: `train` or `test`.
            corruption: The name of a corruption of the dataset's modality, or `clean`.
            severity: An integer from 1 to 5. It is ignored for `clean`.
            start: The index of the first sample.
            stop: The index after the last sample; by default the size of the split.

        Returns:
            A read-only array of shape `(N, *info.sample_shape)`. Images are uint8 (N, H, W, 3).

        Raises:
            DataMissingError: Required data is not installed and cannot be downloaded.
            InvalidInputError: The split, corruption, severity or range is invalid.
        """
        start, stop = self._resolve_range(split, start, stop)
        if corruption == CLEAN:
            return self._map_artifact(self._get_clean_key(split))[start:stop]
        check_severity(severity)
        precomputed = self._find_precomputed(corruption, split)
        sample_shape = get_corruption(corruption).get_output_shape(self.info.sample_shape, severity)
        if start == stop:
            return np.empty((0, *sample_shape), self.get_dtype())
        if precomputed:
            cell = self._get_precomputed_cell(precomputed, severity)
            if cell.offsets is None:
                return self._map_artifact(cell.key)[start:stop]
            variant, phase = f"decoded-{cell.digest[:16]}", f"Decoding {corruption} {severity}"
        else:
            variant = self._format_variant(split, corruption)
            phase = f"Generating {corruption} {severity}"

        def generate_block(block_start: int, block_stop: int) -> Samples:
            self._progress_callback((block_start - start) / (stop - start), phase)
            samples = self.generate_samples(split, corruption, severity, block_start, block_stop)
            self._progress_callback((block_stop - start) / (stop - start), phase)
            return samples

        key = CacheKey(self.info.name, variant, corruption, severity)
        return self._cache.load_samples(
            key, start, stop, sample_shape, generate_block, self.get_dtype()
        )

    def map_targets(
        self, split: str, corruption: str, severity: int, start: int = 0, stop: int | None = None
    ) -> Targets:
        """Memory-map the targets of `images` with the same arguments, read-only.

        They equal `labels`, except that segmentation masks move with the pixels.
        """
        start, stop = self._resolve_range(split, start, stop)
        targets = self._map_clean_targets(split)
        if start == stop or not self.moves_targets(split, corruption):
            return targets[start:stop]
        check_severity(severity)
        variant = f"{self._format_variant(split, corruption)}-masks"
        return self._cache.load_samples(
            CacheKey(self.info.name, variant, corruption, severity),
            start,
            stop,
            targets.shape[1:],
            partial(self.generate_targets, split, corruption, severity),
        )

    def generate_targets(
        self, split: str, corruption: str, severity: int, start: int, stop: int
    ) -> Targets:
        """Bypass the cache. The arguments and the result are those of `map_targets`."""
        targets = self.labels(split, start, stop)
        if not self.moves_targets(split, corruption):
            return targets
        assert self.constants is not None
        images = np.asarray(self.images(split, CLEAN, 0, start, stop))
        warp = partial(
            warp_masks,
            definition=get_corruption(corruption),
            severity=severity,
            seed=self.seed,
            constants=self.constants,
        )
        return map_unpadded(warp, self.get_image_sizes(split, start, stop), targets, images)

    def get_image_sizes(self, split: str, start: int = 0, stop: int | None = None) -> ImageSizes:
        """Return each image's own height and width, or None if the split has no padded image."""
        key = self._get_split_files(split).sizes
        return None if key is None else self._map_artifact(key)[start:stop]

    def get_source_positions(self, start: int, stop: int) -> Labels:
        """Return values that sort a range of test samples into the order of the imported files."""
        targets = self._map_clean_targets("test")
        assert self._manifest
        if (positions := self._store.find_source_positions(self._manifest)) is None:
            positions = compute_source_positions(self._manifest, targets)
        return positions[start:stop]

    def moves_targets(self, split: str, corruption: str) -> bool:
        """Return whether the targets are masks, and `corruption` moves them."""
        precomputed = self._find_precomputed(corruption, split)
        if corruption == CLEAN or not get_corruption(corruption).mask_implementation:
            return False
        target_shape = self._map_clean_targets(split).shape[1:]
        has_masks = target_shape == (self.info.height, self.info.width)
        if has_masks and precomputed:
            raise DataMissingError(
                f"The imported {corruption} of {self.info.name} has no masks that match its "
                "images. Set origin to generated."
            )
        return has_masks

    def generate_samples(
        self, split: str, corruption: str, severity: int, start: int, stop: int
    ) -> Samples:
        """Bypass the cache. The arguments, result and exceptions are those of `images`."""
        start, stop = self._resolve_range(split, start, stop)
        precomputed = self._find_precomputed(corruption, split)
        if corruption == CLEAN or start == stop:
            return self.images(split, corruption, severity, start, stop)
        check_severity(severity)
        if precomputed:
            cell = self._get_precomputed_cell(precomputed, severity)
            if cell.offsets is None:
                return self._map_artifact(cell.key)[start:stop]
            return decode_packed_cell(self._store.artifacts, cell, start, stop)
        definition = get_corruption(corruption)
        samples = np.asarray(self.images(split, CLEAN, 0, start, stop))
        if self.constants is None:
            return corrupt_samples(samples, definition, severity, self.seed)
        settings = self._store.settings
        corrupt = partial(
            corrupt_images,
            definition=definition,
            severity=severity,
            seed=self.seed,
            constants=self.constants,
            resave=self.constants == "imagenet",
            frost_images=load_frost_images(settings) if definition.requires_frost_images else (),
        )
        return map_unpadded(corrupt, self.get_image_sizes(split, start, stop), samples)

    def get_dtype(self) -> np.dtype[Any]:
        """Return the dtype of the samples, which corruptions preserve."""
        if self._dtype is None:
            is_image = self.constants is not None
            self._dtype = np.dtype(np.uint8) if is_image else self.images("test", CLEAN, 0).dtype
        return self._dtype

    def get_identity(self, corruption: str, split: str = "test") -> DataIdentity:
        """Identify the samples of a corruption.

        Args:
            corruption: The name of a corruption, or `clean`.
            split: `train` or `test`.

        Returns:
            A record that is equal for two results only if they are comparable.

        Raises:
            DataMissingError: Required data is not installed and cannot be downloaded.
            InvalidInputError: The corruption or the split is invalid.
        """
        name, source = self.info.name, self._get_split_files(split).digest
        if corruption == CLEAN:
            return DataIdentity(dataset=name, source=source, origin="clean")
        precomputed = self._find_precomputed(corruption, split)
        if precomputed is None:
            return DataIdentity(
                dataset=name,
                source=source,
                origin="generated",
                constants=self.constants,
                generator_version=get_corruption(corruption).version,
                seed=self.seed,
            )
        if not precomputed.verified:
            # Files without a published checksum are identified by their own digests.
            digests = " ".join(cell.digest for _, cell in sorted(precomputed.cells.items()))
            source += f"+{hashlib.sha256(digests.encode()).hexdigest()[:12]}"
        if precomputed.origin == "external":
            return DataIdentity(dataset=name, source=source, origin="external")
        return DataIdentity(
            dataset=name, source=source, origin="published", constants=self.constants
        )

    def _resolve_constants(self, constants: str) -> Constants | None:
        resolved = resolve_constants(constants, self.info.height or 0, self.info.width or 0)
        return None if self.info.height is None else resolved

    def _format_variant(self, split: str, corruption: str) -> str:
        """Return the `CacheKey.variant` of a generated corruption."""
        digest, version = self._get_split_files(split).digest, get_corruption(corruption).version
        fields = (split, digest, self.constants, f"v{version}", f"seed{self.seed}")
        return "-".join(filter(None, fields))

    def _map_clean_targets(self, split: str) -> Targets:
        return self._map_artifact(self._get_split_files(split).labels)

    def _map_artifact(self, key: str) -> Samples:
        return map_array(self._store.artifacts.get_local_path(key))

    def _get_split_files(self, split: str) -> SplitFiles:
        if split not in get_args(Split):
            raise create_unknown_name_error("split", split, get_args(Split))
        name = self.info.name
        if self._manifest is None:
            self._manifest = ensure_clean_dataset(self._store, name, self._progress_callback)
            self.info = get_dataset_info(name, self._store.settings)
        files = self._manifest.splits.get("train" if split == "train" else "test")
        if files is None:
            raise DataMissingError(
                f"{name} has test images only. To train on it, run `jsnorm data import "
                f"PATH --name {name} --replace` on data with a training split."
            )
        return files

    def _get_clean_key(self, split: str) -> str:
        key = self._get_split_files(split).images
        if key is None:
            raise DataMissingError(
                f"{self.info.name} has corrupted images only. Add the clean ones with "
                f"`jsnorm data import PATH --name {self.info.name}`."
            )
        return key

    def _resolve_range(self, split: str, start: int, stop: int | None) -> tuple[int, int]:
        size = self._get_split_files(split).size
        stop = size if stop is None else stop
        if not 0 <= start <= stop <= size:
            raise InvalidInputError(
                f"images [{start}, {stop}) is not a range within the size {size} of split "
                f"{split!r} in dataset {self.info.name!r}"
            )
        return int(start), int(stop)

    def _find_precomputed(self, corruption: str, split: str) -> PrecomputedCorruption | None:
        """Validate `corruption`, and return its files, or None if it is clean or generated."""
        if corruption == CLEAN:
            return None
        resolve_corruption(corruption, self.modality)
        if split != "test" or not self._uses_precomputed:
            return None
        if corruption not in self._precomputed_by_name:
            name = self.info.name
            precomputed = (
                ensure_published_corruption(self._store, name, corruption, self._progress_callback)
                if self.origin == "published"
                else self._store.get_precomputed(name, corruption)
            )
            if precomputed and precomputed.labels not in (
                None,
                self._get_split_files(split).labels,
            ):
                raise DataMissingError(
                    f"The labels of the imported {corruption} differ from those of {name}. Run "
                    "`jsnorm data import PATH --replace` on the matching files."
                )
            self._precomputed_by_name[corruption] = precomputed
        return self._precomputed_by_name[corruption]

    def _get_precomputed_cell(
        self, precomputed: PrecomputedCorruption, severity: int
    ) -> PrecomputedCell:
        check_severity(severity)
        if severity not in precomputed.cells:
            raise DataMissingError(
                f"The imported {precomputed.corruption} of {self.info.name} lacks severity "
                f"{severity}. Add it with `jsnorm data import PATH`, or set origin to generated."
            )
        return precomputed.cells[severity]
