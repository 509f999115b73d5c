import sqlite3
import time
from contextlib import closing

import pytest

from jsnorm.core.settings import Settings
from jsnorm.services.jobs import load_job_summary
from jsnorm.storage import queue
from jsnorm.storage.broker import QUEUES, create_celery_app
from jsnorm.storage.migrate import open_database
from jsnorm_api.reconciler import MAX_WAKEUP_MESSAGES, Reconciler
from tests.support.runs import run_in_transaction, submit_job


@pytest.fixture
def components(home):
    settings = Settings()
    database = open_database(settings.database_url)
    with create_celery_app(settings).connection_for_read() as broker:
        yield database, Reconciler(settings, database), broker.default_channel


def count_stored_messages(home):
    with closing(sqlite3.connect(home / "broker.db")) as broker:
        return broker.execute("SELECT count(*) FROM kombu_message").fetchone()[0]


def test_reconciler_matches_messages_to_claimable_runs(components, home):
    database, reconciler, channel = components
    submit_job(database)
    for _ in range(3):
        reconciler.reconcile_once()
    assert count_stored_messages(home) == 4

    assert channel.basic_get(QUEUES["any"], no_ack=True) is not None  # A lost message.
    reconciler.reconcile_once()
    assert channel.queue_declare(QUEUES["any"]).message_count == count_stored_messages(home) == 4

    submit_job(database, seeds=list(range(10, 300)))
    reconciler.reconcile_once()
    assert count_stored_messages(home) == MAX_WAKEUP_MESSAGES


def test_reconciler_grants_full_lease_after_suspend(components, monkeypatch):
    database, reconciler, _ = components
    job_id = submit_job(database, norms=["batch"], seeds=1)
    run_in_transaction(database, queue.claim_run, "any", "worker")
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE runs SET heartbeat_at = heartbeat_at - 3600")
    resume_time = time.time() + 3600
    statuses = []
    for seconds in range(0, 40, 5):
        monkeypatch.setattr(time, "time", lambda s=seconds: resume_time + s)
        reconciler.reconcile_once()
        statuses.append(run_in_transaction(database, load_job_summary, job_id).status)
    assert statuses == ["running"] * 7 + ["queued"]
