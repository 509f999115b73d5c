"""A service with one process for each component, which tests kill, suspend and restart."""

import itertools
import os
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from jsnorm.core.errors import UnavailableError
from jsnorm.schemas.jobs import ACTIVE_STATUSES
from jsnorm.storage.database import Database
from tests.support.servers import Postgres, Redis, find_free_port, wait_until
from tests.support.service import Command, Service

LEASE_SECONDS = 4


class Cluster(ExitStack):
    def __init__(self, directory, backend, **settings):
        super().__init__()
        self.directory = directory
        self.block_file = directory / "block"
        self.workers = []
        self.redis = self.postgres = None
        self._worker_indices = itertools.count()
        self._settings = {"port": find_free_port(), "lease_seconds": LEASE_SECONDS} | settings
        self._backend = backend

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.push(self)
            if self._backend == "postgresql":
                self.redis = self.enter_context(closing(Redis()))
                self.postgres = self.enter_context(closing(Postgres()))
                self._settings["broker_url"] = self.redis.url
                self._settings["database_url"] = self.postgres.create_database()
            self.start_api()
            cleanup.pop_all()
        return self

    def start_api(self):
        plugin_directory = str(Path(__file__).with_name("plugin"))
        env = {
            "BLOCK_FILE": str(self.block_file),
            "PYTHONPATH": os.pathsep.join(
                filter(None, [plugin_directory, os.getenv("PYTHONPATH")])
            ),
        }
        self.api = self.enter_context(
            Service(self.directory / "home", 0, env=env, **self._settings)
        )
        self.client = self.api.client

    def start_worker(self, env=None):
        log = self.directory / f"worker-{next(self._worker_indices)}.log"
        worker = Command(log, env or self.api.env, "worker", "--device", "cpu", "--threads", 1)
        self.callback(worker.stop)
        self.workers.append(worker)
        return worker

    def list_live_workers(self):
        return [worker for worker in self.workers if worker.process.poll() is None]

    def submit_blocked_job(self, spec):
        """Submit a job with the blocking norm. Return it and its blocked compute process."""
        for marker in self.directory.glob("blocked-*"):
            marker.unlink()
        self.block_file.touch()
        job = self.client.submit(spec)
        marker = wait_until(lambda: next(self.directory.glob("blocked-*"), None))
        return job, psutil.Process(int(marker.name.removeprefix("blocked-")))

    def suspend_process(self, process):
        """Suspend a process between its transactions: inside one, it would stall SQLite for all."""
        database = Database(self.api.settings.database_url)
        with database.write():
            process.suspend()
        database.engine.dispose()

    def unblock_runs(self):
        self.block_file.unlink(missing_ok=True)


def wait_for_job(job):
    wait_until(lambda: job.status not in ACTIVE_STATUSES, 240, ignoring=UnavailableError)
    return job.detail()


def get_result_rows(job):
    """Return a job's results as sorted tuples without ids, for comparison with another job's."""
    columns = ["method", "seed", "corruption", "severity", "images", "accuracy", "nll", "ece"]
    return sorted(job.results()[columns].itertuples(index=False, name=None))
