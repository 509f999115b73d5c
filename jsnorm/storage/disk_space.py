"""Keep the database usable on a full disk, and return deleted rows' space to the file system."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from jsnorm.core.disk import (
    RESERVE_BYTES,
    DiskFullError,
    check_free_space,
    create_disk_full_error,
    exceeds_file_size_limit,
    release_reserve,
)
from jsnorm.storage.database import Database, is_disk_full
from jsnorm.storage.tables import metadata

DATABASE_NAME = "the database"
_VACUUM_STEP_PAGES = 64
_BUSY_TIMEOUT_SECONDS = 0.5


def check_database_space(database: Database) -> None:
    """Raise `DiskFullError` if the database cannot grow."""
    if database.path:
        check_free_space(database.path.parent, DATABASE_NAME)
        if exceeds_file_size_limit(1 + max(database.path.stat().st_size, _get_log_size(database))):
            raise create_disk_full_error(DATABASE_NAME, "it has reached the file size limit")
        return
    try:
        with database.read() as connection:
            # These rows exceed work_mem, so the server writes them to a temporary file.
            connection.exec_driver_sql("SET LOCAL work_mem = '64kB'")
            connection.exec_driver_sql("SELECT count(*) FROM generate_series(1, 5000)")
    except DBAPIError as error:
        if not is_disk_full(error):
            raise
        raise create_disk_full_error(DATABASE_NAME, "PostgreSQL cannot write") from None


@contextmanager
def use_reserve(database: Database) -> Iterator[None]:
    """Give SQLite the reserved space during the block. PostgreSQL preallocates its own log."""
    with release_reserve(database.path.parent) if database.path else nullcontext():
        truncate_log(database)
        try:
            yield
        finally:
            truncate_log(database)


def write_with_reserve[T](database: Database, change: Callable[[Connection], T]) -> T:
    """Run a transaction that must also succeed on a full disk, such as a cancellation."""
    try:
        with database.write() as connection:
            return change(connection)
    except DBAPIError as error:
        if not is_disk_full(error):
            raise
    with use_reserve(database), database.write() as connection:
        return change(connection)


def truncate_log(database: Database) -> None:
    """Move SQLite's write-ahead log into the database file, unless a reader still needs it."""
    if database.path:
        with _connect_for_maintenance(database) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def discard_failed_writes(database: Database) -> None:
    """Free the space that a large transaction took in the log before it was rolled back."""
    if database.path and _get_log_size(database) > 2 * RESERVE_BYTES:
        with release_reserve(database.path.parent):
            truncate_log(database)


def reclaim_space(database: Database) -> None:
    """Shrink the database after a delete. What cannot be freed now is reused by later writes."""
    if not database.path:
        try:
            check_database_space(database)
        except DiskFullError:  # Otherwise autovacuum suffices.
            _vacuum_postgresql(database)
        return
    with use_reserve(database), _connect_for_maintenance(database) as connection:
        [free_page_count] = connection.execute("PRAGMA freelist_count").fetchone()
        # Small steps keep the log within the reserve, and do not block other writers.
        for _ in range(0, free_page_count, _VACUUM_STEP_PAGES):
            connection.executescript(
                f"PRAGMA incremental_vacuum({_VACUUM_STEP_PAGES}); PRAGMA wal_checkpoint(PASSIVE)"
            )


def _vacuum_postgresql(database: Database) -> None:
    engine = database.engine.execution_options(isolation_level="AUTOCOMMIT")
    for table in reversed(metadata.sorted_tables):
        # A table's first vacuum takes a page of space, and a failure can end the connection.
        with suppress(DBAPIError), engine.connect() as connection:
            connection.exec_driver_sql(f"VACUUM (SKIP_LOCKED) {table.name}")


@contextmanager
def _connect_for_maintenance(database: Database) -> Iterator[sqlite3.Connection]:
    """Connect for optional work, which is skipped if the database is busy or out of space."""
    assert database.path
    connection = sqlite3.connect(database.path, timeout=_BUSY_TIMEOUT_SECONDS, autocommit=True)
    with suppress(sqlite3.OperationalError), closing(connection):
        yield connection


def _get_log_size(database: Database) -> int:
    assert database.path
    try:
        return database.path.with_name(f"{database.path.name}-wal").stat().st_size
    except FileNotFoundError:
        return 0
