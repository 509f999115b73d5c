"""Tests of single checkpoints, whose unit is the image with all its cells."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from jsnorm.analysis.pooling import PooledMethod
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.analysis.scoring import AffineScorer
from jsnorm.core.errors import InvalidInputError
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics.bounded_mean import BoundedMeans, build_histogram, compare_histograms
from jsnorm.statistics.outcomes import Floats, Outcomes

MIN_IMAGE_COUNT = 30
MAX_RESULTS = 20_000
PackedCorrectness = NDArray[np.uint8]
"""One row for each of the score matrix's leading cells, with one bit for each image."""


def collect_correctness(
    matrix: ScoreMatrix, needs_clean: bool
) -> dict[PooledMethod, PackedCorrectness]:
    """Return the per-image correctness of each method that is a single checkpoint."""
    cell_count = len(matrix.cells) if needs_clean else matrix.selected_count
    ranges = {(cell.first_image, cell.images or 0) for cell in matrix.cells[:cell_count]}
    if len(ranges) != 1 or ranges.pop()[1] < MIN_IMAGE_COUNT:
        return {}
    correctness = {
        method: bits
        for method in matrix.methods
        if (bits := _collect_bits(matrix, method, cell_count)) is not None
    }
    if len(correctness) * len(matrix.cells) > MAX_RESULTS:
        raise InvalidInputError(
            f"at most {MAX_RESULTS:,} results of checkpoints are resampled at once; "
            "choose fewer methods, corruptions or severities"
        )
    return correctness


def _collect_bits(
    matrix: ScoreMatrix, method: PooledMethod, cell_count: int
) -> PackedCorrectness | None:
    # Seeds that change no score, as without adaptation, are copies of one result.
    if not method.samples or method.missing or np.ptp(matrix.values[matrix.rows[method]], 0).any():
        return None
    runs = next(iter(method.samples.values()))
    locations = (matrix.locate_cell(runs, cell) for cell in matrix.cells[:cell_count])
    bits = []
    for run, position in locations:
        if not (cell_bits := (run.correct or {}).get(position)):
            return None
        bits.append(cell_bits)
    return np.frombuffer(b"".join(bits), np.uint8).reshape(cell_count, -1)


class ImageScores:
    """Each checkpoint's metric on each image, at the levels of `scorer`.

    An image's results are correlated across corruptions, so its cells are one observation.
    """

    def __init__(
        self,
        correctness: Mapping[PooledMethod, PackedCorrectness],
        image_count: int,
        scorer: AffineScorer,
    ) -> None:
        self._correctness, self._image_count = correctness, image_count
        self._offsets = scorer.offsets
        self._weights = scorer.weights.T

    def compute_intervals(self, methods: Sequence[PooledMethod]) -> tuple[Floats, Floats]:
        """Return the 95% interval of each method's mean, as (methods, levels)."""
        means = BoundedMeans(
            [build_histogram(row) for method in methods for row in self._score_images(method)],
            np.tile(self._weights.clip(max=0).sum(1), len(methods)),
            np.tile(self._weights.clip(min=0).sum(1), len(methods)),
        )
        low, high = (
            end.reshape(len(methods), -1) for end in means.compute_interval(SIGNIFICANCE_LEVEL)
        )
        return low + self._offsets, high + self._offsets

    def compare_pairs(
        self, pairs: Sequence[tuple[PooledMethod, PooledMethod]], difference: Floats, margin: float
    ) -> Outcomes:
        """Test each pair's `difference`, which is (pairs, levels)."""
        score_baseline = lru_cache(1)(self._score_images)
        histograms = [
            build_histogram(row)
            for method, baseline in pairs
            for row in self._score_images(method) - score_baseline(baseline)
        ]
        bound = np.tile(np.abs(self._weights).sum(1), len(pairs))
        return compare_histograms(histograms, difference.ravel(), bound, margin)

    def _score_images(self, method: PooledMethod) -> Floats:
        """Return (levels, images), without the scorer's offsets."""
        correct = np.unpackbits(self._correctness[method], axis=1, count=self._image_count)
        scores: Floats = self._weights[:, : len(correct)] @ correct.astype(float)
        return scores
