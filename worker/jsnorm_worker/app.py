"""The Celery worker: its one task passes each wake-up message to the supervisor."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from celery import signals
from celery.exceptions import WorkerShutdown
from sqlalchemy.exc import DBAPIError

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import UnavailableError
from jsnorm.core.processes import handle_hangup_as_sigterm
from jsnorm.core.settings import Settings
from jsnorm.storage import workers
from jsnorm.storage.broker import QUEUES, TASK_NAME, create_celery_app
from jsnorm.storage.database import Database
from jsnorm.storage.migrate import open_database
from jsnorm.storage.recovery import recover_dead_workers
from jsnorm.storage.runs import has_active_runs
from jsnorm.storage.workers import hold_worker_lock
from jsnorm_worker.child import ComputeProcess
from jsnorm_worker.supervisor import Supervisor

logger = logging.getLogger(__name__)


def run_worker(
    settings: Settings,
    start_compute_process: Callable[[], ComputeProcess],
    idle_timeout: float | None = None,
) -> None:
    compute_process = start_compute_process()
    database = open_database(settings.database_url, wait=True)
    with suppress(DBAPIError):  # The API cannot see the locks of another host or home.
        recover_dead_workers(database, settings.home)
    app = create_celery_app(settings)
    worker_name = f"{socket.gethostname()}-{secrets.token_hex(3)}"
    supervisor = Supervisor(
        worker_name, database, Artifacts(settings), compute_process, start_compute_process
    )
    ready = supervisor.wait_until_ready()
    assert ready  # Nothing can set `stop_event` yet.
    for problem in ready.gpu_problems:
        logger.warning("%s Running on %s.", problem, ready.description)
    has_gpu = ready.device != "cpu"
    errors: list[UnavailableError] = []

    @app.task(name=TASK_NAME)  # type: ignore[untyped-decorator]
    def execute_run(queue_name: str) -> None:
        try:
            supervisor.execute_next_run(queue_name)
        except UnavailableError as error:
            errors.append(error)
            raise WorkerShutdown from None

    # Any connected receiver prevents Celery from configuring logging.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(lambda **_: supervisor.stop_event.set(), weak=False)
    # Celery's own handler would restart the worker on SIGHUP, even under nohup.
    handle_hangup_as_sigterm()
    hangup_handler = signal.getsignal(signal.SIGHUP)
    signals.worker_ready.connect(
        lambda **_: signal.signal(signal.SIGHUP, hangup_handler), weak=False
    )
    worker = app.Worker(
        hostname=worker_name,
        queues=list(QUEUES.values()) if has_gpu else [QUEUES["any"]],
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    if idle_timeout:
        arguments = database, idle_timeout
        threading.Thread(target=_stop_when_idle, args=arguments, daemon=True).start()
    logger.info("worker=%s ready on %s", worker_name, ready.description)
    try:
        with (
            hold_worker_lock(settings.home, worker_name),
            _keep_registered(database, worker_name, ready.description, has_gpu),
        ):
            worker.start()
    finally:
        supervisor.compute_process.kill()
    if errors:
        raise errors[0]


def _stop_when_idle(database: Database, timeout: float) -> None:
    """A run of another worker counts as work, since tuning or a crash may queue more."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        time.sleep(min(1, timeout))
        with suppress(DBAPIError), database.read() as connection:
            if has_active_runs(connection):
                deadline = time.monotonic() + timeout
    logger.info("no job has been active for %g s; stopping", timeout)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def _keep_registered(
    database: Database, worker_name: str, device: str, has_gpu: bool
) -> Iterator[None]:
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.is_set():
            with suppress(DBAPIError), database.write() as connection:
                workers.register_worker(connection, worker_name, device, has_gpu)
            stop_event.wait(workers.WORKER_HEARTBEAT_SECONDS)
        with suppress(DBAPIError), database.write() as connection:
            workers.deregister_worker(connection, worker_name)

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(5)
