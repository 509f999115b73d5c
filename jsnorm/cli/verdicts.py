"""Print comparisons and leaderboards."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from jsnorm.cli.output import console, print_message
lazy from jsnorm.reporting.tables import (
    FormattedNumber,
    Table,
    TableEntry,
    build_breakdown_table,
    build_comparison_table,
    find_numeric_columns,
)
lazy from jsnorm.schemas.comparisons import Comparison

_VERDICT_STYLES = {"better": "green", "worse": "red", "equivalent": "cyan", "baseline": "dim"}


def show_comparison(comparison: Comparison) -> None:
    """Print the tables, the notes, and last the verdict."""
    _print_table(build_comparison_table(comparison))
    for factor in dict.fromkeys(breakdown.by for breakdown in comparison.breakdowns):
        _print_table(build_breakdown_table(comparison, factor))
    for note in comparison.notes:
        print_message(f"Note: {note}", "yellow")
    if 1 < len(comparison.comparisons) <= 12 and not comparison.partial:
        for difference in comparison.comparisons:
            print_message(f"- {difference.sentence}")
        console.print()
    print_message(comparison.summary, "bold")
    for result in comparison.further_results:
        print_message(result.summary, "bold")


def show_tables(tables: Sequence[Table]) -> None:
    for table in tables:
        _print_table(table)
    if not tables:
        console.print("Nothing to show.")


def _style_entry(entry: TableEntry) -> Text:
    is_best = isinstance(entry, FormattedNumber) and entry.is_best
    return Text(str(entry), "bold" if is_best else _VERDICT_STYLES.get(str(entry), ""))


def _print_table(table: Table) -> None:
    table_console = console if console.is_terminal else Console(width=10_000)
    header = table.list_full_headings()
    widths = [max(len(str(entry)) for entry in c) for c in zip(header, *table.rows, strict=True)]
    has_padding = sum(widths) + 2 * len(widths) <= table_console.width
    rich_table = RichTable(
        box=box.SIMPLE_HEAD, padding=(0, int(has_padding), 0, 0), pad_edge=False, show_edge=False
    )
    for heading, is_numeric in zip(header, find_numeric_columns(table), strict=True):
        rich_table.add_column(
            Text(heading), justify="right" if is_numeric else "left", overflow="fold"
        )
    for row in table.rows:
        rich_table.add_row(*map(_style_entry, row))
    print_message(f"\n{table.caption}\n")
    table_console.print(rich_table)
    print_message(f"\n{table.legend}\n" if table.legend else "", "dim")
