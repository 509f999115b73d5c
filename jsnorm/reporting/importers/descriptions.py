"""Parse the columns of a row that describe its method, its cell and its images."""

import base64
import binascii
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from jsnorm.core.registries.adapters import NO_ADAPTATION, find_adapter
from jsnorm.core.registries.datasets import find_dataset
from jsnorm.core.registries.norms import find_norm
from jsnorm.reporting.escaping import unescape_formula
from jsnorm.reporting.importers.values import (
    MISSING_VALUES,
    normalize_name,
    parse_corruption,
    parse_integer,
    parse_text,
)
from jsnorm.schemas.cells import UNNAMED_DATASET, Cell
from jsnorm.schemas.queries import MAX_NAME_LENGTH
from jsnorm.schemas.records import CLEAN, CalibrationBins
from jsnorm.schemas.results import ImportOptions
from jsnorm.schemas.streams import Stream
from jsnorm.schemas.tuning import StoredTuning
from jsnorm.schemas.validation import MAX_ID, Text

METHOD_COLUMNS = (
    *("method", "job", "model", "norm", "adapt"),
    *("options", "sweep", "kept_layers", "missing_seeds", "trained", "pooled_as"),
    *("learning_rate", "tuning", "stream"),
)
MAX_SETTINGS = 200
CELL_COLUMNS = Cell._fields
_Scalar = bool | int | float | Text | None
_SETTINGS: TypeAdapter[dict[str, Any]] = TypeAdapter(
    Annotated[dict[Text, _Scalar | list[_Scalar]], Field(max_length=MAX_SETTINGS)],
    config=ConfigDict(allow_inf_nan=False),
)
_BOOLEAN = TypeAdapter(bool)
_LEARNING_RATE: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(gt=0, le=1e6)])
_TUNING = TypeAdapter(StoredTuning)
_STREAM = TypeAdapter(Stream)
_BINS = TypeAdapter(CalibrationBins)


@dataclass
class ImportedMethod:
    label: str
    norm: str
    adapt: str
    model: str | None
    job: str = ""
    """The job that it was exported from."""
    options: dict[str, Any] = field(default_factory=dict)
    sweep: dict[str, Any] = field(default_factory=dict)
    kept_layers: int = 0
    missing_seeds: set[int] = field(default_factory=set)
    trained: bool = False
    """Whether its runs are seeds of a training job, so that one run permits no test."""
    is_pooled: bool = False
    """Whether its rows may come from several exported jobs."""
    learning_rate: float | None = None
    tuning: dict[str, Any] | None = None
    stream: dict[str, Any] | None = None


def read_method(row: Mapping[str, str], is_export: bool, decimal_mark: str) -> ImportedMethod:
    label = parse_text(row["method"], "method", MAX_NAME_LENGTH - 250)
    if not label:
        raise ValueError("the method is missing")
    stem, plus, suffix = map(str.strip, label.rpartition("+"))
    adapt = parse_text(row.get("adapt", ""), "adaptation", 400).lower()
    if adapt in MISSING_VALUES:
        has_suffix = plus and find_adapter(suffix.lower()) and not (is_export and adapt)
        adapt = suffix.lower() if has_suffix else NO_ADAPTATION
    if adapt == NO_ADAPTATION or suffix.lower() != adapt:
        stem = label
    if not is_export and _is_registered_norm(stem.lower()):
        stem = stem.lower()
    norm = parse_text(row.get("norm", ""), "norm", MAX_NAME_LENGTH)
    model = parse_text(row.get("model", ""), "model") or None
    trained = _read_trained(row, is_export, norm, model)
    pooled_label = parse_text(row.get("pooled_as", ""), "pooled label", MAX_NAME_LENGTH)
    if not (is_export and norm):
        label = stem if adapt == NO_ADAPTATION else f"{stem}+{adapt}"
        norm = re.sub(r"\([^()]*=.*\)$", "", stem).strip() or stem
        norm = norm.lower() if not is_export and _is_registered_norm(norm.lower()) else norm
    tuning = _read_json_column(row, "tuning", _TUNING)
    stream = _read_json_column(row, "stream", _STREAM)
    return ImportedMethod(
        label=pooled_label or label,
        norm=norm,
        adapt=adapt,
        model=model,
        job=parse_text(row.get("job", ""), "job", 12),
        options=_read_json_column(row, "options", _SETTINGS) or {},
        sweep=_read_json_column(row, "sweep", _SETTINGS) or {},
        kept_layers=_read_optional_integer(row, "kept_layers", 0, decimal_mark) or 0,
        missing_seeds={
            parse_integer(seed, "missing seed", 0, MAX_ID, ".")
            for seed in re.findall(r"[^\s,;\[\]]+", row.get("missing_seeds", ""))
            if seed.lower() not in MISSING_VALUES
        },
        trained=trained,
        is_pooled=bool(pooled_label),
        learning_rate=_read_json_column(
            {"learning_rate": row.get("learning_rate", "").replace(decimal_mark, ".")},
            "learning_rate",
            _LEARNING_RATE,
        ),
        tuning=tuning.model_dump(mode="json") if tuning else None,
        stream=stream.model_dump() if stream else None,
    )


def _is_registered_norm(name: str) -> bool:
    return (definition := find_norm(name)) is not None and not definition.is_plugin


def _read_trained(row: Mapping[str, str], is_export: bool, norm: str, model: str | None) -> bool:
    text = row.get("trained", "").strip().lower()
    if not text:
        # Version 0.1 exported no such column. There, a checkpoint's `norm` is its name.
        return is_export and model is not None and find_norm(norm) is not None
    try:
        return _BOOLEAN.validate_python(text)
    except ValidationError:
        raise ValueError(f"the value of trained {text[:50]!r} is not true or false") from None


def read_first_job(row: Mapping[str, str], decimal_mark: str) -> int:
    """Return the earliest job that ran this seed of the method, or 0 if the row states none."""
    job = row.get("job", "").strip()
    job_id = int(job) if re.fullmatch(r"[0-9]{1,9}", job) else 0
    return _read_optional_integer(row, "first_job", 1, decimal_mark) or job_id


def is_failed_status(text: str) -> bool:
    """Return whether an experiment tracker's `status` means that the run ended early."""
    return text.strip().lower() in ("failed", "killed", "crashed", "diverged")


def read_corruption_and_severity(
    corruption: str, severity: str, decimal_mark: str
) -> tuple[str, int]:
    name = parse_corruption(corruption)
    if name != CLEAN:
        return name, parse_integer(severity, "severity", 1, 5, decimal_mark)
    if severity.strip().lower() not in MISSING_VALUES and parse_integer(
        severity, "severity", 0, 5, decimal_mark
    ):
        raise ValueError(f"clean data has severity 0, not {severity.strip()}")
    return CLEAN, 0


def read_cell(row: Mapping[str, str], options: ImportOptions, decimal_mark: str) -> Cell:
    severity_text = row.get("severity", "").strip()
    if not severity_text and options.severity and parse_corruption(row["corruption"]) != CLEAN:
        severity_text = str(options.severity)
    corruption, severity = read_corruption_and_severity(
        row["corruption"], severity_text, decimal_mark
    )
    if corruption != CLEAN:
        _merge_with_option("severity", severity, options.severity)
    file_dataset = normalize_dataset_name(parse_text(row.get("dataset", ""), "dataset"))
    dataset = _merge_with_option(
        "dataset", file_dataset or None, normalize_dataset_name(options.dataset) or None
    )
    origin = row.get("origin", "").strip().lower() or "external"
    origin = options.origin if origin == "external" else origin
    if origin not in ("external", "published", "generated", *[CLEAN] * (corruption == CLEAN)):
        raise ValueError(f"the origin {origin[:50]!r} is not published, generated or external")
    images = _merge_with_option(
        "number of images", _read_optional_integer(row, "images", 1, decimal_mark), options.images
    )
    if origin != "external" and not (dataset and images):
        raise ValueError(f"results on {origin} data need their dataset and their number of images")
    constants = row.get("constants", "").strip().lower()
    if constants not in ("cifar", "imagenet", *MISSING_VALUES):
        raise ValueError(f"the constants {constants[:50]!r} are not cifar or imagenet")
    return Cell(
        corruption=corruption,
        severity=severity,
        first_image=_read_optional_integer(row, "first_image", 0, decimal_mark) or 0,
        images=images,
        dataset=dataset or UNNAMED_DATASET,
        source=parse_text(row.get("source", ""), "source"),
        origin=CLEAN if corruption == CLEAN and origin != "external" else origin,
        constants=None if constants in MISSING_VALUES else constants,
        generator_version=_read_optional_integer(row, "generator_version", 0, decimal_mark),
        data_seed=_read_optional_integer(row, "data_seed", 0, decimal_mark),
    )


def normalize_dataset_name(text: str) -> str:
    """Return a registered dataset's name for its spellings, such as `CIFAR-10-C`."""
    name = normalize_name(text).removesuffix("c")
    if text == UNNAMED_DATASET:
        return ""
    return name if find_dataset(name) else text


def read_bins(text: str) -> CalibrationBins | None:
    bins = _read_json_column({"bins": text}, "bins", _BINS)
    if bins and not (
        1 <= len(bins.counts) == len(bins.confidence) == len(bins.accuracy) <= 100
        and all(0 <= count <= MAX_ID for count in bins.counts)
        and all(0 <= fraction <= 1.000001 for fraction in bins.confidence + bins.accuracy)
    ):
        raise ValueError("the value of bins is not in the format of an export")
    return bins


def read_correctness(text: str, cell: Cell, accuracy: float) -> bytes | None:
    if not text.strip():
        return None
    try:
        packed = base64.b64decode(unescape_formula(text.strip()), validate=True)
    except binascii.Error, ValueError:
        raise ValueError("the per-image correctness is not base64") from None
    if not cell.images or len(packed) != (cell.images + 7) // 8:
        raise ValueError("the per-image correctness does not match the number of images")
    correct_count = (int.from_bytes(packed) >> -cell.images % 8).bit_count()
    if (
        abs(correct_count / cell.images - accuracy) > 0.0051
    ):  # a spreadsheet may have rounded to a percent
        raise ValueError(
            f"{correct_count} of {cell.images} images are correct, but the accuracy differs"
        )
    return packed


def _read_optional_integer(
    row: Mapping[str, str], name: str, minimum: int, decimal_mark: str
) -> int | None:
    text = row.get(name, "")
    is_missing = text.strip().lower() in MISSING_VALUES
    return (
        None
        if is_missing
        else parse_integer(text, f"value of {name}", minimum, MAX_ID, decimal_mark)
    )


def _read_json_column[T](row: Mapping[str, str], name: str, adapter: TypeAdapter[T]) -> T | None:
    if not (text := row.get(name, "").strip()):
        return None
    try:
        return adapter.validate_json(text)
    except ValidationError:
        raise ValueError(f"the value of {name} is not in the format of an export") from None


def _merge_with_option[T](field_name: str, file_value: T | None, requested: T | None) -> T | None:
    if file_value is not None and requested is not None and file_value != requested:
        raise ValueError(
            f"the {field_name} is {file_value!r} here, but {requested!r} in the options"
        )
    return requested if file_value is None else file_value
