"""Select the samples of each training step. They depend only on the seed and the epoch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from jsnorm.data.arrays import Samples, Targets
from jsnorm.kernels.self_check import verify_fast_path
from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.base import Indices
from jsnorm.training.device import copy_to_device, get_torch_dtype

UPLOAD_BYTES = 2**24
MAX_RESIDENT_FRACTION = 0.05
"""The samples are kept on a GPU if they take at most this fraction of its free memory."""

type ParameterSource = Callable[[Generator, int], list[NDArray[np.float64]]]
"""Draws further columns of `Batch.random_values` for a number of samples."""


class Batch(NamedTuple):
    samples: Tensor
    """In the dataset's dtype and layout."""
    targets: Tensor
    random_values: Tensor
    """Row `i` determines the augmentation of sample `i`."""


class BatchSampler:
    """Draws full batches. `versions[corruption][severity]` holds a version of every sample.

    With `indices`, only those samples are drawn. `moved_targets` replaces `targets` for some
    versions, by their index in the flattened list.
    """

    def __init__(
        self,
        versions: Sequence[Sequence[Samples]],
        targets: Targets,
        spec: TrainSpec,
        seed: int,
        random_value_count: int,
        indices: Indices | None = None,
        moved_targets: Mapping[int, Targets] | None = None,
    ) -> None:
        self._moved_targets = moved_targets or {}
        self._indices = np.arange(len(targets)) if indices is None else indices
        self._sources = [*severities for severities in versions]
        self._severity_counts = np.array([len(severities) for severities in versions])
        self._targets, self._seed, self._random_value_count = targets, seed, random_value_count
        self._batches_per_corruption = spec.batches_per_corruption
        self.batch_size = min(spec.batch_size, len(self._indices))
        self.steps_per_epoch = (
            spec.batches_per_corruption * len(versions)
            if spec.batches_per_corruption
            else len(self._indices) // self.batch_size
        )
        self._resident_samples: Tensor | None = None

    @contextmanager
    def keep_on_device(self, device: torch.device) -> Iterator[None]:
        """Within this context, gather from a copy of the samples on `device`, if they fit."""
        byte_count = sum(source.nbytes for source in self._sources)
        if (
            device.type == "cuda"
            and byte_count <= MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]
            and verify_resident_images(device)
        ):
            self._upload_samples(device)
        try:
            yield
        finally:
            self._resident_samples = None

    def _upload_samples(self, device: torch.device) -> None:
        shape = len(self._sources), *self._sources[0].shape
        dtype = get_torch_dtype(self._sources[0])
        self._resident_samples = torch.empty(shape, dtype=dtype, device=device)
        chunk_size = max(1, UPLOAD_BYTES // self._sources[0][0].nbytes)
        for source, destination in zip(self._sources, self._resident_samples, strict=True):
            for start in range(0, len(source), chunk_size):
                chunk = slice(start, start + chunk_size)
                destination[chunk] = copy_to_device(source[chunk], device)

    def iterate_epoch(
        self, epoch: int, device: torch.device, draw_parameters: ParameterSource = lambda *_: []
    ) -> Iterator[Batch]:
        """Yield the batches. Many are gathered and uploaded at once, while the device computes."""
        rng = np.random.default_rng([self._seed, epoch])
        rows, corruptions = self._draw_rows(rng)
        source_offsets = np.cumsum(self._severity_counts) - self._severity_counts
        sources = source_offsets[corruptions] + rng.integers(self._severity_counts[corruptions])
        random_values = rng.random((len(rows), self._random_value_count), np.float32)
        batch_bytes = self.batch_size * self._sources[0][0].nbytes
        chunk_size = self.batch_size * max(1, UPLOAD_BYTES // batch_bytes)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            if self._resident_samples is None:
                samples = copy_to_device(self._gather_samples(sources[chunk], rows[chunk]), device)
            else:
                indices = copy_to_device(sources[chunk] * len(self._targets) + rows[chunk], device)
                samples = self._resident_samples.flatten(0, 1).index_select(0, indices)
            columns: list[NDArray[Any]] = [
                random_values[chunk],
                *draw_parameters(rng, len(samples)),
            ]
            tensors = (
                samples,
                copy_to_device(self._gather_targets(sources[chunk], rows[chunk]), device),
                copy_to_device(np.hstack(columns, dtype=np.float32), device),
            )
            fields = [tensor.split(self.batch_size) for tensor in tensors]
            yield from map(Batch, *fields, strict=True)

    def _draw_rows(self, rng: Generator) -> tuple[Indices, Indices]:
        """Return the row and the corruption index of each sample in an epoch."""
        corruption_count, batch_count = len(self._severity_counts), self._batches_per_corruption
        if batch_count is None:
            rows = self._shuffle_rows(rng, self.steps_per_epoch)
            return rows, rng.integers(corruption_count, size=len(rows))
        rows = np.concatenate([self._shuffle_rows(rng, batch_count) for _ in self._severity_counts])
        return rows, rng.permutation(corruption_count).repeat(batch_count * self.batch_size)

    def _shuffle_rows(self, rng: Generator, batch_count: int) -> Indices:
        row_count = len(self._indices)
        usable_count = row_count - row_count % self.batch_size
        pass_count = -(-batch_count * self.batch_size // usable_count)
        permutations = [rng.permutation(row_count)[:usable_count] for _ in range(pass_count)]
        return self._indices[np.concatenate(permutations)[: batch_count * self.batch_size]]

    def _gather_targets(self, sources: Indices, rows: Indices) -> Targets:
        targets = self._targets[rows]
        for source, moved_targets in self._moved_targets.items():
            mask = sources == source
            targets[mask] = moved_targets[rows[mask]]
        return targets

    def _gather_samples(self, sources: Indices, rows: Indices) -> Samples:
        if len(self._sources) == 1:
            return self._sources[0][rows]
        samples = np.empty((len(rows), *self._sources[0].shape[1:]), self._sources[0].dtype)
        for source in np.unique(sources):
            mask = sources == source
            samples[mask] = self._sources[source][rows[mask]]
        return samples


def verify_resident_images(device: torch.device) -> bool:
    """Return whether batches gathered on `device` equal those gathered on the host."""
    return verify_fast_path("resident_images", device, _check_resident_images)


def _check_resident_images(device: torch.device) -> None:
    images = np.random.default_rng(0).integers(256, size=(3, 20, 4, 4, 3), dtype=np.uint8)
    spec = TrainSpec.model_validate({"batch_size": 8})
    sampler = BatchSampler([[images[0]], [images[1], images[2]]], np.arange(20), spec, 0, 1)
    expected = list(sampler.iterate_epoch(1, device))
    sampler._upload_samples(device)
    torch.testing.assert_close(list(sampler.iterate_epoch(1, device)), expected, rtol=0, atol=0)
