"""Describe each difference, and a whole comparison, in one sentence."""

from collections import defaultdict
from collections.abc import Sequence

from jsnorm.analysis.baselines import get_settings_key
from jsnorm.analysis.design import ComparisonDesign
from jsnorm.analysis.family import Family
from jsnorm.analysis.tuning_check import Alternatives
from jsnorm.core.wording import format_list, format_p_value, pluralize
from jsnorm.reporting.tuning import describe_tuning, format_values
from jsnorm.schemas.comparisons import TEST_TITLES, Difference, MethodSummary, Metric
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics.power import MAX_SEEDS

STREAM_NOISE = "this covers the noise of the stream's order, not test-set or training noise"


def has_stream_seeds(design: ComparisonDesign) -> bool:
    return design.method.has_stream_seeds and design.baseline.has_stream_seeds


def describe_baselines(designs: Sequence[ComparisonDesign], baseline: str) -> str:
    """Name the baselines of `designs` in a phrase, which says whether the settings are equal."""
    labels = {design.baseline.label for design in designs}
    if len(labels) == 1:
        return labels.pop()
    if all(get_settings_key(d.method) == get_settings_key(d.baseline) for d in designs):
        return f"{baseline} with the same settings"
    return f"{baseline} with the closest settings"


def describe_comparison(
    difference: Difference,
    design: ComparisonDesign,
    family: Family,
    level_phrase: str,
    objection: str | None,
) -> str:
    """`level_phrase` is empty, or names the level of a breakdown, as in ` on fog`."""
    text = _describe_verdict(difference, design, family, level_phrase, objection)
    if difference.verdict and (tuning := describe_tuning([design.method, design.baseline])):
        text += f"; {tuning}"
    if difference.test == "image_bootstrap":
        text += "; this covers test-set noise, not training noise"
    elif difference.p_value is not None and has_stream_seeds(design):
        text += f"; {STREAM_NOISE}"
    return f"Exploratory: {text}." if difference.exploratory and difference.verdict else f"{text}."


def describe_objection(alternatives: Alternatives, level: int, metric: Metric) -> str:
    sign = -1 if metric.lower_is_better else 1
    change = metric.format_difference(sign * float(alternatives.gain[level]), signed=True)
    error = metric.format_value(float(alternatives.standard_error[level]))
    candidate = f"{alternatives.method.label} at {format_values(alternatives.values[level])}"
    return (
        f"{candidate} could change the verdict ({change} on the validation split, "
        f"standard error {error}); more tune_seeds could settle it"
    )


def _describe_verdict(
    difference: Difference,
    design: ComparisonDesign,
    family: Family,
    level_phrase: str,
    objection: str | None,
) -> str:
    metric, margin = family.analysis.metric, family.analysis.query.margin
    method, baseline = difference.method, difference.baseline
    pair = f"{method} against {baseline}{level_phrase}"
    if difference.difference is None:
        if difference.verdict is None:
            return f"No verdict yet on {pair}, as the job is unfinished"
        return f"{pair} is inconclusive: {_explain_missing_difference(design, metric)}"
    statistics = _format_statistics(
        difference, metric, is_single_test=family.per_test_alpha == SIGNIFICANCE_LEVEL
    )
    if difference.verdict is None:
        return f"No verdict yet on {pair}, as the job is unfinished; so far {statistics}"
    if difference.verdict == "inconclusive":
        reason = objection or _suggest_remedy(difference, design)
        return f"{pair} is inconclusive: {statistics}; {reason}"
    if difference.verdict == "equivalent":
        within = metric.format_difference(margin)
        return f"{method} is equivalent to {baseline}{level_phrase} within {within}: {statistics}"
    return f"{method} is {difference.verdict} than {baseline}{level_phrase}: {statistics}"


def _format_statistics(difference: Difference, metric: Metric, is_single_test: bool) -> str:
    details = []
    if difference.ci_low is not None:
        low, high = (
            metric.format_value(end, signed=True) for end in (difference.ci_low, difference.ci_high)
        )
        details.append(f"95% interval {low} to {high}")
    if difference.test and difference.p_adjusted is not None:
        p = format_p_value(difference.p_adjusted)
        name = "p" if is_single_test else "adjusted p"
        details.append(f"{name} {p}" if p.startswith("<") else f"{name} = {p}")
        details.append(TEST_TITLES[difference.test] + _format_seed_counts(difference))
    amount = f"{metric.title} {metric.format_difference(difference.difference or 0, signed=True)}"
    return f"{amount} ({', '.join(details)})" if details else amount


def _format_seed_counts(difference: Difference) -> str:
    if difference.test == "image_bootstrap":
        return ""
    counts = difference.n if difference.paired else f"{difference.n} and {difference.n_baseline}"
    return f", {counts} seeds" if difference.test == "bootstrap" else f" on {counts} seeds"


def _explain_missing_difference(design: ComparisonDesign, metric: Metric) -> str:
    for method in (design.method, design.baseline):
        if not method.samples:
            lacks = "successful run" if method.failed else f"{metric.title} among its results"
            return f"{method.label} has no {lacks}"
    if not design.rows:
        return "they share no seed to pair"
    return f"the reference gives no errors by which to normalize the {metric.title}"


def _suggest_remedy(difference: Difference, design: ComparisonDesign) -> str:
    for method in (design.method, design.baseline):
        if method.failed:
            return (
                f"{method.label} has {pluralize(len(method.failed), 'failed run')}, "
                "which may bias the mean of its other runs"
            )
    stored = design.method.first
    if difference.test is None and stored.variant_key and not stored.trained:
        return (
            "single checkpoints are tested on the per-image correctness of 30 or more images, "
            "which these results lack, so compare groups of checkpoints from five or more seeds"
        )
    if difference.test is None:
        return (
            "one seed cannot separate an effect from training noise, so train five or more of each"
        )
    if difference.p_value is None:
        return "it does not vary from seed to seed, so there is no noise to test it against"
    if difference.test == "image_bootstrap":
        return "more test images could settle it"
    if difference.seeds_needed is None:
        remedy = f"even {MAX_SEEDS:,} seeds might not settle it"
    else:
        remedy = f"a confirmation on about {difference.seeds_needed:,} fresh seeds should settle it"
    if difference.can_reach_level:
        return remedy
    return f"this test cannot reach 0.05 with so few seeds, and {remedy}"


def summarize_comparisons(
    methods: Sequence[MethodSummary],
    comparisons: Sequence[Difference],
    metric: Metric,
    baseline: str,
    tuning: str,
) -> str:
    if len(comparisons) == 1:
        return comparisons[0].sentence
    if not comparisons:
        if not methods or methods[0].mean is None:
            return "There are no results to compare."
        method = methods[0]
        mean = metric.format_value(method.mean) + "%" * metric.percent
        return (
            f"{method.method} has {metric.title} {mean} on "
            f"{pluralize(method.n, 'seed')}; there is no other method to compare it with."
        )
    if comparisons[0].verdict is None:
        finished_count, missing = sum(m.n for m in methods), sum(len(m.missing) for m in methods)
        percentage = f"{finished_count / max(1, finished_count + missing):.0%}"
        return f"No verdict yet, as the job is unfinished: {percentage} of its results are in."
    by_verdict = defaultdict(list)
    for difference in sorted(comparisons, key=lambda difference: -abs(difference.difference or 0)):
        amount = (
            ""
            if difference.difference is None
            else f" ({metric.format_difference(difference.difference, True)})"
        )
        by_verdict[difference.verdict].append(difference.method + amount)
    clauses = [
        f"{format_list(names, 3)} {'is' if len(names) == 1 else 'are'} {verdict}"
        for verdict in ("better", "worse", "equivalent", "inconclusive")
        if (names := by_verdict[verdict])
    ]
    opening = (
        "Exploratory: in" if any(difference.exploratory for difference in comparisons) else "In"
    )
    summary = f"{opening} {metric.title} against {baseline}, {'; '.join(clauses)}"
    return f"{summary}; {tuning}." if tuning else f"{summary}."
