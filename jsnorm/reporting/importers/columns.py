"""Map the headings that people and tools write to columns, metrics and severities."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.metrics import get_metric
from jsnorm.core.registries.tasks import TaskDefinition, list_tasks
from jsnorm.reporting.importers.values import normalize_name
from jsnorm.schemas.results import list_primary_columns

_ALIASES = {
    "method": ("methodname", "label", "methods"),
    "seed": ("randomseed",),
    "corruption": ("corruptiontype", "corruptionname", "distortion"),
    "severity": ("severitylevel", "level", "corruptionseverity"),
    "images": ("nimages", "numimages"),
    "model": ("modelname", "architecture", "arch"),
    "adapt": ("adaptation",),
}
_METRIC_ALIASES = {
    "accuracy": (
        *("acc", "top1", "top1acc", "top1accuracy", "acc1"),
        *("testacc", "testaccuracy", "accuracytop1", "acctop1"),
    ),
    "error": ("err", "errorrate", "top1error", "top1err", "testerror", "testerr"),
}
"""Common headings, in addition to a metric's registered name and title."""
_COMMON_COLUMNS = (*_ALIASES, "first_image", "dataset", "norm", "missing_seeds", "status")
_EXPORT_COLUMNS = (
    *("job", "run", "source", "origin", "constants", "generator_version", "data_seed"),
    *("options", "sweep", "kept_layers", "bins", "correct", "trained", "first_job", "pooled_as"),
    *("learning_rate", "tuning", "stream"),
)
"""Read only in jsnorm's own exports, since other files may use these names differently."""
_COLUMNS_BY_ALIAS = {
    alias: name
    for name in (*_COMMON_COLUMNS, *_EXPORT_COLUMNS)
    for alias in (normalize_name(name), *_ALIASES.get(name, ()))
}
_PREFIX = re.compile(r"\s*(param|metric|tag)s?[./:]", re.IGNORECASE)
_UNITS = {
    "percent": re.compile(r"(\bin\s+)?((?<![\d.])%|(?<=-1)%|percent(age)?s?|pct)", re.IGNORECASE),
    "fraction": re.compile(r"(\bin\s+)?fractions?\b", re.IGNORECASE),
}


@dataclass
class Columns:
    index: dict[str, int]
    units: dict[str, str]
    """The unit of each column whose heading states one."""
    unmapped: dict[int, str] = field(default_factory=dict)
    """The headings of all other columns, by position."""
    is_export: bool = False
    is_wide: bool = False


Row = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its values."""
Rows = Iterator[Row]


@dataclass
class Sheet:
    columns: Columns
    rows: Rows
    notes: list[str] = field(default_factory=list)


@lru_cache(1)
def _index_metric_aliases(tasks: tuple[TaskDefinition, ...]) -> dict[str, str]:
    metrics = [
        get_metric(name)
        for task in tasks
        for name in task.metrics
        if get_metric(name).is_stored or name in list_primary_columns(task)
    ]
    return {
        normalize_name(alias): metric.name
        for metric in metrics
        for alias in (metric.name, metric.title, *_METRIC_ALIASES.get(metric.name, ()))
    }


def list_score_columns() -> set[str]:
    """Return the names of the metrics that a column can hold."""
    return set(_index_metric_aliases(tuple(list_tasks())).values())


def split_prefix(heading: str) -> tuple[str, str]:
    """Split MLflow's `params.lr` into `param` and `lr`. Without a prefix, the first is empty."""
    match = _PREFIX.match(heading)
    return (match[1].lower(), heading[match.end() :].strip()) if match else ("", heading.strip())


def parse_unit(text: str) -> str | None:
    return next((unit for unit, pattern in _UNITS.items() if pattern.search(text)), None)


def remove_unit(text: str) -> str:
    for pattern in _UNITS.values():
        text = pattern.sub("", text)
    return text


def get_column_name(heading: str) -> str | None:
    prefix, text = split_prefix(heading[:100])
    keys = normalize_name(text), normalize_name(remove_unit(text))
    name = _COLUMNS_BY_ALIAS.get(keys[0]) or _COLUMNS_BY_ALIAS.get(keys[1])
    if name is None or parse_unit(text):
        metric_names = _index_metric_aliases(tuple(list_tasks()))
        return metric_names.get(keys[0]) or metric_names.get(keys[1])
    return None if prefix and name in (*_EXPORT_COLUMNS, "status") else name


def map_columns(row_number: int, header: list[str]) -> Columns:
    names = [get_column_name(heading) for heading in header]
    is_export = {"source", "origin"} <= set(names)
    usable = {*_COMMON_COLUMNS, *(_EXPORT_COLUMNS if is_export else ()), *list_score_columns()}
    for primary, *complements in map(list_primary_columns, list_tasks()):
        if primary in names:
            usable.difference_update(complements)
    columns = Columns({}, {}, is_export=is_export)
    for position, (name, heading) in enumerate(zip(names, header, strict=True)):
        if name is None or name not in usable:
            if heading.strip():
                columns.unmapped[position] = heading.strip()[:100]
        elif name in columns.index:
            earlier = header[columns.index[name]]
            raise InvalidInputError(
                f"row {row_number}: both {earlier!r} and {heading!r} could be the {name}"
            )
        else:
            columns.index[name] = position
            if unit := parse_unit(heading):
                columns.units[name] = unit
    if "method" not in columns.index:
        substitute = next((name for name in ("norm", "model") if name in columns.index), None)
        if substitute is None:
            raise InvalidInputError(f"row {row_number}: the header lacks method")
        columns.index["method"] = columns.index[substitute]
    return columns


ColumnRole = Literal["setting", "annotation", "measurement", "summary", "unknown"]

_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_NOT_A_METRIC = re.compile(
    r"\b((standard|std|bit) err\w*|error (bars?|analysis)|loss(es)? (function|term)s?)\b"
)
_METRIC_PATTERNS = {
    "accuracy": r"accuracy|accuracies|accs?|acc1",
    "error": r"(top1)?err(or)?(rate)?s?|misclassification",
    "ECE": r"ece|calibration errors?",
    "mCE": r"r?mce|ce|relative errors?|normali[sz]ed errors?",
    "NLL": r"nll|loss",
    "Brier score": r"brier",
    "top-5 score": r"top ?5( acc\w*| err\w*)?|acc5",
    "mIoU": r"m?iou",
    "change in accuracy": r"(accuracy|acc|error) (drop|gain|reduction)|drop in acc\w*",
}
"""Regular expressions for how tables name a metric, by the name used in messages."""
_SEVERITY = re.compile(
    r"\b(?:severity(?: level)?|level|sev)(?: of)? ?([1-5])\b(?! (?:to |and |through )?[1-5]\b)"
)

_SUMMARY_WORD = re.compile(
    "mean|average|avg|total|overall|all|r?mce|median|std|sd|stdev|st(andar)?derr(or)?|min|max|worst|best"
    "|gain|delta|diff|difference|improvement|rank"
)
_METADATA_WORD = re.compile(
    "ids?|uu?id|runs?|trial|repeat|repetition|rep|replicate|fold|index|idx|row|unnamed|seeds?|state"
    "|time|timestamp|date|datetime|duration|runtime|walltime|elapsed|seconds|secs|minutes|hours"
    "|created|updated|started|finished|latency|throughput|fps|g?flops|macs|year|venue"
    "|host|hostname|node|machine|gpu|device|workers?|threads|pid|port|user|author|job|slurm"
    "|path|dir|directory|file|filename|uri|url|log|commit|git|hash|sha|mlflow|wandb"
    "|notes?|comments?|remarks?|description|reference|citation"
)
_MEASUREMENT_WORD = re.compile(
    "acc|accuracy|err|error|loss|nll|ece|brier|top[15]|score|auc|auroc|f1|recall|confidence"
    "|entropy|correct|memory|grad|gradient"
)
_ANNOTATION_HEADING = re.compile("|name|no|n|epoch|step|param(eter)?s( m)?|source( name| type)?")
_SETTING_WORD = re.compile(
    "norm|normali[sz]ation|backbone|model|arch|architecture|network|net|encoder"
    "|variant|config|configuration|setting|setup|version|ablation|algorithm|strategy|scheme|mode"
    "|lr|learning|optimi[sz]er|momentum|decay|wd|scheduler?|epochs|steps|iterations"
    "|batch|batchsize|bs|eps|epsilon|alpha|beta|gamma|lambda|temperature|prior|penalty|dropout"
    "|aug|augment|augmentation|pretrained|pretraining|width|depth|layers|groups|resolution"
    "|split|protocol"
)


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", _WORD_BOUNDARY.sub(" ", text[:1000]).lower())


@lru_cache(1)
def _compile_metric_pattern(tasks: tuple[TaskDefinition, ...]) -> tuple[list[str], re.Pattern[str]]:
    """Return the metrics' names, and a pattern whose group `m{i}` matches the name at index i."""
    patterns = dict(_METRIC_PATTERNS)
    for name in (*list_primary_columns(task) for task in tasks):
        patterns.setdefault(name, " ".join(split_words(name)))
    # Later entries first, since they extend the words for accuracy and error.
    groups = (rf"\b(?P<m{i}>{words})\b" for i, words in reversed([*enumerate(patterns.values())]))
    return list(patterns), re.compile("|".join(groups))


def parse_metrics(text: str) -> set[str]:
    """Return the names of the metrics that `text` mentions."""
    words = _NOT_A_METRIC.sub("", " ".join(split_words(text)))
    names, pattern = _compile_metric_pattern(tuple(list_tasks()))
    metrics = {names[int((match.lastgroup or "")[1:])] for match in pattern.finditer(words)}
    is_lower_better = "↓" in text or re.search(r"\blower (is |the )?better", words)
    return metrics or ({"error"} if is_lower_better else set())


def remove_metrics(text: str) -> str:
    """Return the words of a heading that name neither a metric nor a unit."""
    words = " ".join(split_words(remove_unit(text)))
    _, pattern = _compile_metric_pattern(tuple(list_tasks()))
    return " ".join(re.sub(r"\b(top ?1|test|rates?)\b", "", pattern.sub("", words)).split())


def parse_severities(text: str) -> set[int]:
    """Return the single severities that a title states. A range states none."""
    return set(map(int, _SEVERITY.findall(" ".join(split_words(text)))))


def classify_heading(heading: str) -> ColumnRole:
    """Classify a column as a setting of the method, or a measurement or metadata of a run."""
    prefix, text = split_prefix(heading)
    words = _NOT_A_METRIC.sub(
        lambda match: normalize_name(match[0]), " ".join(split_words(text))
    ).split()

    def has_word(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, words))

    if prefix == "param":
        # `params.loss` and `params.max_epochs` are settings; `params.output_dir` is not.
        return "annotation" if has_word(_METADATA_WORD) or words == ["name"] else "setting"
    if has_word(_SUMMARY_WORD) and not has_word(_SETTING_WORD):
        return "summary"
    if prefix == "metric" or has_word(_METADATA_WORD):
        return "annotation"
    if has_word(_MEASUREMENT_WORD):
        return "measurement"
    if _ANNOTATION_HEADING.fullmatch(" ".join(words)):
        return "annotation"
    return "setting" if has_word(_SETTING_WORD) else "unknown"
