"""The order and the batches in which an adapter receives a cell's samples."""

from zlib import crc32

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from jsnorm.data.arrays import Targets
from jsnorm.data.image_sizes import ImageSizes, split_by_size
from jsnorm.tasks.base import Indices


def create_random_state(seed: int, corruption: str, severity: int) -> RandomState:
    """Each cell has its own order, which depends neither on the method nor on the other cells."""
    return RandomState([seed, crc32(corruption.encode()), severity])


def compute_dirichlet_order(
    labels: Targets, concentration: float, chunk_count: int | None, random_state: RandomState
) -> Indices:
    """Divide each class among the chunks in Dirichlet proportions; group each chunk by class."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    chunk_count = chunk_count or len(counts)
    shuffled = random_state.permutation(len(labels))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    chunks, ranks = [], []
    for count in counts:
        proportions = _sample_dirichlet(concentration, chunk_count, random_state)
        boundaries = np.rint(proportions.cumsum()[:-1] * count)
        chunks.append(np.searchsorted(boundaries, np.arange(count), side="right"))
        ranks.append(random_state.random_sample(chunk_count)[chunks[-1]])
    order: Indices = by_class[np.lexsort((np.concatenate(ranks), np.concatenate(chunks)))]
    return order


def _sample_dirichlet(
    concentration: float, size: int, random_state: RandomState
) -> NDArray[np.float64]:
    # In logarithms, since `RandomState.dirichlet` underflows to NaN at a low concentration.
    logarithms = np.log(random_state.standard_gamma(concentration + 1, size))
    logarithms -= random_state.standard_exponential(size) / concentration
    weights = np.exp(logarithms - logarithms.max())
    proportions: NDArray[np.float64] = weights / weights.sum()
    return proportions


def split_into_uniform_batches(
    indices: Indices, batch_size: int, sizes: ImageSizes, is_sequential: bool
) -> list[Indices]:
    """Return batches whose images have one size, in the order of their first images.

    A batch collects images of its size from the whole stream, or if `is_sequential`, only
    consecutive ones.
    """
    if sizes is None:
        return split_into_batches(indices, batch_size)
    if is_sequential:
        groups = np.split(indices, np.flatnonzero(np.diff(sizes[indices], axis=0).any(1)) + 1)
    else:
        groups = split_by_size([indices], sizes)
    batches, positions = [*split_into_batches(g, batch_size) for g in groups], indices.argsort()
    return sorted(batches, key=lambda batch: positions[batch[0]])


def split_into_batches(indices: Indices, batch_size: int) -> list[Indices]:
    """A single trailing sample joins the preceding batch, unless `batch_size` is 1."""
    return np.split(indices, range(batch_size, len(indices) - (batch_size > 1), batch_size))
