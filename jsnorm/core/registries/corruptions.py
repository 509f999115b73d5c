"""The registry of corruptions, and the validation of their names, groups and severities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

from jsnorm.core.errors import InvalidInputError, Problem, create_unknown_name_error
from jsnorm.core.registries import Registry

IMAGE_MODALITY = "image"
POINT_CLOUD_MODALITY = "point_cloud"
SEVERITIES = (1, 2, 3, 4, 5)


@dataclass(frozen=True)
class CorruptionDefinition:
    name: str
    group: str
    implementation: str
    """The `module:attribute` of a batched `jsnorm.corruptions.base.ImageCorruption`, or of a
    function that maps `(sample, severity, seed)` to an array of the same dtype."""
    modality: str = IMAGE_MODALITY
    is_benchmark: bool = True
    """Whether the group `benchmark` has it. The others are held out for validation."""
    version: int = 1
    """Increment it when the output changes: it is part of the cache key and the data identity."""
    requires_frost_images: bool = False
    shape_function: Callable[[tuple[int, ...], int], tuple[int, ...]] | None = None
    """Maps a sample's shape and the severity to the output's shape, if that differs."""
    mask_implementation: str | None = None
    """If it moves pixels: the `module:attribute` of an `ImageCorruption` that moves masks alike."""
    short_name: str = ""
    """Its heading in a paper's table, below the group. By default, the name."""

    def get_output_shape(self, sample_shape: tuple[int, ...], severity: int) -> tuple[int, ...]:
        return self.shape_function(sample_shape, severity) if self.shape_function else sample_shape


_REGISTRY = Registry[CorruptionDefinition]("corruption")
register_corruption = _REGISTRY.register_definition
find_corruption = _REGISTRY.find_definition
get_corruption = _REGISTRY.get_definition
list_corruptions = _REGISTRY.list_definitions


def list_corruption_names(modality: str | None = None) -> tuple[str, ...]:
    """Return the names in the order of registration, for one modality or for all."""
    return tuple(d.name for d in list_corruptions(lambda d: modality in (None, d.modality)))


def get_corruption_groups(modality: str | None = None) -> dict[str, tuple[str, ...]]:
    """Return the members of `benchmark`, `all` and each group, for one modality or for all."""
    definitions = list_corruptions(lambda d: modality in (None, d.modality))
    groups = {
        "benchmark": tuple(d.name for d in definitions if d.is_benchmark),
        "all": tuple(d.name for d in definitions),
    }
    for definition in definitions:
        if definition.name not in (members := groups.get(definition.group, ())):
            groups[definition.group] = (*members, definition.name)
    return groups


def expand_corruption_groups(names: Sequence[str], modality: str | None = None) -> list[str]:
    """Replace each group in `names` with its members, and remove duplicates."""
    if not names:
        raise InvalidInputError("name at least one corruption, or a group such as benchmark")
    groups = get_corruption_groups(modality)
    for name in names:
        if name not in groups["all"] and name not in groups:
            raise create_unknown_name_error("corruption", name, [*groups["all"], *groups])
    return list(dict.fromkeys([*groups.get(name, (name,)) for name in names]))


def resolve_corruption(name: str, modality: str) -> CorruptionDefinition:
    """Return the definition of `name`, which must be a corruption of `modality`."""
    definition = find_corruption(name) if isinstance(name, str) else None
    if definition is None:
        raise create_unknown_name_error("corruption", str(name), list_corruption_names(modality))
    if definition.modality != modality:
        raise InvalidInputError(
            f"corruption {name!r} applies to the modality {definition.modality!r}, not {modality!r}"
        )
    return definition


def check_severity(severity: int) -> None:
    is_integer = isinstance(severity, Integral) and not isinstance(severity, bool)
    if is_integer and severity in SEVERITIES:
        return
    problem = Problem(field="severity", message=f"severity is one of 1 to 5, not {severity!r}")
    if is_integer:
        problem["nearest"] = min(SEVERITIES, key=lambda valid: abs(valid - int(severity)))
        problem["message"] += f"; the nearest valid value is {problem['nearest']}"
    raise InvalidInputError(problem["message"], [problem])
