"""Build the field's usual table: a row for each method; clean, each corruption and the mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import find_corruption
from jsnorm.core.wording import format_list, pluralize
from jsnorm.reporting.tables import (
    ColumnGroup,
    FormattedNumber,
    Table,
    TableEntry,
    build_caption,
    build_table_key,
    describe_tests,
    format_method_name,
)
from jsnorm.schemas.comparisons import (
    Comparison,
    Difference,
    Estimate,
    MethodSummary,
    Metric,
    list_task_metrics,
    resolve_metric,
)
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL, CompareQuery, Factor
from jsnorm.schemas.records import CLEAN

type CompareFunction = Callable[[CompareQuery], Comparison]
_MEAN = "mean"


@dataclass(frozen=True)
class _Column:
    name: str
    heading: str
    group: str
    metric: Metric
    estimates: dict[str, Estimate]
    significant_methods: set[str]
    has_std: bool = False

    def format_value(self, value: float | None) -> str:
        digits = 1 if self.metric.percent else 3
        return "n/a" if value is None else f"{value * self.metric.scale:z.{digits}f}"

    def build_entries(self) -> dict[str, FormattedNumber]:
        """Methods that tie as displayed are all the best."""
        means = [e.mean for e in self.estimates.values() if e.mean is not None]
        best = (min if self.metric.lower_is_better else max)(means) if len(means) > 1 else None
        return {
            method: FormattedNumber(
                value := self.format_value(estimate.mean),
                self.format_value(estimate.sd) if self.has_std and estimate.sd is not None else "",
                "*" * (method in self.significant_methods),
                is_best=best is not None and value == self.format_value(best),
            )
            for method, estimate in self.estimates.items()
        }


def build_paper_table(query: CompareQuery, compare: CompareFunction) -> tuple[Comparison, Table]:
    """Run the comparisons that the table needs. Return the overall one, and the table."""
    if len(query.by) > 1:
        raise InvalidInputError(
            f"by: the paper layout takes one factor, not {format_list(query.by)}"
        )
    factor = query.by[0] if query.by else "corruption"
    comparison = compare(query.model_copy(update={"by": [factor]}))
    metric = resolve_metric(comparison.task, comparison.metric.name)
    columns = [
        _build_column(level.level, factor, metric, level.methods, level.comparisons)
        for level in comparison.breakdowns
    ]
    has_clean = any(method.clean is not None for method in comparison.methods)
    if has_clean and CLEAN not in comparison.protocol.corruptions:
        columns.insert(0, _build_clean_column(comparison, metric, query, compare))
    estimates: dict[str, Estimate] = {method.method: method for method in comparison.methods}
    significant = _find_significant(comparison.comparisons)
    mean = _Column(_MEAN, "Mean", "", metric, estimates, significant, has_std=True)
    if len(comparison.breakdowns) == 1:  # The mean would repeat this column.
        columns[-1] = replace(columns[-1], has_std=True)
    else:
        columns.append(mean)
    columns += [
        replace(
            _build_column(
                result.dataset, "group", result.metric, result.methods, result.comparisons
            ),
            heading=result.dataset,
            group="Other test sets",
        )
        for result in comparison.further_results
        if result.metric and [m.method for m in result.methods] == list(estimates)
    ]
    return comparison, _assemble_table(comparison, factor, columns)


def _find_significant(differences: Sequence[Difference]) -> set[str]:
    return {d.method for d in differences if d.verdict in ("better", "worse")}


def _build_column(
    level: str,
    factor: Factor,
    metric: Metric,
    estimates: Sequence[Estimate],
    differences: Sequence[Difference],
) -> _Column:
    heading, group = level[:1].upper() + level[1:], ""
    if factor == "severity":
        heading, group = ("Clean", "") if level == "0" else (level, "Severity")
    elif factor == "corruption" and (definition := find_corruption(level)):
        heading, group = definition.short_name or heading, definition.group.capitalize()
    by_method = {estimate.method: estimate for estimate in estimates}
    return _Column(level, heading, group, metric, by_method, _find_significant(differences))


def _build_clean_column(
    comparison: Comparison, metric: Metric, query: CompareQuery, compare: CompareFunction
) -> _Column:
    """A metric that is relative to clean data or to a reference has no clean value of its own."""
    if metric.is_relative_to_clean or metric.is_normalized:
        absolute = [
            other
            for other in list_task_metrics(comparison.task, allow_normalized=False)
            if other.stored_metric == metric.stored_metric and not other.is_relative_to_clean
        ]
        metric = next((m for m in absolute if m.lower_is_better), absolute[0])
    changes = {"metric": metric.name, "corruption": [CLEAN], "severity": [], "by": []}
    clean = compare(query.model_copy(update=changes))
    estimates = {method.method: method for method in clean.methods}
    for method in comparison.methods:
        if method.method not in estimates:  # A reference that `query.method` does not select.
            value = method.clean
            value = 1 - value if value is not None and metric.is_complement else value
            estimates[method.method] = method.model_copy(update={"mean": value})
    ordered = [estimates[method.method] for method in comparison.methods]
    return _build_column(CLEAN, "corruption", metric, ordered, clean.comparisons)


def _assemble_table(comparison: Comparison, factor: Factor, columns: list[_Column]) -> Table:
    entries = [column.build_entries() for column in columns]
    groups = [
        ColumnGroup(title, range(indices[0], indices[-1] + 1))
        for title, members in groupby(range(1, len(columns) + 1), lambda i: columns[i - 1].group)
        if title and (indices := list(members))
    ]
    has_equal_counts = len({method.n for method in comparison.methods}) == 1
    rows: list[list[TableEntry]] = [
        [
            _format_row_label(method, has_equal_counts),
            *(column[method.method] for column in entries),
        ]
        for method in comparison.methods
    ]
    models = dict.fromkeys(method.model for method in comparison.methods if method.model)
    caption = build_caption(comparison, f" of {format_list(models)}" if models else "")
    if not comparison.protocol.tuning and any(job.kind == "import" for job in comparison.jobs):
        caption = f"{caption.removesuffix('.')}; tuning not recorded."
    legend = _build_legend(comparison, factor, columns)
    return Table(
        caption=caption,
        header=["Method", *(column.heading for column in columns)],
        rows=rows,
        records=[
            _build_record(method, columns, entries)
            | {"metric": comparison.metric.name, "caption": caption}
            for method in comparison.methods
        ],
        legend=legend,
        notes=comparison.notes,
        groups=groups,
        key=build_table_key(comparison, f"paper-{factor}"),
    )


def _format_row_label(method: MethodSummary, has_equal_counts: bool) -> str:
    label = format_method_name(method)
    if method.missing:
        return f"{label} ({method.n} of {pluralize(method.n + len(method.missing), 'seed')})"
    return label if has_equal_counts else f"{label} ({pluralize(method.n, 'seed')})"


def _build_record(
    method: MethodSummary, columns: list[_Column], entries: list[dict[str, FormattedNumber]]
) -> dict[str, Any]:
    label = method.method
    numbers = [(column.name, entry[label]) for column, entry in zip(columns, entries, strict=True)]
    return {
        "method": label,
        **{column.name: column.estimates[label].mean for column in columns},
        _MEAN: method.mean,
        "sd": method.sd,
        "n": method.n,
        "missing": len(method.missing),
        "best": [name for name, number in numbers if number.is_best],
        "significant": [name for name, number in numbers if number.marks],
    }


def _build_legend(comparison: Comparison, factor: Factor, columns: list[_Column]) -> str:
    metric = comparison.metric
    sentences = [f"{'Lower' if metric.lower_is_better else 'Higher'} is better."]
    if len(comparison.methods) > 1:
        sentences[0] = f"{sentences[0].removesuffix('.')}; the best of each column is bold."
    sentences += [
        f"{column.heading} is the {column.metric.title}{' (%)' * column.metric.percent}."
        for column in columns
        if column.metric.name != metric.name
    ]
    if CLEAN in comparison.protocol.corruptions and len(comparison.breakdowns) > 1:
        sentences.append("The mean includes the clean data.")
    if any(method.sd is not None for method in comparison.methods):
        sentences.append("Values are means over seeds, and ± is the standard deviation.")
    if tests := describe_tests(comparison):
        baselines = {difference.baseline for difference in comparison.comparisons}
        baseline = min(baselines) if len(baselines) == 1 else f"the matching {comparison.baseline}"
        scope = f"all methods and each {factor}, and separately in the other columns"
        sentences.append(
            f"* marks a significant difference from {baseline} (adjusted p ≤ "
            f"{SIGNIFICANCE_LEVEL}): {tests} over "
            f"{scope if len(comparison.breakdowns) > 1 else 'each column'}."
        )
    return " ".join(sentences)
