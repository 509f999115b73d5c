"""End attempts before their leases expire, when the worker is dead or unresponsive."""

from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import Connection, delete, exists, select

from jsnorm.storage import queue
from jsnorm.storage.database import Database, now
from jsnorm.storage.disk_space import write_with_reserve
from jsnorm.storage.tables import runs, workers
from jsnorm.storage.workers import find_dead_workers

CANCEL_TIMEOUT_SECONDS = 5
"""Ten heartbeats. A slow worker loses only a run that is already being cancelled."""
_UNACKNOWLEDGED_CANCEL = (
    (runs.c.status == "running")
    & runs.c.cancel_requested
    & (runs.c.heartbeat_at < now() - CANCEL_TIMEOUT_SECONDS)
)


def recover_dead_workers(database: Database, home: Path) -> Sequence[queue.Attempt]:
    """Deregister this host's dead workers, and requeue their runs."""
    if not (lock_paths := find_dead_workers(home)):
        return []

    def requeue_orphaned_runs(connection: Connection) -> Sequence[queue.Attempt]:
        connection.execute(delete(workers).where(workers.c.name.in_(lock_paths)))
        is_orphaned = (runs.c.status == "running") & runs.c.worker.in_(lock_paths)
        return queue.requeue_runs(connection, is_orphaned, "its worker process died")

    attempts = write_with_reserve(database, requeue_orphaned_runs)
    for path in lock_paths.values():
        path.unlink(missing_ok=True)
    return attempts


def end_unacknowledged_cancels(database: Database) -> None:
    """Mark as cancelled the runs whose workers have not reacted to the cancel flag."""
    with database.read() as connection:
        if not connection.scalar(select(exists().where(_UNACKNOWLEDGED_CANCEL))):
            return
    write_with_reserve(
        database, lambda connection: queue.requeue_runs(connection, _UNACKNOWLEDGED_CANCEL, None)
    )
