"""The registry of norms."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from jsnorm.core.errors import InvalidInputError, Problem, create_unknown_name_error
from jsnorm.core.plugin_names import NORM_GROUP, is_plugin, list_plugin_names
from jsnorm.core.registries import Registry


class NormOptions(BaseModel):
    """An option that is None takes the replaced layer's value, or else the layer's default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class PluginNormOptions(NormOptions):
    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class NormDefinition:
    name: str
    description: str
    builder: str | None
    """The `module:function` that takes a `NormContext` and the options; None for a plugin."""
    options: type[NormOptions] = NormOptions
    uses_batch_statistics: bool = False
    """Whether it normalizes with batch statistics in training and running ones in evaluation."""
    is_per_sample: bool = False
    """Whether it computes statistics over each sample's positions, so needs more than one."""

    @property
    def is_plugin(self) -> bool:
        """Whether an entry point builds it, from the channel count and the options."""
        return self.builder is None

    def resolve_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Validate `options` and add the defaults, omitting those that the layer inherits."""
        try:
            return self.options(**options).model_dump(exclude_none=not self.is_plugin)
        except ValidationError as error:
            detail = error.errors()[0]
            name = str(detail["loc"][0])
            if detail["type"] == "extra_forbidden":
                raise create_unknown_name_error("option", name, self.options.model_fields) from None
            message = f"{name}: {detail['msg']}"
            raise InvalidInputError(message, [Problem(field=name, message=message)]) from None


_REGISTRY = Registry[NormDefinition]("norm")
register_norm = _REGISTRY.register_definition
list_norms = _REGISTRY.list_definitions


def find_norm(name: str) -> NormDefinition | None:
    """Every `plugin/NAME` has a definition, since only a worker knows which are installed."""
    if not is_plugin(name):
        return _REGISTRY.find_definition(name)
    # Assume batch statistics: only the built layer can show that it has none.
    description = f"Your own norm, {name.partition('/')[2]}"
    return NormDefinition(name, description, None, PluginNormOptions, uses_batch_statistics=True)


def get_norm(name: str) -> NormDefinition:
    """Raise `InvalidInputError`, with the nearest or the valid names, if there is none."""
    if (definition := find_norm(name)) is None:
        names = [*(norm.name for norm in list_norms()), *list_plugin_names(NORM_GROUP)]
        raise create_unknown_name_error("norm", name, names)
    return definition
