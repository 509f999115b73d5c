"""Write results as Parquet: the columns of the CSV, then hyperparameters and cost."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from typing import Any

lazy import pyarrow as pa
lazy from pyarrow.parquet import ParquetWriter

from jsnorm.reporting.export import ResultBlock, encode_correctness
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.results import Result

PARQUET_MEDIA_TYPE = "application/vnd.apache.parquet"
COST_TYPES = {"parameters": int, "train_seconds": float, "evaluate_seconds": float, "device": str}
_ROW_GROUP_SIZE = 50_000
_MAX_EXACT_INTEGER = 2**53
_TYPE_NAMES = {bool: "bool", int: "int64", float: "double", str: "string"}


def list_hyperparameters(plan: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the values of a stored plan by their keys in a spec, such as `train.lr`."""
    sections = {name: (plan or {}).get(name) or {} for name in ("train", "norm")}
    checkpoint_name = ((plan or {}).get("checkpoint") or {}).get("name")
    return {"checkpoint": checkpoint_name, "pretrained": (plan or {}).get("pretrained")} | {
        f"{name}.{key}": value
        for name, section in sections.items()
        for key, value in section.items()
    }


def map_seeds_to_checkpoints(plan: Mapping[str, Any] | None) -> dict[int, str]:
    """Return the names of a group's checkpoints. Any other plan has none."""
    return {int(seed): entry["name"] for seed, entry in (plan or {}).get("group", {}).items()}


def infer_column_types(rows: Iterable[Mapping[str, Any]]) -> dict[str, type]:
    """Return a type that holds all the values of each key. The fallback is text."""
    types: dict[str, set[type]] = {}
    for row in rows:
        for key, value in row.items():
            if value is not None:
                is_too_large = type(value) is int and abs(value) > _MAX_EXACT_INTEGER
                types.setdefault(key, set()).add(str if is_too_large else type(value))
    return {
        key: next((t for t in (bool, int) if found == {t}), float if found <= {int, float} else str)
        for key, found in types.items()
    }


def generate_parquet(
    blocks: Iterable[ResultBlock], metric_names: Sequence[str], extra_types: Mapping[str, type]
) -> Iterator[bytes]:
    """Yield the file, one row group at a time. `extra_types` are further `shared_columns`."""
    types = {name: _get_field_type(field.annotation) for name, field in Result.model_fields.items()}
    types |= dict.fromkeys(metric_names, float) | dict(extra_types)
    schema = pa.schema({name: _TYPE_NAMES[column_type] for name, column_type in types.items()})
    buffer = _DrainableBuffer()
    with ParquetWriter(buffer, schema, compression="zstd") as writer:
        columns: dict[str, list[Any]] = {name: [] for name in types}
        for block in blocks:
            _append_block(columns, types, block)
            if len(columns["run"]) >= _ROW_GROUP_SIZE:
                writer.write_table(pa.table(columns, schema))
                columns = {name: [] for name in types}
                yield buffer.drain()
        writer.write_table(pa.table(columns, schema))
    yield buffer.drain()


def _get_field_type(annotation: Any) -> type:
    return next((t for t in (bool, int, float) if annotation in (t, t | None)), str)


def _append_block(
    columns: dict[str, list[Any]], types: Mapping[str, type], block: ResultBlock
) -> None:
    row_count = len(block.cells)
    by_cell: dict[str, Sequence[Any]] = {
        **dict(zip(Cell._fields, zip(*block.cells, strict=True), strict=True)),
        **block.scores,
        "bins": [bins and bins.model_dump_json() for bins, _ in block.details],
        "correct": [encode_correctness(correct) for _, correct in block.details],
        "tuning": [_format_text(block.shared_columns["tuning"])] + [None] * (row_count - 1),
    }
    for name, values in columns.items():
        if name in by_cell:
            values += by_cell[name]
        else:
            value = block.shared_columns.get(name)
            values += [_format_text(value) if types[name] is str else value] * row_count


def _format_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


class _DrainableBuffer(BytesIO):
    """The writer counts the bytes that it has written, so the buffer can be emptied."""

    def drain(self) -> bytes:
        content = self.getvalue()
        self.seek(0)
        self.truncate()
        return content
