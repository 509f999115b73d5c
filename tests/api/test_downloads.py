"""Transfers on a real server, with client disconnects and concurrent deletes."""

import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import InvalidInputError, UnavailableError
from jsnorm.storage.database import Database
from tests.support.servers import wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

METHOD_NAMES = ["a" * 90, "b" * 90]
SEED_COUNT, CORRUPTION_COUNT = 300, 20
ROW_COUNT = len(METHOD_NAMES) * SEED_COUNT * CORRUPTION_COUNT * 5


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)]
)
def server(request, tmp_path_factory):
    settings = {}
    if request.param == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres").create_database()
    with Service(tmp_path_factory.mktemp("downloads"), workers=0, **settings) as service:
        service.database = Database(service.settings.database_url)
        yield service
        service.database.engine.dispose()
    assert "Traceback" not in service.output


def import_job(server, seed_count=SEED_COUNT):
    """By default, a job whose export is larger than the sockets' buffers."""
    rows = (
        f"{name},{seed},corruption{index},{severity},0.5"
        for name in METHOD_NAMES
        for seed in range(seed_count)
        for index in range(CORRUPTION_COUNT)
        for severity in range(1, 6)
    )
    content = "\n".join(["method,seed,corruption,severity,accuracy", *rows]).encode()
    return server.client.job(server.client.import_results(content).id)


@contextmanager
def start_download(server, path):
    with server.http.stream("GET", path, headers={"Accept-Encoding": "identity"}) as response:
        assert response.status_code == 200
        yield response


def has_open_snapshot(server):
    if server.database.is_sqlite:
        with closing(sqlite3.connect(server.database.engine.url.database, timeout=0)) as connection:
            return connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 1
    with server.database.read() as connection:
        return connection.exec_driver_sql(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND state = 'idle in transaction'"
        ).scalar()


def test_export_ends_transaction_when_dropped_and_survives_delete(server):
    job = import_job(server)
    path = f"/api/v1/results?job={job.id}&format=csv"
    with start_download(server, path):
        job.amend(name="A write that the snapshot does not see")
        wait_until(lambda: has_open_snapshot(server), 10)
    wait_until(lambda: not has_open_snapshot(server), 10)

    with start_download(server, path) as response:
        job.delete()
        assert response.read().count(b"\n") == 1 + ROW_COUNT


def test_export_racing_delete_is_complete_or_not_found(server):
    def export_job(job_id):
        response = server.http.get(f"/api/v1/results?job={job_id}&format=csv")
        return response.status_code, response.text.count("\n")

    with ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            job = import_job(server, seed_count=1)
            assert export_job(job.id) == (200, 201)
            outcomes = pool.map(export_job, [job.id] * 16)
            job.delete()
            assert set(outcomes) <= {(200, 201), (404, 0)}
            assert export_job(job.id) == (404, 0)


@pytest.fixture
def run_with_weights(server):
    job = import_job(server, seed_count=1)
    run_id = job.detail().runs[0].id
    key = f"runs/{run_id}/1/weights.safetensors"
    Artifacts(server.settings).write(key, bytes(32 << 20))
    with server.database.write() as connection:
        connection.exec_driver_sql(f"UPDATE runs SET weights='{key}', attempt=1 WHERE id={run_id}")
    return job, run_id


def test_weights_download_closes_file_when_dropped_and_survives_delete(server, run_with_weights):
    job, run_id = run_with_weights
    [api] = server.list_descendants("jsnorm_api")

    def has_open_weights():
        return any("weights" in file.path for file in psutil.Process(api.pid).open_files())

    path = f"/api/v1/runs/{run_id}/weights"
    with start_download(server, path):
        wait_until(has_open_weights, 10)
    wait_until(lambda: not has_open_weights(), 10)

    with start_download(server, path) as response:
        job.delete()
        assert len(response.read()) == 32 << 20


def test_download_weights_keeps_existing_file_on_failure(
    server, run_with_weights, tmp_path, monkeypatch
):
    def drop_connection(_):
        yield b"the first half"
        raise httpx.ReadError("reset")

    job, run_id = run_with_weights
    path = tmp_path / "weights.safetensors"
    path.write_bytes(b"earlier weights")
    with monkeypatch.context() as patch:
        patch.setattr(httpx.Response, "iter_bytes", drop_connection)
        with pytest.raises(UnavailableError):
            server.client.download_weights(run_id, path)
    with pytest.raises(InvalidInputError, match=r"extension \.pt; expected \.safetensors"):
        server.client.download_weights(run_id, tmp_path / "weights.pt")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier weights"]
    job.delete()


def test_dropped_upload_is_not_server_error(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            b"POST /api/v1/imports HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nmethod"
        )
    counter = 'jsnorm_request_seconds_count{handler="import_results",status="400"}'
    wait_until(lambda: counter in server.http.get("/api/v1/metrics").text, 10)
