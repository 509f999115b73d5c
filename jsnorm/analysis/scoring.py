"""Compute a metric from stored scores, over all cells or over each level of a factor.

Every metric is affine in the stored scores, so one matrix product serves seeds and images.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import SEVERITIES, find_corruption
from jsnorm.core.registries.metrics import ReferenceDefinition
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.comparisons import Metric
from jsnorm.schemas.queries import Factor
from jsnorm.statistics.outcomes import Floats


def get_reference_scores(
    reference: ReferenceDefinition, cells: Sequence[Cell], metric: Metric
) -> Floats:
    """Return the value of `metric.stored_metric` that `reference` has in each cell."""
    for cell in cells:
        if not cell.is_clean and cell.corruption not in reference.errors:
            raise InvalidInputError(f"{reference.title}'s error on {cell.corruption} is not known")
    errors = np.array(
        [
            reference.clean_error
            if cell.is_clean
            else reference.errors[cell.corruption][cell.severity - 1]
            for cell in cells
        ]
    )
    return 1 - errors if metric.is_complement else errors


@dataclass(frozen=True)
class AffineScorer:
    weights: Floats
    """(cells, levels)"""
    offsets: Floats
    """NaN for a level where the metric is undefined."""

    def __call__(self, values: Floats) -> Floats:
        return values @ self.weights + self.offsets


def group_columns_by_level(matrix: ScoreMatrix, factor: Factor) -> dict[str, list[int]]:
    """Return the columns of each level."""
    levels = defaultdict(list)
    for column, cell in enumerate(matrix.cells[: matrix.selected_count]):
        levels[_get_level(cell, factor)].append(column)
    return dict(sorted(levels.items()) if factor == "severity" else levels)


def has_all_severities(matrix: ScoreMatrix, columns: Sequence[int]) -> bool:
    """Return whether `columns` has every severity of each corruption among them."""
    counts = Counter(matrix.cells[column].corruption for column in columns)
    return all(count == len(SEVERITIES) for count in counts.values())


def _get_level(cell: Cell, factor: Factor) -> str:
    if factor == "severity":
        return str(cell.severity)
    if factor == "corruption" or cell.is_clean:
        return cell.corruption
    definition = find_corruption(cell.corruption)
    return definition.group if definition else "other"


def create_scorer(
    matrix: ScoreMatrix, metric: Metric, levels: Sequence[Sequence[int]], reference: Floats | None
) -> AffineScorer:
    """`reference` has the stored score, in each cell, of the method that normalizes `metric`."""
    weights = np.zeros((len(matrix.cells), len(levels)))
    offsets = np.zeros(len(levels))
    for level, columns in enumerate(map(list, levels)):
        cell_weights = _compute_cell_weights(matrix, metric, columns, reference)
        if cell_weights is None:
            offsets[level] = np.nan
            continue
        sign = -1 if metric.is_complement else 1
        weights[columns, level] = sign * cell_weights
        if metric.is_relative_to_clean:
            weights[matrix.clean_index, level] -= sign * cell_weights.sum()
        elif metric.is_complement:
            offsets[level] = cell_weights.sum()
    return AffineScorer(weights, offsets)


def _compute_cell_weights(
    matrix: ScoreMatrix, metric: Metric, columns: list[int], reference: Floats | None
) -> Floats | None:
    """Return each cell's weight: in mCE, 1 / the reference's summed error on its corruption."""
    if not columns or (metric.is_normalized and reference is None):
        return None
    if reference is None:
        return np.full(len(columns), 1 / len(columns))
    errors = 1 - reference if metric.is_complement else reference
    if metric.is_relative_to_clean:
        errors = errors - errors[matrix.clean_index]
    names = [matrix.cells[column].corruption for column in columns]
    totals = dict.fromkeys(names, 0.0)
    for name, column in zip(names, columns, strict=True):
        totals[name] += float(errors[column])
    # Dividing by a negative sum would invert the metric's direction.
    if min(totals.values()) < 1e-12:
        return None
    return np.array([1 / (totals[name] * len(totals)) for name in names])
