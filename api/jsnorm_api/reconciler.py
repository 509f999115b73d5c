"""Publish a wake-up message for each claimable run, and requeue runs whose leases expire."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kombu import Connection
from sqlalchemy.exc import DBAPIError

from jsnorm.core.disk import refill_reserve
from jsnorm.core.settings import Settings
from jsnorm.services.tuning import advance_tuning
from jsnorm.storage import queue, recovery, workers
from jsnorm.storage.broker import (
    QUEUES,
    TASK_NAME,
    commit_embedded_session,
    create_celery_app,
    is_embedded,
)
from jsnorm.storage.database import Database

INTERVAL_SECONDS = 0.5
MAX_WAKEUP_MESSAGES = 100
"""Enough to keep workers busy while the API restarts."""
logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._celery = create_celery_app(settings)
        self._broker: Connection | None = None
        self._wakeup_event = threading.Event()
        self._is_stopping = False
        self._last_sweep_time = self._uninterrupted_since = time.time()
        self.broker_reachable = False

    def notify(self) -> None:
        """Publish now, without waiting for the next tick."""
        self._wakeup_event.set()

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        # Runs before the first request, which may query a run orphaned by a killed service.
        with suppress(DBAPIError):
            self._recover_runs()
        thread = threading.Thread(target=self._run_loop, name="reconciler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self.notify()
            thread.join(5)

    def _run_loop(self) -> None:
        last_error_type = None
        while not self._is_stopping:
            self._wakeup_event.clear()
            try:
                self.reconcile_once()
                last_error_type = None
            except Exception as error:  # The next tick retries after any outage.
                if last_error_type != (last_error_type := type(error)):
                    logger.warning("cannot reconcile the queue, and will keep trying: %s", error)
            self._wakeup_event.wait(INTERVAL_SECONDS)

    def reconcile_once(self) -> None:
        self._recover_runs()
        self._expire_leases()
        advance_tuning(self._database)
        with self._database.read() as connection:
            claimable_counts = queue.count_claimable_runs(connection)
        try:
            self._publish_messages(claimable_counts)
            self.broker_reachable = True
        except Exception:
            self.broker_reachable = False
            if self._broker is not None:
                connection, self._broker = self._broker, None
                connection.collect()
            raise

    def _recover_runs(self) -> None:
        for attempt in recovery.recover_dead_workers(self._database, self._settings.home):
            logger.warning("job=%d run=%d attempt=%d lost its worker", *attempt)
        recovery.end_unacknowledged_cancels(self._database)

    def _expire_leases(self) -> None:
        lease_seconds = self._settings.lease_seconds
        if abs(time.time() - self._last_sweep_time) < lease_seconds / 10:
            return
        if self._database.path:
            refill_reserve(self._database.path.parent)
        with self._database.write() as connection:
            # The wall clock, since the monotonic clock stops during system suspend.
            current_time = time.time()
            # After an outage or a suspend, workers get a full lease to send a heartbeat.
            if abs(current_time - self._last_sweep_time) > max(
                lease_seconds / 2, 4 * INTERVAL_SECONDS
            ):
                self._uninterrupted_since = current_time
            if current_time - self._uninterrupted_since > lease_seconds:
                for attempt in queue.expire_leases(connection, lease_seconds):
                    logger.warning("job=%d run=%d attempt=%d lost its lease", *attempt)
                workers.delete_stale_workers(connection)
        self._last_sweep_time = current_time

    def _publish_messages(self, claimable_counts: dict[str, int]) -> None:
        if self._broker is None:
            self._broker = self._celery.connection_for_write()
            self._broker.ensure_connection(max_retries=0)
        channel = self._broker.default_channel
        published = False
        for name, broker_queue in QUEUES.items():
            message_count = channel.queue_declare(broker_queue).message_count
            for _ in range(min(claimable_counts.get(name, 0), MAX_WAKEUP_MESSAGES) - message_count):
                self._celery.send_task(
                    TASK_NAME, [name], queue=broker_queue, connection=self._broker
                )
                published = True
        if is_embedded(self._settings):
            commit_embedded_session(channel, purge_delivered=published)
