"""The registry of test-time adapters."""

import re
from dataclasses import dataclass

from pydantic import BaseModel

from jsnorm.core.errors import create_unknown_name_error
from jsnorm.core.plugin_names import is_plugin
from jsnorm.core.registries import Registry

NO_ADAPTATION = "none"
PLUGIN_NAME_PATTERN = r"plugin/[\w.-]{1,100}"


@dataclass(frozen=True)
class AdapterDefinition:
    name: str
    description: str
    implementation: str
    """The `module:class` of its `jsnorm.adaptation.base.Adapter`."""
    relative_cost: float
    """The approximate time for a sample, in unadapted forward passes."""
    requires_batch_statistics: bool = False
    """Whether it is the same as no adaptation for a model without batch statistics."""
    setting_keys: tuple[str, ...] = ()
    """The keys under a spec's `evaluate` that affect its results."""
    options: type[BaseModel] | None = None
    """The model of its options, if it has any. A plugin's options are not validated."""
    is_stateful: bool = True
    """Whether a prediction depends on earlier batches."""


_REGISTRY = Registry[AdapterDefinition]("adapter")
register_adapter = _REGISTRY.register_definition
list_adapters = _REGISTRY.list_definitions


def get_adapter_name(adaptation: str) -> str:
    """Return `tent` for `tent(steps=2)`."""
    return adaptation.partition("(")[0]


def find_adapter(adaptation: str) -> AdapterDefinition | None:
    """Every `plugin/NAME` has a definition, since only a worker knows which are installed."""
    name = get_adapter_name(adaptation)
    if is_plugin(name) and re.fullmatch(PLUGIN_NAME_PATTERN, name):
        implementation = "jsnorm.adaptation.plugin:create_plugin_adapter"
        return AdapterDefinition(name, "Your own adapter", implementation, relative_cost=4)
    return _REGISTRY.find_definition(name)


def list_adaptations() -> list[str]:
    return [NO_ADAPTATION, *(adapter.name for adapter in list_adapters())]


def get_adapter(adaptation: str) -> AdapterDefinition:
    """Raise `InvalidInputError`, with the nearest or the valid names, if there is none."""
    if (definition := find_adapter(adaptation)) is None:
        raise create_unknown_name_error("adaptation", adaptation, list_adaptations())
    return definition
