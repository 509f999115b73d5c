"""A database of any released version opens with all its data.

Each directory in dumps/ has one database, dumped from SQLite and PostgreSQL, and that version's API
responses. Never edit one: add a directory with each release that changes the schema.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from fastapi.testclient import TestClient

from jsnorm.core.settings import Settings
from jsnorm.spec.plan import RunPlan
from jsnorm.storage import queue
from jsnorm.storage.database import Database
from jsnorm.storage.migrate import open_database
from jsnorm_api.app import create_app
from tests.support.runs import run_in_transaction
from tests.support.service import Service

pytestmark = pytest.mark.slow

DUMPS = sorted(Path(__file__).with_name("dumps").iterdir())


def restore_dump(dump, url, home):
    if (dump / "artifacts").exists():
        shutil.copytree(dump / "artifacts", home / "artifacts")
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.executescript((dump / "sqlite.sql").read_text("utf-8"))
    else:
        with psycopg.connect(url) as database:
            database.execute((dump / "postgresql.sql").read_text("utf-8"))


def omit_added_keys(old, new):
    """Return `new` without the keys that `old` lacks."""
    if isinstance(old, dict):
        return {key: omit_added_keys(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [omit_added_keys(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize("dump", DUMPS, ids=lambda dump: dump.name)
def test_migration_preserves_responses_and_queue(dump, database_url, home):
    restore_dump(dump, database_url, home)
    app = create_app(Settings(database_url=database_url))
    with TestClient(app, base_url="http://127.0.0.1/api/v1") as api:
        for path, expected in json.loads((dump / "answers.json").read_text()).items():
            assert omit_added_keys(expected, api.get(path).json()) == expected, path
        assert [m["n"] for m in api.get("/compare?job=1").json()["methods"]] == [2, 2, 2]
        assert api.post("/jobs", json=api.get("/jobs/1").json()["spec"]).json()["id"] == 6
        claim = run_in_transaction(app.state.database, queue.claim_run, "gpu", "worker")
        assert RunPlan.model_validate(claim.plan).seed == 8


def test_migration_moves_metric_columns_to_rows(database_url, home):
    def select_rows(database, query):
        with database.read() as connection:
            rows = connection.exec_driver_sql(query).all()
        database.engine.dispose()
        return rows

    restore_dump(Path(__file__).with_name("dumps") / "0002", database_url, home)
    expected = {
        (row.run_id, row.method_id, name, packed)
        for row in select_rows(Database(database_url), "SELECT * FROM scores")
        for name in ("accuracy", "nll", "brier", "ece")
        if (packed := getattr(row, name)) is not None
    }
    assert {name for _, _, name, _ in expected} == {"accuracy", "nll", "brier", "ece"}
    database = open_database(database_url)
    assert set(map(tuple, select_rows(database, "SELECT * FROM metric_values"))) == expected
    assert select_rows(database, "SELECT DISTINCT task FROM jobs") == [("image_classification",)]


def test_released_home_reuses_pools_and_finishes_its_jobs(home):
    dump = Path(__file__).with_name("dumps") / "0002"
    restore_dump(dump, Settings().database_url, home)
    with Service(home) as service:
        client = service.client
        weights = client.download_weights(1, home / "weights.safetensors").read_bytes()
        assert weights == (dump / "artifacts/runs/1/1/weights.safetensors").read_bytes()

        cancelled = client.job(4)
        preview = client.preview(cancelled.detail().spec)
        assert (preview.reused_runs, preview.trained_runs) == (4, 2)
        runs = [client.run(run.id) for run in cancelled.retry().wait().detail().runs]
        assert [run.reused_from for run in runs] == [1, 2, 3, 4, None, None]
        assert [run.record.details["cells_computed"] for run in runs] == [0, 0, 0, 0, 6, 3]
        pooled = client.compare([1, 4])
        assert [(method.n, method.jobs) for method in pooled.methods] == [(3, [1, 4])] * 3
        assert pooled.exploratory
        assert not client.compare(1).exploratory

        assert client.submit(client.job(2).detail().spec).wait().summary().status == "succeeded"
        [difference] = client.compare(3).comparisons
        assert (difference.baseline, difference.verdict) == ("BN (eps=1e-5)", "better")
        assert service.http.get("/jobs/3").status_code == 200
