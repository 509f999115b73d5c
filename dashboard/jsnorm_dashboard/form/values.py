"""Convert a spec to form values, and form values to a spec."""

from typing import Any

from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.registries.corruptions import expand_corruption_groups
from jsnorm.core.registries.tasks import get_task
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.records import CLEAN
from jsnorm.schemas.validation import create_field_error
from jsnorm.spec import JobSpec, parse_spec
from jsnorm.spec.documents import apply_overrides
from jsnorm.spec.job import TRAINING_KEYS
from jsnorm.spec.norm import NormSpec
from jsnorm_dashboard.form import syntax
from jsnorm_dashboard.form.choices import FormChoices
from jsnorm_dashboard.form.fields import FormField, get_form_fields
from jsnorm_dashboard.form.lists import FormValues, format_list_controls, parse_list_controls

_DERIVED_KEYS = ("train.lr", "train.lambda_lr_scale", "train.weight_decay")


def convert_values_to_task(values: FormValues, choices: FormChoices) -> FormValues:
    """Replace the choices of another task, which remain after the dataset is changed."""
    if values.get("task", [choices.dataset.task]) == [choices.dataset.task]:
        return values
    return values | {
        "model": list(choices.models)[:1],
        "third_party_model": [],
        "evaluate.corruptions": list(choices.corruption_groups["benchmark"]),
        "evaluate.corruptions.order": [],
        "evaluate.datasets": [],
        "evaluate.stream.order": [],
        "train.corruptions": [],
        "train.augment": [],
    }


def build_form_values(spec: JobSpec, choices: FormChoices) -> FormValues:
    """Return the values that represent `spec`, with its defaults left blank."""
    dataset = choices.dataset
    document = _remove_derived_values(spec, dataset)
    values = {
        key: _format_field_value(field, get_nested_value(document, key))
        for key, field in get_form_fields(dataset.task).items()
    }
    corruptions, modality = spec.evaluate.corruptions, get_task(dataset.task).modality
    lists = {
        "norms": [_remove_default_options(norm) for norm in spec.norms or []],
        "checkpoints": spec.checkpoints if isinstance(spec.checkpoints, list) else [],
        "evaluate.corruptions": corruptions and expand_corruption_groups(corruptions, modality),
        "evaluate.datasets": spec.evaluate.datasets,
        "evaluate.adapt": document["evaluate"]["adapt"],
    }
    for key, items in lists.items():
        values |= format_list_controls(key, items, choices.list_options[key])
    if isinstance(spec.checkpoints, dict):
        values["checkpoints.lines"] = [syntax.dump_mapping_lines(spec.checkpoints)]
    is_tune_explicit = isinstance(spec.tune, bool) and not spec.has_automatic_lr
    return values | {
        "dataset": [spec.dataset],
        "model" if spec.model in choices.models else "third_party_model": [spec.model or ""],
        "stream_seeds" if spec.checkpoints else "seeds": [
            syntax.format_seeds(spec.list_seeds() if spec.seeds else [])
        ],
        "sweep": [syntax.dump_mapping_lines(spec.sweep)],
        "tune": [
            syntax.dump_flow_yaml(spec.tune)
            if is_tune_explicit
            else syntax.dump_mapping_lines(spec.tuned_values)
        ],
    }


def _remove_derived_values(spec: JobSpec, dataset: DatasetInfo) -> dict[str, Any]:
    """Unset the values derived from the model or the dataset, so that they track a change."""
    document = spec.model_dump(mode="json")
    if spec.train:
        # A rate can imply an optimizer. The optimizer stays, so that no edit of a rate changes it.
        is_optimizer_derived = spec.has_automatic_lr and spec.train.optimizer != "sgd"
        for key in (*_DERIVED_KEYS, *["train.optimizer"] * is_optimizer_derived):
            if parse_spec(reduced_document := apply_overrides(document, {key: None})) == spec:
                document = reduced_document
        size = dataset.train_size if spec.train.split == "train" else dataset.test_size
        if spec.train.images == (0, size) and not {"train.split", "train.images"} & {*spec.sweep}:
            document["train"]["images"] = None
    if spec.evaluate.images == (0, dataset.test_size):
        document["evaluate"]["images"] = None
    return document


def get_nested_value(document: Any, key: str) -> Any:
    for name in key.split("."):
        document = (document or {}).get(name)
    return document


def _format_field_value(field: FormField, value: Any) -> list[str]:
    value = field.default if value is None else value
    if field.kind == "flag":
        return ["on"] if value else []
    if field.kind in ("choices", "range", "size"):
        return [str(item) for item in value or []]
    if value == field.default:
        return []
    if field.kind == "list":
        return [syntax.format_comma_list(value)]
    return [str(value).removesuffix(".0") if field.kind == "number" else value]


def _remove_default_options(norm: NormSpec) -> str | dict[str, Any]:
    defaults = NormSpec.model_validate(norm.kind).model_dump()
    changed = {key: value for key, value in norm.model_dump().items() if defaults.get(key) != value}
    return {"kind": norm.kind} | changed if changed else norm.kind


def parse_form_values(form_values: FormValues, choices: FormChoices) -> dict[str, Any]:
    """Return the spec without its default values. The caller validates it."""

    def get_text(key: str) -> str:
        return "".join(form_values.get(key, [])).strip()

    def parse_list(key: str) -> list[Any]:
        return parse_list_controls(key, form_values, choices.list_options[key])

    dataset = choices.dataset
    split_size = dataset.test_size if get_text("train.split") == "test" else dataset.train_size
    values = {}
    for key, field in get_form_fields(dataset.task).items():
        size = split_size if key.startswith("train.") else dataset.test_size
        if (value := _parse_field_value(field, form_values.get(key, []), size)) != field.default:
            values[key] = value
    adaptations = parse_list("evaluate.adapt")
    values |= {
        "dataset": dataset.name,
        "evaluate.corruptions": _collapse_to_group(parse_list("evaluate.corruptions"), choices),
        "evaluate.datasets": parse_list("evaluate.datasets") or None,
        "evaluate.adapt": None if adaptations == [NO_ADAPTATION] else adaptations,
        "sweep": syntax.parse_yaml("sweep", get_text("sweep")),
    }
    if checkpoints := parse_list("checkpoints"):
        values = {k: v for k, v in values.items() if k.partition(".")[0] not in TRAINING_KEYS}
        values["checkpoints"] = _merge_checkpoint_groups(checkpoints)
        values["seeds"] = syntax.parse_seeds(get_text("stream_seeds"))
    else:
        values |= {
            "model": get_text("third_party_model") or get_text("model") or None,
            "norms": parse_list("norms") or None,
            "seeds": syntax.parse_seeds(get_text("seeds")),
            "tune": syntax.parse_yaml("tune", get_text("tune")),
        }
    spec = apply_overrides({}, {key: value for key, value in values.items() if value is not None})
    return {key: spec[key] for key in JobSpec.model_fields if key in spec}


def _merge_checkpoint_groups(items: list[Any]) -> list[Any] | dict[str, Any]:
    """If any item is a group, return a mapping in which a single checkpoint is a group of one."""
    if not any(isinstance(item, dict) for item in items):
        return items
    groups = {}
    for item in items:
        for label, entries in item.items() if isinstance(item, dict) else [(str(item), [item])]:
            if label in groups:
                raise create_field_error("checkpoints", f"the label {label!r} is listed twice")
            groups[label] = entries
    return groups


def _parse_field_value(field: FormField, raw_values: list[str], size: int) -> Any:
    tokens = [token.strip() for token in raw_values]
    if field.kind == "choices":
        return [syntax.parse_number(token) for token in tokens]
    if field.kind == "flag":
        return any(tokens)
    if not any(tokens):
        return field.default
    if field.kind == "range":
        first, end, *_ = *tokens, ""
        return [syntax.parse_number(first or "0"), syntax.parse_number(end or str(size))]
    if field.kind == "size":
        height, width, *_ = *tokens, ""
        return [syntax.parse_number(height or width), syntax.parse_number(width or height)]
    if field.kind == "list":
        return syntax.parse_comma_list(tokens[0])
    return syntax.parse_number(tokens[0]) if field.kind == "number" else tokens[0]


def _collapse_to_group(corruptions: list[str], choices: FormChoices) -> str | list[str]:
    groups = {CLEAN: ()} | choices.corruption_groups
    matches = (name for name, members in groups.items() if list(members) == corruptions)
    return next(matches, corruptions)
