"""Track which workers are alive, by a heartbeat row and, on this host, a file lock."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, delete, func, insert, select

from jsnorm.schemas.jobs import WorkerView
from jsnorm.storage.database import now
from jsnorm.storage.tables import runs, workers

WORKER_HEARTBEAT_SECONDS = 5
_IS_ALIVE = workers.c.heartbeat_at > now() - 3 * WORKER_HEARTBEAT_SECONDS


def _get_lock_directory(home: Path) -> Path:
    # A lock on a shared file system may not be visible to other hosts.
    return home / "workers" / socket.gethostname()


@contextmanager
def hold_worker_lock(home: Path, worker_name: str) -> Iterator[None]:
    """Hold the lock if the file can be created. Without one, the worker's lease still expires."""
    directory = _get_lock_directory(home)
    with ExitStack() as stack:
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            # Locked before it has its final name, so that it is never seen unlocked.
            pending_path = directory / f"{worker_name}.pending"
            fcntl.flock(stack.enter_context(pending_path.open("wb")), fcntl.LOCK_EX)
            pending_path.rename(directory / f"{worker_name}.lock")
        yield


def find_dead_workers(home: Path) -> dict[str, Path]:
    """Return the lock files that no process holds, by worker name."""
    lock_paths = {}
    for path in _get_lock_directory(home).glob("*.lock"):
        with suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            lock_paths[path.stem] = path
    return lock_paths


def register_worker(connection: Connection, name: str, device: str, gpu: bool) -> None:
    deregister_worker(connection, name)
    statement = insert(workers).values(name=name, device=device, gpu=gpu, heartbeat_at=now())
    connection.execute(statement)


def deregister_worker(connection: Connection, name: str) -> None:
    connection.execute(delete(workers).where(workers.c.name == name))


def delete_stale_workers(connection: Connection) -> None:
    connection.execute(delete(workers).where(~_IS_ALIVE))


def list_live_workers(connection: Connection) -> list[WorkerView]:
    is_claimed_run = (runs.c.status == "running") & (runs.c.worker == workers.c.name)
    run_id = select(func.max(runs.c.id)).where(is_claimed_run).scalar_subquery().label("run_id")
    query = select(*workers.c["name", "device", "gpu"], run_id).where(_IS_ALIVE).order_by("name")
    return [WorkerView(**worker) for worker in connection.execute(query).mappings()]
