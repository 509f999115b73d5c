"""What the form offers for a dataset, from the registries and from what is installed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.adapters import AdapterDefinition, list_adaptations, list_adapters
from jsnorm.core.registries.corruptions import get_corruption_groups
from jsnorm.core.registries.datasets import find_dataset
from jsnorm.core.registries.models import list_models
from jsnorm.core.registries.norms import NormDefinition, list_norms
from jsnorm.core.registries.tasks import get_task
from jsnorm.core.settings import Settings
from jsnorm.data.catalog import get_dataset_info, list_datasets
from jsnorm.runs.plugin_installation import list_plugins
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.spec.further_datasets import check_further_dataset
from jsnorm.storage.checkpoints import list_checkpoints
from jsnorm_dashboard.form.syntax import dump_flow_yaml


@dataclass(frozen=True)
class FormChoices:
    dataset: DatasetInfo
    datasets: list[DatasetInfo]
    further_datasets: list[str]
    models: dict[str, str]
    """Descriptions by name, as for `norms`."""
    norms: dict[str, str]
    adaptations: list[str]
    checkpoints: list[str]
    corruption_groups: dict[str, tuple[str, ...]]
    option_defaults: dict[str, list[str]]
    """By the key of a list, a line for each kind that has options, with their defaults."""

    @property
    def list_options(self) -> dict[str, list[str]]:
        """The checkboxes of each ordered list, by its key in the spec."""
        return {
            "norms": list(self.norms),
            "checkpoints": self.checkpoints,
            "evaluate.corruptions": list(self.corruption_groups["all"]),
            "evaluate.datasets": self.further_datasets,
            "evaluate.adapt": self.adaptations,
        }


def load_choices(connection: Connection, settings: Settings, dataset_name: str) -> FormChoices:
    dataset, datasets = get_dataset_info(dataset_name, settings), list_datasets(settings)
    plugins: dict[str, dict[str, str]] = defaultdict(dict)
    for plugin in list_plugins(settings):
        plugins[plugin.kind][plugin.name] = f"Your own {plugin.kind}, from {plugin.source}"
    models = {m.name: m.description for m in list_models() if m.task in (None, dataset.task)}
    return FormChoices(
        dataset=dataset,
        datasets=datasets,
        further_datasets=[other.name for other in datasets if _is_further_dataset(dataset, other)],
        models=models | plugins["model"],
        norms={norm.name: norm.description for norm in list_norms()} | plugins["norm"],
        adaptations=[*list_adaptations(), *plugins["adapter"]],
        option_defaults={
            "norms": _describe_options(list_norms()),
            "evaluate.adapt": _describe_options(list_adapters()),
        },
        checkpoints=list(list_checkpoints(connection)),
        corruption_groups=get_corruption_groups(get_task(dataset.task).modality),
    )


def _describe_options(definitions: Iterable[NormDefinition | AdapterDefinition]) -> list[str]:
    return [
        dump_flow_yaml({"kind": definition.name, **options})
        for definition in definitions
        if definition.options and (options := definition.options().model_dump())
    ]


def _is_further_dataset(dataset: DatasetInfo, other: DatasetInfo) -> bool:
    # Names that are indices match any others, but a built-in dataset's classes are known.
    if find_dataset(other.name) and other.class_names != dataset.class_names:
        return False
    try:
        check_further_dataset(dataset, other)
    except InvalidInputError:
        return False
    return True
