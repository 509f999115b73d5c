"""The registry of models."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from jsnorm.core.errors import create_unknown_name_error
from jsnorm.core.registries import Registry
from jsnorm.core.registries.tasks import DEFAULT_TASK

WILDCARD = "*"
"""A definition named `SOURCE/*` stands for all models of a source that only a worker can list."""

# No slash, colon or leading dot: timm would read those as a path or a hub address.
_WILDCARD_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_THIRD_PARTY_EXAMPLES = ("torchvision/resnet50", "timm/efficientnet_b0")


@dataclass(frozen=True)
class ModelDefinition:
    name: str
    description: str
    builder: str
    """The `module:function` that takes a `ModelOptions`, then `arguments`.

    That of a third-party model takes this definition in place of `arguments`.
    """
    arguments: tuple[int, ...] = ()
    task: str | None = DEFAULT_TASK
    """None if the model may be for any task."""
    optimizer: Literal["adam", "adamw"] = "adamw"
    """Never SGD: its usual rate suits BatchNorm, and fails other norms in deep or wide models."""
    adaptive_learning_rate: float = 3e-3
    """The default learning rate for Adam and AdamW."""
    standardize: bool = True
    """Whether inputs are standardized with ImageNet's mean and std, or stay in [0, 1]."""
    is_plugin: bool = False
    native_size: int | None = None
    """The image size to resize to if the model rejects the dataset's."""
    patch_size: int | None = None
    """What the image size must be a multiple of, for a torchvision vision transformer."""
    has_transform_input: bool = False
    """Whether it has torchvision's `transform_input` option and auxiliary heads."""
    pretrained_drops_auxiliary_heads: bool = False
    """Whether torchvision removes those heads when it loads the published weights."""
    legacy_key_patterns: tuple[tuple[str, str], ...] = ()
    """The `(regex, replacement)` pairs that update the state keys of published weight files."""
    image_size_getter: str | None = None
    """The `module:function` that maps a state dict to an image size, if shapes depend on that."""
    input_defaults_getter: str | None = None
    """The `module:function` that overrides `standardize` and `native_size` for a built network.

    It takes this definition, the network and the `ModelOptions`, and returns `InputDefaults`.
    """
    published_loader: str | None = None
    """The `module:function` that loads its published weights, as a `PublishedModel`."""
    weight_tags: tuple[str, ...] = ()
    """The suffixes that may select among those weights, as in `NAME.TAG`."""

    @property
    def is_third_party(self) -> bool:
        """Whether the name has the form `SOURCE/NAME`."""
        return "/" in self.name

    @property
    def architecture(self) -> str:
        """The name without its source."""
        return self.name.rpartition("/")[2]


_REGISTRY = Registry[ModelDefinition]("model")
register_model = _REGISTRY.register_definition


def list_models(*, include_third_party: bool = False) -> list[ModelDefinition]:
    """Return the definitions in the order of registration, without the wildcards."""
    return _REGISTRY.list_definitions(
        lambda model: (
            model.architecture != WILDCARD and (include_third_party or not model.is_third_party)
        )
    )


def find_model(name: str) -> ModelDefinition | None:
    source, _, architecture = name.partition("/")
    if architecture != WILDCARD and (definition := _REGISTRY.find_definition(name)):
        return definition
    wildcard = _REGISTRY.find_definition(f"{source}/{WILDCARD}")
    if wildcard and _WILDCARD_PATTERN.fullmatch(architecture):
        return replace(wildcard, name=name)
    return None


def get_model(name: str) -> ModelDefinition:
    """Raise `InvalidInputError`, with the nearest or the valid names, if there is none."""
    if definition := find_model(name):
        return definition
    third_party = [m for m in list_models(include_third_party=True) if m.is_third_party]
    source = name.lower().partition("/")[0] + "/" if "/" in name else None
    if any(m.architecture == name or (source and m.name.startswith(source)) for m in third_party):
        raise create_unknown_name_error("model", name, [model.name for model in third_party])
    names = [*(model.name for model in list_models()), *_THIRD_PARTY_EXAMPLES]
    raise create_unknown_name_error("model", name, names)
