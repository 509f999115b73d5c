"""Configuration, read from `JSNORM_*` environment variables."""

from ipaddress import ip_address
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from jsnorm.core.errors import InvalidInputError


class Settings(BaseSettings):
    """Without any variable set, everything is stored in one directory and no server is needed."""

    model_config = SettingsConfigDict(
        env_prefix="JSNORM_", env_ignore_empty=True, hide_input_in_errors=True
    )

    home: Path = Field(default_factory=lambda: user_data_path("jsnorm"))
    url: str | None = None
    token: SecretStr | None = None
    read_token: SecretStr | None = None
    allowed_hosts: str = ""
    base_path: str = Field(default="", pattern=r"^(/[^/?#\\\s]+)*/?$")
    database_url: str = ""
    broker_url: str = ""
    artifact_url: str = ""
    cache_gb: float = Field(default=20, ge=0, allow_inf_nan=False)
    offline: bool = False
    allow_plugins: bool = False
    download_mirror: str | None = None
    runs_per_worker: int | None = Field(default=None, ge=1, le=64)
    lease_seconds: float = Field(default=30, ge=1)

    @model_validator(mode="after")
    def _resolve_default_paths(self) -> Self:
        if self.read_token and self.read_token == self.token:
            raise ValueError("JSNORM_READ_TOKEN must differ from JSNORM_TOKEN")
        self.home = self.home.expanduser().resolve()
        self.database_url = (
            self.database_url or f"sqlite:///{quote(str(_find_database(self.home)))}"
        )
        self.broker_url = self.broker_url or f"sqla+sqlite:///{quote(str(self.home / 'broker.db'))}"
        self.artifact_url = self.artifact_url or str(self.home / "artifacts")
        if not self.database_url.startswith(("sqlite:///", "postgres")):
            raise ValueError("JSNORM_DATABASE_URL must begin with sqlite:/// or postgresql://")
        if not self.broker_url.startswith(("sqla+sqlite:///", "redis")):
            raise ValueError("JSNORM_BROKER_URL must begin with sqla+sqlite:/// or redis://")
        return self


def _find_database(home: Path) -> Path:
    """Return the file in `home`, or the existing one that an unescaped `%` or `?` put elsewhere."""
    path = home / "jsnorm.db"
    misplaced_path = Path(unquote(str(path).partition("?")[0]))
    if misplaced_path == path or path.exists():
        return path
    is_database = misplaced_path.is_file() and Path(f"{misplaced_path}.lock").exists()
    # With artifacts beside it and none in `home`, it is the database of a home of that name.
    has_other_home = (
        misplaced_path.name == path.name
        and misplaced_path.with_name("artifacts").exists()
        and not (home / "artifacts").exists()
    )
    return misplaced_path if is_database and not has_other_home else path


def load_settings() -> Settings:
    """Read the settings, with errors that name the variable and never repeat its value."""
    try:
        return Settings()
    except ValidationError as error:
        details = error.errors()[0]
        prefix = "".join(f"JSNORM_{name}: ".upper() for name in details["loc"])
        raise InvalidInputError(prefix + details["msg"].removeprefix("Value error, ")) from None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
