"""Recover the order in which the user supplied the test samples, which an import may shuffle."""

import numpy as np

from jsnorm.data.arrays import Labels, Targets
from jsnorm.data.importers.labels import create_permutation, is_grouped_by_class
from jsnorm.schemas.datasets import Manifest


def compute_source_positions(manifest: Manifest, targets: Targets) -> Labels:
    """Return values that sort the stored test samples, with `targets`, into their first order."""
    preparation, count = manifest.preparation, len(targets)
    if preparation.shuffle_seed is None or preparation.keeps_test_order:
        return np.arange(count)
    if targets.ndim > 1:  # Masks are always shuffled, and the test split is then cut off.
        has_one_source = preparation.test_fraction is not None
        total_count = sum(s.size for s in manifest.splits.values()) if has_one_source else count
        return create_permutation(total_count, preparation.shuffle_seed)[:count]
    positions = create_permutation(count, preparation.shuffle_seed)
    # A manifest from before `keeps_test_order` does not say which split was shuffled.
    is_shuffled = (
        manifest.listing
        or len(manifest.splits) == 1
        or is_grouped_by_class(targets[positions.argsort()])
    )
    return positions if is_shuffled else np.arange(count)
