"""Check a spec against its dataset, and expand it into methods and runs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from typing import Any

from pydantic import BaseModel, Field

from jsnorm.core.errors import InvalidInputError, create_choice_error
from jsnorm.core.plugin_names import is_plugin
from jsnorm.core.registries.adapters import NO_ADAPTATION, find_adapter
from jsnorm.core.registries.corruptions import POINT_CLOUD_MODALITY, list_corruptions
from jsnorm.core.registries.extensions import list_extension_code
from jsnorm.core.registries.models import find_model, get_model, list_models
from jsnorm.core.registries.norms import get_norm
from jsnorm.core.registries.tasks import DEFAULT_TASK, TaskDefinition, get_task
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.records import Checkpoint
from jsnorm.schemas.tuning import ValidationSplit
from jsnorm.schemas.validation import combine_problems, create_field_error, deduplicate
from jsnorm.spec import adaptation_sweep, tuning
from jsnorm.spec.checkpoint_classes import match_classes
from jsnorm.spec.checkpoint_groups import assign_seeds, list_entry_names
from jsnorm.spec.documents import apply_overrides
from jsnorm.spec.evaluate import DataSpec, EvaluateSpec, expand_corruptions
from jsnorm.spec.job import JobSpec, parse_spec
from jsnorm.spec.norm import NormSpec
from jsnorm.spec.published_checkpoints import describe_published_checkpoint, is_published_name
from jsnorm.spec.train import TrainSpec

MAX_RUNS = 10_000
MAX_VARIANTS = 1000
MAX_TUNING_RUNS = 20_000


class RunPlan(BaseModel):
    """All that a worker needs for one run. It has either `checkpoint`, or `norm` and `train`."""

    dataset: str
    task: str = DEFAULT_TASK
    data: DataSpec
    model: str
    pretrained: bool = False
    norm: NormSpec | None = None
    train: TrainSpec | None = None
    checkpoint: Checkpoint | None = None
    group: dict[int, Checkpoint] | None = Field(default=None, exclude_if=lambda group: not group)
    """In the plan of a method that is a group, its checkpoints by seed. A run's plan has one."""
    evaluate: EvaluateSpec
    validation: ValidationSplit | None = None
    """For a tuning run: the training samples that it is scored on instead of trained on."""
    reuse: bool = True
    seed: int = 0

    @property
    def norm_name(self) -> str | None:
        """The kind that replaces the model's norms, if any."""
        if self.checkpoint:
            return self.checkpoint.norm
        return self.norm.kind if self.norm else None

    @property
    def has_plugin(self) -> bool:
        return is_plugin(self.model) or is_plugin(self.norm_name)

    @property
    def has_user_model(self) -> bool:
        return self.has_plugin or bool(list_extension_code(self.task, self.model, self.norm_name))


@dataclass(frozen=True)
class Variant:
    """What is trained or loaded once per seed. Each of its adaptations is a method."""

    norm: str
    """The norm's kind, or the name of the checkpoint or group."""
    options: dict[str, Any]
    """The norm's options that vary within the job."""
    sweep: dict[str, Any]
    plan: RunPlan
    """If there are `candidates`, it has the values of one until tuning selects."""
    candidates: Sequence[tuning.Candidate] = ()
    custom_label: str | None = None

    def build_tuning_plan(self, candidate: tuning.Candidate) -> RunPlan:
        evaluated = self.plan.evaluate.corruptions
        held_out = tuning.list_selection_corruptions(get_task(self.plan.task), evaluated)
        corruptions = [*evaluated, *held_out]
        if self.plan.evaluate.stream.reset == "never":
            # Otherwise the evaluated corruptions would reach the selection through the state.
            corruptions = [*held_out, *evaluated]
        changes = {"corruptions": corruptions, "images": None, "datasets": []}
        return self.apply_candidate(candidate).plan.model_copy(
            update={
                "evaluate": self.plan.evaluate.model_copy(update=changes),
                "validation": ValidationSplit(),
            }
        )

    def apply_candidate(self, candidate: tuning.Candidate) -> Variant:
        changes = {"train": candidate.train, "norm": candidate.norm}
        return replace(self, plan=self.plan.model_copy(update=changes))

    @property
    def label(self) -> str:
        if self.custom_label:
            return format_variant_label(self.custom_label, self.sweep)
        return format_variant_label(self.norm, self.options | self.sweep)


@dataclass(frozen=True)
class JobPlan:
    spec: JobSpec
    """With every default filled in."""
    task: str
    variants: list[Variant]
    seeds: list[int]
    """Of each variant that is not a group of checkpoints."""

    def list_seeds(self, variant: Variant) -> list[int]:
        return list(variant.plan.group or self.seeds)

    @property
    def run_count(self) -> int:
        return sum(len(self.list_seeds(variant)) for variant in self.variants)

    @property
    def method_labels(self) -> list[str]:
        return [
            format_method_label(variant.label, adapt)
            for variant in self.variants
            for adapt in variant.plan.evaluate.adapt
        ]


def format_variant_label(norm: str, varying: Mapping[str, Any]) -> str:
    """For example `batch`, or `r_layer(lambda_init=0.02, batch_size=32)`."""
    items = [f"{key.rpartition('.')[2]}={format_value(value)}" for key, value in varying.items()]
    return f"{norm}({', '.join(items)})" if items else norm


def format_method_label(variant: str, adapt: str) -> str:
    return variant if adapt == NO_ADAPTATION else f"{variant}+{adapt}"


def format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "/".join(map(format_value, value)) or "none"
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def plan_job(spec: JobSpec, dataset: DatasetInfo, checkpoints: Mapping[str, Checkpoint]) -> JobPlan:
    """Check `spec` against `dataset` and the stored `checkpoints`, and expand it."""
    try:
        seeds = spec.list_seeds()
        _check_run_count(spec, len(seeds))
        spec = resolve_spec(spec, dataset)
        # The values of an adapter's option share a run, so they are not points.
        sweep = {
            k: v for k, v in spec.sweep.items() if not k.startswith(adaptation_sweep.OPTION_PREFIX)
        }
        points = [dict(zip(sweep, p, strict=True)) for p in product(*sweep.values())]
        varying_keys = [key for key, values in sweep.items() if len(values) > 1]
        expanded = spec.model_copy(deep=True)
        expanded.evaluate.adapt = adaptation_sweep.expand_options(spec.evaluate.adapt, spec.sweep)
        variants = [
            *_build_variants(
                _apply_point(expanded, point, dataset), varying_keys, dataset, checkpoints
            )
            for point in points
        ]
        _check_unique_methods(JobPlan(spec, dataset.task, variants, seeds))
        adaptation_sweep.check_streams(variants, len(seeds))
        variants = adaptation_sweep.merge_unaffected_points(variants)
        _check_tuning_run_count(spec, variants)
    except InvalidInputError as error:
        raise combine_problems(error.problems) from None
    return JobPlan(spec, dataset.task, variants, seeds)


def resolve_spec(spec: JobSpec, dataset: DatasetInfo) -> JobSpec:
    """Return a copy with its corruption groups expanded and its image ranges filled in."""
    spec, task = spec.model_copy(deep=True), get_task(dataset.task)
    evaluate, train = spec.evaluate, spec.train
    evaluate.corruptions = expand_corruptions("evaluate.corruptions", evaluate.corruptions, task)
    evaluate.images = _resolve_range("evaluate.images", evaluate.images, dataset, "test")
    evaluate.stream.check_order("evaluate.stream.order", task)
    if train is None:
        return spec
    _resolve_training(spec.model, train, task)
    if {"train.split", "train.images"} & set(spec.sweep):
        return spec
    train.images = _resolve_range("train.images", train.images, dataset, train.split)
    start, stop = max(train.images[0], evaluate.images[0]), min(train.images[1], evaluate.images[1])
    if train.split == "test" and start < stop:
        raise create_field_error(
            "train.images",
            f"test images {start} to {stop - 1} are also in evaluate.images; "
            "they are the same images under any corruption",
        )
    return spec


def _resolve_training(model_name: str | None, train: TrainSpec, task: TaskDefinition) -> None:
    if model_name and get_model(model_name).task not in (None, task.name):
        choices = [definition.name for definition in list_models() if definition.task == task.name]
        message = f"{model_name} is not a model for {task.title}"
        raise create_choice_error("model", message, model_name, choices)
    for name in train.augment:
        if name not in task.augmentations:
            message = f"{name} does not apply to {task.title}"
            raise create_choice_error("train.augment", message, name, task.augmentations)
    train.corruptions = expand_corruptions("train.corruptions", train.corruptions, task)
    # A batch mixes corruptions and severities, so they must all keep the sample's shape.
    trainable = list_corruptions(lambda d: d.modality == task.modality and not d.shape_function)
    choices = [definition.name for definition in trainable]
    for name in train.corruptions:
        if name not in choices:
            message = f"{name} changes the shape of a sample, so it is for evaluation only"
            raise create_choice_error("train.corruptions", message, name, choices)
    if train.input_size and task.modality == POINT_CLOUD_MODALITY:
        raise create_field_error("train.input_size", "input_size applies to images only")
    if train.crop_size and not task.supports_crop_size:
        raise create_field_error("train.crop_size", f"crop_size does not apply to {task.title}")
    if train.crop_size and train.input_size:
        message = "input_size would resize crops and whole images to different scales"
        raise create_field_error("train.crop_size", message)


def _resolve_range(
    field: str, bounds: tuple[int, int] | None, dataset: DatasetInfo, split: str
) -> tuple[int, int]:
    size = dataset.train_size if split == "train" else dataset.test_size
    if size == 0:
        raise create_field_error(field, f"{dataset.name} has no {split} images")
    if bounds is not None and bounds[1] > size:
        raise create_field_error(f"{field}.1", f"{dataset.name} has {size:,} {split} images", size)
    return bounds or (0, size)


def _check_run_count(spec: JobSpec, seed_count: int) -> None:
    point_count = math.prod(len(values) for values in spec.sweep.values())
    variant_count = point_count * len(spec.checkpoints or spec.norms or [])
    if variant_count > MAX_VARIANTS:
        message = f"{variant_count:,} configurations exceed the limit of {MAX_VARIANTS:,} for a job"
        raise create_field_error("sweep", message)
    if (entry_count := point_count * sum(map(len, spec.checkpoint_groups.values()))) > MAX_RUNS:
        message = f"{entry_count:,} runs exceed the limit of {MAX_RUNS:,} for a job"
        raise create_field_error("sweep", message)
    if variant_count * seed_count > MAX_RUNS:
        message = f"{variant_count * seed_count:,} runs exceed the limit of {MAX_RUNS:,} for a job"
        raise create_field_error("seeds", message, MAX_RUNS // variant_count)


def _check_tuning_run_count(spec: JobSpec, variants: list[Variant]) -> None:
    run_count = sum(len(variant.candidates) for variant in variants) * spec.tuning_seed_count
    if run_count > MAX_TUNING_RUNS:
        message = f"up to {run_count:,} tuning runs exceed the limit of {MAX_TUNING_RUNS:,}"
        raise create_field_error("tune", message)


def _apply_point(spec: JobSpec, point: dict[str, Any], dataset: DatasetInfo) -> JobSpec:
    if not point:
        return spec
    try:
        document = apply_overrides(spec.model_dump(exclude={"sweep"}), point)
        return resolve_spec(parse_spec(document), dataset)
    except InvalidInputError as error:
        for problem in error.problems:
            if problem["field"].startswith(tuple(point)):
                problem["field"] = f"sweep.{problem['field']}"
        raise


def _build_variants(
    spec: JobSpec,
    varying_keys: list[str],
    dataset: DatasetInfo,
    checkpoints: Mapping[str, Checkpoint],
) -> list[Variant]:
    def build_plan(has_batch_statistics: bool, **source: Any) -> RunPlan:
        adapt = resolve_adaptations(spec.evaluate.adapt, has_batch_statistics)
        return RunPlan(
            dataset=spec.dataset,
            task=dataset.task,
            data=spec.data,
            evaluate=spec.evaluate.model_copy(update={"adapt": adapt}),
            reuse=spec.reuse,
            **source,
        )

    # The validated values, so that 32 and "32" give the same label.
    sweep = {key: attrgetter(key)(spec) for key in varying_keys}
    variants = []
    if spec.checkpoints:
        selected = {n: _get_checkpoint(n, dataset, checkpoints) for n in spec.checkpoint_names}
        for label, entries in spec.checkpoint_groups.items():
            first = selected[list_entry_names(entries)[0]]
            is_group = len(entries) > 1 or isinstance(entries, dict)
            group = assign_seeds(label, entries, selected) if is_group else None
            source = {"model": first.model, "checkpoint": first, "group": group}
            variants.append(Variant(label, {}, sweep, build_plan(first.batch_statistics, **source)))
        return variants
    training = {"model": spec.model, "pretrained": spec.pretrained, "train": spec.train}
    norms = spec.norms or []
    tuning.check_norm_keys(spec)
    for labeled_norm in norms:
        # A label is no part of a run's plan, so that renaming a method retrains nothing.
        norm = labeled_norm.model_copy(update={"label": None})
        candidates = tuning.list_candidates(spec, norm)
        for candidate in candidates:
            _resolve_training(spec.model, candidate.train, get_task(dataset.task))
        plan = build_plan(get_norm(norm.kind).uses_batch_statistics, norm=norm, **training)
        options = _find_varying_options(norm, norms)
        variant = Variant(norm.kind, options, sweep, plan, candidates, labeled_norm.label)
        default = min(candidates, key=lambda c: abs(c.grid_step), default=None)
        variants.append(variant.apply_candidate(default) if default else variant)
    return variants


def _find_varying_options(norm: NormSpec, norms: Sequence[NormSpec]) -> dict[str, Any]:
    """Return the options in which `norm` differs from other `norms` of its kind."""
    same_kind = [other for other in norms if other.kind == norm.kind]
    varying = {
        key: value
        for key, value in norm.options.items()
        if any(other.options.get(key) != value for other in same_kind)
    }
    # A penalty is always in the label, so that a penalized model is not mistaken for another.
    if norm.penalty != "none":
        varying["penalty"] = norm.penalty
        if any(n.penalty == norm.penalty and n.strength != norm.strength for n in same_kind):
            varying["strength"] = norm.strength
    return varying


def resolve_adaptations(requested: Sequence[str], has_batch_statistics: bool) -> list[str]:
    """Replace each adapter that would have no effect on the model by `none`."""

    def is_redundant(name: str) -> bool:
        adapter = find_adapter(name)
        return bool(adapter and adapter.requires_batch_statistics and not has_batch_statistics)

    return deduplicate([NO_ADAPTATION if is_redundant(name) else name for name in requested])


def _get_checkpoint(
    name: str, dataset: DatasetInfo, checkpoints: Mapping[str, Checkpoint]
) -> Checkpoint:
    if is_published_name(name):
        return describe_published_checkpoint(name, dataset)
    if name not in checkpoints:
        message = (
            f"no checkpoint is named {name!r} (`jsnorm checkpoints add` stores one; "
            "published weights are timm/NAME or torchvision/NAME)"
        )
        raise create_choice_error("checkpoints", message, name, checkpoints)
    task = get_task(dataset.task)
    if not _is_for_task(checkpoints[name], task):
        choices = [key for key, other in checkpoints.items() if _is_for_task(other, task)]
        message = f"{name} is not a checkpoint for {task.title}"
        raise create_choice_error("checkpoints", message, name, choices)
    match_classes(checkpoints[name], dataset.class_names, dataset.name)
    return checkpoints[name]


def _is_for_task(checkpoint: Checkpoint, task: TaskDefinition) -> bool:
    model = find_model(checkpoint.model)
    has_same_modality = bool(checkpoint.up_axis) == (task.modality == POINT_CLOUD_MODALITY)
    return has_same_modality and (model is None or model.task in (None, task.name))


def _check_unique_methods(job: JobPlan) -> None:
    """Reject a configuration that is listed twice under any labels, and a label that is."""
    field = "checkpoints" if job.spec.checkpoints else "norms"
    configurations = set()
    for variant in job.variants:
        configuration = format_variant_label(variant.norm, variant.options | variant.sweep)
        if configuration in configurations:
            message = f"the method {configuration} is listed twice"
            raise create_field_error("sweep" if variant.sweep else field, message)
        configurations.add(configuration)
    for labels in [variant.label for variant in job.variants], job.method_labels:
        for label, count in Counter(labels).items():
            if count > 1:
                raise create_field_error(field, f"{count} methods have the label {label!r}")
