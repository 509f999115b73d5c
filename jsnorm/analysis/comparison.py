"""Analyze a study: pool the methods, align their cells and run the tests."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from jsnorm.analysis import baselines, scoring
from jsnorm.analysis.design import create_design, find_picked_points
from jsnorm.analysis.family import Analysis, Family, run_family
from jsnorm.analysis.image_tests import collect_correctness
from jsnorm.analysis.pooling import PooledMethod, pool_methods
from jsnorm.analysis.references import check_reference, find_standard_reference
from jsnorm.analysis.score_matrix import ScoreMatrix, build_score_matrix
from jsnorm.analysis.study import Study
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.metrics import ReferenceDefinition, list_references
from jsnorm.core.wording import format_list
from jsnorm.schemas.comparisons import Metric, Omnibus, list_task_metrics, resolve_metric
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL, CompareQuery, Factor
from jsnorm.statistics.outcomes import Floats
from jsnorm.statistics.seed_tests import run_friedman_test

MAX_BREAKDOWN_TESTS = 100_000
Reference = PooledMethod | ReferenceDefinition


@dataclass
class StudyResult:
    overall: Family
    families: dict[Factor, Family]
    omnibus: Omnibus | None
    baseline: str
    baseline_names: list[str]
    """The valid values of `CompareQuery.baseline`."""
    reference_name: str | None


def analyze_study(study: Study, query: CompareQuery, all_factors: bool = False) -> StudyResult:
    """Test each method overall and by each factor of `query.by`, or by `all_factors`."""
    metric, pooled = resolve_metric(study.task, query.metric), pool_methods(study)
    baseline = query.baseline or baselines.get_default_baseline(pooled)
    reference = _resolve_reference(study, pooled, query, metric) if metric.is_normalized else None
    methods, pairs = _filter_methods(
        pooled, baselines.pair_with_baselines(pooled, baseline), query, reference
    )
    matrix = build_score_matrix(study, methods, metric, query.corruption, query.severity)
    if not matrix.cells and any(run.layout for m in methods for p in m.parts for run in p.runs):
        primary = resolve_metric(study.task, None)
        raise InvalidInputError(f"these results have no {metric.title}; use the {primary.title}")
    correctness = collect_correctness(matrix, metric.is_relative_to_clean)
    designs = [create_design(matrix, *pair, query.test, correctness, study.jobs) for pair in pairs]
    if picked := find_picked_points(study, pooled, query, metric):
        designs = [
            replace(d, exploratory=True, is_picked=True) if picked & {d.method, d.baseline} else d
            for d in designs
        ]
    reference_scores = _get_reference_scores(matrix, reference, metric)
    has_means = isinstance(reference, ReferenceDefinition) and reference.has_only_severity_means
    if has_means and not scoring.has_all_severities(matrix, range(matrix.selected_count)):
        raise InvalidInputError(
            f"the published reference for the {metric.title} has only means over all five "
            "severities; evaluate and select all five, or name a method as the reference"
        )
    analysis = Analysis(
        matrix, query, metric, reference_scores, correctness, designs, study.finished, has_means
    )
    factor_levels = {
        factor: scoring.group_columns_by_level(matrix, factor)
        for factor in (get_args(Factor) if all_factors else query.by)
    }
    _check_size(analysis, factor_levels)

    overall = run_family(analysis, {"all": range(matrix.selected_count)})
    reference_name = None
    if reference is not None:
        reference_name = reference.label if isinstance(reference, PooledMethod) else reference.name
    if reference_scores is not None and np.isnan(overall.seed_scores).any():
        alternatives = format_list(m.name for m in list_task_metrics(study.task, False))
        raise InvalidInputError(
            f"the {metric.title} is undefined: on some corruption {reference_name} has no error"
            f"{' beyond its clean error' * metric.is_relative_to_clean}; choose other corruptions, "
            f"or one of the metrics {alternatives}"
        )
    omnibus = _run_omnibus_test(overall) if query.test == "friedman" else None
    families = {factor: run_family(analysis, levels) for factor, levels in factor_levels.items()}
    for family in (overall, *families.values()):
        family.omnibus_passed = omnibus is None or (
            omnibus.p_value is not None and omnibus.p_value <= SIGNIFICANCE_LEVEL
        )
    baseline_names = baselines.list_baseline_names(pooled)
    return StudyResult(overall, families, omnibus, baseline, baseline_names, reference_name)


def _resolve_reference(
    study: Study, methods: list[PooledMethod], query: CompareQuery, metric: Metric
) -> Reference:
    standard = find_standard_reference(study)
    name = query.reference or (standard.name if standard else query.baseline)
    if name is None:
        raise InvalidInputError(
            f"{study.dataset} has no standard reference for the {metric.title}: "
            "name a baseline or a reference method, or compare a metric that is not normalized"
        )
    published = list_references(lambda r: r.task == study.task and r.name == name.lower())
    if published and (standard or all(method.label != name for method in methods)):
        check_reference(published[0], study)
        return published[0]
    return baselines.find_methods(methods, name, "reference")[0]


def _filter_methods(
    methods: list[PooledMethod],
    pairs: list[baselines.MethodPair],
    query: CompareQuery,
    reference: Reference | None,
) -> tuple[list[PooledMethod], list[baselines.MethodPair]]:
    if not query.method:
        return methods, pairs
    selected = baselines.select_methods(methods, query.method)
    pairs = [pair for pair in pairs if pair[0] in selected]
    selected.update(baseline for _, baseline in pairs)
    return [method for method in methods if method in selected or method is reference], pairs


def _get_reference_scores(
    matrix: ScoreMatrix, reference: Reference | None, metric: Metric
) -> Floats | None:
    if isinstance(reference, PooledMethod):
        return matrix.values[matrix.rows[reference]].mean(0) if reference.samples else None
    return scoring.get_reference_scores(reference, matrix.cells, metric) if reference else None


def _check_size(analysis: Analysis, factor_levels: Mapping[Factor, Sized]) -> None:
    """Reject a comparison past a limit before any of its tests runs."""
    for factor in analysis.query.by:
        if len(factor_levels[factor]) * len(analysis.designs) > MAX_BREAKDOWN_TESTS:
            raise InvalidInputError(
                f"a breakdown holds at most {MAX_BREAKDOWN_TESTS:,} tests; choose fewer methods"
            )
    analysis.check_cost(max([1, *map(len, factor_levels.values())]))


def _run_omnibus_test(overall: Family) -> Omnibus:
    matrix, metric = overall.analysis.score_matrix, overall.analysis.metric
    if len(matrix.methods) < 3:
        raise InvalidInputError(
            "Friedman's test needs three methods or more; for two, use wilcoxon"
        )
    methods = [method for method in matrix.methods if method.samples]
    seeds = set.intersection(*(set(method.samples) for method in methods)) if methods else set()
    if len(methods) < 3 or not seeds or np.isnan(overall.seed_scores).any():
        return Omnibus(statistic=None, p_value=None, n=len(seeds), mean_ranks={})
    values = np.array(
        [
            overall.seed_scores[matrix.rows[m], 0][[seed in seeds for seed in m.samples]]
            for m in methods
        ]
    )
    statistic, p, ranks = run_friedman_test(values if metric.lower_is_better else -values)
    mean_ranks = {method.label: rank for method, rank in zip(methods, ranks.tolist(), strict=True)}
    return Omnibus(statistic=statistic, p_value=p, n=len(seeds), mean_ranks=mean_ranks)
