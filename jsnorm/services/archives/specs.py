"""The spec files with which an archived job can be run again."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from jsnorm.services.archives.contents import remove_job_references
from jsnorm.spec.adaptation_sweep import OPTION_PREFIX
from jsnorm.spec.plan import format_variant_label
from jsnorm.storage.job_rows import Row

type Spec = dict[str, Any]
_MAX_LABEL_LENGTH = 100


def format_spec_files(spec: Spec, method_rows: Iterable[Row]) -> Iterator[tuple[str, str]]:
    """Yield each file's name and text. `method_rows` include the job's tuning candidates.

    A confirmation inherits its tuned values from a job that the archive omits, so they become
    fixed values. A spec has one `train` section, so methods that differ in it need separate files.
    """
    parts = [remove_job_references(spec)]
    if spec.get("confirms") and spec.get("tune") and (rows := _list_final_rows(method_rows)):
        parts = _split_by_training(parts[0], rows)
    for number, part in enumerate(parts, 1):
        text = yaml.safe_dump(part, default_flow_style=None, sort_keys=False, allow_unicode=True)
        if len(parts) > 1:
            text = (
                f"# Part {number} of {len(parts)}: the methods have different tuned values.\n"
                f"# Run every spec*.yaml, and compare the jobs.\n{text}"
            )
        yield "spec.yaml" if number == 1 else f"spec-{number}.yaml", text


def _list_final_rows(method_rows: Iterable[Row]) -> list[Row]:
    """Return the compared methods, or none if the job inherited no values or did not select all."""
    rows = list(method_rows)
    tuned_variants = {row["tuned_variant"] for row in rows}
    compared = [row for row in rows if row["job_id"] > 0]
    tuned = [row for row in compared if row["variant"] in tuned_variants]
    return compared if len(tuned) < len(compared) and all(row["tuning"] for row in tuned) else []


def _split_by_training(spec: Spec, rows: list[Row]) -> list[Spec]:
    sweep = spec.get("sweep", {})
    evaluation_sweep = {key: values for key, values in sweep.items() if key.startswith("evaluate.")}
    shared = {key: value for key, value in spec.items() if key != "tune_seeds"}
    shared |= {"tune": False, "sweep": evaluation_sweep}
    parts: dict[str, Spec] = {}
    for row in rows:
        plan = row["plan"]
        training = {"model": plan["model"], "train": plan["train"]}
        part = parts.setdefault(json.dumps(training), shared | training | {"norms": []})
        label = _format_training_label(row)
        has_label = label != row["norm"] and len(label) <= _MAX_LABEL_LENGTH
        if (norm := plan["norm"] | ({"label": label} if has_label else {})) not in part["norms"]:
            part["norms"].append(norm)
    return list(parts.values())


def _format_training_label(row: Row) -> str:
    """Return the variant's label without the evaluation's settings, which a rerun appends."""
    point = {key: value for key, value in row["sweep"].items() if not key.startswith(OPTION_PREFIX)}
    training_point = {key: value for key, value in point.items() if not key.startswith("evaluate.")}
    if row["variant"] == format_variant_label(row["norm"], row["options"] | point):
        return format_variant_label(row["norm"], row["options"] | training_point)
    custom_label = row["variant"].removesuffix(format_variant_label("", point))
    return format_variant_label(custom_label, training_point)
