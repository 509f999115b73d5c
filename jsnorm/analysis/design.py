"""Choose how a method is tested against its baseline, and whether that test is exploratory."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from jsnorm.analysis.baselines import find_methods, get_norm_name
from jsnorm.analysis.pooling import PooledMethod
from jsnorm.analysis.score_matrix import ScoreMatrix, build_score_matrix
from jsnorm.analysis.scoring import create_scorer
from jsnorm.analysis.study import Study
from jsnorm.core.registries.adapters import get_adapter_name
from jsnorm.schemas.comparisons import AppliedTest, ComparedJob, Metric, resolve_metric
from jsnorm.schemas.queries import CompareQuery, TestName


def is_exploratory(
    method: PooledMethod, baseline: PooledMethod, jobs: Sequence[ComparedJob]
) -> bool:
    return _were_seeds_added(method, baseline) or any(
        _is_invalid_confirmation(job, side)
        for job in jobs
        if job.confirms is not None
        for side in (method, baseline)
    )


def _were_seeds_added(method: PooledMethod, baseline: PooledMethod) -> bool:
    """Return whether either side gained a seed after both had the two seeds that a test needs."""
    sides = method.seed_history, baseline.seed_history
    if min(map(len, sides)) < 2:
        return False
    return max(history[-1] for history in sides) > max(history[1] for history in sides)


def _is_invalid_confirmation(job: ComparedJob, method: PooledMethod) -> bool:
    """A confirmation must be read alone, and on seeds that no earlier job had."""
    return job.id in method.job_ids and (
        job.confirms in method.job_ids
        or any(first < job.id for first, _ in method.seed_history[:1])
    )


def _get_family_name(method: PooledMethod) -> str:
    """Return the label without the sweep point, and the options of its norm and adapter."""
    adapt = method.first.adapt
    return get_norm_name(method).replace(f"+{adapt}", f"+{get_adapter_name(adapt)}")


def find_picked_points(
    study: Study, methods: Sequence[PooledMethod], query: CompareQuery, metric: Metric
) -> set[PooledMethod]:
    """Return the sweep points that `query` names and that have their sweep's best test score."""
    method_names = {*find_methods(methods, name, "method") for name in query.method}
    baselines = find_methods(methods, query.baseline, "baseline") if query.baseline else []
    if metric.is_normalized:
        metric = resolve_metric(study.task, metric.stored_metric)
    picked = set()
    for named, names in (method_names, query.method), (set(baselines), [query.baseline]):
        varying = [m for m in named if m.first.sweep or m.first.options or "(" in m.first.adapt]
        for norm_name in set(map(_get_family_name, varying)):
            job_ids = {*m.job_ids for m in named}
            points = [
                m
                for m in methods
                if m.samples
                and _get_family_name(m) == norm_name
                and job_ids.intersection(m.job_ids)
            ]
            if norm_name in names or named.issuperset(points):
                continue
            matrix = build_score_matrix(study, points, metric, query.corruption, query.severity)
            scores = create_scorer(matrix, metric, [range(matrix.selected_count)], None)(
                matrix.values
            )
            means = {point: scores[rows].mean() for point, rows in matrix.rows.items()}
            best = (min if metric.lower_is_better else max)(means.values())
            picked |= {point for point in named if means.get(point) == best}
    return picked


@dataclass(frozen=True)
class ComparisonDesign:
    method: PooledMethod
    baseline: PooledMethod
    test: AppliedTest | None
    paired: bool
    rows: Sequence[int]
    """Of the score matrix; if paired, in the order of `baseline_rows`."""
    baseline_rows: Sequence[int]
    exploratory: bool
    is_picked: bool = False
    """Whether the query singles out a side that has the best test score of its sweep."""


def create_design(
    matrix: ScoreMatrix,
    method: PooledMethod,
    baseline: PooledMethod,
    requested_test: TestName,
    checkpoints: Container[PooledMethod],
    jobs: Sequence[ComparedJob],
) -> ComparisonDesign:
    # Only the method's seeds are iterated: many methods may share a baseline with many seeds.
    shared_seeds = [seed for seed in method.samples if seed in baseline.samples]
    same_seeds = len(shared_seeds) == len(method.samples) == len(baseline.samples)
    paired = requested_test in ("paired_t", "friedman") or (
        same_seeds and requested_test != "welch"
    )
    rows, baseline_rows = (
        [matrix.seed_rows[m][seed] for seed in shared_seeds]
        if paired
        else range(matrix.rows[m].start, matrix.rows[m].stop)
        for m in (method, baseline)
    )
    test: AppliedTest | None
    if method in checkpoints and baseline in checkpoints:
        test, paired = "image_bootstrap", True
        rows, baseline_rows = [matrix.rows[method].start], [matrix.rows[baseline].start]
    elif min(len(rows), len(baseline_rows)) < 2:
        test = None
    elif requested_test in ("wilcoxon", "friedman"):
        test = "wilcoxon" if paired else "mann_whitney"
    elif requested_test in ("permutation", "bootstrap", "welch"):
        test = requested_test
    else:
        test = "paired_t" if paired else "banerjee"
    exploratory = is_exploratory(method, baseline, jobs)
    return ComparisonDesign(method, baseline, test, paired, rows, baseline_rows, exploratory)
