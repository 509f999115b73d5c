"""The extension points. Each has a definition class, and `register_`, `get_` and `list_`.

A definition is metadata: importing it must not load PyTorch, so it names its implementation as
`module:attribute`. Modules register definitions when they are imported. The built-in ones are
listed here; any other is named by an entry point in the group `jsnorm.extensions`.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from threading import RLock
from typing import Protocol

from jsnorm.core.errors import create_unknown_name_error

EXTENSION_GROUP = "jsnorm.extensions"
BUILT_IN_MODULES = (
    "jsnorm.layers.catalog",
    "jsnorm.corruptions.catalog",
    "jsnorm.models.catalog",
    "jsnorm.data.catalog",
    "jsnorm.tasks.metrics",
    "jsnorm.tasks.image_classification",
    "jsnorm.tasks.semantic_segmentation",
    "jsnorm.tasks.point_cloud_classification",
    "jsnorm.adaptation.catalog",
)


class Definition(Protocol):
    @property
    def name(self) -> str: ...


class _Loader:
    """Imports the registering modules once, on the first lookup."""

    def __init__(self) -> None:
        # Reentrant, since a module may look up definitions while it registers its own.
        self._lock, self._is_loading, self._is_loaded = RLock(), False, False

    def load_modules(self) -> None:
        if self._is_loaded:
            return
        with self._lock:
            if self._is_loading or self._is_loaded:
                return
            self._is_loading = True
            try:
                for module in BUILT_IN_MODULES:
                    import_module(module)
                for entry in entry_points(group=EXTENSION_GROUP):
                    entry.load()
                self._is_loaded = True
            finally:
                self._is_loading = False


_loader = _Loader()


class Registry[D: Definition]:
    """Definitions by name, in the order of registration."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._definitions: dict[str, D] = {}

    def register_definition(self, definition: D) -> D:
        if self._definitions.setdefault(definition.name, definition) != definition:
            raise ValueError(f"another {self._kind} is registered as {definition.name!r}")
        return definition

    def find_definition(self, name: str) -> D | None:
        _loader.load_modules()
        return self._definitions.get(name)

    def get_definition(self, name: str) -> D:
        """Raise `InvalidInputError`, with the nearest or the valid names, if there is none."""
        if (definition := self.find_definition(name)) is None:
            raise create_unknown_name_error(self._kind, name, self._definitions)
        return definition

    def list_definitions(self, predicate: Callable[[D], bool] | None = None) -> list[D]:
        _loader.load_modules()
        return list(filter(predicate, self._definitions.values()))
