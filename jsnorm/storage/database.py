"""Connections and transactions, with one interface for SQLite and PostgreSQL."""

import logging
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Engine,
    Insert,
    Table,
    create_engine,
    event,
    func,
    make_url,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement
from tenacity import Retrying, before_sleep_log, retry_if_exception, wait_exponential

from jsnorm.core.disk import exceeds_file_size_limit
from jsnorm.core.host_lease import acquire_host_lease, select_journal_mode

LOCK_TIMEOUT_SECONDS = 30
_SQLITE_CACHE_BYTES = 2 * 1024**2
_MAX_PENDING_BYTES = 256 * 1024
# SQLite reports an exceeded quota, or a full disk while writing its WAL index, as an I/O error.
_SQLITE_DISK_FULL_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
_POSTGRESQL_DISK_FULL = "53100"


class now(FunctionElement[float]):
    """SQL function: the database's Unix time in seconds. Hosts' clocks may be skewed."""

    type = Double()
    inherit_cache = True


@compiles(now, "sqlite")
def _compile_sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(now, "postgresql")
def _compile_postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


class Database:
    """A database that `open_database` has migrated."""

    def __init__(self, url: str) -> None:
        self.path = get_sqlite_path(url)
        self.is_sqlite = self.path is not None
        self.engine = (
            _create_sqlite_engine(url) if self.is_sqlite else _create_postgresql_engine(url)
        )
        self._write_lock = threading.Lock()

    @property
    def has_blocking_reads(self) -> bool:
        """Whether an open read transaction blocks commits, as with SQLite's rollback journal."""
        return self.path is not None and select_journal_mode(self.path) != "WAL"

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a transaction that sees one snapshot throughout."""
        with self.engine.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open a transaction that commits unless its block raises."""
        with (
            self._acquire_write_lock() if self.is_sqlite else nullcontext(),
            self.engine.begin() as connection,
        ):
            if self.path:
                # Upgrading a read transaction fails immediately if locked. IMMEDIATE waits.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                with _commit_with_checkpoint_space(connection, self.path):
                    yield connection
            else:
                # A process suspended during a transaction must not keep its row locks.
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_SECONDS}s'"
                )
                yield connection

    @contextmanager
    def _acquire_write_lock(self) -> Iterator[None]:
        """Queue this process's writers. SQLite's own waiting polls, so it can starve one."""
        if not self._write_lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            raise _create_sqlite_error("BEGIN", "SQLITE_BUSY", "database is locked")
        try:
            yield
        finally:
            self._write_lock.release()

    def check_connection(self) -> None:
        """Raise `DBAPIError` if the database is unreachable."""
        with self.read() as connection:
            connection.execute(select(1))


def insert_if_missing(connection: Connection, table: Table) -> Insert:
    """Return an INSERT that skips the rows whose key exists."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    statement: Insert = dialect.insert(table).on_conflict_do_nothing()
    return statement


def acquire_advisory_lock(connection: Connection, lock_id: int | ColumnElement[int]) -> None:
    """Hold a lock until the write transaction ends. SQLite already has one writer at a time."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(lock_id)))


def get_sqlite_path(url: str) -> Path | None:
    """Return the database file, or None if `url` names a server."""
    parsed_url = make_url(url)
    return Path(parsed_url.database or "") if parsed_url.get_backend_name() == "sqlite" else None


@contextmanager
def _commit_with_checkpoint_space(connection: Connection, path: Path) -> Iterator[None]:
    """Commit only if the pages also fit in the database file, and checkpoint large commits.

    Pages that fit only in the write-ahead log prevent its truncation, which blocks every delete.
    """
    driver: Any = connection.connection.driver_connection
    [page_size] = driver.execute("PRAGMA page_size").fetchone()
    initial_bytes = page_size * driver.execute("PRAGMA page_count").fetchone()[0]
    yield
    final_bytes = page_size * driver.execute("PRAGMA page_count").fetchone()[0]
    pending_bytes = final_bytes - path.stat().st_size
    cached_bytes = min(final_bytes - initial_bytes, _SQLITE_CACHE_BYTES)
    if cached_bytes > 0 and (
        pending_bytes + cached_bytes > shutil.disk_usage(path).free
        or exceeds_file_size_limit(final_bytes)
    ):
        raise _create_sqlite_error("COMMIT", "SQLITE_FULL", "database or disk is full")
    try:
        connection.commit()
    except DBAPIError:
        # Under a rollback journal, a COMMIT that times out on a reader keeps the transaction and
        # its lock. SQLAlchemy would return the connection to the pool in that state.
        driver.rollback()
        raise
    if pending_bytes > _MAX_PENDING_BYTES:
        with suppress(sqlite3.OperationalError):  # The next write tries again.
            driver.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def _create_sqlite_error(statement: str, name: str, message: str) -> OperationalError:
    """Return the error that SQLite itself would raise, so that callers handle both alike."""
    cause = sqlite3.OperationalError(message)
    cause.sqlite_errorname = name
    return OperationalError(statement, None, cause)


def is_disk_full(error: BaseException) -> bool:
    cause = getattr(error, "orig", None)
    return (
        getattr(cause, "sqlite_errorname", None) in _SQLITE_DISK_FULL_ERRORS
        or getattr(cause, "sqlstate", None) == _POSTGRESQL_DISK_FULL
    )


def is_outage(error: BaseException) -> bool:
    """Return whether `error` is transient. SQLite's operational errors include missing tables."""
    if isinstance(error, OperationalError):
        return getattr(error.orig, "sqlite_errorname", None) != "SQLITE_ERROR"
    is_disconnected = isinstance(error, DBAPIError) and error.connection_invalidated
    return is_disconnected or isinstance(error, PoolTimeout)


def retry_on_outage[T](
    transaction: Callable[[], T], give_up: Callable[[], bool] = lambda: False
) -> T:
    """Retry an idempotent `transaction` until the outage ends or `give_up()` is true."""
    retrying = Retrying(
        retry=retry_if_exception(is_outage),
        wait=wait_exponential(0.1, max=2),
        stop=lambda _: give_up(),
        before_sleep=before_sleep_log(logging.getLogger(__name__), logging.WARNING),
        reraise=True,
    )
    return retrying(transaction)


def _create_sqlite_engine(url: str) -> Engine:
    path = Path(make_url(url).database or "")
    path.parent.mkdir(parents=True, exist_ok=True)
    lease = acquire_host_lease(path.parent)
    engine = create_engine(
        url,
        connect_args={"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None},
        max_overflow=-1,
    )

    if lease:
        event.listen(engine, "checkout", lambda *_: lease.ensure_held())

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        # Case-insensitive search uses lower(), and SQLite's built-in handles only ASCII.
        connection.create_function("lower", 1, lambda text: text and text.lower())

    return engine


def _create_postgresql_engine(url: str) -> Engine:
    return create_engine(
        make_url(url).set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        pool_size=10,
        max_overflow=30,
        connect_args={
            "connect_timeout": 5,
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "tcp_user_timeout": 30_000,
        },
    )
