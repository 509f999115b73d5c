"""Read a CSV file, a workbook or a JSON export as rows of text."""

import csv
import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any

lazy from openpyxl import load_workbook

from jsnorm.core.errors import InvalidInputError, JsnormError, TooLargeError
from jsnorm.reporting.escaping import escape_formula
from jsnorm.reporting.importers.columns import Row, Rows

MAX_RESULTS = 1_000_000
MAX_COLUMNS = 1000
MAX_HEADER_ROW = 50
MAX_WORKBOOK_BYTES = 128 * 2**20
"""After decompression."""
MAX_WORKSHEETS = 100
_MAX_WORKSHEET_ROWS = 2**20
# The `tuning` column of an export can exceed the default of 128 KiB.
csv.field_size_limit(2**20)


@dataclass
class RawTable:
    """A worksheet, or a CSV file as split by one delimiter. Empty rows are omitted."""

    first_rows: list[Row]
    """The rows that may contain the header."""
    iterate_rows: Callable[[], Rows]
    worksheet: str | None = None


def read_raw_tables(body: bytes) -> list[RawTable]:
    if body.startswith(b"PK\x03\x04"):
        return _read_workbook(body)
    if body.startswith(b"\xd0\xcf\x11\xe0"):
        raise InvalidInputError(
            "this is an .xls or an encrypted workbook; save it as .xlsx or CSV UTF-8"
        )
    if body.startswith(b"PAR1") and body.endswith(b"PAR1"):
        raise InvalidInputError(
            "this is a Parquet file; import a CSV file, or pass pandas.read_parquet(path) to "
            "Client.import_results"
        )
    if body.count(b"\n") > MAX_RESULTS + MAX_HEADER_ROW:
        raise build_result_limit_error()
    text = _decode_text(body)
    if "".join(text[:200].split()).startswith(('{"', '[{"', "[]")):
        return [_read_json(text)]
    return [
        RawTable(
            _take_first_rows(_iterate_csv(text[:500_000], delimiter)),
            partial(_iterate_csv, text, delimiter),
        )
        for delimiter in ",;\t|"
    ]


def is_comment(row: list[str]) -> bool:
    return row[0].lstrip().startswith("#") and not "".join(row[1:]).strip()


def build_result_limit_error() -> TooLargeError:
    return TooLargeError(f"an import holds at most {MAX_RESULTS:,} results; split the file")


def _take_first_rows(rows: Rows) -> list[Row]:
    return list(islice((row for row in rows if not is_comment(row[1])), MAX_HEADER_ROW))


def _has_content(row: list[str]) -> bool:
    """A Markdown table's rule, a code fence and a row of dashes count as empty."""
    return bool("".join(row).strip().strip("-:` "))


def _check_width(row_number: int, width: int) -> None:
    if width > MAX_COLUMNS:
        raise TooLargeError(f"row {row_number}: a row holds at most {MAX_COLUMNS:,} values")


def _decode_text(body: bytes) -> str:
    try:
        # Concatenated files have a byte order mark each.
        return body.decode(json.detect_encoding(body)).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        row_number = body.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(
            f"row {row_number}: this is not UTF-8; save the file as CSV UTF-8"
        ) from None


def _iterate_csv(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    row_number = 0
    try:
        for row_number, row in enumerate(reader, 1):
            _check_width(row_number, len(row))
            if _has_content(row):
                yield row_number, row
    except csv.Error as error:
        raise InvalidInputError(f"row {row_number + 1}: {error}; is a quote left open?") from None


def _read_json(text: str) -> RawTable:
    """Read a page of `/results`, or the array that `jsnorm results --json` prints."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"this is not valid JSON: {error}") from None
    records = document.get("results") if isinstance(document, dict) else document
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InvalidInputError(
            "JSON must be an array of results, or hold one under the key 'results'"
        )
    if isinstance(document, dict) and document.get("total", len(records)) != len(records):
        raise InvalidInputError(
            f"this page holds {len(records):,} of {str(document['total'])[:20]} results; "
            "export all of them with format=csv"
        )
    if not records:
        raise InvalidInputError("the JSON holds no results, so it has no header")
    header = list(dict.fromkeys(key for record in records for key in record))
    _check_width(1, len(header))

    def iterate_rows() -> Rows:
        yield 0, header
        for row_number, record in enumerate(records, 1):
            yield row_number, [_format_json_value(record.get(key)) for key in header]

    return RawTable([(0, header)], iterate_rows)


def _format_json_value(value: Any) -> str:
    if isinstance(value, str):
        return escape_formula(value)
    return "" if value is None else json.dumps(value)


@contextmanager
def _reject_invalid_workbook() -> Iterator[None]:
    try:
        yield
    except JsnormError:
        raise
    # openpyxl has no exception type of its own for a damaged file.
    except Exception as error:
        raise InvalidInputError(
            f"this is an archive, but no readable .xlsx workbook ({str(error)[:100]}); "
            "save the sheet as CSV UTF-8 or .xlsx"
        ) from None


def _read_workbook(body: bytes) -> list[RawTable]:
    with _reject_invalid_workbook():
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise TooLargeError(
                    f"a workbook holds at most {MAX_WORKBOOK_BYTES // 2**20} MiB after "
                    "decompression; save the sheet as CSV UTF-8"
                )
        workbook = load_workbook(io.BytesIO(body), read_only=True, data_only=True, keep_links=False)
    worksheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    if len(worksheets) > MAX_WORKSHEETS:
        raise TooLargeError(f"a workbook holds at most {MAX_WORKSHEETS} worksheets")
    return [
        RawTable(
            _take_first_rows(_iterate_worksheet(sheet)),
            partial(_iterate_worksheet, sheet),
            sheet.title,
        )
        for sheet in worksheets
    ]


def _iterate_worksheet(worksheet: Any) -> Rows:
    # Some programs write a wrong range, which would truncate the sheet.
    worksheet.reset_dimensions()
    with _reject_invalid_workbook():
        for row_number, cells in enumerate(islice(worksheet.iter_rows(), _MAX_WORKSHEET_ROWS), 1):
            row = ["" if cell.value is None else _format_cell(cell) for cell in cells]
            while row and not row[-1].strip():
                row.pop()
            _check_width(row_number, len(row))
            if _has_content(row):
                yield row_number, row


def _format_cell(cell: Any) -> str:
    """Return the unrounded value, with the percent sign that its number format displays."""
    value = cell.value
    if type(value) not in (int, float) or "%" not in cell.number_format:
        return str(value)
    is_literal_sign = '%"' in cell.number_format or "\\%" in cell.number_format
    return f"{Decimal(repr(value)).scaleb(0 if is_literal_sign else 2)}%"
