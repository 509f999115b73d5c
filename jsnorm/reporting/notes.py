"""The notes of a comparison: the caveats that qualify its verdicts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from jsnorm.analysis.design import ComparisonDesign
from jsnorm.analysis.family import Analysis, Family
from jsnorm.analysis.study import are_images_stated
from jsnorm.core.wording import format_list, format_named_list, format_p_value, pluralize
from jsnorm.reporting.sentences import STREAM_NOISE, describe_objection
from jsnorm.reporting.tuning import format_values
from jsnorm.runs.identity import describe_component, find_conflicts, get_history
from jsnorm.schemas.comparisons import TEST_TITLES, Comparison
from jsnorm.spec.adaptation import CLASS_ORDERS
from jsnorm.statistics.resampling import MAX_EXACT_ARRANGEMENTS, RESAMPLE_COUNT, count_arrangements

MAX_NOTES_PER_KIND = 5


def build_notes(comparison: Comparison, family: Family) -> list[str]:
    notes, analysis = [], family.analysis
    for describe in (
        _describe_status,
        lambda *_: _describe_tuning(family),
        _describe_exclusions,
        _describe_failures,
        _list_warnings,
        _describe_kept_layers,
        _describe_pooling,
        _describe_setting_differences,
        _describe_streams,
        _describe_tests,
    ):
        texts = list(dict.fromkeys(describe(comparison, analysis)))
        notes += texts[:MAX_NOTES_PER_KIND]
        if len(texts) > MAX_NOTES_PER_KIND:
            notes[-1] += f" ({pluralize(len(texts) - MAX_NOTES_PER_KIND, 'more case')} like this.)"
    return notes


def _describe_status(comparison: Comparison, analysis: Analysis) -> Iterator[str]:
    if unfinished := [job.id for job in comparison.jobs if not job.finished]:
        jobs = format_named_list("job", unfinished)
        yield f"Partial: runs of {jobs} are unfinished, so there is no verdict."
    if any(design.is_picked for design in analysis.designs):
        yield (
            "Exploratory: a sweep point was picked that has the best test score of its sweep. "
            "To select values without test data, use tune."
        )
    if any(design.exploratory and not design.is_picked for design in analysis.designs):
        yield (
            "Exploratory: seeds were added after a first result could be seen, which makes false "
            "positives more likely. A confirmation on fresh seeds, read alone, settles it."
        )


def _describe_tuning(family: Family) -> Iterator[str]:
    analysis = family.analysis
    for (index, level), alternatives in family.tuning_objections.items():
        if analysis.is_finished:
            reason = describe_objection(alternatives, level, analysis.metric)
            yield f"{analysis.designs[index].method.label} is inconclusive: {reason}."
    for method in analysis.score_matrix.methods:
        if method.tuning and method.tuning.is_at_limit:
            yield (
                f"{method.label} is best at the limit of the grid, "
                f"{format_values(method.tuning.selected)}; list further rates under tune."
            )


def _describe_exclusions(comparison: Comparison, _: Analysis) -> Iterator[str]:
    for group in comparison.left_out:
        extent = "Partly left out" if group.partly else "Left out"
        yield f"{extent}: {format_list(group.cells)}, where {group.reason}."


def _describe_failures(comparison: Comparison, analysis: Analysis) -> Iterator[str]:
    for method in analysis.score_matrix.methods:
        if method.failed:
            seeds = format_named_list("seed", (run.seed for run in method.failed))
            reason = (method.failed[0].error or "no reason given").strip().partition("\n")[0]
            yield f"{method.label} failed on {seeds}: {reason[:200].rstrip('.')}."
        elif not method.samples and not method.missing:
            yield f"{method.label} has no {comparison.metric.title} among its results."


def _list_warnings(_: Comparison, analysis: Analysis) -> Iterator[str]:
    """A method's warnings that differ only in measured values, as a group's do, appear once."""
    for method in analysis.score_matrix.methods:
        similar_warnings = defaultdict(list)
        for warning in dict.fromkeys(*(stored.warnings or []) for stored in method.parts):
            similar_warnings[re.sub(r"\d+\.\d+", "", warning)].append(warning)
        for first, *others in similar_warnings.values():
            suffix = f" ({pluralize(len(others), 'more run')} like this.)" if others else ""
            yield f"{method.label}: {first}{suffix}"


def _describe_kept_layers(comparison: Comparison, _: Analysis) -> Iterator[str]:
    for method in comparison.methods:
        if method.kept_layers:
            yield (
                f"{method.method} keeps {method.kept_layers:,} of the model's own norm layers, "
                "which could not be swapped."
            )


def _describe_pooling(comparison: Comparison, analysis: Analysis) -> Iterator[str]:
    methods = analysis.score_matrix.methods
    if any(len(runs) > 1 for method in methods for runs in method.samples.values()):
        yield "A seed that several jobs hold counts once."
    label_counts = Counter(method.first.label for method in methods)
    if duplicate_labels := [label for label, count in label_counts.items() if count > 1]:
        yield (
            "Kept apart, as the settings, the code, the numerics version, the training images or "
            f"one seed's scores differ, or one is an import: {format_list(duplicate_labels)}."
        )
    if pooled := [m.label for m in methods if len(m.parts) > 1 and m.first.plan is None]:
        yield f"Imported results are pooled by name: {format_list(pooled)}."
    cells = analysis.score_matrix.cells[: analysis.score_matrix.selected_count]
    if len(comparison.jobs) > 1 and not are_images_stated(cells):
        yield "These imports do not say which images they used; they are taken to be the same."


def _describe_setting_differences(_: Comparison, analysis: Analysis) -> Iterator[str]:
    for design in analysis.designs:
        method, baseline = design.method, design.baseline
        differences = []
        if method.training_settings and baseline.training_settings:
            keys = method.training_settings | baseline.training_settings
            differences = [
                k
                for k in keys
                if method.training_settings.get(k) != baseline.training_settings.get(k)
            ]
        conflicts = find_conflicts(method.provenance, baseline.provenance, same_variant=False)
        if differences := differences or list(map(describe_component, conflicts)):
            yield f"{method.label} and {baseline.label} differ in {format_list(differences)}."


def _describe_streams(_: Comparison, analysis: Analysis) -> Iterator[str]:
    for design in analysis.designs:
        sides = design.method, design.baseline
        streams = [side.first.stream for side in sides if side.first.stream]
        if design.test != "image_bootstrap" and any(side.has_stream_seeds for side in sides):
            yield f"The seeds of a checkpoint vary only its stream: {STREAM_NOISE}."
        is_dependent = any(s["reset"] == "never" or s["order"] in CLASS_ORDERS for s in streams)
        if design.test == "image_bootstrap" and is_dependent:
            yield (
                "Resampling treats images as independent. In a correlated or continual stream they "
                "are not, so the intervals may be too narrow."
            )
        if len(streams) == 2 and _have_different_histories(design):
            yield (
                f"{design.method.label} and {design.baseline.label} adapt continually over "
                "different sequences of cells."
            )
        is_stated = design.method.first.sweep != design.baseline.first.sweep
        if len(streams) == 2 and streams[0] != streams[1] and not is_stated:
            yield f"{design.method.label} and {design.baseline.label} differ in their stream."


def _have_different_histories(design: ComparisonDesign) -> bool:
    plans = [(side.first.plan, side.first.adapt) for side in (design.method, design.baseline)]
    histories = {get_history(plan, adapt) for plan, adapt in plans if plan}
    return len(histories - {None}) > 1


def _describe_tests(comparison: Comparison, analysis: Analysis) -> Iterator[str]:
    differences = comparison.comparisons
    if analysis.image_correctness and not (
        analysis.designs and all(design.test != "image_bootstrap" for design in analysis.designs)
    ):
        yield (
            "Single checkpoints are compared by resampling images: "
            "this covers test-set noise, not training noise."
        )
    if (omnibus := comparison.omnibus) is not None:
        yield (
            f"Friedman's test on {pluralize(omnibus.n, 'seed')} gives "
            f"p {format_p_value(omnibus.p_value)}; "
            "a method is called better or worse only if that is at most 0.05."
        )
    untested = {d.method for d in differences if d.test is None and d.n and d.n_baseline}
    if untested and len(differences) > 1 and not comparison.partial:
        count = pluralize(len(untested), "comparison")
        yield f"One seed allows no test, which leaves {count} untested."
    tested = [difference for difference in differences if difference.p_value is not None]
    if labels := [difference.method for difference in tested if difference.test == "banerjee"]:
        yield (
            "Banerjee's t-test, a conservative form of Welch's, is used where seeds differ from "
            f"the baseline's: {format_list(labels)}."
        )
    for difference, design in zip(differences, analysis.designs, strict=True):
        if difference.test is None or difference.p_value is None:
            continue
        counts = difference.n, difference.n_baseline
        if not difference.can_reach_level:
            yield f"With so few seeds the {TEST_TITLES[difference.test]} cannot reach 0.05."
        if counts != (len(design.method.samples), len(design.baseline.samples)):
            yield "Pairing uses only the seeds that a method shares with its baseline."
        if difference.test == "permutation" and (
            count_arrangements(difference.paired, *counts) > MAX_EXACT_ARRANGEMENTS
        ):
            yield f"With so many seeds, {RESAMPLE_COUNT:,} random permutations are sampled."
