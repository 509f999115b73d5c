"""Assemble a `Comparison`, with its text, from the analysis of a study."""

from collections.abc import Callable, Iterable

from jsnorm.analysis.comparison import analyze_study
from jsnorm.analysis.evidence import build_chart_data
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.analysis.study import Study
from jsnorm.reporting.notes import build_notes
from jsnorm.reporting.sentences import describe_baselines, summarize_comparisons
from jsnorm.reporting.summaries import (
    build_breakdowns,
    build_differences,
    build_method_summaries,
    build_protocol,
)
from jsnorm.schemas.comparisons import Comparison, MethodSummary
from jsnorm.schemas.queries import CompareQuery

MethodSelector = Callable[[Comparison], Iterable[MethodSummary]]
"""Selects the methods of a finished comparison that get chart data."""


def build_comparison(
    study: Study,
    query: CompareQuery,
    with_evidence: bool = False,
    select_methods: MethodSelector | None = None,
) -> tuple[Comparison, ScoreMatrix]:
    """Return the comparison and its score matrix. `with_evidence` adds the chart data."""
    result = analyze_study(study, query, all_factors=with_evidence)
    overall, analysis = result.overall, result.overall.analysis
    matrix, metric = analysis.score_matrix, analysis.metric
    methods = build_method_summaries(matrix, metric, overall.seed_scores, overall.estimates)
    differences = build_differences(overall)
    baselines = describe_baselines(analysis.designs, result.baseline)
    protocol = build_protocol(study, matrix)
    comparison = Comparison(
        summary=summarize_comparisons(methods, differences, metric, baselines, protocol.tuning),
        partial=not study.finished,
        exploratory=any(design.exploratory for design in analysis.designs),
        task=study.task,
        metric=metric,
        baseline=result.baseline,
        reference=result.reference_name,
        correction=query.correction,
        margin=query.margin,
        jobs=study.jobs,
        protocol=protocol,
        left_out=matrix.left_out,
        notes=[],
        methods=methods,
        comparisons=differences,
        omnibus=result.omnibus,
        breakdowns=[*build_breakdowns(result.families[factor], factor) for factor in query.by],
    )
    comparison.notes = build_notes(comparison, overall)
    if with_evidence:
        selected = select_methods(comparison) if select_methods else methods
        labels = {method.method for method in selected}
        labels |= {difference.baseline for difference in differences if difference.method in labels}
        comparison.evidence = build_chart_data(
            analysis, result.families, result.baseline_names, labels
        )
    return comparison, matrix
