"""Load the data that the comparison page and the report share."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection

from jsnorm.core.wording import format_list, pluralize
from jsnorm.reporting.tables import describe_streams
from jsnorm.schemas.cells import UNNAMED_DATASET
from jsnorm.schemas.comparisons import (
    CORRECTION_TITLES,
    TEST_TITLES,
    Comparison,
    Difference,
    MethodSummary,
    Metric,
    Protocol,
    resolve_metric,
)
from jsnorm.schemas.queries import CompareQuery
from jsnorm.schemas.records import CLEAN
from jsnorm.services.comparisons import compare_jobs
from jsnorm.storage.job_data import load_group_members
from jsnorm.storage.jobs import list_method_labels, map_variants_to_norms
from jsnorm_dashboard.charts import build_comparison_charts
from jsnorm_dashboard.charts.context import ChartContext, select_plotted_methods, select_top_methods
from jsnorm_dashboard.charts.drawing import Chart
from jsnorm_dashboard.formats import format_ranges, pluralize_samples

MAX_ROWS = 100


class MethodRow(NamedTuple):
    method: MethodSummary
    difference: Difference | None
    failed_run_count: int


@dataclass(frozen=True)
class ComparisonPageData:
    chart_context: ChartContext
    charts: list[Chart]
    rows: list[MethodRow]
    facts: dict[str, str]
    primary_metric: Metric
    checkpoint_names: dict[int, str]
    """By seed, for the seeds that are derived from weights and so mean nothing to a reader."""


def load_comparison_data(
    connection: Connection, query: CompareQuery, all_rows: bool
) -> ComparisonPageData:
    comparison = compare_jobs(connection, query, evidence=True, draw=select_plotted_methods)
    chart_context = ChartContext.from_comparison(
        comparison,
        list_method_labels(connection, query.job),
        map_variants_to_norms(connection, query.job),
    )
    differences = {difference.method: difference for difference in comparison.comparisons}
    listed_methods = comparison.methods if all_rows else select_top_methods(comparison, MAX_ROWS)
    checkpoint_job_ids = [job.id for job in comparison.jobs if job.kind == "evaluate"]
    checkpoint_names = load_group_members(connection, checkpoint_job_ids)
    return ComparisonPageData(
        chart_context=chart_context,
        charts=build_comparison_charts(chart_context),
        rows=[
            _build_method_row(method, differences.get(method.method)) for method in listed_methods
        ],
        facts=_describe_comparison(comparison, checkpoint_names),
        checkpoint_names=checkpoint_names,
        primary_metric=resolve_metric(comparison.task, None),
    )


def _build_method_row(method: MethodSummary, difference: Difference | None) -> MethodRow:
    return MethodRow(method, difference, sum(run.status == "failed" for run in method.missing))


def _describe_comparison(
    comparison: Comparison, checkpoint_names: Mapping[int, str]
) -> dict[str, str]:
    models = dict.fromkeys(method.model for method in comparison.methods if method.model)
    tests = dict.fromkeys(
        TEST_TITLES[difference.test] for difference in comparison.comparisons if difference.test
    )
    is_corrected = bool(tests) and len(comparison.comparisons) > 1
    correction = f", {CORRECTION_TITLES[comparison.correction]}-adjusted" * is_corrected
    stated_seeds = [seed for seed in comparison.protocol.seeds if seed not in checkpoint_names]
    if stated_seeds == [0] and all(job.kind == "evaluate" for job in comparison.jobs):
        stated_seeds = []  # A single checkpoint's run has the seed 0 as a placeholder.
    protocol = comparison.protocol.model_copy(update={"seeds": stated_seeds})
    facts = describe_protocol(protocol, comparison.task) | {
        "Checkpoints": format_list(checkpoint_names.values(), 2),
        "Adaptation's stream": describe_streams(comparison.methods),
        "Model": format_list(models, 2),
        "Test": format_list(tests) + correction,
        "mCE's reference": comparison.reference or "",
    }
    return {name: fact for name, fact in facts.items() if fact}


def describe_protocol(
    protocol: Protocol, task: str, derived_seeds: Container[int] = ()
) -> dict[str, str]:
    """`derived_seeds` are omitted: they come from weights, and mean nothing to a reader."""
    images = (f"{first:,} to {end - 1:,}" for first, end in protocol.images)
    seeds = [seed for seed in protocol.seeds if seed not in derived_seeds]
    corruption_facts = {
        pluralize(len(protocol.corruptions), "corruption"): format_list(protocol.corruptions, 2),
        "Severities": format_ranges(protocol.severities),
    }
    return {
        "Data": "not specified" if protocol.dataset == UNNAMED_DATASET else protocol.dataset,
        "Origin": format_list(origin for origin in protocol.origins if origin != CLEAN),
        f"Test {pluralize_samples(task)}": format_list(images)
        or "not specified" * bool(protocol.cells),
        **({"Corruptions": "none"} if protocol.corruptions == [CLEAN] else corruption_facts),
        pluralize(len(seeds), "seed"): format_ranges(seeds),
    }
