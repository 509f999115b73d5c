"""Write tables as CSV, Markdown or LaTeX."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jsnorm.reporting.escaping import escape_formula, escape_markdown
from jsnorm.reporting.latex import render_latex
from jsnorm.reporting.tables import FormattedNumber, Table, TableEntry, find_numeric_columns
from jsnorm.schemas.queries import DEFAULT_TEXT_WIDTH, TableFormat


def format_csv_line(values: Iterable[Any]) -> str:
    """Join values as CSV, with no line ending."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(map(_format_csv_value, values))
    return buffer.getvalue().removesuffix("\r\n")


def _format_csv_value(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False) if value else None
    return escape_formula(value) if isinstance(value, str) else value


def _render_csv(tables: Sequence[Table]) -> str:
    records = [*table.records for table in tables]
    columns = list(records[0]) if records else ["method"]
    return "".join(f"{format_csv_line(row)}\n" for row in [columns, *(r.values() for r in records)])


def _render_markdown(tables: Sequence[Table]) -> str:
    def format_row(entries: Iterable[TableEntry]) -> str:
        return "| " + " | ".join(map(_format_markdown_entry, entries)) + " |"

    blocks = []
    for table in tables:
        rule = "|" + "".join(
            "---:|" if is_numeric else "---|" for is_numeric in find_numeric_columns(table)
        )
        header = format_row(table.list_full_headings())
        grid = "\n".join([header, rule, *map(format_row, table.rows)])
        notes = map(escape_markdown, filter(None, [table.legend, *table.notes]))
        blocks += [escape_markdown(table.caption), grid, *notes]
    return "\n\n".join(blocks) + "\n"


def _format_markdown_entry(entry: TableEntry) -> str:
    if isinstance(entry, FormattedNumber) and entry.is_best:
        return f"**{entry.value}**{escape_markdown(str(entry)).removeprefix(entry.value)}"
    return escape_markdown(str(entry))


class TableFileType(NamedTuple):
    media_type: str
    suffix: str


TABLE_FORMATS: dict[TableFormat, TableFileType] = {
    "csv": TableFileType("text/csv", ".csv"),
    "markdown": TableFileType("text/markdown", ".md"),
    "latex": TableFileType("text/x-tex", ".tex"),
}
TABLE_FORMAT_BY_SUFFIX = {file_type.suffix: name for name, file_type in TABLE_FORMATS.items()}


def render_tables(
    tables: Table | Sequence[Table], format: TableFormat, text_width: float = DEFAULT_TEXT_WIDTH
) -> str:
    """`text_width` is the width that LaTeX tables must fit, in TeX points."""
    tables = [tables] if isinstance(tables, Table) else tables
    if format == "latex":
        return render_latex(tables, text_width)
    return _render_csv(tables) if format == "csv" else _render_markdown(tables)
