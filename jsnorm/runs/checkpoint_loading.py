"""Load the model of a run that evaluates a stored or a published checkpoint."""

from hashlib import sha256
from pkgutil import resolve_name
from typing import Any, NamedTuple

import safetensors.torch

from jsnorm.checkpoints.weights import compute_state_digest, load_weights_strictly
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import InvalidInputError, NotFoundError
from jsnorm.core.imagenet_classes import are_wordnet_ids
from jsnorm.core.progress import ProgressCallback
from jsnorm.core.registries.models import get_model
from jsnorm.core.settings import Settings
from jsnorm.layers.replacement import SwapReport
from jsnorm.models.base import TaskModel
from jsnorm.models.classifier import Classifier
from jsnorm.models.published import PublishedModel
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.records import Checkpoint
from jsnorm.tasks.base import Task
from jsnorm.tasks.classification import ClassificationTask


class LoadedCheckpoint(NamedTuple):
    model: TaskModel
    report: SwapReport
    digest: str
    """The SHA-256 of the weights."""
    provenance: dict[str, str]
    """What the plan does not state: published weights, and which outputs are scored."""
    details: dict[str, Any]


def load_checkpoint(
    checkpoint: Checkpoint,
    task: Task,
    dataset: DatasetInfo,
    settings: Settings,
    progress_callback: ProgressCallback,
) -> LoadedCheckpoint:
    report, digest = SwapReport(), checkpoint.digest
    if checkpoint.published:
        progress_callback(0, f"Loading {checkpoint.published}")
        assert isinstance(task, ClassificationTask)
        model, details = _load_published_model(checkpoint, task, dataset, settings.offline)
        digest = compute_state_digest(model.network.state_dict())
    else:
        model, report = _load_stored_model(checkpoint, task, Artifacts(settings))
        details = {}
    is_restricted = checkpoint.class_names is None and checkpoint.classes != dataset.classes
    provenance = {}
    if checkpoint.published or is_restricted:
        # A dataset's digest covers its labels, but not the class names that select the outputs.
        content = " ".join([digest, *dataset.class_names]).encode()
        # Scoped, since the runs of a group have different checkpoints.
        scope = checkpoint.published or digest[:12]
        provenance[f"initial_weights:{scope}"] = sha256(content).hexdigest()[:16]
        details["scored_classes"] = f"{dataset.classes:,} of {model.class_count or 0:,}"
    return LoadedCheckpoint(model, report, digest, provenance, details)


def _load_stored_model(
    checkpoint: Checkpoint, task: Task, artifacts: Artifacts
) -> tuple[TaskModel, SwapReport]:
    model, report = task.build_checkpoint_model(checkpoint), SwapReport()
    if checkpoint.norm:
        report = model.swap_norms(checkpoint.norm, checkpoint.norm_options)
    if not artifacts.exists(checkpoint.artifact):
        raise NotFoundError(
            f"the weights file of checkpoint {checkpoint.name!r} is missing; add it again"
        )
    state = safetensors.torch.load_file(artifacts.get_local_path(checkpoint.artifact))
    size = "x".join(map(str, model.preprocess_inputs(model.create_example_input()).shape[2:]))
    description = f"{checkpoint.model} for {size} images (--input-size sets the size)"
    load_weights_strictly(model.network, state, description, checkpoint.drop_unused_keys)
    return model, report


def _load_published_model(
    checkpoint: Checkpoint, task: ClassificationTask, dataset: DatasetInfo, offline: bool
) -> tuple[TaskModel, dict[str, Any]]:
    definition = get_model(checkpoint.model)
    assert definition.published_loader
    tag = str(checkpoint.published).removeprefix(definition.name).removeprefix(".")
    published: PublishedModel = resolve_name(definition.published_loader)(definition, tag, offline)
    if published.class_names and are_wordnet_ids(dataset.class_names):
        if unknown := set(dataset.class_names) - set(published.class_names):
            raise InvalidInputError(
                f"{checkpoint.name} lacks {len(unknown):,} of the classes of {dataset.name}, "
                f"such as {min(unknown)}"
            )
        task.select_outputs(published.class_names, dataset.class_names)
    elif published.class_count != dataset.classes:
        raise InvalidInputError(
            f"{checkpoint.name} has {published.class_count:,} classes, "
            f"{dataset.name} {dataset.classes:,}"
        )
    image_size, size = (dataset.sample_shape[0], dataset.sample_shape[1]), published.input_size
    input_size = None if image_size == (size, size) else size
    model = Classifier(published.network, image_size, published.statistics, input_size)
    model.class_count = published.class_count
    crop_mode = "" if published.crop_mode == "center" else f" --crop-mode {published.crop_mode}"
    return model, {
        "input_mean": published.statistics[0],
        "input_std": published.statistics[1],
        "input_size": size,
        "published_preprocessing": (
            f"--size {size} --crop-ratio {published.crop_ratio:.6g} "
            f"--interpolation {published.interpolation}{crop_mode}"
        ),
    }
