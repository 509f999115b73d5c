"""Rank a dataset's methods, each among those that were scored on the same cells."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from jsnorm.analysis.pooling import pool_methods
from jsnorm.analysis.score_matrix import ScoreMatrix, build_score_matrix, index_comparable_layouts
from jsnorm.analysis.scoring import create_scorer
from jsnorm.analysis.study import StoredMethod, Study, are_images_stated
from jsnorm.core.errors import InvalidInputError
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.comparisons import Metric
from jsnorm.statistics.outcomes import Estimates, Floats
from jsnorm.statistics.seed_tests import estimate_means


@dataclass
class Ranking:
    """The methods that were scored on one set of cells."""

    score_matrix: ScoreMatrix
    seed_scores: Floats
    estimates: Estimates
    order: list[int]
    """Indices into `score_matrix.methods`, the best first."""
    ranks: list[int]
    """The rank of each entry of `order`. Tied methods share one, as in 1, 2, 2, 4."""


def rank_methods(study: Study, metric: Metric) -> list[Ranking]:
    """Return one ranking for each set of cells, the largest first."""
    rankings = (_rank_group(group, metric) for group in _split_by_protocol(study))
    return sorted(filter(None, rankings), key=lambda ranking: -len(ranking.order))


def _split_by_protocol(study: Study) -> list[Study]:
    protocol_indices: dict[frozenset[Cell], int] = {}
    protocols = {
        key: protocol_indices.setdefault(
            frozenset([c for c in cells if not c.is_clean] or cells), len(protocol_indices)
        )
        for key, cells in index_comparable_layouts(study.layouts, study.dataset).items()
    }
    specified_protocols = {n for cells, n in protocol_indices.items() if are_images_stated(cells)}
    groups: dict[tuple[int, int], list[StoredMethod]] = defaultdict(list)
    for method in study.methods:
        for protocol in {protocols[run.layout] for run in method.runs if run.layout}:
            isolated_job_id = 0 if protocol in specified_protocols else method.job_id
            runs = [r for r in method.runs if r.layout is None or protocols[r.layout] == protocol]
            groups[protocol, isolated_job_id].append(replace(method, runs=runs))
    return [replace(study, methods=methods) for methods in groups.values()]


def _rank_group(study: Study, metric: Metric) -> Ranking | None:
    methods = [method for method in pool_methods(study, imports_by_name=False) if method.samples]
    if not methods:
        return None
    try:
        matrix = build_score_matrix(study, methods, metric)
    except InvalidInputError:  # the group lacks the cells or scores for `metric`
        return None
    seed_scores = create_scorer(matrix, metric, [range(matrix.selected_count)], None)(matrix.values)
    estimates = estimate_means(seed_scores, [len(method.samples) for method in methods])
    keys = np.nan_to_num(estimates.mean[:, 0]) * (1 if metric.lower_is_better else -1)
    # Methods with failed runs rank last, since their means are subject to survivorship bias.
    sort_keys = [(bool(m.failed), key) for m, key in zip(methods, keys.round(12), strict=True)]
    order = sorted(range(len(methods)), key=sort_keys.__getitem__)
    first_ranks: dict[tuple[bool, float], int] = {}
    ranks = [first_ranks.setdefault(sort_keys[i], rank) for rank, i in enumerate(order, 1)]
    return Ranking(matrix, seed_scores, estimates, order, ranks)
