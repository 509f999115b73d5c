"""Commands after a service has died, and a retry that races with a cancellation."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from jsnorm.storage.database import Database
from tests.cluster.harness import Cluster, wait_for_job
from tests.support.servers import wait_until
from tests.support.service import JSNORM_EXECUTABLE, Command, create_tiny_spec, is_alive

pytestmark = pytest.mark.slow
BLOCKING_SPEC = create_tiny_spec(norms=["plugin/blocking"], reuse=False)


class InterruptedRun:
    """`jsnorm run` on a terminal, with its own service, blocked in its first run."""

    def __init__(self, directory, database_url):
        self.directory, self.block_file = directory, directory / "block"
        self.env = os.environ | {
            "JSNORM_HOME": str(directory / "home"),
            "JSNORM_DATABASE_URL": database_url,
            # No test can pass by waiting for a lease to expire.
            "JSNORM_LEASE_SECONDS": "3600",
            "BLOCK_FILE": str(self.block_file),
            "PYTHONPATH": str(Path(__file__).with_name("plugin")),
        }
        (directory / "spec.yaml").write_text(yaml.safe_dump(BLOCKING_SPEC))
        self.block_file.touch()
        self.terminal, terminal_side = pty.openpty()
        command = [JSNORM_EXECUTABLE, "run", directory / "spec.yaml", "--workers", "1"]
        self.process = psutil.Popen(
            command, env=self.env, preexec_fn=lambda: os.login_tty(terminal_side)
        )
        os.close(terminal_side)
        os.set_blocking(self.terminal, False)
        wait_until(self._is_blocked, 240)
        self.processes = [self.process, *self.process.children(recursive=True)]

    def _is_blocked(self):
        with suppress(BlockingIOError):
            os.read(self.terminal, 1 << 16)
        return any(self.directory.glob("blocked-*"))

    def kill(self):
        """Kill every process at once, so that none can react to another's exit."""
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in self.processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)
        self.wait_for_exit()

    def close_terminal(self):
        os.close(self.terminal)
        self.wait_for_exit()

    def wait_for_exit(self):
        wait_until(lambda: not any(map(is_alive, self.processes)))
        self.block_file.unlink(missing_ok=True)

    def run_command(self, *arguments):
        command = [JSNORM_EXECUTABLE, *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=240)

    def get_run_statuses(self):
        job = json.loads(self.run_command("jobs", 1, "--json").stdout)
        return [run["status"] for run in job["runs"]]


@pytest.fixture
def run(tmp_path, database_url):
    run = InterruptedRun(tmp_path, database_url)
    yield run
    run.kill()


def test_cancel_after_kill_ends_job(run):
    run.kill()
    assert run.run_command("cancel", 1).stdout == "Job 1 is cancelled.\n"
    assert run.get_run_statuses() == ["cancelled", "cancelled"]


def test_cancel_ends_run_of_worker_without_lock_file(run):
    """As with a worker on another host."""
    run.kill()
    for path in run.directory.glob("home/workers/*/*.lock"):
        path.unlink()
    assert run.run_command("cancel", 1).stdout == "Job 1 is cancelled.\n"


def test_delete_removes_job_only_once_its_worker_is_dead(run):
    rejected = run.run_command("delete", 1, "--yes")
    assert "cancel it first" in rejected.stderr
    run.kill()
    assert run.run_command("delete", 1, "--yes").stdout == "Deleted job 1.\n"
    assert json.loads(run.run_command("jobs", "--json").stdout) == []


@pytest.mark.parametrize("interruption", ["kill", "close_terminal"])
def test_retry_after_interruption_finishes_job(run, interruption):
    getattr(run, interruption)()
    result = run.run_command("retry", 1, "--workers", 1)
    assert result.returncode == 0, result.stderr
    assert run.get_run_statuses() == ["succeeded", "succeeded"]


def test_serve_starts_with_closed_standard_streams(home, tmp_path):
    script = f'exec "{JSNORM_EXECUTABLE}" serve --workers 0 --port 0 <&- >&-'
    service = Command(tmp_path / "log", os.environ, "-c", script, program="sh")
    try:
        wait_until((home / "service.url").exists, 60)
        assert (
            subprocess.run([JSNORM_EXECUTABLE, "jobs", "--json"], capture_output=True).stdout
            == b"[]\n"
        )
    finally:
        service.stop()


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def cluster(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), request.param, lease_seconds=30) as cluster:
        cluster.start_worker()
        yield cluster


@pytest.mark.parametrize("delay_seconds", [0, 0.25, 0.5, 1])
def test_retry_right_after_cancel_finishes_job(cluster, delay_seconds):
    job, _ = cluster.submit_blocked_job(BLOCKING_SPEC)
    job.cancel()
    time.sleep(delay_seconds)
    job.retry()
    time.sleep(1)  # The worker sends two heartbeats before the run can finish.
    cluster.unblock_runs()
    assert [run.status for run in wait_for_job(job).runs] == ["succeeded", "succeeded"]


def test_worker_releases_run_on_sighup(cluster):
    job, _ = cluster.submit_blocked_job(BLOCKING_SPEC)
    [worker] = cluster.list_live_workers()
    worker.stop(signal.SIGHUP)
    database = Database(cluster.api.settings.database_url)
    with database.read() as connection:
        rows = connection.exec_driver_sql(f"SELECT status, crashes FROM runs WHERE job_id={job.id}")
        assert rows.all() == [("queued", 0), ("queued", 0)]
    database.engine.dispose()
