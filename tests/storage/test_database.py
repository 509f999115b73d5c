"""Writers of one process wait in a queue, without relying on SQLite's polling."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from jsnorm.storage.database import Database, is_outage


@pytest.fixture
def database(tmp_path):
    database = Database(f"sqlite:///{tmp_path}/test.db")
    event.listen(database.engine, "connect", lambda c, _: c.execute("PRAGMA busy_timeout = 0"))
    with database.write() as connection:
        connection.exec_driver_sql("CREATE TABLE numbers (value)")
    yield database
    database.engine.dispose()


def insert_number(database, value):
    with database.write() as connection:
        connection.exec_driver_sql("INSERT INTO numbers VALUES (?)", (value,))
        time.sleep(0.005)


def test_concurrent_writers_all_commit(database):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(insert_number, [database] * 16, range(16)))
    with database.read() as connection:
        values = connection.exec_driver_sql("SELECT value FROM numbers").scalars()
        assert sorted(values) == list(range(16))


def test_queued_writer_times_out_as_an_outage(database, monkeypatch):
    monkeypatch.setattr("jsnorm.storage.database.LOCK_TIMEOUT_SECONDS", 0.01)
    with database.write(), pytest.raises(OperationalError, match="locked") as caught:
        insert_number(database, 1)
    assert is_outage(caught.value)
    insert_number(database, 2)
