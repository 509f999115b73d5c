"""Recognize a table with a column for each cell, and parse its headings.

RobustBench's table has a row of corruptions above a row of severities. A paper's table has the
corruptions only.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import get_corruption_groups, list_corruption_names
from jsnorm.reporting.importers.columns import (
    Row,
    classify_heading,
    get_column_name,
    parse_metrics,
    parse_unit,
    remove_metrics,
    split_prefix,
    split_words,
)
from jsnorm.reporting.importers.values import find_registered_corruption, normalize_name
from jsnorm.schemas.records import CLEAN
from jsnorm.schemas.results import list_importable_metrics

_NUMERIC = re.compile(r"\s*'?[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?\s*%?\s*($|±|\+/?-)", re.IGNORECASE)
_SEVERITY = re.compile(
    r"\s*'?(?:(?:severity|level|s)[\s_]*)?0?(\d)(?:[.,]0*)?(?:e\+?0+)?\s*", re.IGNORECASE
)
_SEVERITY_SUFFIX = re.compile(r"(.*?[^\W\d]) ?(?:\b(?:severity|sev|level|s) ?)?(\d)")
_UNCORRUPTED_DATA = re.compile(
    r"(imagenet|cifar|in\d|mnist).*|orig|standard|nat|natural|train|val|validation|test|robust"
)
_GAUSSIAN = ("gauss", "gaussian", "gaus")
_ABBREVIATIONS = {"brit": "brightness", "jpg": "jpeg_compression"}


@dataclass
class ScoreHeading:
    text: str
    corruption: str
    severity: str
    """Empty where the heading states none."""
    metrics: set[str]
    unit: str | None


@dataclass
class WideHeader:
    first_row_number: int
    last_row_number: int
    scores: dict[int, ScoreHeading] = field(default_factory=dict)
    others: dict[int, list[str]] = field(default_factory=dict)
    """The texts above each remaining column."""
    has_severity_row: bool = False

    @property
    def width(self) -> int:
        return len(self.scores) + len(self.others)


def is_numeric(text: str) -> bool:
    return _NUMERIC.match(text[:100]) is not None


def find_wide_header(
    rows: Sequence[Row], index: int, severity: int | None, is_strict: bool
) -> WideHeader | None:
    """Parse `rows[index]` as a row of corruptions, or return None if it is not one.

    With `is_strict`, a paper's table needs at least one corruption of the catalog.
    """
    row_number, row = rows[index]
    if index + 1 == len(rows) or len(row) < 2 or any(map(is_numeric, row)):
        return None
    next_number, next_row = rows[index + 1]
    if _is_severity_row(rows[index], rows[index + 1], severity):
        return _parse_two_rows(WideHeader(row_number, next_number), row, next_row)
    if any(_is_corruption_heading(text) for text in next_row):
        return None
    names = list(map(get_column_name, row))
    if "corruption" in names[1:]:
        return None
    body = [row for _, row in rows[index + 1 :]]
    if not any(map(_is_corruption_heading, row)):
        has_severity = severity is not None or "severity" in names
        if is_strict or not has_severity or not any(map(is_numeric, next_row)):
            return None
        if not set(list_importable_metrics()).isdisjoint(names[1:]):
            return None
    header = _parse_one_row(row_number, row, rows[index - 1][1] if index else [], body)
    return header if header.scores else None


def _is_corruption_heading(text: str) -> bool:
    return _resolve_name(_parse_heading(text).corruption) in list_corruption_names()


def _is_severity_row(upper: Row, lower: Row, severity: int | None) -> bool:
    (_, headings), (row_number, row) = upper, lower
    numbers = [text for text in row if is_numeric(text)]
    columns = [i for i, text in enumerate(row) if _SEVERITY.fullmatch(text[:100])]
    if not columns or not all(map(_SEVERITY.fullmatch, numbers)):
        return False
    names = [headings[i].strip() if i < len(headings) else "" for i in columns]
    if not names[0] or any(map(get_column_name, names)):
        return False
    if columns[0] == 0 and not _is_corruption_heading(names[0]):  # a rank or a row index
        return False
    # Text under any other heading makes this a method's row, unless it labels the severities.
    labels = [
        text.strip()
        for column, text in enumerate(row)
        if text.strip()
        and not is_numeric(text)
        and column not in columns
        and (column < columns[0] or columns[0] == 0)
    ]
    if all(get_column_name(text) or parse_metrics(text) for text in labels):
        return True
    if len(set(names) - {""}) < len(names):  # a corruption spans several columns
        return True
    if severity is not None or any(_parse_heading(name).severity for name in names):
        return False
    if not any(map(_is_corruption_heading, names)):
        return False
    raise InvalidInputError(
        f"row {row_number} could hold the severities or the scores of {labels[0][:50]!r}; "
        "write 'severity' in its first cell, or set the option severity"
    )


def _parse_heading(text: str) -> ScoreHeading:
    """Parse headings such as `Fog`, `fog_3`, `Fog error (%)` or `metrics.acc_fog`."""
    name = split_prefix(text[:100])[1]
    metrics, unit = parse_metrics(name), parse_unit(name)
    if metrics or unit:
        name = remove_metrics(name)
    match = _SEVERITY_SUFFIX.fullmatch(" ".join(split_words(name)))
    if match and _resolve_name(match[1]):
        return ScoreHeading(text.strip(), match[1], match[2], metrics, unit)
    return ScoreHeading(text.strip(), name, "", metrics, unit)


def _resolve_name(name: str) -> str | None:
    """Return the catalog's corruption, also for an abbreviation such as `Impul.`."""
    if corruption := find_registered_corruption(name) or _ABBREVIATIONS.get(normalize_name(name)):
        return corruption
    if len(prefix := normalize_name(name)) < 3:
        return None
    matches = [
        corruption
        for corruption in list_corruption_names()
        if normalize_name(corruption).startswith(prefix)
    ]
    return matches[0] if len(matches) == 1 else None


def _parse_two_rows(
    header: WideHeader, corruptions: list[str], severities: list[str]
) -> WideHeader:
    header.has_severity_row = True
    spanning = ""
    for column, texts in enumerate(zip_longest(corruptions, severities, fillvalue="")):
        name, severity = map(str.strip, texts)
        spanning = name or spanning  # a merged heading is saved in its first column only
        heading = _parse_heading(spanning)
        if (
            (column or _SEVERITY.fullmatch(severity[:100]))
            and heading.corruption
            and (
                find_registered_corruption(heading.corruption)
                or _SEVERITY.fullmatch(severity[:100])
            )
            and (name or severity)
        ):
            heading.severity = severity
            header.scores[column] = heading
        else:
            header.others[column] = [name, severity]
    _resolve_names(header)
    return header


def _parse_one_row(
    row_number: int, row: list[str], row_above: list[str], body: Sequence[list[str]]
) -> WideHeader:
    header = WideHeader(row_number, row_number)
    is_tracker_export = any(split_prefix(text)[0] == "metric" for text in row)
    has_corruption_heading = any(map(_is_corruption_heading, row))
    is_past_summary, groups = False, get_corruption_groups()
    for column, (text, text_above) in enumerate(zip_longest(row, row_above, fillvalue="")):
        # A heading that is merged with the row of corruption groups is saved in that row.
        if not text.strip() and normalize_name(text_above) not in groups and len(row_above) > 1:
            text = text_above
        heading, prefix = _parse_heading(text), split_prefix(text)[0]
        role = classify_heading(heading.corruption)
        is_past_summary |= role == "summary" and bool(header.scores)
        has_numbers = any(is_numeric(values[column]) for values in body if column < len(values))
        if (
            (not column and not has_numbers)
            or get_column_name(text)
            or (is_tracker_export and prefix != "metric")
        ):
            is_score = False
        elif _resolve_name(heading.corruption) or normalize_name(heading.corruption) in _GAUSSIAN:
            is_score = True
        else:
            is_score = (
                column > 0
                and role == "unknown"
                and not is_past_summary
                and not (has_corruption_heading and (is_tracker_export or heading.metrics))
                and not _UNCORRUPTED_DATA.fullmatch(normalize_name(heading.corruption))
                and normalize_name(heading.corruption) not in groups
                and has_numbers
            )
        if is_score:
            header.scores[column] = heading
        else:
            header.others[column] = [text.strip()]
    _resolve_names(header)
    return header


def _resolve_names(header: WideHeader) -> None:
    headings = list(header.scores.values())
    is_metric_everywhere = all(heading.metrics for heading in headings)
    for heading in headings:
        if corruption := _resolve_name(heading.corruption):
            heading.corruption = corruption
        elif heading.metrics and not is_metric_everywhere and "(" not in heading.text:
            # As in `quantization_error` or `packet_loss`, the word is part of the name.
            heading.corruption, heading.metrics = split_prefix(heading.text)[1], set()
    # The benchmark's order starts with the noises, so `Gauss.` before `Shot` is not the blur.
    following = None
    for heading in reversed(headings):
        if normalize_name(heading.corruption) in _GAUSSIAN:
            if following == "shot_noise":
                heading.corruption = "gaussian_noise"
        elif heading.corruption != CLEAN:
            following = heading.corruption
