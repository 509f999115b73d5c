"""Align all runs on their common cells, and record which cells that excludes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from jsnorm.analysis.pooling import PooledMethod
from jsnorm.analysis.study import RunScores, Study
from jsnorm.core.errors import InvalidInputError, create_unknown_name_error
from jsnorm.core.registries.corruptions import get_corruption_groups
from jsnorm.core.registries.tasks import get_task
from jsnorm.core.wording import format_list
from jsnorm.schemas.cells import (
    Cell,
    CellKey,
    Layout,
    describe_difference,
    expand_corruptions,
    format_cell_name,
    sort_cell_keys,
)
from jsnorm.schemas.comparisons import ExcludedCells, Metric
from jsnorm.schemas.records import CLEAN
from jsnorm.statistics.outcomes import Floats

_CLEAN: CellKey = (CLEAN, 0)


@dataclass
class ScoreMatrix:
    """The stored scores, with one row for each method and seed and one column for each cell."""

    methods: list[PooledMethod]
    cells: list[Cell]
    """The columns: the selected cells, then the clean cell if it is common and not selected."""
    selected_count: int
    values: Floats
    positions: dict[str, dict[Cell, int]]
    """Each cell's position in each stored layout."""
    left_out: list[ExcludedCells]
    available_cells: list[CellKey]

    @cached_property
    def rows(self) -> dict[PooledMethod, slice]:
        ends = list(accumulate(len(method.samples) for method in self.methods))
        return {
            m: slice(end - len(m.samples), end) for m, end in zip(self.methods, ends, strict=True)
        }

    @cached_property
    def seed_rows(self) -> dict[PooledMethod, dict[int, int]]:
        """Each method's row for each of its seeds."""
        return {
            method: {seed: row for row, seed in enumerate(method.samples, rows.start)}
            for method, rows in self.rows.items()
        }

    @cached_property
    def clean_index(self) -> int | None:
        """The clean cell's column."""
        return next((i for i, cell in enumerate(self.cells) if cell.is_clean), None)

    def locate_cell(self, runs: Sequence[RunScores], cell: Cell) -> tuple[RunScores, int]:
        """Return the run of a sample that holds a cell, and the cell's position in its layout."""
        return next(
            (run, position)
            for run in runs
            if (position := self.positions[run.layout or ""].get(cell)) is not None
        )


def build_score_matrix(
    study: Study,
    methods: list[PooledMethod],
    metric: Metric,
    corruptions: Sequence[str] = (),
    severities: Sequence[int] = (),
) -> ScoreMatrix:
    samples = [(method, runs) for method in methods for runs in method.samples.values()]
    used_layouts = {run.layout or "" for _, runs in samples for run in runs}
    positions = index_comparable_layouts(
        {key: study.layouts[key] for key in used_layouts}, study.dataset
    )
    # Few samples differ in their layouts, so one sample represents each combination of layouts.
    representatives = {
        tuple(run.layout or "" for run in runs): (m, runs) for m, runs in reversed(samples)
    }
    sample_cells = [
        (f"{method.label} (seed {runs[0].seed})", [*positions[key] for key in layout_keys])
        for layout_keys, (method, runs) in reversed(representatives.items())
    ]
    available = sort_cell_keys({cell[:2] for _, cells in sample_cells for cell in cells})
    modality = get_task(study.task).modality
    requested_keys = (
        _select_cell_keys(available, corruptions, severities, modality) if samples else []
    )
    common, reasons = _find_common_cells(
        sample_cells, list(dict.fromkeys([*requested_keys, _CLEAN])) if samples else []
    )
    values = _gather_values([runs for _, runs in samples], positions, common)
    is_missing = ~np.isfinite(values)
    for column in np.flatnonzero(is_missing.any(0)):
        method, runs = samples[is_missing[:, column].argmax()]
        reasons[common[column][:2]] = f"{method.label} (seed {runs[0].seed}) has no {metric.title}"
    cells = [cell for cell in common if cell[:2] not in reasons]
    left_out = _group_exclusions(requested_keys, reasons)
    selected_count = len(requested_keys) - sum(len(group.cells) for group in left_out)
    if samples and not selected_count:
        causes = "; ".join(f"in {format_list(g.cells)}, {g.reason}" for g in left_out[:3])
        raise InvalidInputError(f"these results have no cell in common: {causes}")
    if (
        samples
        and metric.is_relative_to_clean
        and (_CLEAN in reasons or requested_keys == [_CLEAN])
    ):
        cause = reasons.get(_CLEAN, "only the clean cell is selected")
        raise InvalidInputError(
            f"the {metric.title} needs clean and corrupted results, but {cause}"
        )
    left_out += _list_other_versions(sample_cells, cells[:selected_count])
    return ScoreMatrix(
        methods,
        cells,
        selected_count,
        values[:, ~is_missing.any(0)],
        positions,
        left_out,
        available,
    )


def index_comparable_layouts(
    layouts: dict[str, Layout], dataset: str
) -> dict[str, dict[Cell, int]]:
    """Return the positions of each layout's cells on `dataset`, in the form that is compared."""
    cells = {*layout for layout in layouts.values()}
    sources = {c.source for c in cells if c.dataset == dataset and c.origin != "external"} - {""}
    source = sources.pop() if len(sources) == 1 else ""
    return {
        key: {
            cell.to_comparable(source): position
            for position, cell in enumerate(layout)
            if cell.dataset == dataset
        }
        for key, layout in layouts.items()
    }


def _select_cell_keys(
    available: Sequence[CellKey],
    corruptions: Sequence[str],
    severities: Sequence[int],
    modality: str,
) -> list[CellKey]:
    names = list(dict.fromkeys(name for name, _ in available))
    groups = get_corruption_groups(modality)
    for requested_name in corruptions:
        if expand_corruptions([requested_name], modality).isdisjoint(names):
            if requested_name in (*groups, *groups["all"], CLEAN):
                raise InvalidInputError(
                    f"no result has corruption {requested_name!r}; "
                    f"the results have {format_list(names, 20)}"
                )
            raise create_unknown_name_error("corruption", requested_name, [*names, *groups])
    requested_names = expand_corruptions(corruptions, modality)
    requested_keys = [
        (name, severity)
        for name, severity in available
        if (
            (CLEAN in requested_names or 0 in severities or len(available) == 1)
            if name == CLEAN
            else (not requested_names or name in requested_names)
            and (not severities or severity in severities)
        )
    ]
    if absent := set(severities) - {level for _, level in requested_keys}:
        levels = sorted(
            {level for name, level in available if not requested_names or name in requested_names}
        )
        raise InvalidInputError(
            f"no result has severity {min(absent)}; the results have {format_list(levels, 6)}"
        )
    return requested_keys


def _find_common_cells(
    sample_cells: Sequence[tuple[str, list[Cell]]], keys: Sequence[CellKey]
) -> tuple[list[Cell], dict[CellKey, str]]:
    """Return the cells that all samples have, and why each other key is excluded."""
    indexed_samples = []
    for sample_name, cells in sample_cells:
        cells_by_key = defaultdict(list)
        for cell in cells:
            cells_by_key[cell[:2]].append(cell)
        indexed_samples.append((sample_name, cells_by_key))
    common, reasons = [], {}
    for key in keys:
        shared: list[Cell] = []
        for sample_name, cells_by_key in indexed_samples:
            if not cells_by_key[key]:
                reasons[key] = f"{sample_name} has no result"
                break
            remaining = [cell for cell in shared or cells_by_key[key] if cell in cells_by_key[key]]
            if not remaining:
                expected, actual = describe_difference(shared[0], cells_by_key[key][0])
                reasons[key] = (
                    f"{indexed_samples[0][0]} has {expected} but {sample_name} has {actual}"
                )
                break
            shared = remaining
        else:
            common.append(shared[0])
    return common, reasons


def _list_other_versions(
    sample_cells: Sequence[tuple[str, list[Cell]]], compared_cells: Sequence[Cell]
) -> list[ExcludedCells]:
    """List the cells that some runs also have on other images than those compared."""
    in_use = {cell[:2]: cell for cell in compared_cells}
    others = {
        cell[:2]: "results with {} are superseded by those with {}".format(
            *describe_difference(cell, compared)
        )
        for _, cells in sample_cells
        for cell in cells
        if (compared := in_use.get(cell[:2], cell)) != cell
    }
    return _group_exclusions(list(in_use), others, partly=True)


def _gather_values(
    samples: Sequence[list[RunScores]], positions: dict[str, dict[Cell, int]], cells: Sequence[Cell]
) -> Floats:
    batches: dict[tuple[int, str], list[tuple[int, bytes]]] = defaultdict(list)
    for row, runs in enumerate(samples):
        for priority, run in enumerate(runs):
            batches[priority, run.layout or ""].append((row, run.values or b""))
    values = np.full((len(samples), len(cells)), np.nan)
    for (_, layout), batch in sorted(batches.items(), reverse=True):
        rows, packed = zip(*batch, strict=True)
        stored = np.frombuffer(b"".join(packed), "<f8").reshape(len(rows), -1)
        source = np.array([positions[layout].get(cell, -1) for cell in cells], int)
        batch_values = np.where(source >= 0, stored[:, source], np.nan)
        values[list(rows)] = np.where(np.isnan(batch_values), values[list(rows)], batch_values)
    return values


def _group_exclusions(
    requested_keys: Sequence[CellKey], reasons: dict[CellKey, str], partly: bool = False
) -> list[ExcludedCells]:
    by_reason = defaultdict(list)
    for key in requested_keys:
        if key in reasons:
            by_reason[reasons[key]].append(format_cell_name(*key))
    return [
        ExcludedCells(cells=cells, reason=reason, partly=partly)
        for reason, cells in by_reason.items()
    ]
