"""Check verdicts against the candidates that tuning did not select.

Selection is noisy, so a method can lose only because it got the wrong candidate. A verdict stands
if the gap is still significant after subtracting what each other candidate of the losing side
gains under the job's own corruptions, with the uncertainty of that gain. Comparing the point
estimates alone lets false verdicts reach 13% in tests/analysis/test_tuning_check.py.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from jsnorm.analysis.pooling import PooledMethod
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.analysis.scoring import AffineScorer
from jsnorm.schemas.comparisons import Metric
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics.outcomes import Floats


class Alternatives(NamedTuple):
    """A method's best candidate other than the selected one, for each level."""

    method: PooledMethod
    values: list[dict[str, Any]]
    gain: Floats
    """Its improvement over the selected candidate; negative if it scored worse."""
    standard_error: Floats


def find_alternatives(
    method: PooledMethod, matrix: ScoreMatrix, metric: Metric, scorer: AffineScorer, std: Floats
) -> Alternatives | None:
    """`std` is that of the method's compared seeds. Return None if there is no alternative."""
    if (tuning := method.tuning) is None or metric.stored_metric not in tuning.cell_scores:
        return None
    rows, selected_index = tuning.cell_scores[metric.stored_metric], tuning.selected_index
    others = [index for index, row in enumerate(rows) if row and index != selected_index]
    if not others:
        return None
    changes = np.array([rows[index] for index in others]) - np.array(rows[selected_index])
    # A cell that tuning did not score takes the appended column of zeros.
    positions = {cell: position for position, cell in enumerate(tuning.cells)}
    columns = [positions.get((cell.corruption, cell.severity), -1) for cell in matrix.cells]
    gains = np.pad(changes, [(0, 0), (0, 1)])[:, columns] @ scorer.weights
    gains *= -1 if metric.lower_is_better else 1
    values = [tuning.candidates[others[index]].values for index in gains.argmax(0)]
    return Alternatives(method, values, gains.max(0), std * np.sqrt(2 / len(tuning.seeds)))


def could_close_gap(
    alternatives: Alternatives, gap: Floats, gap_standard_error: Floats, seed_count: int
) -> NDArray[np.bool_]:
    """Return, for each level, whether a one-sided t-test fails to show that `gap` remains."""
    standard_error = np.hypot(gap_standard_error, alternatives.standard_error)
    critical_value = stdtrit(seed_count - 1, 1 - SIGNIFICANCE_LEVEL)
    return np.asarray(gap - alternatives.gain <= critical_value * standard_error)
