"""The form's generic fields, derived from the spec's JSON schema: a new key gets a field."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from jsnorm.core.registries.corruptions import POINT_CLOUD_MODALITY, SEVERITIES
from jsnorm.core.registries.tasks import get_task
from jsnorm.spec import JobSpec
from jsnorm.spec.adaptation import CLASS_ORDERS, has_class_labels
from jsnorm_dashboard.formats import pluralize_samples

FieldKind = Literal["text", "list", "number", "range", "size", "flag", "choice", "choices"]

CUSTOM_CONTROL_KEYS = (
    *("dataset", "model", "norms", "seeds", "checkpoints", "sweep", "tune"),
    *("evaluate.corruptions", "evaluate.datasets", "evaluate.adapt"),
)
_LABELS = {
    "train.lr": "Learning rate",
    "train.lr_batch_size": "Reference batch size of the learning rate",
    "train.lambda_lr_scale": "Lambda's learning rate scale",
    "train.randaugment_magnitude": "RandAugment magnitude",
    "train.crop_min_area": "Minimum area of a crop",
    "train.images": "Training {samples}",
    "train.augment": "Augmentation",
    "train.corruptions": "Train on corruptions",
    "train.severities": "At severities",
    "evaluate.images": "Test {samples}",
    "evaluate.stream.order": "Order of the stream",
    "evaluate.stream.reset": "Reset the model",
    "evaluate.stream.concentration": "Dirichlet concentration",
    "evaluate.stream.chunks": "Dirichlet chunks",
    "evaluate.adapt_batch_size": "Adaptation's batch size",
    "evaluate.tent_lr": "Tent's learning rate",
    "tune_seeds": "Tuning seeds",
    "data.origin": "Origin of corruptions",
    "data.seed": "Seed of corruptions",
}
_HINTS = {
    "tags": "Separated by commas. Put a tag that has one in double quotes.",
    "train.augment": "",
}


@dataclass(frozen=True)
class FormField:
    key: str
    """Its dotted path in the spec, such as `train.epochs`."""
    label: str
    hint: str
    kind: FieldKind
    default: Any
    options: tuple[Any, ...] = ()


@cache
def get_form_fields(task: str) -> dict[str, FormField]:
    schema, definition = JobSpec.model_json_schema(), get_task(task)
    is_applicable = {
        "train.crop_size": definition.supports_crop_size,
        "train.input_size": definition.modality != POINT_CLOUD_MODALITY,
    }
    fields = {
        key: _create_field(key, property_schema, task)
        for key, property_schema in _iterate_properties(schema, schema["$defs"])
        if key not in (*CUSTOM_CONTROL_KEYS, "confirms") and is_applicable.get(key, True)
    }
    orders = fields["evaluate.stream.order"].options
    task_options = {
        "train.augment": definition.augmentations,
        "evaluate.stream.order": tuple(
            order for order in orders if order not in CLASS_ORDERS or has_class_labels(definition)
        ),
    }
    return fields | {key: replace(fields[key], options=o) for key, o in task_options.items()}


def _iterate_properties(
    schema: dict[str, Any], definitions: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dotted key and the schema of each value, within nested sections too."""
    for name, optional_schema in schema["properties"].items():
        property_schema = _unwrap_optional(optional_schema)
        if reference := property_schema.get("$ref"):
            section = definitions[reference.rpartition("/")[2]]
            yield from _iterate_properties(section, definitions, f"{prefix}{name}.")
        else:
            yield prefix + name, property_schema


def _unwrap_optional(property_schema: dict[str, Any]) -> dict[str, Any]:
    return property_schema | dict(property_schema.get("anyOf", [{}])[0])


def _create_field(key: str, property_schema: dict[str, Any], task: str) -> FormField:
    name = key.rpartition(".")[2]
    choices = (
        SEVERITIES if name == "severities" else property_schema.get("items", {}).get("enum", ())
    )
    kind_by_type: dict[str, FieldKind] = {"boolean": "flag", "string": "text", "array": "list"}
    kind = kind_by_type.get(property_schema["type"], "number")
    if choices or "enum" in property_schema:
        kind = "choices" if choices else "choice"
    elif "prefixItems" in property_schema:
        kind = "range" if name == "images" else "size"
    return FormField(
        key=key,
        label=_LABELS.get(key, name.replace("_", " ").capitalize()).format(
            samples=pluralize_samples(task)
        ),
        hint=_HINTS.get(key, property_schema.get("description", "").replace("`", "")),
        kind=kind,
        default=bool(property_schema.get("default"))
        if kind == "flag"
        else property_schema.get("default"),
        options=tuple(choices or property_schema.get("enum", ())),
    )
