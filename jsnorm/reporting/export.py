"""Write stored results in the long form: one row for each run and cell."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jsnorm.core.registries.metrics import list_metrics
from jsnorm.reporting.rendering import format_csv_line
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.records import CalibrationBins
from jsnorm.schemas.results import Result

_CHUNK_ROWS = 2000
_COLUMNS = list(Result.model_fields)
_METRIC_COLUMNS = _COLUMNS[_COLUMNS.index("images") + 1 : _COLUMNS.index("first_image")]
"""The metrics with a fixed position. Any other is appended, so that no column moves."""
_RUN_COLUMNS = ("job", "run", "method", "seed")
_METHOD_COLUMNS = ("model", "norm", "adapt", "options", "sweep", "kept_layers", "missing_seeds")
_HISTORY_COLUMNS = ("trained", "first_job", "pooled_as", "learning_rate", "stream")


@dataclass
class ResultBlock:
    """Results of one run and method."""

    shared_columns: Mapping[str, Any]
    """The columns that do not depend on the cell."""
    cells: Sequence[Cell]
    scores: Mapping[str, Sequence[float | None]]
    """By stored metric name, a value for each cell. Metrics that the run lacks may be absent."""
    details: Sequence[tuple[CalibrationBins | None, bytes | None]]


def build_results(blocks: Iterable[ResultBlock]) -> list[Result]:
    results = []
    for block in blocks:
        shared = {name: value for name, value in block.shared_columns.items() if name in _COLUMNS}
        shared |= dict.fromkeys(_METRIC_COLUMNS)
        for index, (cell, (bins, correct)) in enumerate(
            zip(block.cells, block.details, strict=True)
        ):
            scores = {name: values[index] for name, values in block.scores.items()}
            fields = shared | cell._asdict() | scores
            shared["tuning"] = None
            results.append(Result(**fields, bins=bins, correct=encode_correctness(correct)))
    return results


def generate_csv(
    blocks: Iterable[ResultBlock], metric_names: Iterable[str] | None = None
) -> Iterator[str]:
    """Yield the file in chunks. By default, `metric_names` is every stored metric."""
    if metric_names is None:
        metric_names = [metric.name for metric in list_metrics() if metric.is_stored]
    appended_names = [name for name in metric_names if name not in _METRIC_COLUMNS]
    lines = [format_csv_line([*_COLUMNS, *appended_names]) + "\n"]
    for block in blocks:
        run, method, history = (
            format_csv_line(block.shared_columns[column] for column in columns)
            for columns in (_RUN_COLUMNS, _METHOD_COLUMNS, _HISTORY_COLUMNS)
        )
        score_texts = map(",".join, zip(*_format_scores(block, _METRIC_COLUMNS), strict=True))
        histories = [f"{history},"] * len(block.cells)
        if tuning := block.shared_columns["tuning"]:
            histories[0] += format_csv_line([tuning])
        endings = map(
            ",".join,
            zip(histories, *_format_scores(block, appended_names), strict=True),
        )
        for cell, (bins, correct), scores, ending in zip(
            block.cells, block.details, score_texts, endings, strict=True
        ):
            key, data = _format_cell(cell)
            details = ","
            if bins or correct:
                details = format_csv_line([bins and bins.model_dump(), encode_correctness(correct)])
            lines.append(f"{run},{key},{scores},{data},{method},{details},{ending}\n")
        if len(lines) >= _CHUNK_ROWS:
            yield "".join(lines)
            lines = []
    yield "".join(lines)


def _format_scores(block: ResultBlock, metric_names: Sequence[str]) -> list[list[str]]:
    missing = [None] * len(block.cells)
    return [
        ["" if value is None else repr(value) for value in block.scores.get(name, missing)]
        for name in metric_names
    ]


@lru_cache(1024)
def _format_cell(cell: Cell) -> tuple[str, str]:
    corruption, severity, first_image, images, *data = cell
    return format_csv_line([corruption, severity, images]), format_csv_line([first_image, *data])


def encode_correctness(correct: bytes | None) -> str | None:
    return b64encode(correct).decode() if correct else None
