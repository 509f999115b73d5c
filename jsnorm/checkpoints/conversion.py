"""Validate a checkpoint against its model on the client, and convert it to safetensors."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from torch.nn.parameter import is_lazy

from jsnorm.checkpoints import torchvision_layouts
from jsnorm.checkpoints.extraction import SavedWeights, read_run_metadata, read_weights
from jsnorm.checkpoints.weights import (
    StateDict,
    format_keys,
    load_weights_strictly,
    match_model_keys,
    serialize_state_dict,
)
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.input_statistics import parse_input_statistics
from jsnorm.core.plugin_names import MODEL_GROUP, NORM_GROUP, is_plugin, list_plugin_names
from jsnorm.core.registries.models import get_model
from jsnorm.models.base import TaskModel
from jsnorm.models.build import build_model
from jsnorm.models.classifier import build_classifier
from jsnorm.models.options import ModelOptions
from jsnorm.spec.checkpoint import CheckpointSpec, is_point_cloud_model, parse_checkpoint

logger = logging.getLogger(__name__)

_PROBE_CLASS_COUNT = 10
_PROBE_CLOUD_SHAPE = (128, 3)
_COMMON_IMAGE_SIZES = (32, 64, 224, 28, 16, 8, 96, 128)
_ARCHITECTURE_FIELDS = {"norm", "classes", "input_size"}
_MODEL_INDEPENDENT_FIELDS = {"norm", "mean", "std", "input_size", "antialias", "up_axis"}


def convert_checkpoint(file: Path, options: Mapping[str, Any]) -> tuple[CheckpointSpec, bytes]:
    """Return the spec, with the fields that `options` omits inferred, and the bytes to upload."""
    specified = {key: value for key, value in options.items() if value is not None}
    metadata, weights_key = _describe_run_weights(file), specified.get("weights_key")
    weights = read_weights(file, weights_key, prefer_ema=not metadata)
    if not weights.non_ema_key:
        return _convert_weights(weights, metadata, specified)
    try:
        converted = _convert_weights(weights, metadata, specified)
    except InvalidInputError as ema_error:
        # The EMA entry may be partial, or be a submodule of the model.
        try:
            raw_weights = read_weights(file, weights_key, prefer_ema=False)
            converted = _convert_weights(raw_weights, metadata, specified)
        except InvalidInputError:
            raise ema_error from None
        logger.warning("%s: using the raw weights, not %r: %s", file.name, weights.key, ema_error)
        return converted
    logger.warning(
        "%s: using the EMA weights under %r; --weights-key %s selects the raw weights",
        file.name,
        weights.key,
        weights.non_ema_key,
    )
    return converted


def _convert_weights(
    weights: SavedWeights, metadata: dict[str, Any], specified: dict[str, Any]
) -> tuple[CheckpointSpec, bytes]:
    if specified.get("model", metadata.get("model")) != metadata.get("model"):
        metadata = {key: metadata[key] for key in metadata.keys() & _MODEL_INDEPENDENT_FIELDS}
    fields = metadata | specified | {"weights_key": weights.key or None}
    # The names are validated against the class count, which may have to be inferred first.
    class_names = fields.pop("class_names", None)
    spec = _parse_fields(fields)
    if not metadata:
        spec = _infer_torchvision_options(spec, weights.state)
    state = torchvision_layouts.upgrade_keys(get_model(spec.model), weights.state)
    installed = {*list_plugin_names(MODEL_GROUP), *list_plugin_names(NORM_GROUP)}
    if missing := spec.plugin_names - installed:  # The worker may have them, and checks the keys.
        if "classes" not in fields:
            raise InvalidInputError(
                f"{', '.join(sorted(missing))} is not installed here (installed: "
                f"{format_keys(sorted(installed), 20)}); correct the name or install it, "
                "or if the workers have it, specify the number of classes with --classes"
            )
        return _add_class_names(spec, class_names), serialize_state_dict(state)
    if "classes" not in fields:
        spec = spec.model_copy(update={"classes": _infer_class_count(spec, state)})
    # A run's weights fit by construction, at an image size that only their dataset determines.
    if "model" not in metadata or specified.keys() & _ARCHITECTURE_FIELDS:
        state = _match_weights(spec, state)
    spec = spec.model_copy(update={"drop_unused_keys": False})
    return _add_class_names(spec, class_names), serialize_state_dict(state)


def _add_class_names(spec: CheckpointSpec, names: str | Iterable[str] | None) -> CheckpointSpec:
    if names is None:
        return spec
    text = names if isinstance(names, str) else ",".join(names)
    return parse_checkpoint(spec.model_dump() | {"class_names": text})


def _describe_run_weights(file: Path) -> dict[str, Any]:
    metadata = read_run_metadata(file)
    if metadata and not metadata.keys() & {"antialias", "up_axis"}:
        # Runs of numerics version 1 resized without antialiasing and did not record the builder's
        # options. The service reads those from the run that has this digest.
        with file.open("rb") as content:
            digest = file_digest(content, "sha256").hexdigest()
        return metadata | {"antialias": False, "run_weights_sha256": digest}
    return metadata


def _parse_fields(fields: Mapping[str, Any]) -> CheckpointSpec:
    if "model" not in fields:
        raise InvalidInputError(
            "model is required: specify the architecture of the weights with --model"
        )
    if is_point_cloud_model(fields["model"], fields.get("up_axis")):
        fields = {"mean": "none", "std": "none", **fields}
    if not fields.keys() >= {"mean", "std"}:
        raise InvalidInputError(
            "mean and std are required, since wrong values lower every accuracy: pass --mean R,G,B "
            "--std R,G,B, or --mean none --std none if the model takes input in [0, 1]"
        )
    texts = {key: _format_query_value(fields.get(key)) for key in ("mean", "std", "norm")}
    return parse_checkpoint({"classes": _PROBE_CLASS_COUNT, **fields, **texts})


def _format_query_value(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return yaml.safe_dump(dict(value), default_flow_style=True, width=10_000).strip()
    return ",".join(str(float(v)) for v in (value if isinstance(value, Iterable) else [value]))


def _infer_torchvision_options(spec: CheckpointSpec, state: StateDict) -> CheckpointSpec:
    definition = get_model(spec.model)
    changes: dict[str, Any] = {
        "input_size": spec.input_size or torchvision_layouts.infer_input_size(definition, state)
    }
    if definition.has_transform_input and spec.transform_input is None:
        statistics = parse_input_statistics(spec.mean, spec.std)
        is_enabled = torchvision_layouts.infer_transform_input(definition, state, statistics)
        changes["transform_input"] = is_enabled
        logger.warning(
            "%s: using transform_input=%s; torchvision enables it for its published weights and "
            "for models fine-tuned from them; --%stransform-input overrides this",
            spec.model,
            is_enabled,
            "no-" * is_enabled,
        )
    return spec.model_copy(update=changes)


def _build_options(spec: CheckpointSpec, image_size: tuple[int, int]) -> ModelOptions:
    overrides: dict[str, Any] = spec.model_options
    return ModelOptions(spec.classes, image_size, **overrides)


def _build_task_model(
    spec: CheckpointSpec, options: ModelOptions, input_size: int | None
) -> TaskModel:
    if spec.up_axis is None:
        return build_classifier(spec.model, options, input_size=input_size)
    model = TaskModel(build_model(spec.model, options), _PROBE_CLOUD_SHAPE)
    model.find_forward_error(model.create_example_input())  # Initializes lazy modules.
    return model


def _infer_class_count(spec: CheckpointSpec, state: StateDict) -> int:
    """Read the class count from the last tensor that has one row for each class."""
    image_size = spec.input_size or 32
    options = _build_options(spec, (image_size, image_size))
    network = build_model(spec.model, options)
    if any(map(is_lazy, network.parameters())):  # They get their shapes in a forward pass.
        network = _build_task_model(spec, options, None).network
    state = match_model_keys(network, state)
    for key, target in reversed(network.state_dict().items()):
        if target.shape[:1] == (_PROBE_CLASS_COUNT,) and key in state and state[key].ndim:
            return len(state[key])
    if spec.run_weights_sha256 and is_plugin(spec.model) and not spec.dropout:
        # The file lacks the run's dropout rate, and a dropout layer can shift the head's key.
        with suppress(InvalidInputError):
            return _infer_class_count(spec.model_copy(update={"dropout": 0.1}), state)
    return _PROBE_CLASS_COUNT


def _match_weights(spec: CheckpointSpec, state: StateDict) -> StateDict:
    """Return the tensors under the model's keys, if they fit it at any candidate image size."""
    errors = []
    for image_size in _list_image_sizes(spec, state):
        try:
            options = _build_options(spec, image_size)
            model = _build_task_model(spec, options, spec.input_size)
            if norm := spec.norm_spec:
                model.swap_norms(norm.kind, norm.options)
            matched = load_weights_strictly(model.network, state, spec.model, spec.drop_unused_keys)
        except InvalidInputError as error:
            errors.append(error)
        else:
            if dropped := [
                key for key in match_model_keys(model.network, state) if key not in matched
            ]:
                logger.warning("dropped the unused keys %s", format_keys(dropped))
            return matched
    raise errors[0]


def _list_image_sizes(spec: CheckpointSpec, state: StateDict) -> list[tuple[int, int]]:
    """A worker builds the model for its dataset's image size, which is unknown here."""
    definition = get_model(spec.model)
    if spec.input_size is None and definition.image_size_getter:
        return [resolve_name(definition.image_size_getter)(state)]
    # Which layers a norm replaces depends on the size of their feature maps.
    depends_on_size = not (spec.input_size or spec.up_axis) and (is_plugin(spec.model) or spec.norm)
    return [(size, size) for size in _COMMON_IMAGE_SIZES[: None if depends_on_size else 1]]
