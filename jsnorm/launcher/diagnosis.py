"""Check what a worker on this host would use, and give each problem a remedy."""

import fcntl
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal
from uuid import uuid4

from joblib import cpu_count
from kombu.utils.url import maybe_sanitize_url
from sqlalchemy import make_url

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import ConflictError, JsnormError
from jsnorm.core.file_systems import get_file_system_type, is_on_network
from jsnorm.core.processes import run_json_module
from jsnorm.core.settings import Settings
from jsnorm.launcher import workers
from jsnorm.storage.broker import create_celery_app, is_embedded
from jsnorm.storage.database import Database, get_sqlite_path
from jsnorm.storage.migrate import read_schema_revision

MIN_FREE_BYTES = 10**9


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    remedy: str | None = None
    status: Literal["ok", "warning", "problem"] = "ok"
    """After a warning, jobs still run."""


def diagnose_host(settings: Settings) -> Iterator[Finding]:
    yield from _check_devices()
    yield from _check_home(settings)
    yield _check_database(settings)
    yield _check_broker(settings)
    yield _check_artifacts(settings)


def _check_devices() -> Iterator[Finding]:
    gpus = workers.check_gpus()
    for problem in filter(None, gpus.values()):
        detail, _, remedy = problem.partition(".\n")
        yield Finding("GPU", detail, remedy or "Check the driver with `nvidia-smi`.", "warning")
    configs = workers.plan_workers(None, gpus)
    reason = "one for each GPU" if None in gpus.values() else "no usable NVIDIA GPU"
    limits = f"{cpu_count()} cores and {workers.get_memory_limit() / 2**30:.0f} GiB of memory"
    yield Finding("Workers", f"{len(configs)}, threads each: {configs[0][1]} ({reason}; {limits})")
    for device in dict.fromkeys(device for device, _ in configs):
        yield _check_kernels(device)


def _check_kernels(device: str) -> Finding:
    try:
        report = run_json_module("jsnorm.runs.device_report", device)
    except ChildProcessError as error:
        remedy = "Reinstall jsnorm and PyTorch in a new environment."
        return Finding("Device", f"PyTorch fails on {device}: {error}", remedy, "problem")
    if not report["failures"]:
        return Finding("Device", f"{report['description']}; the kernels pass their self-check")
    failures = "; ".join(f"{name}: {reason}" for name, reason in report["failures"].items())
    remedy = (
        "Runs use slower reference code. Install the versions in constraints.txt, and for a GPU "
        "a C compiler, which Triton needs."
    )
    return Finding("Device", f"{report['description']}; disabled: {failures}", remedy, "warning")


def _find_existing_directory(path: Path) -> Path:
    return next(directory for directory in (path, *path.parents) if directory.exists())


def _check_home(settings: Settings) -> Iterator[Finding]:
    home, directory = settings.home, _find_existing_directory(settings.home)
    detail, remedy = f"{home} ({get_file_system_type(home)})", "Set JSNORM_HOME to a local disk."
    try:
        with TemporaryFile(dir=directory) as probe:
            fcntl.lockf(probe, fcntl.LOCK_EX)
    except OSError as error:
        yield Finding("Home", f"{detail} cannot hold a locked file: {error}", remedy, "problem")
    else:
        if is_on_network(home) and get_sqlite_path(settings.database_url):
            detail += ": on a network, SQLite is slower and serves one host at a time"
            yield Finding("Home", detail, f"{remedy} Or use PostgreSQL and Redis.", "warning")
        else:
            yield Finding("Home", detail)
    free_bytes = shutil.disk_usage(directory).free
    detail = f"{free_bytes / 1e9:.1f} GB free; the cache may take {settings.cache_gb:g} GB"
    if free_bytes < MIN_FREE_BYTES:
        remedy = "Free some space: `jsnorm storage` shows what is stored."
        yield Finding("Disk", detail, remedy, "problem")
    else:
        yield Finding("Disk", detail)


def _check_database(settings: Settings) -> Finding:
    path = get_sqlite_path(settings.database_url)
    name = f"SQLite at {path}" if path else str(make_url(settings.database_url))
    try:
        if path and not path.exists():
            return Finding("Database", f"{name}, created on first use")
        with Database(settings.database_url).read() as connection:
            return Finding("Database", f"{name}, schema {read_schema_revision(connection)}")
    except ConflictError as error:
        return Finding("Database", f"{name}: {error}", "Upgrade jsnorm on this host.", "problem")
    except Exception as error:
        remedy = "Restore it from a backup." if path else "Start the server, or correct the URL."
        if isinstance(error, JsnormError):
            remedy = "Use the host that has the database, or another JSNORM_HOME."
        return Finding("Database", f"{name}: {_describe_error(error)}", remedy, "problem")


def _check_broker(settings: Settings) -> Finding:
    if is_embedded(settings):
        if get_sqlite_path(settings.database_url):
            return Finding("Broker", "SQLite, for workers on this host")
        remedy = "For workers on other hosts, set JSNORM_BROKER_URL to a Redis server."
        return Finding("Broker", "SQLite, beside a PostgreSQL database", remedy, "warning")
    name = maybe_sanitize_url(settings.broker_url)
    try:
        with create_celery_app(settings) as app, app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except Exception as error:
        remedy = "Start the server, or correct JSNORM_BROKER_URL."
        return Finding("Broker", f"{name}: {_describe_error(error)}", remedy, "problem")
    return Finding("Broker", str(name))


def _check_artifacts(settings: Settings) -> Finding:
    is_remote, key = "://" in settings.artifact_url, f"probe-{uuid4().hex}"
    name = maybe_sanitize_url(settings.artifact_url) if is_remote else settings.artifact_url
    try:
        if is_remote:
            (artifacts := Artifacts(settings)).write(key, b"probe")
            artifacts.remove(key)
        else:
            TemporaryFile(dir=_find_existing_directory(Path(settings.artifact_url))).close()
    except Exception as error:
        remedy = "Correct JSNORM_ARTIFACT_URL or its permissions; S3 needs jsnorm's extra `s3`."
        return Finding("Artifacts", f"{name}: {_describe_error(error)}", remedy, "problem")
    return Finding("Artifacts", f"{name}, writable")


def _describe_error(error: Exception) -> str:
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
