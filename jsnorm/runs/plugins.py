"""Identify a plugin or extension by its source, and verify that this source is what runs."""

import ast
import importlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType

from jsnorm.core.errors import InvalidInputError, NotInstalledError
from jsnorm.core.plugin_files import KEY_PREFIX, PluginChangedError, PluginFile, PluginStore
from jsnorm.core.plugin_registration import PLUGIN_KINDS, collect_registrations
from jsnorm.core.registries import EXTENSION_GROUP

SOURCE_SUFFIXES = {".py", ".so", ".pyd", ".json", ".toml", ".yaml", ".yml"}
_FRAMEWORKS = {"jsnorm", "timm", "torch", "torchvision"}
"""Identified by version, even where they are installed in place."""

_imported_digests: dict[str, str] = {}
"""For each package of a plugin, the digest of its files when this process first imported it."""


def compute_source_digest(entry: str) -> str:
    """Return a digest of the code behind an `InstalledPlugin.value`, without importing it."""
    file = _find_stored_file(entry)
    return _combine_digests(file.digest if file else entry, _compute_package_digests(entry, file))


def import_plugin(entry: str, expected_digest: str) -> None:
    """Import the code of an `InstalledPlugin.value`, and verify that it has `expected_digest`."""
    file = _find_stored_file(entry)
    for package, digest in _compute_package_digests(entry, file).items():
        if _imported_digests.setdefault(package, digest) != digest:
            raise PluginChangedError(package)
    if _SourceFinder not in sys.meta_path:
        sys.meta_path.insert(0, _SourceFinder)
    if file:
        PluginStore().import_file(file, pins_version=True)
    else:
        _import_module(entry.partition(":")[0])
    # A file may have been saved since the digest was computed.
    if compute_source_digest(entry) != expected_digest:
        raise PluginChangedError(entry)


def _find_stored_file(entry: str) -> PluginFile | None:
    """Return None for `module:attribute`."""
    if not entry.startswith(KEY_PREFIX):
        return None
    if (file := PluginStore().find_file(entry)) is None:
        raise NotInstalledError(f"the plugin file {Path(entry).stem} has been removed")
    return file


def _import_module(module: str) -> None:
    try:
        # A name that the module registers must not shadow the one that the digest covers.
        with collect_registrations():
            importlib.import_module(module)
    except Exception as error:
        raise InvalidInputError(
            f"the plugin module {module} cannot be imported: {error!r}"
        ) from error


def import_extensions() -> None:
    """Import the extensions before a registry does, so that any later edit is detected."""
    for entry in entry_points(group=EXTENSION_GROUP):
        with suppress(PluginChangedError):  # The first run that uses it raises this again.
            import_plugin(entry.value, compute_source_digest(entry.value))


class _SourceLoader(SourceFileLoader):
    """Ignores cached bytecode, which Python trusts if size and mtime in seconds are unchanged."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _imported_digests:
            return None
        specs = (f.find_spec(name, path, target) for f in sys.meta_path if f is not cls)
        spec = next(filter(None, specs), None)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _SourceLoader(name, spec.loader.path)
        return spec


def _combine_digests(entry: str, digests: dict[str, str]) -> str:
    return sha256(repr((entry, sorted(digests.items()))).encode()).hexdigest()


def _compute_package_digests(entry: str, file: PluginFile | None) -> dict[str, str]:
    """Digest the plugin's package, and the user's other packages that it imports."""
    root = entry.partition(":")[0].partition(".")[0]
    if root in _FRAMEWORKS:
        return {f"{root} version": version(root)}
    importlib.invalidate_caches()
    pending = {root}
    if file:
        pending = {name for name in _find_imports([file.source]) if _is_user_package(name, root)}
    if not all(map(_find_locations, pending)):
        # Python reads the path files of `pip install -e` only when it starts.
        site.addsitedir(sysconfig.get_path("purelib"))
    packages: dict[str, dict[str, Path]] = {}
    while pending:
        package = pending.pop()
        files = packages[package] = _find_files(package)
        imports = _find_imports(p.read_bytes() for p in files.values() if p.suffix == ".py")
        pending |= {name for name in imports - packages.keys() if _is_user_package(name, root)}
    return {name: _compute_file_digest(files) for name, files in packages.items()}


def _find_locations(package: str) -> list[Path]:
    spec = None
    with suppress(ImportError, ValueError):
        spec = find_spec(package)
    if spec is None:
        return []
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(location).resolve() for location in locations if location]


def _find_files(package: str) -> dict[str, Path]:
    return {
        file.relative_to(location.parent).as_posix(): file
        for location in _find_locations(package)
        for file in ([location] if location.is_file() else location.rglob("*"))
        if file.suffix in SOURCE_SUFFIXES and file.is_file()
    }


def _find_imports(sources: Iterable[bytes]) -> set[str]:
    names: set[str] = set()
    for source in sources:
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    names.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.add(node.module)
    return {name.partition(".")[0] for name in names}


def _is_user_package(package: str, root: str) -> bool:
    """Return whether `package` is installed in place, or in the same distribution as `root`."""
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    parents = {location.parent.name for location in _find_locations(package)}
    if parents.isdisjoint({"site-packages", "dist-packages"}):
        return True
    entries = [*entry_points(group=group) for group in (*PLUGIN_KINDS, EXTENSION_GROUP)]
    file_lists = [entry.dist.files or [] for entry in entries if entry.dist]
    return any({package, root} <= {Path(f.parts[0]).stem for f in files} for files in file_lists)


def _compute_file_digest(files: dict[str, Path]) -> str:
    contents = [(name, sha256(files[name].read_bytes()).hexdigest()) for name in sorted(files)]
    return sha256(repr(contents).encode()).hexdigest()
