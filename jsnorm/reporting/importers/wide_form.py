"""Present a table with a column for each cell in the long form."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import find_corruption
from jsnorm.core.registries.tasks import DEFAULT_TASK, get_task
from jsnorm.core.wording import format_list, format_named_list, pluralize
from jsnorm.reporting.importers.columns import (
    Rows,
    Sheet,
    classify_heading,
    get_column_name,
    list_score_columns,
    map_columns,
    parse_metrics,
    parse_severities,
    parse_unit,
    split_prefix,
)
from jsnorm.reporting.importers.descriptions import is_failed_status, read_corruption_and_severity
from jsnorm.reporting.importers.readers import RawTable, is_comment
from jsnorm.reporting.importers.values import normalize_name, parse_corruption
from jsnorm.reporting.importers.wide_headers import WideHeader, is_numeric
from jsnorm.schemas.records import CLEAN
from jsnorm.schemas.results import ImportOptions, list_importable_metrics

_NOT_MEASURED = frozenset(["", "-", "--", "\u2013", "\u2014", "n/a", "N/A"])
_DEVIATION = re.compile(r"\s*(±|\+/?-)\s*[\d.,]+\s*(%?)$")
_SUMMARY_LABELS = frozenset(["total", "sum", "mean", "average", "avg", "overall"])
_MAX_CAPTIONS = 1000


@dataclass
class _TableContext:
    """The text around the scores, which may state what they are."""

    corners: list[str]
    """Above the columns that precede the scores."""
    captions: list[str] = field(default_factory=list)
    """Titles, comments, footers and the worksheet's name."""
    text_columns: set[int] = field(default_factory=set)


def melt_table(raw_table: RawTable, header: WideHeader, options: ImportOptions) -> Sheet:
    """Return one row for each score: its corruption, severity and value, then the other columns."""
    context = _scan_context(raw_table, header)
    _drop_other_metrics(header)
    notes: list[str] = []
    metric = _resolve_metric(header, context, options, notes)
    headings = _name_other_columns(header, context)
    cells = _resolve_cells(header, context, options, headings, notes)
    columns = map_columns(header.first_row_number, ["corruption", "", metric, *headings.values()])
    severity_column = next((i for i, h in headings.items() if h == "severity"), None)
    status_column = next((i for i, h in headings.items() if get_column_name(h) == "status"), None)
    columns.index["severity"], columns.is_wide = 1, True
    for position, (column, heading) in enumerate(headings.items(), 3):
        if not heading and column > min(header.scores) and (text := header.others[column][0]):
            columns.unmapped[position] = text[:100]
    if unit := _resolve_unit(header, context, options):
        columns.units[metric] = unit

    def iterate_rows() -> Rows:
        blank_count, deviation_count, width = 0, 0, header.width
        summary_rows: list[int] = []
        for row_number, row in raw_table.iterate_rows():
            if row_number <= header.last_row_number or is_comment(row):
                continue
            if "".join(row[width:]).strip():
                raise InvalidInputError(
                    f"row {row_number}: {len(row)} values under {width} columns"
                )
            is_truncated = raw_table.worksheet is None and len(row) <= max(cells)
            padded = row + [""] * (width - len(row))
            others = [padded[column] for column in headings]
            is_failed = status_column is not None and is_failed_status(padded[status_column])
            if not _has_scores(header, row):
                if is_failed:
                    yield row_number, [CLEAN, "0", "", *others]
                continue
            if is_truncated:
                raise InvalidInputError(
                    f"row {row_number}: only {len(row)} values under {width} columns"
                )
            if all(padded[column].strip() == header.scores[column].text for column in cells):
                continue  # concatenated files repeat the header
            if normalize_name(others[columns.index["method"] - 3][:100]) in _SUMMARY_LABELS:
                summary_rows.append(row_number)
                continue
            row_severity = "" if severity_column is None else padded[severity_column]
            for column, (corruption, severity) in cells.items():
                text, count = _DEVIATION.subn(r"\2", padded[column].strip()[:200])
                deviation_count += count
                if text in _NOT_MEASURED:
                    blank_count += 1
                else:
                    text = text.replace("%%", "%")
                    yield row_number, [corruption, severity or row_severity, text, *others]
        if summary_rows:
            notes.append(f"Ignored as a summary: {format_named_list('row', summary_rows)}.")
        if blank_count:
            notes.append(f"{pluralize(blank_count, 'empty cell')} taken as not measured.")
        if deviation_count:
            notes.append("Values after ± were ignored: a test needs each seed's own score.")

    return Sheet(columns, iterate_rows(), notes)


def _has_scores(header: WideHeader, row: list[str]) -> bool:
    return any(row[column].strip() for column in header.scores if column < len(row))


def _scan_context(raw_table: RawTable, header: WideHeader) -> _TableContext:
    first_score = min(header.scores)
    context = _TableContext(
        corners=[
            text
            for column, texts in header.others.items()
            for text in texts
            if (column < first_score or first_score == 0) and not split_prefix(text)[0]
        ],
        captions=[raw_table.worksheet or ""],
    )
    metric_columns = [
        i for i, texts in header.others.items() if "metric" in map(normalize_name, texts)
    ]
    metric_names: set[str] = set()
    has_results = False
    for row_number, row in raw_table.iterate_rows():
        if header.first_row_number <= row_number <= header.last_row_number:
            continue
        if row_number > header.last_row_number and _has_scores(header, row):
            has_results = True
            texts = {column: row[column] for column in header.others if column < len(row)}
            context.text_columns.update(i for i, t in texts.items() if t and not is_numeric(t))
            metric_names.update(texts.get(column, "") for column in metric_columns)
        elif row_number > header.last_row_number and not has_results and _is_index_row(row):
            for column, texts_above in header.others.items():
                texts_above[:0] = row[column : column + 1]
        elif len(context.captions) < _MAX_CAPTIONS and not any(map(is_numeric, row[1:])):
            context.captions.append(" ".join(row))
    context.corners += sorted(metric_names)[:_MAX_CAPTIONS]
    return context


def _is_index_row(row: list[str]) -> bool:
    """Whether this is the row below the header on which pandas writes the index's names."""
    return any(get_column_name(text) not in (None, *list_score_columns()) for text in row)


def _drop_other_metrics(header: WideHeader) -> None:
    """Ignore columns such as `fog_loss` if other columns hold a primary metric."""
    importable = list_importable_metrics()
    unreadable = [
        column
        for column, heading in header.scores.items()
        if heading.metrics and heading.metrics.isdisjoint(importable)
    ]
    if len(unreadable) < len(header.scores):
        for column in unreadable:
            header.others[column] = [header.scores.pop(column).text]


def _collect_metrics(texts: Iterable[str]) -> dict[str, str]:
    """Return each metric that is mentioned, with a text that mentions it."""
    return {metric: text.strip()[:60] for text in texts for metric in sorted(parse_metrics(text))}


def _resolve_metric(
    header: WideHeader, context: _TableContext, options: ImportOptions, notes: list[str]
) -> str:
    importable, default = list_importable_metrics(), get_task(DEFAULT_TASK).primary_metric
    # `Clean acc` or `mCE` before the scores is a column of numbers, not the table's corner.
    summaries = [
        texts[0]
        for column, texts in header.others.items()
        if column and column not in context.text_columns and not split_prefix(texts[0])[0]
    ]
    in_header = _collect_metrics(text for text in context.corners if text not in summaries)
    in_header |= {m: heading.text for heading in header.scores.values() for m in heading.metrics}
    readable = [metric for metric in importable if metric in in_header]
    if len(readable) > 1:
        metrics = format_list(f"the {metric} ({in_header[metric]!r})" for metric in readable)
        raise InvalidInputError(f"the table holds {metrics}; keep one of them")
    if options.metric:
        if readable and readable != [options.metric]:
            raise InvalidInputError(
                f"the table says {in_header[readable[0]]!r}, but the option metric is "
                f"{options.metric!r}"
            )
        return options.metric
    mentioned = _collect_metrics(context.captions) | in_header
    # A title may also name other metrics. Beside the mCE, errors may be normalized ones.
    if readable or (mentioned.keys() & importable and mentioned.keys() != {"error", "mCE"}):
        mentioned = {metric: text for metric, text in mentioned.items() if metric in importable}
    mentioned = mentioned or _collect_metrics(
        t for t in summaries if classify_heading(t) == "summary" or get_column_name(t) in importable
    )
    if not mentioned and not header.has_severity_row and "error" in parse_metrics(options.name):
        mentioned = {default: "the default", "error": options.name}
    if not mentioned:
        if not header.has_severity_row:
            notes.append(
                "The table names no metric: read as accuracies. For errors, set metric=error."
            )
        return default
    if len(mentioned) > 1 or mentioned.keys().isdisjoint(importable):
        readings = " or the ".join(f"{metric} ({text!r})" for metric, text in mentioned.items())
        raise InvalidInputError(
            f"the scores could be the {readings}; if they are one of these metrics, set "
            + " or ".join(f"metric={metric}" for metric in importable)
        )
    [(metric, text)] = mentioned.items()
    if metric != default:
        notes.append(f"Read as the {metric}, since the table says {text!r}.")
    return metric


def _resolve_unit(header: WideHeader, context: _TableContext, options: ImportOptions) -> str | None:
    # `10% of the labels` is no unit, and `parse_unit` skips it.
    texts = [*context.corners, *context.captions]
    table_units = {parse_unit(re.sub(r"\d\s+%", "", text)) for text in texts} - {None}
    default = min(table_units, default=None, key=str)
    units = {heading.unit or default: heading.text for heading in header.scores.values()}
    if (len(units) > 1 or len(table_units) > 1) and not options.unit:
        raise InvalidInputError(
            f"the unit is not the same for {format_list(map(repr, units.values()))}; "
            "if it is for all scores, set unit=percent or unit=fraction"
        )
    return next(iter(units))


def _name_other_columns(header: WideHeader, context: _TableContext) -> dict[int, str]:
    """Return the heading that each column without scores has in the long form."""
    headings = {}
    for column, texts in sorted(header.others.items()):
        heading = next(filter(get_column_name, texts), None) or next(filter(None, texts), "")
        name = get_column_name(heading)
        if name == "severity" and not header.has_severity_row:
            heading = "severity"
        elif name in ("corruption", "severity", *list_score_columns()):
            heading = ""
        headings[column] = heading
    names = {column: get_column_name(heading) for column, heading in headings.items()}
    if "method" not in names.values():
        # Ranks, averages or seeds may precede the first column of words.
        candidates = [
            column
            for column, name in names.items()
            if name in (None, "model", "norm")
            and (name or not split_prefix(headings[column])[0])
            and (name or normalize_name(headings[column]) not in ("metric", "runid", "artifacturi"))
        ]
        labels = [column for column in candidates if column in context.text_columns] or [
            column for column in candidates if column < min(header.scores)
        ]
        if labels:
            headings[labels[0]] = "method"
    return headings


def _resolve_cells(
    header: WideHeader,
    context: _TableContext,
    options: ImportOptions,
    headings: dict[int, str],
    notes: list[str],
) -> dict[int, tuple[str, str]]:
    """Return each column's corruption and severity; an empty severity is taken from the row."""
    cells = {}
    for column, heading in header.scores.items():
        try:
            corruption, severity = parse_corruption(heading.corruption), heading.severity
            if corruption == CLEAN or severity or header.has_severity_row:
                severity = str(read_corruption_and_severity(corruption, severity, ".")[1])
        except ValueError as error:
            location = f"row {header.first_row_number}, column {column + 1}"
            raise InvalidInputError(f"{location}: {error}") from None
        cells[column] = corruption, severity
    if "severity" not in headings.values() and not all(severity for _, severity in cells.values()):
        if len(set(cells.values())) < len(cells):
            raise InvalidInputError(
                f"row {header.first_row_number} repeats a corruption, so the next row must hold "
                "each column's severity, from 1 to 5"
            )
        default = str(_resolve_severity(context, options))
        cells = {column: (name, severity or default) for column, (name, severity) in cells.items()}
    unlisted = [name for name, _ in cells.values() if name != CLEAN and not find_corruption(name)]
    if unlisted and not header.has_severity_row:
        notes.append(f"Read as corruptions outside the catalog: {format_list(unlisted, 10)}.")
    return cells


def _resolve_severity(context: _TableContext, options: ImportOptions) -> int:
    mentioned = sorted({*parse_severities(text) for text in [*context.corners, *context.captions]})
    if len(mentioned) > 1:
        raise InvalidInputError(
            f"the table mentions the severities {format_list(mentioned)}; add a severity column"
        )
    if mentioned:
        return mentioned[0]
    if options.severity is None:
        raise InvalidInputError(
            "the table has a column for each corruption but states no severity; "
            "set the option severity, from 1 to 5"
        )
    return options.severity
