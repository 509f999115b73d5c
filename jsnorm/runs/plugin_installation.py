"""Add, list and remove single-file plugins. This writes to the artifact store, not to the API."""

import logging
import re
import subprocess
from datetime import UTC, datetime
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from jsnorm.core.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    TooLargeError,
    create_unknown_name_error,
)
from jsnorm.core.plugin_files import FILE_NAME_PATTERN, PluginFile, PluginStore
from jsnorm.core.plugin_registration import PLUGIN_KINDS, PLUGIN_PREFIX
from jsnorm.core.processes import build_module_command
from jsnorm.core.settings import Settings

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 1_000_000
CHECK_TIMEOUT_SECONDS = 600


class PluginInfo(BaseModel):
    """A model, norm or adapter that specs can name."""

    name: str
    """As `plugin/NAME`."""
    kind: str
    source: str
    """The stored file's name, or the entry point's `module:attribute`."""
    digest: str | None = None
    """The SHA-256 of the file. This and `added_at` are None for an entry point."""
    added_at: datetime | None = None
    allowed: bool = True
    """Whether this host may run it."""


class CheckResult(BaseModel):
    plugins: dict[str, list[str]] = {}
    notes: list[str] = []
    error: str | None = None


def add_plugin(
    file: str | Path, *, replace: bool = False, settings: Settings | None = None
) -> list[PluginInfo]:
    """Run a Python file on small inputs, and store it for the workers.

    Adding a file of the same name again updates it.

    Args:
        file: A `.py` file that uses `register_norm`, `register_model` or `register_adapter`.
        replace: Remove the stored files that this one conflicts with.
        settings: Locates the store; by default read from the environment.

    Returns:
        The plugins that the file registers.

    Raises:
        NotFoundError: `file` does not exist.
        TooLargeError: `file` exceeds 1 MB.
        InvalidInputError: The file has a mistake. The message names the file and the line.
        ConflictError: A plugin of another file would be lost, and `replace` is false.
    """
    path, store = Path(file).expanduser(), PluginStore(settings)
    source = _read_source(path)
    result = _run_check(source, path)
    if result.error:
        raise InvalidInputError(result.error)
    new = PluginFile(
        name=path.name, plugins=result.plugins, source=source, added_at=datetime.now(UTC)
    )
    superseded = _find_superseded_files(store, new, replace)
    store.save_file(new)
    for other in superseded:
        store.remove_file(other)
    for note in result.notes:
        logger.warning("%s", note)
    return _describe_file(store, new)


def list_plugins(settings: Settings | None = None) -> list[PluginInfo]:
    """Describe the stored plugins and this host's entry points, without running any.

    Args:
        settings: Locates the store; by default read from the environment.

    Returns:
        One item for each name.
    """
    store = PluginStore(settings)
    return [*_describe_file(store, file) for file in store.list_files()] + _list_entry_points()


def remove_plugin(name: str, settings: Settings | None = None) -> list[PluginInfo]:
    """Remove a stored file. The results of its jobs remain.

    Args:
        name: The file's name, or that of a plugin that it registers.
        settings: Locates the store; by default read from the environment.

    Returns:
        All plugins of that file.

    Raises:
        NotFoundError: No stored file matches `name`.
        InvalidInputError: Several do.
    """
    store = PluginStore(settings)
    files, qualified_name = store.list_files(), PLUGIN_PREFIX + name.removeprefix(PLUGIN_PREFIX)
    matches = [file for file in files if qualified_name in {*n for n in file.plugins.values()}]
    matches = matches or [file for file in files if file.name in (Path(name).name, f"{name}.py")]
    if len(matches) > 1:
        names = " and ".join(file.name for file in matches)
        raise InvalidInputError(f"{qualified_name} is in {names}; name the file to remove")
    if not matches:
        if any(plugin.name == qualified_name for plugin in _list_entry_points()):
            raise NotFoundError(f"{qualified_name} is an entry point; uninstall its package")
        choices = [*(file.name, *(n for _, n in _list_names(file))) for file in files]
        raise NotFoundError(str(create_unknown_name_error("plugin", name, choices)))
    removed = _describe_file(store, matches[0])
    store.remove_file(matches[0])
    return removed


def _read_source(path: Path) -> bytes:
    if not path.exists():
        raise NotFoundError(f"{path} does not exist")
    if not (path.is_file() and re.fullmatch(FILE_NAME_PATTERN, path.name)):
        raise InvalidInputError(
            f"{path} must be one Python file, with a name such as my_norm.py; "
            "a package is installed with pip and entry points"
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TooLargeError(f"{path} exceeds the limit of {MAX_FILE_BYTES:,} bytes for a plugin")
    return path.read_bytes()


def _run_check(source: bytes, path: Path) -> CheckResult:
    """Check a copy in a new process, which like a worker lacks the files beside `path`."""
    with TemporaryDirectory() as directory:
        copy_path, result_path = Path(directory, path.name), Path(directory, "result.json")
        copy_path.write_bytes(source)
        command = build_module_command("jsnorm.runs.plugin_check", copy_path, path, result_path)
        try:
            process = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=directory,
                timeout=CHECK_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return CheckResult(error=f"{path}: the check exceeded {CHECK_TIMEOUT_SECONDS} s")
        if result_path.exists():
            return CheckResult.model_validate_json(result_path.read_bytes())
    output = process.stderr[-2000:].decode(errors="replace")
    return CheckResult(error=f"{path}: the check exited with code {process.returncode}\n{output}")


def _find_superseded_files(store: PluginStore, new: PluginFile, replace: bool) -> list[PluginFile]:
    """Return the other files that have one of the new names. Raise if a plugin would be lost."""
    new_names = _list_names(new)
    for plugin in _list_entry_points():
        if (plugin.kind, plugin.name) in new_names:
            raise ConflictError(
                f"{plugin.name} is already the entry point {plugin.source}; choose another name"
            )
    superseded = []
    for other in store.list_files():
        is_update = other.name == new.name
        lost = _list_names(other) - new_names if is_update else _list_names(other) & new_names
        if lost and not replace:
            kind, name = min(lost)
            cause, key = (", which this file lacks", "file") if is_update else (" too", kind)
            raise ConflictError(
                f"the stored {other.name} registers the {kind} {name}{cause}; "
                f"rename the new {key}, or pass --replace to remove the stored file"
            )
        if lost and not is_update:
            superseded.append(other)
    return superseded


def _list_names(file: PluginFile) -> set[tuple[str, str]]:
    return {(kind, name) for kind, names in file.plugins.items() for name in names}


def _describe_file(store: PluginStore, file: PluginFile) -> list[PluginInfo]:
    return [
        PluginInfo(
            name=name,
            kind=kind,
            source=file.name,
            digest=file.digest,
            added_at=file.added_at,
            allowed=store.is_allowed(file),
        )
        for kind, name in sorted(_list_names(file))
    ]


def _list_entry_points() -> list[PluginInfo]:
    return [
        PluginInfo(name=PLUGIN_PREFIX + entry.name, kind=kind, source=entry.value)
        for group, kind in PLUGIN_KINDS.items()
        for entry in entry_points(group=group)
    ]
