"""Single-file plugins in the artifact store, and the permission to run them on this host.

Write access to the store must not become code execution. So a file runs only if this home has
approved its digest, which adding it does, or if the operator has set `JSNORM_ALLOW_PLUGINS`.
"""

import logging
import sys
import traceback
from datetime import datetime
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jsnorm.core.artifacts import Artifacts, write_atomically
from jsnorm.core.errors import InvalidInputError, NotInstalledError
from jsnorm.core.plugin_registration import Registrations, collect_registrations
from jsnorm.core.settings import Settings

logger = logging.getLogger(__name__)

KEY_PREFIX = "plugins/"
FILE_NAME_PATTERN = r"^\w[\w .()+-]{0,99}\.py$"

_registrations_by_digest: dict[str, Registrations] = {}
_pinned_digests: dict[str, str] = {}
"""By file name, the only version that this process may run."""


class PluginChangedError(Exception):
    """This process has imported other code than is installed, and must be restarted."""


class PluginFile(BaseModel):
    """A Python file, and the names that it registered when it was checked."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str = Field(pattern=FILE_NAME_PATTERN)
    plugins: dict[str, list[str]]
    """Each `plugin/NAME`, by kind."""
    source: bytes = Field(repr=False)
    added_at: datetime

    @property
    def key(self) -> str:
        return f"{KEY_PREFIX}{self.name}.json"

    @property
    def digest(self) -> str:
        return sha256(self.source).hexdigest()


class PluginStore:
    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self._artifacts = Artifacts(self.settings)

    def list_files(self) -> list[PluginFile]:
        names = [name for name in self._artifacts.list_names(KEY_PREFIX) if name.endswith(".json")]
        return [file for name in names if (file := self.find_file(KEY_PREFIX + name))]

    def find_file(self, key: str) -> PluginFile | None:
        try:
            return PluginFile.model_validate_json(self._artifacts.read(key))
        except FileNotFoundError:
            return None
        except ValidationError:
            logger.warning("ignoring the artifact %s, which is not a stored plugin file", key)
            return None

    def save_file(self, file: PluginFile) -> None:
        """Store `file` in place of any other of its name, and approve it for this home."""
        replaced = self.find_file(file.key)
        write_atomically(self._get_approval_path(file), b"")
        self._artifacts.write(file.key, file.model_dump_json().encode())
        if replaced and replaced.digest != file.digest:
            self._get_approval_path(replaced).unlink(missing_ok=True)

    def remove_file(self, file: PluginFile) -> None:
        self._artifacts.remove(file.key)
        self._get_approval_path(file).unlink(missing_ok=True)

    def is_allowed(self, file: PluginFile) -> bool:
        return self.settings.allow_plugins or self._get_approval_path(file).exists()

    def import_file(self, file: PluginFile, *, pins_version: bool = False) -> Registrations:
        """Run `file`, once in each process, and return what it registers.

        After `pins_version`, another version of the file raises `PluginChangedError`.
        """
        if not self.is_allowed(file):
            raise NotInstalledError(
                f"the plugin file {file.name} (SHA-256 {file.digest[:12]}) was not added with this "
                "host's JSNORM_HOME, so it may not run here. Run `jsnorm plugins add` on a copy of "
                "it on this host, or set JSNORM_ALLOW_PLUGINS=1 to trust all who can write to the "
                "artifact store"
            )
        if _pinned_digests.get(file.name, file.digest) != file.digest:
            raise PluginChangedError(file.name)
        if pins_version:
            _pinned_digests[file.name] = file.digest
        if file.digest not in _registrations_by_digest:
            # Tracebacks, Numba and Triton read the source from a file.
            path = self.settings.home / "cache" / "plugins" / file.digest[:16] / file.name
            if not path.exists():
                write_atomically(path, file.source)
            try:
                with collect_registrations() as registrations:
                    execute_source(file.source, path)
            except (Exception, SystemExit) as error:
                raise NotInstalledError(describe_error(error, path, file.name)) from error
            _registrations_by_digest[file.digest] = registrations
        return _registrations_by_digest[file.digest]

    def _get_approval_path(self, file: PluginFile) -> Path:
        return self.settings.home / "approved-plugins" / f"{file.digest}-{file.name}"


def execute_source(source: bytes, path: Path) -> None:
    """Run `source` as a module, under a name that shadows no other."""
    name = f"_plugin_{sha256(source).hexdigest()[:16]}"
    spec = spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def describe_error(
    error: BaseException, path: Path, display_name: str, default_line_number: int | None = None
) -> str:
    """Return `FILE, line N: MESSAGE`, with the innermost line of `path` that led to `error`."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    line_number = frames[-1].lineno if frames else default_line_number
    message = str(error)
    if isinstance(error, SyntaxError) and not frames:
        line_number, message = error.lineno, error.msg
    if not isinstance(error, InvalidInputError):
        message = f"{type(error).__name__}: {message}"
    return f"{display_name}, line {line_number or 1}: {message}"
