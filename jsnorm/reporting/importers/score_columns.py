"""Determine the task of an import, and the metric and unit of each column of scores."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.datasets import find_dataset
from jsnorm.core.registries.metrics import get_metric
from jsnorm.core.registries.tasks import DEFAULT_TASK, TaskDefinition, get_task, list_tasks
from jsnorm.core.wording import format_list
from jsnorm.reporting.importers.columns import Columns, Row, list_score_columns
from jsnorm.reporting.importers.descriptions import normalize_dataset_name
from jsnorm.reporting.importers.values import MISSING_VALUES, ScoreColumn
from jsnorm.schemas.results import ImportOptions, list_primary_columns

DatasetTaskFinder = Callable[[str], str | None]


class ScoreColumns:
    """The columns that hold the task's metrics. Those of other tasks become unmapped."""

    def __init__(
        self,
        columns: Columns,
        first_rows: Sequence[Row],
        options: ImportOptions,
        find_dataset_task: DatasetTaskFinder | None,
    ) -> None:
        self._heading_units, self._options = columns.units, options
        self.task = _resolve_task(columns, first_rows, options, find_dataset_task)
        self._main = main = _list_main_columns(self.task, columns)[0]
        if options.metric not in (None, main):
            raise InvalidInputError(
                f"the header says {main}, but the option metric is {options.metric!r}"
            )
        self.is_complement = main != self.task.primary_metric
        """Whether the main column holds one minus the primary metric."""
        first_scores = "".join(row[columns.index[main]] for _, row in first_rows)
        self.decimal_mark = "," if "," in first_scores else "."
        main_unit = options.unit or columns.units.get(main)
        # Other fractions are assumed to be in percent too, which `check_units` verifies.
        fraction_unit = "percent" if main_unit == "percent" or "%" in first_scores else None
        self.parsers = {main: ScoreColumn(get_metric(main), main_unit, is_main=True)}
        """By metric name, the main column first."""
        for metric in map(get_metric, self.task.metrics[1:]):
            if metric.is_stored and metric.name in columns.index:
                default_unit = fraction_unit if metric.unit == "fraction" else None
                unit = columns.units.get(metric.name, default_unit)
                self.parsers[metric.name] = ScoreColumn(metric, unit, is_main=False)
        for name in sorted(list_score_columns() & columns.index.keys() - self.parsers.keys()):
            if not columns.is_export:  # an export has empty columns for other tasks
                columns.unmapped[columns.index[name]] = name
        if columns.is_export and self.task.class_metric:
            self._map_class_columns(columns, self.task.class_metric)

    def _map_class_columns(self, columns: Columns, class_metric: str) -> None:
        """Keep the scores of single classes, such as `iou_3`. A mask's label is below 255."""
        primary = get_metric(self.task.primary_metric)
        for position, heading in list(columns.unmapped.items()):
            match = re.fullmatch(rf"{class_metric}_(0|[1-9][0-9]*)", heading)
            if match and int(match[1]) < 255:
                del columns.unmapped[position]
                columns.index[heading] = position
                metric = replace(primary, name=heading)
                self.parsers[heading] = ScoreColumn(metric, None, is_main=False)

    def check_units(self) -> None:
        """After all rows are parsed, reject a column whose values contradict its assumed unit."""
        for name, parser in self.parsers.items():
            maximum = parser.max_without_percent_sign
            if parser.unit != "percent" or not 0 < maximum <= 1:
                continue
            if name == self._main and not self._options.unit:
                raise InvalidInputError(
                    f"the heading says percent, but no {name} is above 1; "
                    "set unit=fraction or unit=percent"
                )
            if name != self._main and name not in self._heading_units:
                raise InvalidInputError(
                    f"the {self._main} is in percent, so the {name} {maximum:g} could be "
                    f"{maximum:g}% or the fraction {maximum:g}; "
                    f"name its column '{name} (%)' or '{name} (fraction)'"
                )


def _list_main_columns(task: TaskDefinition, columns: Columns) -> list[str]:
    return [name for name in list_primary_columns(task) if name in columns.index]


def _resolve_task(
    columns: Columns,
    first_rows: Sequence[Row],
    options: ImportOptions,
    find_dataset_task: DatasetTaskFinder | None,
) -> TaskDefinition:
    """Return the dataset's task if it is known, or else the one whose primary metric has values."""
    dataset = options.dataset
    if not dataset and first_rows and "dataset" in columns.index:
        dataset = first_rows[0][1][columns.index["dataset"]].strip()[:200]
    if task := _find_task_of_dataset(normalize_dataset_name(dataset), find_dataset_task):
        if not _list_main_columns(task, columns):
            raise InvalidInputError(
                f"the task of dataset {dataset!r} is {task.title}, "
                f"but the header lacks its primary metric {task.primary_metric}"
            )
        return task

    def has_scores(task: TaskDefinition) -> bool:
        index = columns.index[_list_main_columns(task, columns)[0]]
        return any(row[index].strip().lower() not in MISSING_VALUES for _, row in first_rows)

    tasks = [task for task in list_tasks() if _list_main_columns(task, columns)]
    tasks = [task for task in tasks if options.metric in list_primary_columns(task)] or tasks
    tasks = list(filter(has_scores, tasks)) or tasks
    if (default := get_task(DEFAULT_TASK)) in tasks:
        return default
    if len(tasks) > 1:
        raise InvalidInputError(
            f"the columns fit the tasks {format_list(task.title for task in tasks)}; "
            "set the option dataset or the option metric"
        )
    return tasks[0]


def _find_task_of_dataset(
    dataset: str, find_dataset_task: DatasetTaskFinder | None
) -> TaskDefinition | None:
    if definition := find_dataset(dataset):
        return get_task(definition.task)
    name = find_dataset_task(dataset) if dataset and find_dataset_task else None
    return get_task(name) if name else None
