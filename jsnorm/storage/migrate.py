"""Open a database and migrate it to the current schema."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, OperationalError

from jsnorm.core.disk import create_disk_full_error
from jsnorm.core.errors import ConflictError, UnavailableError
from jsnorm.core.host_lease import select_journal_mode
from jsnorm.storage.database import Database, acquire_advisory_lock, is_disk_full, retry_on_outage

_MIGRATION_LOCK_ID = int.from_bytes(b"jsnorm")


def open_database(url: str, wait: bool = False) -> Database:
    """Connect and migrate, safely in concurrent processes. `wait` retries during an outage."""
    database = Database(url)
    try:
        retry_on_outage(lambda: _upgrade_schema(database), give_up=lambda: not wait)
    except DBAPIError as error:
        if is_disk_full(error):
            raise create_disk_full_error("the database", error.orig) from None
        raise UnavailableError(
            f"cannot open the database {database.engine.url}: {error.orig}"
        ) from None
    return database


def read_schema_revision(connection: Connection) -> str | None:
    """Return None for an empty database. Raise `ConflictError` if the schema is unknown."""
    scripts = ScriptDirectory.from_config(_create_alembic_config(connection)).walk_revisions()
    current = MigrationContext.configure(connection).get_current_revision()
    if current is not None and current not in {script.revision for script in scripts}:
        raise ConflictError(
            f"the database has schema {current}, which is newer than this program; upgrade jsnorm"
        )
    return current


def _upgrade_schema(database: Database) -> None:
    with begin_schema_change(database) as connection:
        read_schema_revision(connection)
        command.upgrade(_create_alembic_config(connection), "head")
    if database.path:
        _enable_incremental_vacuum(database, database.path)


def _enable_incremental_vacuum(database: Database, path: Path) -> None:
    """Let deletes shrink the file. This rewrites it once, when there is space for two copies."""
    with FileLock(f"{path}.lock"), database.engine.connect() as connection:
        is_enabled = connection.exec_driver_sql("PRAGMA auto_vacuum").scalar()
        if not is_enabled and shutil.disk_usage(path).free > 3 * path.stat().st_size:
            with suppress(OperationalError):  # The next start tries again.
                connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _create_alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    directory = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(directory).replace("%", "%%"))
    return config


@contextmanager
def begin_schema_change(database: Database) -> Iterator[Connection]:
    """Open a transaction that only one process holds at a time."""
    if database.path is None:
        with database.write() as connection:
            acquire_advisory_lock(connection, _MIGRATION_LOCK_ID)
            yield connection
        return
    # Switching to write-ahead logging does not wait for other connections, hence the file lock.
    with FileLock(f"{database.engine.url.database}.lock"), database.engine.begin() as connection:
        if connection.exec_driver_sql("PRAGMA page_count").scalar() == 0:
            connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
        connection.exec_driver_sql(f"PRAGMA journal_mode = {select_journal_mode(database.path)}")
        # Alembic alters a table by copying and dropping it, and the drop would cascade.
        connection.detach()
        connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection
