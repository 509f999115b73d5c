"""The registry of tasks."""

from dataclasses import dataclass

from jsnorm.core.registries import Registry

DEFAULT_TASK = "image_classification"
"""The task of a dataset, job or import that names none."""


@dataclass(frozen=True)
class TaskDefinition:
    """What a model predicts from a sample, and how that is scored. A dataset names its task."""

    name: str
    title: str
    modality: str
    """The kind of sample, such as `image`. The task's corruptions are those of this modality."""
    metrics: tuple[str, ...]
    """The names of the metrics that apply, stored or derived. The first is the primary one."""
    implementation: str
    """The `module:class` of its `jsnorm.tasks.base.Task`."""
    augmentations: tuple[str, ...] = ()
    """The values that `train.augment` accepts."""
    importer: str | None = None
    """The `module:function` that `jsnorm data import` calls with `(request, path, default_name)`.

    It returns a list of `ImportResult`, or None if `path` is not in one of the task's layouts.
    """
    class_metric: str | None = None
    """A score that each cell also stores for every class, as `NAME_LABEL`."""
    supports_crop_size: bool = False
    """Whether `train.crop_size` applies."""

    @property
    def primary_metric(self) -> str:
        return self.metrics[0]


_REGISTRY = Registry[TaskDefinition]("task")
register_task = _REGISTRY.register_definition
find_task = _REGISTRY.find_definition
get_task = _REGISTRY.get_definition
list_tasks = _REGISTRY.list_definitions
