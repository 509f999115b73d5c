"""Compare a study's methods on its further test sets."""

from dataclasses import replace

from jsnorm.analysis.study import Study
from jsnorm.core.errors import InvalidInputError, create_unknown_name_error
from jsnorm.reporting.comparison import build_comparison
from jsnorm.schemas.comparisons import Estimate, FurtherResult, resolve_metric
from jsnorm.schemas.queries import CompareQuery


def select_test_set(study: Study, query: CompareQuery) -> Study:
    if query.dataset is None:
        return study
    if query.dataset not in (names := study.list_test_sets()):
        raise create_unknown_name_error("dataset", query.dataset, names)
    return replace(study, dataset=query.dataset)


def build_further_results(study: Study, query: CompareQuery) -> list[FurtherResult]:
    """A further test set has one clean cell, so filters and relative metrics do not apply."""
    metric = resolve_metric(study.task, query.metric)
    changes: dict[str, object] = {"corruption": [], "severity": [], "by": []}
    if metric.is_normalized or metric.is_relative_to_clean:
        changes["metric"] = metric.stored_metric
    query = query.model_copy(update=changes)
    return [_build_result(replace(study, dataset=n), query) for n in study.list_test_sets()[1:]]


def _build_result(study: Study, query: CompareQuery) -> FurtherResult:
    try:
        comparison, _ = build_comparison(study, query)
    except InvalidInputError as error:  # Only some of several jobs were scored on it.
        summary = f"On {study.dataset}: no verdict, since {error}."
        return FurtherResult(dataset=study.dataset, summary=summary, metric=None)
    return FurtherResult(
        dataset=study.dataset,
        summary=f"On {study.dataset}: {comparison.summary}",
        metric=comparison.metric,
        methods=[Estimate(**dict(method)) for method in comparison.methods],
        comparisons=comparison.comparisons,
    )
