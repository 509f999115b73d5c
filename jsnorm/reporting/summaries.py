"""Convert the arrays of an analysis to the records of a response."""

from collections.abc import Iterator
from typing import Any

from jsnorm.analysis.design import ComparisonDesign
from jsnorm.analysis.family import Family
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.analysis.study import Study
from jsnorm.core.registries.tasks import get_task
from jsnorm.core.wording import format_list, pluralize
from jsnorm.reporting.sentences import describe_comparison, describe_objection
from jsnorm.reporting.tuning import describe_tuning, summarize_cost
from jsnorm.schemas.cells import UNNAMED_DATASET, Cell
from jsnorm.schemas.comparisons import (
    Breakdown,
    Difference,
    Estimate,
    MethodSummary,
    Metric,
    MissingRun,
    Protocol,
)
from jsnorm.schemas.queries import Factor
from jsnorm.schemas.streams import Stream
from jsnorm.schemas.tuning import Tuning
from jsnorm.statistics import power
from jsnorm.statistics.outcomes import Estimates, Floats, to_nullable_list
from jsnorm.statistics.seed_tests import estimate_means

_ORIGINS = {
    "published": "published corruptions",
    "generated": "generated corruptions",
    "clean": "clean {samples}",
}


def _describe_origin(cell: Cell, samples: str) -> str:
    if cell.origin == "external":
        return "imported corruptions" if cell.source else "scored elsewhere"
    return _ORIGINS[cell.origin].format(samples=samples) + (
        f" (data seed {cell.data_seed})" if cell.data_seed else ""
    )


def build_protocol(study: Study, matrix: ScoreMatrix) -> Protocol:
    dataset = study.dataset
    trained = any(job.kind != "evaluate" for job in study.jobs) or any(
        method.first.trained for method in matrix.methods
    )
    cells = matrix.cells[: matrix.selected_count]
    corrupted = [cell for cell in cells if not cell.is_clean]
    origins = sorted({cell.origin for cell in corrupted or cells})
    images = sorted({(c.first_image, c.first_image + c.images) for c in cells if c.images})
    corruptions = list(dict.fromkeys(cell.corruption for cell in cells))
    severities = sorted({cell.severity for cell in cells})
    seeds = sorted({*method.samples for method in matrix.methods})
    samples = f"{get_task(study.task).modality.replace('_', ' ')}s"
    clauses = [
        "" if dataset == UNNAMED_DATASET else dataset,
        format_list(dict.fromkeys(_describe_origin(cell, samples) for cell in corrupted or cells)),
        images
        and f"test {samples} " + format_list(f"{first:,} to {end - 1:,}" for first, end in images),
        corrupted
        and (
            format_list(corruptions)
            if len(corruptions) < 4
            else pluralize(len(corruptions), "corruption")
        ),
        corrupted
        and f"severit{'y' if len(severities) == 1 else 'ies'} {format_list(severities, 6)}",
        seeds and trained and _describe_seed_count(matrix, len(seeds)),
        tuning := describe_tuning(matrix.methods),
    ]
    return Protocol(
        dataset=dataset,
        origins=origins,
        images=images,
        corruptions=corruptions,
        severities=severities,
        cells=len(cells),
        seeds=seeds,
        tuning=tuning,
        description="; ".join(str(clause) for clause in clauses if clause),
    )


def _describe_seed_count(matrix: ScoreMatrix, distinct_count: int) -> str:
    counts = {len(method.samples) for method in matrix.methods}
    if len(counts) == 1 and distinct_count not in counts:
        return f"{pluralize(counts.pop(), 'seed')} for each method"
    return pluralize(distinct_count, "seed")


def _iterate_estimates(
    matrix: ScoreMatrix, estimates: Estimates, level: int
) -> Iterator[dict[str, Any]]:
    columns = {name: to_nullable_list(values[:, level]) for name, values in vars(estimates).items()}
    for index, method in enumerate(matrix.methods):
        yield {"method": method.label, "n": len(method.samples)} | {
            name: values[index] for name, values in columns.items()
        }


def _get_clean_scores(matrix: ScoreMatrix, metric: Metric) -> Floats | None:
    if matrix.clean_index is None:
        return None
    scores = matrix.values[:, matrix.clean_index]
    # A metric that is relative to a clean score or a reference has no clean value of its own.
    is_relative = metric.is_relative_to_clean or metric.is_normalized
    return 1 - scores if metric.is_complement and not is_relative else scores


def build_method_summaries(
    matrix: ScoreMatrix, metric: Metric, seed_scores: Floats, estimates: Estimates
) -> list[MethodSummary]:
    values, counts = (
        to_nullable_list(seed_scores[:, 0]),
        [len(method.samples) for method in matrix.methods],
    )
    scores = _get_clean_scores(matrix, metric)
    clean = [None] * len(counts)
    if scores is not None:
        clean = to_nullable_list(estimate_means(scores[:, None], counts).mean[:, 0])
    return [
        MethodSummary(
            **fields,
            norm=method.first.norm,
            adapt=method.first.adapt,
            model=method.first.model,
            options=method.first.options,
            sweep=method.first.sweep,
            jobs=method.job_ids,
            kept_layers=max(stored.kept_layers for stored in method.parts),
            clean=clean_mean,
            learning_rate=method.first.learning_rate,
            tuning=method.tuning and Tuning(**dict(method.tuning)),
            cost=summarize_cost(method),
            stream=Stream(**method.first.stream) if method.first.stream else None,
            seeds=list(method.samples),
            values=values[matrix.rows[method]],
            run_ids=[runs[0].id for runs in method.samples.values()],
            missing=[
                MissingRun(run_id=run.id, seed=run.seed, status=run.status, error=run.error)
                for run in method.missing
            ],
        )
        for method, fields, clean_mean in zip(
            matrix.methods, _iterate_estimates(matrix, estimates, 0), clean, strict=True
        )
    ]


def build_differences(family: Family, level: int = 0, level_phrase: str = "") -> list[Difference]:
    analysis, outcomes = family.analysis, family.outcomes
    arrays = {
        "difference": outcomes.difference,
        "ci_low": outcomes.ci_low,
        "ci_high": outcomes.ci_high,
        "p_value": outcomes.p,
        "p_adjusted": family.p_adjusted,
        "p_equivalence": family.p_equivalence,
        "effect_size": outcomes.effect_size,
        "probability_of_improvement": (
            1 - outcomes.probability_higher
            if analysis.metric.lower_is_better
            else outcomes.probability_higher
        ),
    }
    columns = {name: to_nullable_list(values[:, level]) for name, values in arrays.items()}
    differences = []
    for index, design in enumerate(analysis.designs):
        difference = Difference(
            method=design.method.label,
            baseline=design.baseline.label,
            verdict=family.verdicts[index, level],
            sentence="",
            test=design.test,
            paired=design.paired,
            n=len(design.rows),
            n_baseline=len(design.baseline_rows),
            seeds_needed=None,
            can_reach_level=bool(family.can_reach_level[index, level]),
            exploratory=design.exploratory,
            **{name: values[index] for name, values in columns.items()},
        )
        objection = family.tuning_objections.get((index, level))
        if difference.verdict == "inconclusive" and not objection:
            difference.seeds_needed = _estimate_seed_count(
                family, design, difference, outcomes.difference_std[index, level]
            )
        difference.sentence = describe_comparison(
            difference,
            design,
            family,
            level_phrase,
            objection and describe_objection(objection, level, analysis.metric),
        )
        differences.append(difference)
    return differences


def _estimate_seed_count(
    family: Family, design: ComparisonDesign, difference: Difference, std: float
) -> int | None:
    if not (design.test and std > 0) or design.method.failed or design.baseline.failed:
        return None
    level, margin = family.per_test_alpha, family.analysis.query.margin
    required_count = power.estimate_required_seed_count(
        difference.difference or 0, std, margin, level
    )
    min_count = power.compute_min_seed_count(design.test, design.paired, level)
    return required_count and max(
        required_count,
        min_count or 0,
        power.MIN_SEEDS,
        min(difference.n, difference.n_baseline) + 1,
    )


def build_breakdowns(family: Family, factor: Factor) -> list[Breakdown]:
    templates = {"corruption": " on {}", "group": " on the {} group", "severity": " at severity {}"}
    return [
        Breakdown(
            by=factor,
            level=name,
            methods=[
                Estimate(**fields)
                for fields in _iterate_estimates(
                    family.analysis.score_matrix, family.estimates, level
                )
            ],
            comparisons=build_differences(family, level, templates[factor].format(name)),
        )
        for level, name in enumerate(family.levels)
    ]
