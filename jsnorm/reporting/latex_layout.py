"""Fit a table to the text width: choose its font size, wrap long entries and split its columns."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise, product

from jsnorm.reporting.latex_text import BOLD_WIDTH_FACTOR, count_lines, measure_text
from jsnorm.reporting.tables import FormattedNumber, Table, TableEntry, find_numeric_columns

PREFERRED_PADDING, MAX_PADDING = 3.0, 6.0
"""On each side of a column. This and all other lengths are in TeX points."""
MAX_SINGLE_COLUMN_WIDTH = 400
"""A greater text width is taken to be that of a page with two columns."""

# Computer Modern's small sizes are relatively wider.
_EM_BY_FONT_SIZE = {9: 9.26, 8: 8.51, 7: 7.98}
_MIN_PADDING_BY_FONT_SIZE = {9: 2.25, 8: 2.0, 7: 1.4}
_WRAP_WIDTHS = (20, 15, 11, 8, 6.5)
"""In em, the widths to which a column of long text may be wrapped."""
_MIN_HEADING_WIDTH = 7
_PREFERRED_MAX_LINES = 3
_MAX_UNKEYED_WIDTH, _MAX_STEM_WIDTH = 14, 5.2
_MAX_LABEL_FRACTION, _MAX_VALUE_FRACTION = 0.5, 0.4


@dataclass(frozen=True)
class TableGeometry:
    font_size: int
    widths: list[float]
    panels: list[list[int]]
    """The column indices of each tabular. Each begins with the table's label columns."""

    @property
    def em(self) -> float:
        return _EM_BY_FONT_SIZE[self.font_size]

    @property
    def line_height(self) -> float:
        return round(1.2 * self.font_size, 1)

    def compute_padding(self, text_width: float) -> float:
        """Return the largest padding with which every panel fits."""
        paddings = (
            (text_width - sum(self.widths[column] for column in panel)) / (2 * len(panel) - 2)
            for panel in self.panels
        )
        return max(0, min(MAX_PADDING, *paddings))

    def is_wrapped(self, entry: TableEntry, column: int) -> bool:
        return measure_entry(entry) * self.em > self.widths[column] + 0.01

    def measure_row_height(self, row: list[TableEntry] | list[str], panel: list[int]) -> float:
        line_counts = (
            count_lines(str(row[column]), self.widths[column] / self.em)
            for column in panel
            if self.is_wrapped(row[column], column)
        )
        return max(line_counts, default=1) * self.line_height


def measure_entry(entry: TableEntry) -> float:
    """Return the width in em, on one line."""
    if isinstance(entry, str):
        return measure_text(entry)
    value_width = measure_text(entry.value.replace("-", "+"))
    suffix_width = measure_text(str(entry).removeprefix(entry.value))
    return value_width * (BOLD_WIDTH_FACTOR if entry.is_best else 1) + suffix_width


def count_marks(table: Table) -> list[int]:
    """Return the maximum number of significance marks in each column."""
    return [
        max((len(e.marks) for e in entries if isinstance(e, FormattedNumber)), default=0)
        for _, *entries in zip(table.header, *table.rows, strict=True)
    ]


def replace_long_labels(table: Table) -> Table:
    """Replace each long text with its first word and a numbered key, which a note explains."""
    keys: dict[str, str] = {}

    def shorten_entry[Entry: TableEntry](entry: Entry) -> Entry | str:
        if not isinstance(entry, str) or measure_text(entry) <= _MAX_UNKEYED_WIDTH:
            return entry
        stem = word = re.split(r"[\s(+]", entry)[0][:20]
        while measure_text(stem) > _MAX_STEM_WIDTH:
            word = word[:-1]
            stem = f"{word}…"
        return keys.setdefault(entry, f"{stem} ({len(keys) + 1})".strip())

    header = [shorten_entry(heading) for heading in table.header]
    rows = [[shorten_entry(entry) for entry in row] for row in table.rows]
    notes = [f"({number}) {text}" for number, text in enumerate(keys, 1)]
    return replace(table, header=header, rows=rows, notes=notes + table.notes)


def fit_table(table: Table, text_width: float) -> TableGeometry:
    """Return the geometry with the fewest panels, then the least wrapping, then enough padding."""
    natural_widths = _measure_columns(table)
    font_sizes = (9, 8, 7) if text_width > MAX_SINGLE_COLUMN_WIDTH else (9, 8)
    geometries = {}
    for wrap_width, font_size in product(_WRAP_WIDTHS, font_sizes):
        widths = _limit_widths(table, natural_widths, wrap_width, font_size, text_width)
        panels = _split_columns(table, widths, _MIN_PADDING_BY_FONT_SIZE[font_size], text_width)
        geometry = TableGeometry(font_size, widths, panels)
        padding = min(PREFERRED_PADDING, geometry.compute_padding(text_width))
        geometries[len(geometry.panels), -wrap_width, -padding, -font_size] = geometry
    return geometries[min(geometries)]


def _measure_columns(table: Table) -> list[float]:
    """Return each column's widest entry in em. Entries are padded to align their digits."""
    return [
        max(
            (
                measure_entry(row[column])
                + measure_text("*") * (mark_count - len(getattr(row[column], "marks", "")))
                for row in table.rows
            ),
            default=0,
        )
        for column, mark_count in enumerate(count_marks(table))
    ]


def _limit_widths(
    table: Table, natural_widths: list[float], wrap_width: float, font_size: int, text_width: float
) -> list[float]:
    em, is_numeric = _EM_BY_FONT_SIZE[font_size], find_numeric_columns(table)
    widths: list[float] = []
    for column, (heading, natural_width) in enumerate(
        zip(table.header, natural_widths, strict=True)
    ):
        heading_width = measure_text(heading)
        min_width = max(wrap_width, natural_width / _PREFERRED_MAX_LINES)
        width = max(
            natural_width if is_numeric[column] else min(natural_width, min_width),
            min(heading_width, max(_MIN_HEADING_WIDTH, heading_width / _PREFERRED_MAX_LINES)),
        )
        is_label = column < table.label_column_count
        fraction = _MAX_LABEL_FRACTION if is_label else _MAX_VALUE_FRACTION
        available_width = fraction * text_width - sum(widths) * is_label
        widths.append(min(width * em, available_width))
    for group in table.groups:
        # A title that is wider than its columns widens the last of them.
        deficit = measure_text(group.title) * em - sum(widths[column] for column in group.columns)
        widths[group.columns[-1]] += max(0, deficit)
    return widths


def _split_columns(
    table: Table, widths: list[float], padding: float, text_width: float
) -> list[list[int]]:
    """Return the fewest panels that fit, balanced, with each group whole where it can be."""
    labels = list(range(table.label_column_count))

    def measure_columns(columns: list[int]) -> float:
        return sum(widths[column] + 2 * padding for column in columns)

    available_width = text_width - measure_columns(labels) + 2 * padding
    inner_columns = {
        *group.columns[1:]
        for group in table.groups
        if measure_columns(list(group.columns)) <= available_width
    }
    starts = [i for i in range(len(labels), len(widths)) if i not in inner_columns]
    units = [list(range(*bounds)) for bounds in pairwise([*starts, len(widths)])]
    unit_widths = list(map(measure_columns, units))

    def pack_units(max_width: float) -> list[list[int]]:
        panels, width = [list(labels)], 0.0
        for unit, unit_width in zip(units, unit_widths, strict=True):
            if width and width + unit_width > max_width:
                panels, width = [*panels, list(labels)], 0
            panels[-1] += unit
            width += unit_width
        return panels

    panel_count = len(pack_units(available_width))
    candidates = (pack_units(available_width * step / 20) for step in range(10, 21))
    return next(panels for panels in candidates if len(panels) == panel_count)
