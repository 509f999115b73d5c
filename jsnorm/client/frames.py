"""Convert between DataFrames and the CSV format of results."""

from pathlib import Path
from typing import IO

lazy from pandas import DataFrame, read_csv, read_parquet

from jsnorm.core.errors import InvalidInputError
from jsnorm.reporting.escaping import unescape_formula

_TEXT_COLUMNS = (
    *("method", "corruption", "dataset", "source", "origin", "constants", "model", "norm", "adapt"),
    *("options", "sweep", "missing_seeds", "bins", "correct", "pooled_as", "tuning", "stream"),
)
_OPTIONAL_INTEGER_COLUMNS = ("images", "generator_version", "data_seed")


def read_results_frame(file: IO[bytes]) -> DataFrame:
    dtypes = dict.fromkeys(_TEXT_COLUMNS, "str") | dict.fromkeys(_OPTIONAL_INTEGER_COLUMNS, "Int64")
    # A method may be named "NA", or "1".
    frame = read_csv(file, dtype=dtypes, keep_default_na=False, na_values=[""])
    for column in _TEXT_COLUMNS:
        if escaped := [text for text in frame[column].dropna().unique() if text[0] == "'"]:
            frame[column] = frame[column].replace({t: unescape_formula(t) for t in escaped})
    return frame


def read_parquet_frame(path: Path) -> DataFrame:
    try:
        return read_parquet(path, dtype_backend="numpy_nullable")
    except ValueError as error:
        raise InvalidInputError(f"{path} is not a valid Parquet file: {error}") from None


def encode_results_frame(frame: DataFrame) -> bytes:
    # A named index holds data, as after a group-by or a pivot.
    keep_index = any(frame.index.names) or frame.columns.nlevels > 1
    # So do unnamed row labels, such as the methods of a paper's table.
    keep_index |= frame.index.inferred_type == "string"
    return frame.to_csv(index=keep_index).encode()
