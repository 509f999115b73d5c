"""Find the table in a file, and present it in the long form."""

from collections.abc import Callable, Sequence
from functools import partial

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.wording import format_list
from jsnorm.reporting.importers.columns import Row, Rows, Sheet, get_column_name, map_columns
from jsnorm.reporting.importers.readers import RawTable, is_comment, read_raw_tables
from jsnorm.reporting.importers.wide_form import melt_table
from jsnorm.reporting.importers.wide_headers import find_wide_header
from jsnorm.schemas.results import ImportOptions, list_importable_metrics

_SheetFactory = Callable[[], Sheet]


def read_sheet(body: bytes, options: ImportOptions) -> Sheet:
    raw_tables = read_raw_tables(body)
    worksheets = [
        raw_table.worksheet for raw_table in raw_tables if raw_table.worksheet is not None
    ]
    if options.sheet:
        raw_tables = [
            g for g in raw_tables if (g.worksheet or "").casefold() == options.sheet.casefold()
        ]
        if not raw_tables:
            raise InvalidInputError(
                f"sheet: there is no worksheet {options.sheet!r}; "
                f"the file has {format_list(map(repr, worksheets), 10) or 'none'}"
            )
    # Try strict header detection with every delimiter before the lenient one.
    for is_strict in (True, False):
        factories: dict[str | None, _SheetFactory] = {}
        for raw_table in raw_tables:
            if raw_table.worksheet not in factories and (
                factory := _find_table(raw_table, options, is_strict)
            ):
                factories[raw_table.worksheet] = factory
        if len(factories) > 1:
            raise InvalidInputError(
                f"the worksheets {format_list(map(repr, factories), 10)} each hold results; "
                "choose one with the option sheet"
            )
        for worksheet, create_sheet in factories.items():
            sheet = create_sheet()
            if len(worksheets) > 1:
                sheet.notes.append(f"Read the worksheet {worksheet!r}.")
            return sheet
    raise InvalidInputError(
        _explain_missing_header([*raw_table.first_rows for raw_table in raw_tables])
    )


def _find_table(
    raw_table: RawTable, options: ImportOptions, is_strict: bool
) -> _SheetFactory | None:
    for index, (row_number, row) in enumerate(raw_table.first_rows):
        names = set(map(get_column_name, row))
        if "corruption" in names and not names.isdisjoint(list_importable_metrics()):
            has_method = not names.isdisjoint(["method", "norm", "model"])
            if "severity" in names or (has_method and options.severity):
                return partial(_read_long_form, raw_table, row_number, row)
            if has_method:
                return None
        if header := find_wide_header(raw_table.first_rows, index, options.severity, is_strict):
            return partial(melt_table, raw_table, header, options)
    return None


def _explain_missing_header(rows: Sequence[Row]) -> str:
    if not rows:
        return "the file is empty"
    row_number, names = max(
        ((number, set(map(get_column_name, row)) - {None}) for number, row in rows),
        key=lambda entry: len(entry[1]),
    )
    if not names:
        return (
            "no header was found: a file has the columns method, seed, corruption, severity and "
            "accuracy, or a row for each method and a column for each corruption"
        )
    metrics = list_importable_metrics()
    missing_columns = [name for name in ("corruption", "severity") if name not in names]
    if names.isdisjoint(metrics):
        missing_columns.append(metrics[0])
    message = f"row {row_number}: the header lacks {format_list(missing_columns)}"
    if missing_columns == ["severity"]:
        return f"{message}; add that column, or set the option severity"
    if len(missing_columns) == 3:
        return f"{message}; if its columns are corruptions, set the option severity"
    return message


def _read_long_form(raw_table: RawTable, header_number: int, header: list[str]) -> Sheet:
    columns, width = map_columns(header_number, header), len(header)

    def iterate_rows() -> Rows:
        for row_number, row in raw_table.iterate_rows():
            if row_number <= header_number or ("#" in row[0] and is_comment(row)):
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise InvalidInputError(
                        f"row {row_number}: {len(row)} values under {width} columns; "
                        "a value that holds a comma needs quotes"
                    )
                row = row[:width] + [""] * (width - len(row))
            if row != header:  # concatenated files repeat it
                yield row_number, row

    return Sheet(columns, iterate_rows())
