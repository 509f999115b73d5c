"""Keep a directory of SQLite files on a network file system to one host at a time.

File locks may be local to each host there, as on Lustre with `localflock`. So each process
instead keeps a file fresh, and looks for the fresh files of other hosts.
"""

import atexit
import glob
import os
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from jsnorm.core.errors import UnavailableError
from jsnorm.core.file_systems import is_on_network

RENEWAL_SECONDS = 10
EXPIRY_SECONDS = 120
"""Longer than the 60 seconds for which NFS caches a file's attributes by default."""
UNCONTESTED_SECONDS = 50
"""For this long after a renewal, every other host sees a fresh file, even through that cache."""


class HostLease:
    def __init__(self, directory: Path) -> None:
        self._directory, self._host = directory, socket.gethostname()
        self._path = directory / "hosts" / f"{self._host}.{os.getpid()}"
        self._renewal_time = 0.0
        self._lock = threading.Lock()

    def ensure_held(self) -> None:
        """Renew the lease if it is due. Raise `UnavailableError` if another host has one."""
        with self._lock:
            # Unlike the monotonic clock, this one advances during a suspend.
            if (age := abs(time.time() - self._renewal_time)) < RENEWAL_SECONDS:
                return
            # A holder does not yield to the file of a host that is about to be refused.
            is_held = age < UNCONTESTED_SECONDS and self._path.exists()
            # Writing before looking means that of two hosts, at least one sees the other.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            if not is_held and (host := self._find_other_host()):
                self.release()
                raise UnavailableError(
                    f"{self._directory} is in use on {host}, and two hosts would corrupt its "
                    "SQLite files. Work on that host, set JSNORM_URL to its service, or choose "
                    "another JSNORM_HOME; workers on several hosts need PostgreSQL and Redis"
                )
            self._renewal_time = time.time()

    def _find_other_host(self) -> str | None:
        now = self._path.stat().st_mtime  # The file server's clock.
        for path in self._path.parent.glob("[!.]*"):  # Not .DS_Store or NFS's .nfsXXXX.
            with suppress(FileNotFoundError):
                if now - path.stat().st_mtime > EXPIRY_SECONDS:
                    path.unlink()
                elif path.stem != self._host:
                    return path.stem
        return None

    def release(self) -> None:
        """Remove this process's file, and those that killed processes of this host left."""
        self._path.unlink(missing_ok=True)
        for path in self._path.parent.glob(f"{glob.escape(self._host)}.*"):
            if path.stem == self._host and not psutil.pid_exists(int(path.suffix[1:])):
                path.unlink(missing_ok=True)

    def renew_forever(self) -> None:
        while True:
            time.sleep(RENEWAL_SECONDS)
            with suppress(UnavailableError, OSError):  # The next transaction reports it.
                self.ensure_held()


@cache
def acquire_host_lease(directory: Path) -> HostLease | None:
    """Hold the lease until this process exits. A directory on a local disk needs none."""
    if not is_on_network(directory):
        return None
    lease = HostLease(directory)
    lease.ensure_held()
    atexit.register(lease.release)
    threading.Thread(target=lease.renew_forever, daemon=True).start()
    return lease


def select_journal_mode(database_path: Path) -> str:
    """Write-ahead logging needs shared memory, which SQLite does not support over a network."""
    return "DELETE" if is_on_network(database_path) else "WAL"
