"""Group rows into methods, and give each method a distinct label."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.wording import format_list
from jsnorm.reporting.importers.columns import ColumnRole, Columns, classify_heading, split_prefix
from jsnorm.reporting.importers.descriptions import MAX_SETTINGS, ImportedMethod
from jsnorm.reporting.importers.values import MISSING_VALUES, normalize_label, parse_text
from jsnorm.reporting.parquet import COST_TYPES
from jsnorm.schemas.queries import MAX_NAME_LENGTH
from jsnorm.spec.plan import format_variant_label

MAX_METHODS = 3000
MAX_RUNS = 30_000
Codes = NDArray[np.int64]
"""One integer for each row."""

_RUN_ANNOTATIONS = {"checkpoint", *COST_TYPES}
"""The columns of a Parquet export that may differ between the runs of one method."""
_DECIMAL = re.compile(r"[-+]?(\d{1,15}([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?")
_THREE_SIGNIFICANT_DIGITS = re.compile(r"[1-9]\D*\d\D*\d")


def check_count(count: int, limit: int, noun: str) -> None:
    if count > limit:
        raise TooLargeError(f"an import holds at most {limit:,} {noun}; split the file")


@dataclass
class _Column:
    heading: str
    role: ColumnRole
    texts: dict[str, int] = field(default_factory=dict)
    codes: array[int] = field(default_factory=lambda: array("i"))

    @property
    def is_setting(self) -> bool:
        return self.role == "setting"


class MethodSplitter:
    """Records the columns that may describe a method, and splits methods where those differ."""

    def __init__(self, columns: Columns) -> None:
        self.used_headings: set[str] = set()
        self.notes: list[str] = []
        self._columns: dict[int, _Column] = {
            position: _Column(heading, role)
            for position, heading in columns.unmapped.items()
            if (role := classify_heading(heading)) in ("setting", "measurement", "unknown")
            and not (columns.is_export and heading in _RUN_ANNOTATIONS)
        }
        if not columns.is_export and columns.index.get("norm") not in (
            None,
            columns.index["method"],
        ):
            self._columns = {columns.index["norm"]: _Column("norm", "setting"), **self._columns}

    @property
    def has_columns(self) -> bool:
        return bool(self._columns)

    def record_row(self, row: list[str]) -> None:
        for position, column in self._columns.items():
            # With more values than an import has runs, the column holds measurements.
            if len(column.texts) <= MAX_RUNS:
                column.codes.append(column.texts.setdefault(row[position], len(column.texts)))

    def split_methods(
        self, methods: Sequence[ImportedMethod], method_indices: Codes, seeds: Codes, cells: Codes
    ) -> tuple[list[ImportedMethod], Codes]:
        """Return the methods after splitting, and each row's index into them.

        The arrays have an entry for each call of `record_row`; `owners` indexes `methods`.
        """
        groups = method_indices
        settings: dict[str, tuple[list[Any], Codes]] = {}
        separating = []
        columns = [column for column in self._columns.values() if len(column.texts) <= MAX_RUNS]
        for column in sorted(columns, key=lambda column: not column.is_setting):
            values, codes = _parse_column(column)
            # A `loss` of 0.31 is a measurement; a `loss` of `focal` is not.
            if column.role == "measurement" and not any(map(_is_text_value, values)):
                continue
            name = split_prefix(column.heading)[1]
            refined = combine_codes(groups, codes) if len(values) > 1 else groups
            differs = refined.max() > groups.max()
            if differs and not _separates_methods(column, values, groups, codes, seeds, cells):
                continue
            if differs:
                groups = refined
                separating.append(name)
                check_count(int(groups.max()) + 1, MAX_METHODS, "methods")
            if differs or (column.is_setting and len(settings) < MAX_SETTINGS // 2):
                settings[name] = values, codes
                self.used_headings.add(column.heading)
        if separating:
            names = format_list(map(repr, separating), 10)
            self.notes.append(f"Rows that differ in {names} are different methods.")
        first_rows = find_first_indices(groups)
        split = []
        for row in first_rows:
            method = methods[method_indices[row]]
            row_settings = {name: values[codes[row]] for name, (values, codes) in settings.items()}
            sweep = {name: row_settings.pop(name) for name in separating}
            options = {name: value for name, value in row_settings.items() if value is not None}
            split.append(
                replace(method, options=options | method.options, sweep=method.sweep | sweep)
            )
        _add_settings_to_labels(split, method_indices[first_rows].tolist(), separating)
        return split, groups


def combine_codes(first: Codes, second: Codes) -> Codes:
    """Number the distinct pairs from 0, in order of first appearance."""
    keys = first * (int(second.max()) + 1) + second
    if keys.max() > 4 * len(keys):  # too sparse for a lookup table
        keys = np.unique(keys, return_inverse=True)[1]
    positions = np.arange(len(keys))
    first_positions = np.full(keys.max() + 1, len(keys))
    np.minimum.at(first_positions, keys, positions)
    originals = first_positions[keys]
    codes: Codes = np.cumsum(originals == positions)[originals] - 1
    return codes


def find_first_indices(codes: Codes) -> Codes:
    """Return where each code first appears, for codes numbered as by `combine_codes`."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def find_exported_order(method_indices: Codes, seeds: Codes) -> Codes:
    """Return the methods in their job's order, whose first is the default baseline.

    A method whose first seed failed appears late in an export, so use a seed that all have.
    """
    method_count = method_indices.max() + 1
    first_rows = find_first_indices(combine_codes(method_indices, seeds))
    distinct_seeds, counts = np.unique(seeds[first_rows], return_counts=True)
    if counts.max() < method_count:
        return np.arange(method_count, dtype=np.int64)
    order: Codes = method_indices[first_rows][seeds[first_rows] == distinct_seeds[counts.argmax()]]
    return order


def _parse_column(column: _Column) -> tuple[list[Any], Codes]:
    """Return the distinct values and each row's code. `1e-3` equals `0.001`, and `BN` `bn`."""
    values: list[Any] = []
    indices: dict[Any, int] = {}
    text_codes = []
    for text in column.texts:
        value = _parse_value(text)
        key = normalize_label(value) if isinstance(value, str) else value
        if key not in indices:
            indices[key] = len(values)
            values.append(value)
        text_codes.append(indices[key])
    return values, np.array(text_codes, np.int64)[np.array(column.codes)]


def _is_text_value(value: Any) -> bool:
    return isinstance(value, str) and value[:1].isalpha() and value.lower() not in ("inf", "error")


def _parse_value(text: str) -> Any:
    text = " ".join(text.split())[:200]
    if text.lower() in MISSING_VALUES:
        return None
    if _DECIMAL.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    with suppress(ValueError):
        return parse_text(text, "setting")
    return ascii(text)[:200]


def _separates_methods(
    column: _Column, values: list[Any], groups: Codes, codes: Codes, seeds: Codes, cells: Codes
) -> bool:
    """Decide whether a column that differs within a method describes that method."""
    if column.heading == "norm":
        return True
    runs, refined = combine_codes(groups, seeds), combine_codes(groups, codes)
    method_cells = combine_codes(groups, cells)
    results = combine_codes(runs, cells)
    refined_runs = combine_codes(runs, codes)
    separates_duplicates = combine_codes(results, codes).max() > results.max()
    if refined_runs.max() > runs.max() and not separates_duplicates:
        # It differs between the cells of a run: a measurement, or a property of the cell.
        return column.is_setting and bool(
            combine_codes(method_cells, codes).max() > method_cells.max()
        )
    if column.is_setting:
        return True
    method_indices = groups[find_first_indices(refined)]
    is_split = np.bincount(method_indices)[method_indices] > 1
    seed_counts = np.bincount(refined[find_first_indices(refined_runs)])
    if seed_counts[is_split].min() > 1:
        return True
    # Identifiers, timestamps and measurements have many digits.
    if 2 * sum(bool(_THREE_SIGNIFICANT_DIGITS.search(str(value))) for value in values) > len(
        values
    ):
        return False
    if separates_duplicates:
        return True
    examples = format_list(map(repr, values), 3)
    raise InvalidInputError(
        f"the column {column.heading!r} differs between seeds of one method ({examples}): it could "
        f"describe different methods, or annotate runs of one. For different methods, name it "
        f"'params.{column.heading}'; otherwise remove it"
    )


def _append_settings(method: ImportedMethod, settings: Mapping[str, Any]) -> None:
    suffix = "" if method.adapt == NO_ADAPTATION else f"+{method.adapt}"
    label_settings = {key: "none" if value is None else value for key, value in settings.items()}
    method.label = format_variant_label(method.label.removesuffix(suffix), label_settings) + suffix


def _add_settings_to_labels(
    methods: Sequence[ImportedMethod], method_indices: Sequence[int], names: Sequence[str]
) -> None:
    """Show the model if any method has several, and a setting in the methods where it differs."""
    models, siblings = defaultdict(set), defaultdict(list)
    for method, method_index in zip(methods, method_indices, strict=True):
        models[normalize_label(method.label), method.job].add(method.model)
        siblings[method_index].append(method)
    shows_model = any(len(distinct) > 1 for distinct in models.values())
    for group in siblings.values():
        varying = [name for name in names if len({m.sweep[name] for m in group}) > 1]
        for method in group:
            settings = {"model": method.model} if shows_model else {}
            method.sweep |= settings
            _append_settings(method, settings | {name: method.sweep[name] for name in varying})


def disambiguate_labels(methods: Sequence[ImportedMethod]) -> None:
    """Give methods of different exported jobs distinct labels, each with its own job's baseline."""
    label_counts = Counter(method.label for method in methods)
    has_duplicates = max(label_counts.values()) > 1 or any(
        method.is_pooled and method.label.endswith(f" [job {method.job}]") for method in methods
    )
    for method in methods:
        if has_duplicates and method.job:
            method.sweep["job"] = method.job
            if label_counts[method.label] > 1:
                method.label += f" [job {method.job}]"
        if len(method.label) > MAX_NAME_LENGTH or len(method.sweep) > MAX_SETTINGS:
            raise InvalidInputError(
                f"the rows of {method.norm[:50]!r} differ in too many columns for a label of "
                f"{MAX_NAME_LENGTH:,} characters; remove those that do not describe the method"
            )
    label, count = Counter(method.label for method in methods).most_common(1)[0]
    if count > 1:
        raise InvalidInputError(f"two different methods would both be named {label!r}; rename one")
