"""Validate a file of external results row by row, and group it into runs."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from jsnorm.core.errors import InvalidInputError, Problem
from jsnorm.core.wording import format_list
from jsnorm.reporting.importers import descriptions
from jsnorm.reporting.importers.columns import Sheet
from jsnorm.reporting.importers.descriptions import ImportedMethod
from jsnorm.reporting.importers.grouping import (
    MAX_METHODS,
    MAX_RUNS,
    Codes,
    MethodSplitter,
    check_count,
    combine_codes,
    disambiguate_labels,
    find_exported_order,
    find_first_indices,
)
from jsnorm.reporting.importers.readers import MAX_RESULTS, build_result_limit_error
from jsnorm.reporting.importers.row_problems import combine_row_problems
from jsnorm.reporting.importers.score_columns import DatasetTaskFinder, ScoreColumns
from jsnorm.reporting.importers.sheets import read_sheet
from jsnorm.reporting.importers.values import (
    MISSING_VALUES,
    normalize_label,
    parse_integer,
)
from jsnorm.schemas.cells import Cell, Layout, format_cell_name
from jsnorm.schemas.records import CalibrationBins
from jsnorm.schemas.results import ImportOptions
from jsnorm.schemas.validation import MAX_ID, MAX_PROBLEMS, combine_problems

MAX_CELLS = 500
MAX_LAYOUTS = 1000
_NO_CELL = -1
"""The cell index of a row that only reports a failed run."""
_ENTRY = np.dtype([(name, np.int64) for name in ("row", "description", "seed", "cell", "job")])
CellDetails = tuple[CalibrationBins | None, bytes | None]


@dataclass
class ImportedRun:
    method: int
    """An index into `ParsedImport.methods`."""
    seed: int
    layout: Layout
    scores: dict[str, NDArray[np.float64]]
    details: list[CellDetails]
    first_job: int | None


@dataclass
class ParsedImport:
    options: ImportOptions
    dataset: str
    task: str
    methods: list[ImportedMethod]
    runs: list[ImportedRun]
    notes: list[str]


def read_results(
    body: bytes, options: ImportOptions, find_dataset_task: DatasetTaskFinder | None = None
) -> ParsedImport:
    """Read a file in any supported layout, or reject it by row and cause.

    `find_dataset_task` returns the task of a dataset that is not in the dataset registry.
    """
    return _ResultsParser(read_sheet(body, options), options, find_dataset_task).parse_results()


class _CachedColumnParser[T]:
    """Parses `columns` once for each distinct combination of their values."""

    def __init__(self, columns: Mapping[str, int], read: Callable[[dict[str, str]], T]) -> None:
        self._columns, self._read = columns, read
        self._texts = itemgetter(*columns.values()) if columns else len
        self._cache: dict[Hashable, T] = {}

    def __call__(self, row: list[str]) -> T:
        texts = self._texts(row)
        if (parsed := self._cache.get(texts)) is None:
            parsed = self._cache[texts] = self._read({n: row[i] for n, i in self._columns.items()})
        return parsed


class _ResultsParser:
    def __init__(
        self, sheet: Sheet, options: ImportOptions, find_dataset_task: DatasetTaskFinder | None
    ) -> None:
        self._sheet, self._options, self._index = sheet, options, sheet.columns.index
        first_rows = list(islice(sheet.rows, 200))
        self._rows = chain(first_rows, sheet.rows)
        self._score_columns = ScoreColumns(sheet.columns, first_rows, options, find_dataset_task)
        self._columns = self._score_columns.parsers
        self._decimal_mark = self._score_columns.decimal_mark
        self._splitter = MethodSplitter(sheet.columns)
        self._methods: list[ImportedMethod] = []
        self._method_indices: dict[Hashable, int] = {}
        # For each distinct combination of the method's columns: its index, and its missing seeds.
        self._descriptions: list[tuple[int, set[int]]] = []
        self._cells: dict[Cell, int] = {}
        self._seeds: set[int] = set()
        self._entries = array("q")  # the fields of `_ENTRY`, for each result
        self._scores = array("d")
        self._details: dict[int, CellDetails] = {}

    def parse_results(self) -> ParsedImport:
        if problems := list(islice(self._read_rows(), MAX_PROBLEMS)):
            raise combine_row_problems(problems)
        if not self._cells:
            raise InvalidInputError("the file has a header but no results")
        self._score_columns.check_units()
        entries = np.frombuffer(self._entries, _ENTRY)
        method_indices = self._assign_methods(entries)
        self._collect_missing_seeds(entries, method_indices)
        runs = list(
            self._gather_runs(
                entries, method_indices, self._select_results(entries, method_indices)
            )
        )
        check_count(len(runs) + sum(len(m.missing_seeds) for m in self._methods), MAX_RUNS, "runs")
        check_count(len({run.layout for run in runs}), MAX_LAYOUTS, "different sets of cells")
        ignored = [
            repr(heading[:50])
            for heading in self._sheet.columns.unmapped.values()
            if heading not in self._splitter.used_headings
        ]
        notes = [f"Columns ignored: {format_list(ignored, 10)}."] if ignored else []
        notes += [*self._sheet.notes, *self._splitter.notes]
        dataset, task = next(iter(self._cells)).dataset, self._score_columns.task.name
        return ParsedImport(self._options, dataset, task, self._methods, runs, notes)

    def _cache_columns[T](
        self, names: Sequence[str], read: Callable[[dict[str, str]], T]
    ) -> _CachedColumnParser[T]:
        return _CachedColumnParser(
            {name: self._index[name] for name in names if name in self._index}, read
        )

    def _read_rows(self) -> Iterator[Problem]:
        get_description = self._cache_columns(descriptions.METHOD_COLUMNS, self._read_description)
        get_cell = self._cache_columns(descriptions.CELL_COLUMNS, self._read_cell)
        get_seed = self._cache_columns(["seed"], self._read_seed)
        get_first_job = self._cache_columns(
            ["first_job", "job"], lambda row: descriptions.read_first_job(row, self._decimal_mark)
        )
        (main, read_main), *others = [
            (self._index[n], c.parse_score) for n, c in self._columns.items()
        ]
        bins, correct, status = map(self._index.get, ["bins", "correct", "status"])
        is_export, is_recording = self._sheet.columns.is_export, self._splitter.has_columns
        is_complement = self._score_columns.is_complement
        add_entry, previous_number = self._entries.fromlist, -1
        for count, (number, row) in enumerate(self._rows):
            if count >= MAX_RESULTS:
                raise build_result_limit_error()
            if is_recording and number != previous_number:  # a wide row holds many results
                previous_number = number
                self._splitter.record_row(row)
            try:
                description, seed = get_description(row), get_seed(row)
                if (
                    status is not None
                    and row[main].strip().lower() in MISSING_VALUES
                    and descriptions.is_failed_status(row[status])
                ):
                    add_entry([number, description, seed, _NO_CELL, 0])
                    self._scores.extend([math.nan] * len(self._columns))
                    continue
                cell_index, cell = get_cell(row)
                value = read_main(row[main])
                primary_score = round(1 - value, 15) if is_complement else value
                self._scores.append(primary_score)
                for column, read in others:
                    is_missing = row[column].strip().lower() in MISSING_VALUES
                    self._scores.append(math.nan if is_missing else read(row[column]))
                if (bins is not None and row[bins]) or (correct is not None and row[correct]):
                    self._details[count] = (
                        None if bins is None else descriptions.read_bins(row[bins]),
                        None
                        if correct is None
                        else descriptions.read_correctness(row[correct], cell, primary_score),
                    )
                first_job = get_first_job(row) if is_export else 0
                add_entry([number, description, seed, cell_index, first_job])
            except ValueError as error:
                location = f", {row[0][:50]} {row[1][:9]}" if self._sheet.columns.is_wide else ""
                yield Problem(field=f"row {number}{location}", message=str(error))

    def _read_description(self, row: dict[str, str]) -> int:
        is_export = self._sheet.columns.is_export
        method = descriptions.read_method(row, is_export, self._decimal_mark)
        key: Hashable
        if method.is_pooled:
            key = method.label
        elif is_export:
            key = method.label, method.model, method.job, method.norm, method.adapt
            key = key, repr(method.stream)
        else:
            key = normalize_label(method.label), method.model
        if key not in self._method_indices:
            self._method_indices[key] = len(self._methods)
            self._methods.append(method)
            check_count(len(self._methods), MAX_METHODS, "methods")
        if method.tuning:
            self._methods[self._method_indices[key]].tuning = method.tuning
        check_count(len(method.missing_seeds), MAX_RUNS, "runs")
        self._descriptions.append((self._method_indices[key], method.missing_seeds))
        return len(self._descriptions) - 1

    def _read_cell(self, row: dict[str, str]) -> tuple[int, Cell]:
        cell = descriptions.read_cell(row, self._options, self._decimal_mark)
        # An export has further test sets as clean cells of other datasets.
        is_further = self._sheet.columns.is_export and cell.is_clean
        if (first := next(iter(self._cells), cell)).dataset != cell.dataset and not is_further:
            raise ValueError(
                f"the dataset is {cell.dataset!r} here and {first.dataset!r} above; "
                "import each dataset separately"
            )
        cell_index = self._cells.setdefault(cell, len(self._cells))
        check_count(len(self._cells), MAX_CELLS, "different cells")
        return cell_index, cell

    def _read_seed(self, row: dict[str, str]) -> int:
        seed = parse_integer(row.get("seed", "0"), "seed", 0, MAX_ID, self._decimal_mark)
        self._seeds.add(seed)
        check_count(len(self._seeds), MAX_RUNS, "runs")
        return seed

    def _assign_methods(self, entries: NDArray[np.void]) -> Codes:
        """Split the methods by their describing columns, and return each entry's method."""
        is_row_start = np.diff(entries["row"], prepend=-1) != 0
        rows = entries[is_row_start] if self._sheet.columns.is_wide else entries
        method_indices = np.array([index for index, _ in self._descriptions])[rows["description"]]
        cells = rows["cell"] + 1
        if self._sheet.columns.is_wide:  # only a severity column distinguishes one run's rows
            cells = np.array([0, *(cell.severity for cell in self._cells)])[cells]
        self._methods, method_indices = self._splitter.split_methods(
            self._methods, method_indices, rows["seed"], cells
        )
        if self._sheet.columns.is_export:
            order = find_exported_order(method_indices, rows["seed"])
            self._methods = [self._methods[index] for index in order]
            method_indices = np.argsort(order)[method_indices]
        disambiguate_labels(self._methods)
        entry_methods: Codes = method_indices[np.cumsum(is_row_start) - 1]
        return entry_methods

    def _collect_missing_seeds(self, entries: NDArray[np.void], method_indices: Codes) -> None:
        for method in self._methods:
            method.missing_seeds = set()
        pairs = combine_codes(method_indices, entries["description"])
        seed_count = 0
        for index in find_first_indices(pairs):
            seeds = self._methods[method_indices[index]].missing_seeds
            seed_count -= len(seeds)
            seeds |= self._descriptions[entries["description"][index]][1]
            seed_count += len(seeds)
            check_count(seed_count, MAX_RUNS, "runs")
        for index in np.flatnonzero(entries["cell"] == _NO_CELL):
            self._methods[method_indices[index]].missing_seeds.add(int(entries["seed"][index]))

    def _select_results(self, entries: NDArray[np.void], method_indices: Codes) -> Codes:
        """Return the indices of the entries to store, or reject a second result for one cell."""
        indices = np.flatnonzero(entries["cell"] != _NO_CELL)
        entries, method_indices, cells = (
            entries.take(indices),
            method_indices[indices],
            list(self._cells),
        )
        runs = combine_codes(method_indices, entries["seed"])
        check_count(int(runs.max()) + 1, MAX_RUNS, "runs")
        # Pooled jobs may each hold a seed's result, or hold one cell on different images.
        is_pooled = np.array([method.is_pooled for method in self._methods])[method_indices]
        names = [f"{format_cell_name(*cell[:2])} {cell.dataset}" for cell in cells]
        name_codes = np.unique(names, return_inverse=True)[1]
        keys = combine_codes(
            runs, np.where(is_pooled, entries["cell"], name_codes[entries["cell"]])
        )
        originals = find_first_indices(keys)[keys]
        is_duplicate = originals != np.arange(len(keys))
        primary_scores = np.array(self._scores[:: len(self._columns)])[indices]
        is_copy = is_pooled & (np.abs(primary_scores - primary_scores[originals]) <= 1e-9)
        hint = "" if "seed" in self._index else "; if these are different runs, add a seed column"
        problems = [
            Problem(
                field=f"row {entries['row'][index]}",
                message=f"a duplicate of row {entries['row'][originals[index]]}: "
                f"{self._methods[method_indices[index]].label}, seed {entries['seed'][index]}, "
                f"{format_cell_name(*cells[entries['cell'][index]][:2])}{hint}",
            )
            for index in np.flatnonzero(is_duplicate & ~is_copy)[:MAX_PROBLEMS]
        ]
        if problems:
            raise combine_problems(problems)
        return np.compress(~is_duplicate, indices)

    def _gather_runs(
        self, entries: NDArray[np.void], method_indices: Codes, indices: Codes
    ) -> Iterator[ImportedRun]:
        cells = list(self._cells)
        names = [self._score_columns.task.primary_metric, *list(self._columns)[1:]]
        scores = np.array(self._scores).reshape(-1, len(names))
        seeds, cell_indices, jobs = entries["seed"], entries["cell"], entries["job"]
        runs = combine_codes(method_indices[indices], seeds[indices])
        order = indices[np.lexsort((cell_indices[indices], runs))]
        layouts: dict[bytes, Layout] = {}
        for results in np.split(order, np.cumsum(np.bincount(runs))[:-1]):
            run_cells = cell_indices[results]
            if (key := run_cells.tobytes()) not in layouts:
                layouts[key] = tuple(cells[index] for index in run_cells)
            details = [self._details.get(r, (None, None)) for r in results] if self._details else []
            yield ImportedRun(
                method=int(method_indices[results[0]]),
                seed=int(seeds[results[0]]),
                layout=layouts[key],
                scores=dict(zip(names, scores[results].T, strict=True)),
                details=details,
                first_job=int(jobs[results].min()) or None,
            )
