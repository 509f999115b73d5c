"""Write tables as LaTeX floats that need only booktabs, and that each fit on a page."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import floor
from textwrap import shorten, wrap

from jsnorm.reporting.latex_layout import (
    MAX_SINGLE_COLUMN_WIDTH,
    count_marks,
    fit_table,
    measure_entry,
    replace_long_labels,
)
from jsnorm.reporting.latex_text import count_lines, escape_latex
from jsnorm.reporting.tables import FormattedNumber, Table, TableEntry, find_numeric_columns

MAX_FLOAT_HEIGHT = 520
"""In TeX points. The article class has a text height of 550."""
_MAX_CAPTION_HEIGHT = 190
_MAX_WORD_WIDTH = 9
"""In em. A wider word could overflow a justified line."""
_CAPTION_EM, _CAPTION_LINE_HEIGHT = 11, 13.6
_RULES_HEIGHT, _ROW_SPACING = 24, 2
_MAX_PARAGRAPH_LENGTH = 1000
_MAX_PENDING_FLOATS = 12
"""LaTeX fails if too many floats wait for a page."""


@dataclass
class _Float:
    caption: str
    free_height: float
    panels: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def render_latex(tables: Sequence[Table], text_width: float) -> str:
    """`text_width` is in TeX points."""
    lines = [rf"% Needs \usepackage{{booktabs}} and a text width of at least {text_width:g}pt."]
    floats = [*_format_floats(table, text_width) for table in tables]
    for index, float_lines in enumerate(floats, 1):
        lines += float_lines
        if index % _MAX_PENDING_FLOATS == 0:
            lines.append(r"\clearpage")
    return "\n".join(lines) + "\n"


def _format_floats(table: Table, text_width: float) -> list[list[str]]:
    """Long labels stay in the table, unless keys in their place save a float or a third panel."""
    writers = [_TableWriter(version, text_width) for version in (table, replace_long_labels(table))]
    writer = min(writers, key=lambda w: (len(w.floats), max(2, len(w.geometry.panels))))
    return [writer.format_float(content) for content in writer.floats]


class _TableWriter:
    def __init__(self, table: Table, text_width: float) -> None:
        self._table, self._text_width = table, text_width
        self.geometry = geometry = fit_table(table, text_width)
        self._mark_counts = count_marks(table)
        self._alignments = [
            "r" if is_numeric else "l" for is_numeric in find_numeric_columns(table)
        ]
        # An absolute size keeps the widths valid in an 11 pt or 12 pt document.
        self._font = rf"\fontsize{{{geometry.font_size}}}{{{geometry.line_height:g}}}\selectfont"
        title = shorten(table.caption.partition(": ")[0], 150, placeholder="…")
        caption, notes = " ".join(filter(None, [table.caption, table.legend])), table.notes
        if self._measure_caption(caption) > _MAX_CAPTION_HEIGHT:
            caption, notes = f"{title}; see the notes below.", [caption, *notes]
        self._continued_caption = f"{title}, continued."
        self.floats: list[_Float] = []
        self._start_float(caption)
        for panel in geometry.panels:
            self._add_panel(panel)
        for note in notes:
            self._add_note(note)

    def _start_float(self, caption: str) -> None:
        self.floats.append(_Float(caption, MAX_FLOAT_HEIGHT - self._measure_caption(caption)))

    def _measure_caption(self, caption: str) -> float:
        line_width = self._text_width / _CAPTION_EM
        return (count_lines(caption, line_width, _MAX_WORD_WIDTH) + 2) * _CAPTION_LINE_HEIGHT

    def _add_panel(self, panel: list[int]) -> None:
        """A panel that is taller than a float is split between rows."""
        table, geometry = self._table, self.geometry
        header_height = _RULES_HEIGHT + geometry.measure_row_height(table.header, panel)
        header_height += 1.6 * geometry.line_height * any(group.title for group in table.groups)
        heights = [geometry.measure_row_height(row, panel) for row in table.rows]
        spacing = _ROW_SPACING if max(heights, default=0) > geometry.line_height else 0
        total_height = header_height + sum(heights) + spacing * len(heights)
        if self.floats[-1].panels and total_height > self.floats[-1].free_height:
            self._start_float(self._continued_caption)
        rows: list[list[TableEntry]] = []
        for row, height in zip(table.rows, heights, strict=True):
            if rows and height + spacing > self.floats[-1].free_height:
                self.floats[-1].panels.append(self._format_panel(panel, rows, spacing))
                self._start_float(self._continued_caption)
                rows = []
            self.floats[-1].free_height -= height + spacing + (0 if rows else header_height)
            rows.append(row)
        self.floats[-1].panels.append(self._format_panel(panel, rows, spacing))

    def _add_note(self, note: str) -> None:
        line_width = self._text_width / self.geometry.em
        for paragraph in wrap(note, _MAX_PARAGRAPH_LENGTH):
            height = count_lines(paragraph, line_width, _MAX_WORD_WIDTH) * self.geometry.line_height
            if height > self.floats[-1].free_height:
                self._start_float(self._continued_caption)
            self.floats[-1].notes.append(paragraph)
            self.floats[-1].free_height -= height

    def format_float(self, content: _Float) -> list[str]:
        environment = "table*" if self._text_width > MAX_SINGLE_COLUMN_WIDTH else "table"
        padding = floor(10 * self.geometry.compute_padding(self._text_width)) / 10
        lines = [r"\centering", rf"\caption{{{escape_latex(content.caption, _MAX_WORD_WIDTH)}}}"]
        if content is self.floats[0] and self._table.key:
            lines.append(rf"\label{{tab:{self._table.key}}}")
        lines.append(rf"{self._font}\frenchspacing\setlength{{\tabcolsep}}{{{padding:g}pt}}")
        for panel in content.panels:
            lines += [r"\par\medskip", *panel]
        if content.notes:
            lines.append(r"\par\medskip\raggedright")
            lines += [rf"{escape_latex(note, _MAX_WORD_WIDTH)}\par" for note in content.notes]
        body = (f"  {line}" for line in lines)
        return [rf"\begin{{{environment}}}[tp]", *body, rf"\end{{{environment}}}"]

    def _format_panel(
        self, panel: list[int], rows: list[list[TableEntry]], spacing: int
    ) -> list[str]:
        alignment = "".join(self._alignments[column] for column in panel)
        begin, end = rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\end{tabular}"
        if len(self.geometry.panels) > 1:  # Stacked panels have one width.
            alignment = rf"@{{\extracolsep{{\fill}}}}{alignment}@{{}}"
            begin, end = rf"\begin{{tabular*}}{{\linewidth}}{{{alignment}}}", r"\end{tabular*}"
        row_end = rf" \addlinespace[{spacing}pt]" if spacing else ""
        lines = [
            r"\toprule",
            *self._format_groups(panel),
            self._format_row(self._table.header, panel, "b"),
            r"\midrule",
            *(self._format_row(row, panel, "t") + row_end for row in rows),
            r"\bottomrule",
        ]
        return [begin, *(f"  {line}" for line in lines), end]

    def _format_groups(self, panel: list[int]) -> list[str]:
        titles = self._table.list_group_titles()
        entries, rules, start = [], [], 1
        for title, columns in groupby(panel, titles.__getitem__):
            count = len(list(columns))
            if title:
                # This replaces the tabular's own specification, so the last has no padding either.
                alignment = "c@{}" if start + count > len(panel) else "c"
                entries.append(rf"\multicolumn{{{count}}}{{{alignment}}}{{{escape_latex(title)}}}")
                rules.append(rf"\cmidrule(l{{2pt}}r{{2pt}}){{{start}-{start + count - 1}}}")
            else:
                entries += [""] * count
            start += count
        return [" & ".join(entries) + r" \\", " ".join(rules)] if rules else []

    def _format_row(self, row: Sequence[TableEntry], panel: list[int], position: str) -> str:
        entries = []
        for column in panel:
            entry, width = row[column], self.geometry.widths[column]
            if self.geometry.is_wrapped(entry, column):
                text = escape_latex(str(entry), width / self.geometry.em)
                ragged = r"\raggedleft" if self._alignments[column] == "r" else r"\raggedright"
                entries.append(
                    rf"\parbox[{position}]{{{width:.1f}pt}}{{{ragged}\strut {text}\strut}}"
                )
            elif isinstance(entry, str):
                # A heading ends above the digits, if there is room for that.
                mark_count = self._mark_counts[column]
                has_room = measure_entry(entry + "*" * mark_count) * self.geometry.em <= width
                entries.append(
                    escape_latex(entry) + _format_padding(mark_count * has_room * bool(entry))
                )
            else:
                entries.append(_format_number(entry, self._mark_counts[column]))
        return " & ".join(entries) + r" \\"


def _format_padding(mark_count: int) -> str:
    return rf"\phantom{{$^{{{'*' * mark_count}}}$}}" if mark_count else ""


def _format_number(number: FormattedNumber, mark_count: int) -> str:
    """Pad the marks to `mark_count`, which aligns the digits of a column."""
    suffix = rf" \pm {number.std}" if number.std else ""
    suffix += f"^{{{number.marks}}}" if number.marks else ""
    padding = _format_padding(mark_count - len(number.marks))
    if number.is_best:
        value = number.value.replace("-", "$-$")
        return rf"\textbf{{{value}}}" + (suffix and f"${{}}{suffix}$") + padding
    if suffix:
        return f"${number.value}{suffix}${padding}"
    return re.sub(r"[-+<] ?[\d.]+", r"$\g<0>$", number.value) + padding
