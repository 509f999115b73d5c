"""The registry of datasets that need no import."""

from dataclasses import dataclass
from typing import NamedTuple

from jsnorm.core.registries import Registry


class Download(NamedTuple):
    url: str
    checksum: str
    """As `algorithm:digest`."""
    related_files_hint: str = ""
    """Appended to `url` in error messages: the other files that a manual download needs."""

    @property
    def file_name(self) -> str:
        return self.url.rsplit("/", 1)[1]


@dataclass(frozen=True)
class DatasetDefinition:
    """A dataset that is installed on first use, from its `generator` or its `archive`."""

    name: str
    task: str
    sample_shape: tuple[int, ...]
    """`(height, width, 3)` for images, which are uint8."""
    train_size: int
    test_size: int
    class_names: tuple[str, ...] = ()
    generator: str | None = None
    """The `module:function` that returns `{split: (samples, targets)}` as NumPy arrays."""
    archive: Download | None = None
    corrupted_archive: Download | None = None
    """The published corruptions of the test split."""


_REGISTRY = Registry[DatasetDefinition]("dataset")
register_dataset = _REGISTRY.register_definition
find_dataset = _REGISTRY.find_definition
get_dataset = _REGISTRY.get_definition
list_datasets = _REGISTRY.list_definitions
