"""Encode a job's rows as JSON, and validate them against the table definitions when read."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, Json, Strict, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from sqlalchemy import JSON, Column, Table

from jsnorm.core.errors import InvalidInputError
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.queries import MAX_NAME_LENGTH
from jsnorm.schemas.records import RunRecord, StreamTrace
from jsnorm.schemas.streams import Stream
from jsnorm.schemas.tuning import StoredTuning
from jsnorm.schemas.validation import MAX_ID, Seed, Tag, Text
from jsnorm.storage import tables
from jsnorm.storage.job_rows import Row, list_copied_columns

_TYPES: dict[type, Any] = {
    bool: Annotated[bool, Strict()],
    int: Annotated[int, Strict(), Field(ge=-MAX_ID, le=MAX_ID)],
    float: Annotated[float, Strict(), Field(ge=-1e11, le=1e11)],
    str: Annotated[str, Field(pattern=r"^[^\x00]*$")],
    bytes: Annotated[str, AfterValidator(lambda text: b64decode(text, validate=True))],
}
_Document = dict[str, Any]
_Label = Annotated[str, Field(max_length=10 * MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f]*$")]
_NARROWER_TYPES: dict[Column[Any], Any] = {
    tables.jobs.c.name: Text,
    tables.jobs.c.kind: Literal["train", "evaluate", "import", "tuning"],
    tables.jobs.c.spec: _Document,
    tables.tags.c.tag: Tag,
    tables.methods.c.label: _Label,
    tables.methods.c.options: _Document,
    tables.methods.c.sweep: _Document,
    tables.methods.c.plan: _Document,
    tables.methods.c.warnings: list[str],
    tables.methods.c.stream: Stream,
    tables.methods.c.tuning: StoredTuning,
    tables.runs.c.seed: Seed,
    # No worker may claim a run whose plan comes from a file.
    tables.runs.c.status: Literal["succeeded", "failed", "cancelled"],
    tables.runs.c.provenance: Json[dict[str, str]],
    tables.run_reports.c.record: RunRecord,
    tables.layouts.c.cells: list[Cell],
    tables.cell_details.c.trace: StreamTrace,
}
"""Any column that is not listed is validated by its SQL type."""


def encode_row(row: Row) -> bytes:
    """Return one line of JSON, with binary values in base64."""
    texts = {name: b64encode(value).decode() for name, value in row.items() if type(value) is bytes}
    return to_json(row | texts) + b"\n"


def create_row_decoder(table: Table) -> Callable[[bytes], Row]:
    """Return the inverse of `encode_row`. A column that is missing gets its default."""
    columns = {column.name: column for column in list_copied_columns(table)}
    adapters = {name: TypeAdapter(_get_type(column)) for name, column in columns.items()}
    binary_names = {name for name, column in columns.items() if _get_type(column) is _TYPES[bytes]}
    required_names = {n for n, c in columns.items() if not c.nullable and c.server_default is None}

    def decode_row(line: bytes) -> Row:
        try:
            row = from_json(line)
        except ValueError as error:
            raise InvalidInputError(f"not valid JSON: {error}") from None
        if not isinstance(row, dict):
            raise InvalidInputError("expected a JSON object")
        if unknown_names := row.keys() - columns.keys():
            raise InvalidInputError(
                f"unknown column {min(unknown_names)[:100]!r}; "
                "if a newer version wrote it, upgrade jsnorm"
            )
        if missing_names := required_names - row.keys():
            raise InvalidInputError(f"the column {min(missing_names)} is missing")
        for name, value in row.items():
            if value is None and columns[name].nullable:
                continue
            try:
                validated = adapters[name].validate_python(value)
            except ValidationError as error:
                [first, *_] = error.errors()
                path = ".".join(map(str, (name, *first["loc"])))
                raise InvalidInputError(f"{path[:100]}: {first['msg']}") from None
            if name in binary_names:
                row[name] = validated
        return row

    return decode_row


def _get_type(column: Column[Any]) -> Any:
    if column in _NARROWER_TYPES:
        return _NARROWER_TYPES[column]
    return Any if isinstance(column.type, JSON) else _TYPES[column.type.python_type]
