"""Compute the data of a comparison's charts."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from jsnorm.analysis.family import Analysis, Family
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.schemas.comparisons import (
    ChartData,
    CleanCorruptedScores,
    DifferenceSeries,
    Profile,
    Reliability,
    ScoreGrid,
    Series,
)
from jsnorm.schemas.queries import Factor
from jsnorm.schemas.records import CLEAN
from jsnorm.statistics.outcomes import to_nullable_list
from jsnorm.statistics.seed_tests import estimate_means


def build_chart_data(
    analysis: Analysis,
    families: Mapping[Factor, Family],
    baselines: list[str],
    charted_labels: Container[str],
) -> ChartData:
    indices = [
        i
        for i, method in enumerate(analysis.score_matrix.methods)
        if method.label in charted_labels
    ]
    corrupted = [key for key in analysis.score_matrix.available_cells if key[0] != CLEAN]
    return ChartData(
        profiles={factor: _build_profile(family, indices) for factor, family in families.items()},
        grid=_build_grid(analysis, indices),
        clean_against_corrupted=_collect_clean_and_corrupted(analysis.score_matrix, charted_labels),
        reliability=[],
        corruptions=list(dict.fromkeys(name for name, _ in corrupted)),
        severities=sorted({severity for _, severity in corrupted}),
        baselines=baselines,
    )


def _build_profile(family: Family, indices: list[int]) -> Profile:
    estimates, outcomes, designs = family.estimates, family.outcomes, family.analysis.designs
    methods = [family.analysis.score_matrix.methods[index] for index in indices]
    charted_methods = set(methods)
    return Profile(
        levels=family.levels,
        methods=[
            Series(
                method=method.label,
                mean=to_nullable_list(estimates.mean[index]),
                ci_low=to_nullable_list(estimates.ci_low[index]),
                ci_high=to_nullable_list(estimates.ci_high[index]),
            )
            for index, method in zip(indices, methods, strict=True)
        ],
        comparisons=[
            DifferenceSeries(
                method=design.method.label,
                baseline=design.baseline.label,
                difference=to_nullable_list(outcomes.difference[index]),
                ci_low=to_nullable_list(outcomes.ci_low[index]),
                ci_high=to_nullable_list(outcomes.ci_high[index]),
                p_adjusted=to_nullable_list(family.p_adjusted[index]),
                verdict=family.verdicts[index].tolist(),
            )
            for index, design in enumerate(designs)
            if design.method in charted_methods
        ],
    )


def _build_grid(analysis: Analysis, indices: list[int]) -> ScoreGrid:
    matrix = analysis.score_matrix
    columns = {
        cell[:2]: [column] for column, cell in enumerate(matrix.cells[: matrix.selected_count])
    }
    corruptions = list(dict.fromkeys(name for name, _ in columns))
    severities = sorted({severity for _, severity in columns})
    levels = [columns.get((name, severity), []) for name in corruptions for severity in severities]
    means = estimate_means(matrix.values, [len(method.samples) for method in matrix.methods]).mean[
        indices
    ]
    scored = analysis.create_scorer(levels)(means)
    grids = to_nullable_list(scored.reshape(len(means), len(corruptions), len(severities)))
    return ScoreGrid(
        corruptions=corruptions,
        severities=severities,
        means={matrix.methods[i].label: grid for i, grid in zip(indices, grids, strict=True)},
    )


def _collect_clean_and_corrupted(
    matrix: ScoreMatrix, charted_labels: Container[str]
) -> list[CleanCorruptedScores]:
    columns = [column for column in range(matrix.selected_count) if column != matrix.clean_index]
    if matrix.clean_index is None or not columns:
        return []
    clean = matrix.values[:, matrix.clean_index].tolist()
    corrupted = matrix.values[:, columns].mean(1).tolist()
    return [
        CleanCorruptedScores(method=method.label, clean=clean[rows], corrupted=corrupted[rows])
        for method, rows in matrix.rows.items()
        if method.label in charted_labels
    ]


def pool_reliability(method: str, sums: Sequence[bytes]) -> list[Reliability]:
    """Pool the seeds' packed `sums`.

    Their axes are: clean or corrupted; sample count, confidence or correct count; bin.
    """
    if len(set(map(len, sums))) != 1:
        return []
    total = np.frombuffer(b"".join(sums), "<f8").reshape(len(sums), 2, 3, -1).sum(0)
    with np.errstate(invalid="ignore"):
        means = to_nullable_list(total[:, 1:] / total[:, :1])
    return [
        Reliability(
            method=method,
            data=data,
            seeds=len(sums),
            counts=counts,
            confidence=confidence,
            accuracy=accuracy,
        )
        for data, counts, (confidence, accuracy) in zip(
            ("clean", "corrupted"), total[:, 0].tolist(), means, strict=True
        )
        if any(counts)
    ]
