"""Test every pair at every level of one factor, and correct them as one family."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jsnorm.analysis.design import ComparisonDesign
from jsnorm.analysis.image_tests import ImageScores, PackedCorrectness
from jsnorm.analysis.pooling import PooledMethod
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.analysis.scoring import AffineScorer, create_scorer, has_all_severities
from jsnorm.analysis.tuning_check import Alternatives, could_close_gap, find_alternatives
from jsnorm.analysis.unpaired_tests import compare_unpaired
from jsnorm.schemas.comparisons import Metric
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL, CompareQuery
from jsnorm.statistics import resampling
from jsnorm.statistics.outcomes import Estimates, Floats, Outcomes
from jsnorm.statistics.resolution import infer_grid_spacing
from jsnorm.statistics.seed_tests import adjust_p_values, compare_paired, estimate_means


@dataclass
class Analysis:
    """The inputs that all families of one comparison share."""

    score_matrix: ScoreMatrix
    query: CompareQuery
    metric: Metric
    reference: Floats | None
    image_correctness: Mapping[PooledMethod, PackedCorrectness]
    """The single checkpoints, which are tested over images."""
    designs: list[ComparisonDesign]
    is_finished: bool
    requires_all_severities: bool = False
    """Whether `reference` has only each corruption's mean over the severities."""

    def create_scorer(self, levels: Iterable[Sequence[int]]) -> AffineScorer:
        """A level that the reference cannot normalize is undefined."""
        matrix = self.score_matrix
        if self.requires_all_severities:
            levels = [columns if has_all_severities(matrix, columns) else [] for columns in levels]
        return create_scorer(matrix, self.metric, list(levels), self.reference)

    @cached_property
    def resolution(self) -> float:
        """The smallest possible change in a cell's score: one sample, if the count is known."""
        cells = self.score_matrix.cells[: self.score_matrix.selected_count]
        sample_count = min((cell.images or 0 for cell in cells), default=0)
        if sample_count and self.metric.is_mean_correctness:
            return 1 / sample_count
        return infer_grid_spacing(self.score_matrix.values)

    def check_cost(self, level_count: int) -> None:
        """Reject a family of `level_count` levels that is too large to resample."""
        row_counts = Counter[resampling.Shape]()
        for design in self.designs:
            if design.test:
                shape = design.test, design.paired, len(design.rows), len(design.baseline_rows)
                row_counts[shape] += level_count
        resampling.check_cost(row_counts)


@dataclass
class Family:
    """One family of hypotheses. `outcomes` and the arrays after it are (designs, levels)."""

    analysis: Analysis
    levels: list[str]
    seed_scores: Floats
    """(rows of the score matrix, levels)"""
    estimates: Estimates
    outcomes: Outcomes
    p_adjusted: Floats
    p_equivalence: Floats
    can_reach_level: NDArray[np.bool_]
    alternatives: dict[PooledMethod, Alternatives]
    omnibus_passed: bool = True
    """False where Friedman's test, which comes first, finds no difference."""

    @cached_property
    def per_test_alpha(self) -> float:
        """The level that the best hypothesis of the family has to reach."""
        return SIGNIFICANCE_LEVEL / max(1, int((~np.isnan(self.outcomes.p)).sum()))

    @cached_property
    def unguarded_verdicts(self) -> NDArray[np.str_]:
        """The verdicts before unfinished and failed runs are taken into account."""
        gain = self.outcomes.direction * (-1 if self.analysis.metric.lower_is_better else 1)
        agrees = self.outcomes.direction == np.sign(self.outcomes.difference)
        significant = (self.p_adjusted <= SIGNIFICANCE_LEVEL) & agrees & self.omnibus_passed
        return np.select(
            [
                significant & (gain > 0),
                significant & (gain < 0),
                self.p_equivalence <= SIGNIFICANCE_LEVEL,
            ],
            ["better", "worse", "equivalent"],
            "inconclusive",
        )

    @cached_property
    def tuning_objections(self) -> dict[tuple[int, int], Alternatives]:
        """By design and level, the alternatives that could overturn an unguarded verdict."""
        objections: dict[tuple[int, int], Alternatives] = {}
        sign = -1 if self.analysis.metric.lower_is_better else 1
        for index, design in enumerate(self.analysis.designs if self.alternatives else []):
            verdicts, advantage = (
                self.unguarded_verdicts[index],
                sign * self.outcomes.difference[index],
            )
            seed_count = min(len(design.rows), len(design.baseline_rows))
            standard_error = self.outcomes.difference_std[index] / np.sqrt(max(1, seed_count))
            for side, losing_verdict, gap in (
                (design.baseline, "better", advantage),
                (design.method, "worse", -advantage),
            ):
                if alternatives := self.alternatives.get(side):
                    is_uncertain = could_close_gap(alternatives, gap, standard_error, seed_count)
                    exceeds_margin = alternatives.gain - gap > self.analysis.query.margin
                    is_overturned = (verdicts == losing_verdict) & is_uncertain
                    is_overturned |= (verdicts == "equivalent") & exceeds_margin
                    for level in np.flatnonzero(is_overturned).tolist():
                        objections[index, level] = alternatives
        return objections

    @cached_property
    def verdicts(self) -> NDArray[np.object_]:
        if not self.analysis.is_finished:
            return np.full(self.unguarded_verdicts.shape, None)
        verdicts = self.unguarded_verdicts.astype(object)
        for row, design in zip(verdicts, self.analysis.designs, strict=True):
            # Failures may correlate with low scores, which biases the successful runs upward.
            if design.method.failed:
                row[row != "worse"] = "inconclusive"
            if design.baseline.failed:
                row[row != "better"] = "inconclusive"
        for position in self.tuning_objections:
            verdicts[position] = "inconclusive"
        return verdicts


def run_family(analysis: Analysis, levels: Mapping[str, Sequence[int]]) -> Family:
    matrix, correction = analysis.score_matrix, analysis.query.correction
    scorer = analysis.create_scorer(levels.values())
    seed_scores = scorer(matrix.values)
    estimates = estimate_means(seed_scores, [len(method.samples) for method in matrix.methods])
    # A level where the metric is undefined has no weights.
    max_weights = np.abs(scorer.weights).max(0, initial=0)
    resolution = analysis.resolution * np.where(max_weights > 0, max_weights, np.nan)
    margin = analysis.query.margin
    outcomes = compare_seeds(matrix, analysis.designs, seed_scores, estimates, resolution, margin)
    if analysis.image_correctness and levels:
        image_scores = ImageScores(analysis.image_correctness, matrix.cells[0].images or 0, scorer)
        _compare_images(analysis, image_scores, estimates, outcomes)
    return Family(
        analysis,
        list(levels),
        seed_scores,
        estimates,
        outcomes,
        p_adjusted=adjust_p_values(outcomes.p, correction),
        p_equivalence=adjust_p_values(outcomes.p_equivalence, correction),
        can_reach_level=adjust_p_values(outcomes.min_p, correction) <= SIGNIFICANCE_LEVEL,
        alternatives=_find_all_alternatives(analysis, scorer, estimates),
    )


def _find_all_alternatives(
    analysis: Analysis, scorer: AffineScorer, estimates: Estimates
) -> dict[PooledMethod, Alternatives]:
    matrix = analysis.score_matrix
    results = (
        find_alternatives(method, matrix, analysis.metric, scorer, std)
        for method, std in zip(matrix.methods, estimates.sd, strict=True)
    )
    return {result.method: result for result in results if result}


def compare_seeds(
    matrix: ScoreMatrix,
    designs: Sequence[ComparisonDesign],
    scores: Floats,
    estimates: Estimates,
    resolution: Floats,
    margin: float,
) -> Outcomes:
    """Run the tests over seeds. A design without one gets only its difference."""
    outcomes = Outcomes.create_empty(len(designs), scores.shape[1])
    means = dict(zip(matrix.methods, estimates.mean, strict=True))
    paired_groups, unpaired_groups = defaultdict(list), defaultdict(list)
    for index, design in enumerate(designs):
        if design.test is None or design.test == "image_bootstrap":
            if not design.paired:
                outcomes.difference[index] = means[design.method] - means[design.baseline]
            elif design.rows:
                [row], [baseline_row] = design.rows, design.baseline_rows
                outcomes.difference[index] = scores[row] - scores[baseline_row]
        elif design.paired:
            paired_groups[design.test, len(design.rows)].append(index)
        else:
            unpaired_groups[design.test].append(index)
    for (test, seed_count), indices in paired_groups.items():
        rows = np.array([(designs[i].rows, designs[i].baseline_rows) for i in indices])
        candidate, baseline = scores[rows].transpose(1, 0, 3, 2).reshape(2, -1, seed_count)
        row_resolution = np.tile(resolution, len(indices))
        outcomes.set_rows(
            indices, compare_paired(candidate, baseline, test, row_resolution, margin)
        )
    for indices in unpaired_groups.values():
        group = [designs[i] for i in indices]
        outcomes.set_rows(
            indices, compare_unpaired(matrix, group, scores, estimates, resolution, margin)
        )
    return outcomes


def _compare_images(
    analysis: Analysis, scores: ImageScores, estimates: Estimates, outcomes: Outcomes
) -> None:
    """Fill in the intervals and tests of the single checkpoints."""
    methods, designs = analysis.score_matrix.methods, analysis.designs
    indices = [
        index for index, method in enumerate(methods) if method in analysis.image_correctness
    ]
    intervals = scores.compute_intervals([methods[index] for index in indices])
    estimates.ci_low[indices], estimates.ci_high[indices] = intervals
    if indices := [i for i, design in enumerate(designs) if design.test == "image_bootstrap"]:
        pairs = [(designs[index].method, designs[index].baseline) for index in indices]
        difference, margin = outcomes.difference[indices], analysis.query.margin
        outcomes.set_rows(indices, scores.compare_pairs(pairs, difference, margin))
