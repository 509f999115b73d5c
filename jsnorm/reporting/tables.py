"""Build format-independent tables of comparisons and leaderboards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jsnorm.core.wording import format_list, format_p_value
from jsnorm.reporting.tuning import format_values
from jsnorm.schemas.comparisons import (
    CORRECTION_TITLES,
    TEST_TITLES,
    Comparison,
    Difference,
    Estimate,
    Leaderboard,
    LeaderboardGroup,
    MethodSummary,
    Metric,
    resolve_metric,
)
from jsnorm.schemas.queries import Factor
from jsnorm.schemas.tuning import MethodCost

_MARK_LEVELS = (0.001, 0.01, 0.05)


@dataclass(frozen=True)
class FormattedNumber:
    """A formatted value with its standard deviation and significance marks."""

    value: str
    std: str = ""
    marks: str = ""
    is_best: bool = False

    def __str__(self) -> str:
        return self.value + (f" ± {self.std}" if self.std else "") + self.marks


TableEntry = str | FormattedNumber


class ColumnGroup(NamedTuple):
    """Adjacent columns that stay together, under `title` unless that is empty."""

    title: str
    columns: range


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: list[list[TableEntry]]
    """For display; fractions are in percent."""
    records: list[dict[str, Any]]
    """For CSV; values are unscaled."""
    legend: str = ""
    notes: list[str] = field(default_factory=list)
    groups: list[ColumnGroup] = field(default_factory=list)
    label_column_count: int = 1
    """The leading columns that identify a row. Each part of a split table repeats them."""
    key: str = ""
    """Identifies the table in a document."""

    def list_group_titles(self) -> list[str]:
        """Return each column's group title, or an empty string."""
        titles = {column: group.title for group in self.groups for column in group.columns}
        return [titles.get(column, "") for column in range(len(self.header))]

    def list_full_headings(self) -> list[str]:
        """Return the header for a format in which no heading spans columns."""
        pairs = zip(self.list_group_titles(), self.header, strict=True)
        return [f"{title}: {heading}" if title else heading for title, heading in pairs]


def find_numeric_columns(table: Table) -> list[bool]:
    columns = range(len(table.header))
    return [
        any(isinstance(row[column], FormattedNumber) for row in table.rows) for column in columns
    ]


def build_comparison_table(comparison: Comparison) -> Table:
    """One row for each method, with its difference from its baseline."""
    metric = comparison.metric
    differences = {difference.method: difference for difference in comparison.comparisons}
    baselines = {difference.baseline for difference in comparison.comparisons}
    header = ["Method", "n", metric.heading, "Difference", "95% interval", "Adj. p", "Verdict"]
    rows: list[list[TableEntry]] = []
    for method in comparison.methods:
        row = [
            format_method_name(method),
            _format_seed_count(method),
            _format_mean(method, metric),
        ]
        if (difference := differences.get(method.method)) is None:
            row += ["", "", "", "baseline" if method.method in baselines else ""]
        else:
            row += [
                FormattedNumber(
                    metric.format_value(difference.difference, signed=True),
                    marks=_format_marks(difference),
                ),
                _format_interval(difference, metric, signed=True),
                FormattedNumber(format_p_value(difference.p_adjusted)),
                difference.verdict or "none yet",
            ]
        if len(baselines) > 1:
            row.insert(3, difference.baseline if difference else "")
        rows.append(row)
    if len(baselines) > 1:
        header.insert(3, "Against")
    setup_start = len(header)
    for heading, entries in _build_setup_columns(comparison.methods).items():
        header.append(heading)
        for row, entry in zip(rows, entries, strict=True):
            row.append(entry)
    return Table(
        caption=build_caption(comparison),
        header=header,
        rows=rows,
        records=comparison.records(),
        legend=_build_legend(comparison, "the table"),
        notes=comparison.notes,
        groups=[ColumnGroup("", range(setup_start, len(header)))] * (len(header) > setup_start),
        key=build_table_key(comparison, "summary"),
    )


def _build_setup_columns(methods: Sequence[MethodSummary]) -> dict[str, list[TableEntry]]:
    """Return the columns of tuned values and cost, if any method has them."""
    costs = [method.cost or MethodCost() for method in methods]
    columns: dict[str, list[TableEntry]] = {
        "Tuned": [format_values(m.tuning.selected) if m.tuning else "" for m in methods],
        "Parameters": [_format_number(cost.parameters, ",") for cost in costs],
        "Train (s)": [_format_number(cost.train_seconds, ",.1f") for cost in costs],
        "Evaluate (s)": [_format_number(cost.evaluate_seconds, ",.2f") for cost in costs],
    }
    return {heading: entries for heading, entries in columns.items() if any(entries)}


def _format_number(value: float | None, format_spec: str) -> TableEntry:
    return "" if value is None else FormattedNumber(format(value, format_spec))


def build_breakdown_table(comparison: Comparison, by: Factor) -> Table:
    """One row for each level and a column for each method. The query's `by` must hold `by`."""
    breakdowns = [breakdown for breakdown in comparison.breakdowns if breakdown.by == by]
    rows: list[list[TableEntry]] = []
    for breakdown in breakdowns:
        marks = defaultdict(
            str,
            {difference.method: _format_marks(difference) for difference in breakdown.comparisons},
        )
        means = (
            _format_mean(method, comparison.metric, marks[method.method])
            for method in breakdown.methods
        )
        rows.append([breakdown.level, *means])
    return Table(
        caption=build_caption(comparison, f" by {by}"),
        header=[by.capitalize(), *map(format_method_name, comparison.methods)],
        rows=rows,
        records=comparison.records(by),
        legend=_build_legend(comparison, f"all methods and each {by}"),
        notes=comparison.notes,
        key=build_table_key(comparison, f"by-{by}"),
    )


def build_comparison_tables(comparison: Comparison, by: Sequence[Factor]) -> list[Table]:
    """Return the breakdowns in `by`, or else the overall table."""
    return [build_breakdown_table(comparison, factor) for factor in by] or [
        build_comparison_table(comparison)
    ]


def build_leaderboard_table(leaderboard: Leaderboard, group: LeaderboardGroup) -> Table:
    metric = leaderboard.metric
    clean_metric = resolve_metric(leaderboard.task, metric.name)
    if clean_metric.is_relative_to_clean:
        clean_metric = resolve_metric(leaderboard.task, None)
    clean_heading = "Clean" if clean_metric.name == metric.name else f"Clean {clean_metric.title}"
    return Table(
        caption=f"{metric.heading}: {group.protocol.description}.",
        header=[
            "Rank",
            "Method",
            "Model",
            "n",
            metric.heading,
            "95% interval",
            clean_heading,
            "Jobs",
        ],
        rows=[
            [
                FormattedNumber(str(method.rank)),
                format_method_name(method),
                method.model or "",
                _format_seed_count(method),
                _format_mean(method, metric),
                _format_interval(method, metric),
                FormattedNumber(metric.format_value(method.clean)),
                format_list(method.jobs),
            ]
            for method in group.methods
        ],
        records=group.records(),
        legend="Mean ± standard deviation over seeds. A rank is no test of significance.",
        label_column_count=2,
    )


def format_method_name(method: MethodSummary) -> str:
    return method.method + (f" (unswapped norms: {method.kept_layers})" * bool(method.kept_layers))


def _format_seed_count(method: MethodSummary) -> TableEntry:
    return FormattedNumber(
        f"{method.n} of {method.n + len(method.missing)}" if method.missing else f"{method.n}"
    )


def _format_mean(estimate: Estimate, metric: Metric, marks: str = "") -> TableEntry:
    std_text = "" if estimate.sd is None else metric.format_value(estimate.sd)
    return FormattedNumber(metric.format_value(estimate.mean), std_text, marks)


def _format_interval(
    estimate: Estimate | Difference, metric: Metric, signed: bool = False
) -> TableEntry:
    if estimate.ci_low is None:
        return FormattedNumber("n/a")
    low, high = (metric.format_value(end, signed) for end in (estimate.ci_low, estimate.ci_high))
    return FormattedNumber(f"{low} to {high}")


def _format_marks(difference: Difference) -> str:
    if difference.verdict not in ("better", "worse") or difference.p_adjusted is None:
        return ""
    return "*" * sum(difference.p_adjusted <= level for level in _MARK_LEVELS)


def build_caption(comparison: Comparison, suffix: str = "") -> str:
    status = "Partial. " * comparison.partial + "Exploratory. " * comparison.exploratory
    reference = f" against {comparison.reference}" if comparison.reference else ""
    title = f"{comparison.metric.heading}{suffix}{reference}"
    streams = describe_streams(comparison.methods)
    adaptation = f"; adaptation with {streams.replace(';', ',')}" if streams else ""
    return f"{status}{title}: {comparison.protocol.description}{adaptation}."


def describe_streams(methods: Sequence[MethodSummary]) -> str:
    """For example `order shuffled; batch size 64; reset never`. Empty without adaptation."""
    if not (streams := [method.stream for method in methods if method.stream]):
        return ""
    orders = dict.fromkeys("mixed" if s.order == "auto" else s.order for s in streams)
    batch_sizes = sorted({stream.batch_size for stream in streams})
    resets = dict.fromkeys("never" if s.reset == "never" else "for each cell" for s in streams)
    return "; ".join(
        f"{name} {format_list(values)}"
        for name, values in {"order": orders, "batch size": batch_sizes, "reset": resets}.items()
    )


def build_table_key(comparison: Comparison, kind: str) -> str:
    job_ids = "-".join(str(job.id) for job in comparison.jobs)
    return f"job-{job_ids}-{comparison.metric.name.replace('_', '-')}-{kind}"


def describe_tests(comparison: Comparison) -> str:
    """For example `paired t-test, with the Holm correction`. Empty if nothing was tested."""
    tests = dict.fromkeys(
        TEST_TITLES[difference.test] for difference in comparison.comparisons if difference.test
    )
    correction = CORRECTION_TITLES[comparison.correction]
    return f"{format_list(tests)}, with the {correction} correction" if tests else ""


def _build_legend(comparison: Comparison, family: str) -> str:
    std_text = "Mean ± standard deviation over seeds. "
    legend = std_text * any(method.sd is not None for method in comparison.methods)
    if tests := describe_tests(comparison):
        legend += (
            f"Against {comparison.baseline}: {tests} over {family}; "
            "*, ** and *** mark adjusted p of at most 0.05, 0.01 and 0.001."
        )
    return legend.strip()
