"""A real service whose home, or whose PostgreSQL server, is on a small file system."""

import json
import resource
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psycopg
import pytest
from safetensors.numpy import save

from jsnorm.core.disk import DiskFullError
from tests.support.needs import require_program, skip_or_fail
from tests.support.servers import Postgres, wait_until
from tests.support.service import Service, create_tiny_spec

pytestmark = pytest.mark.slow
CHECKPOINT_QUERY = {"name": "mine", "model": "simple_cnn", "classes": 10, "mean": 0.5, "std": 0.5}


@contextmanager
def mount_disk(directory, size):
    command = [require_program("mount"), "-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory]
    if subprocess.run(command, capture_output=True).returncode:
        skip_or_fail("a small disk cannot be mounted")
    try:
        yield Path(directory)
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture
def disk(tmp_path):
    with mount_disk(tmp_path, "24m") as directory:
        yield directory


def fill_disk(disk):
    assert disk.is_mount()
    with (disk / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(1 << 20))
    assert shutil.disk_usage(disk).free == 0


def create_results_csv(seed_count):
    rows = (f"{name},{seed},fog,3,0.5" for name in ("batch", "mine") for seed in range(seed_count))
    return "\n".join(["method,seed,corruption,severity,accuracy", *rows]).encode()


def upload_checkpoint(service, name="mine"):
    content = save({name: np.ones(250_000, np.float32)})
    query = CHECKPOINT_QUERY | {"name": name}
    return service.http.post("/api/v1/checkpoints", params=query, content=content)


def assert_disk_full_error(response, status_code=507):
    assert response.status_code == status_code, response.text
    assert "is full" in response.json()["detail"]


def test_requests_report_full_disk_and_delete_frees_space(disk):
    with Service(disk / "home", workers=0) as service:
        kept = service.client.import_results(create_results_csv(3))
        # Deleting these rows takes more log than the reserve holds.
        deleted = service.client.import_results(create_results_csv(12_000))
    with Service(disk / "home", workers=0) as service:
        fill_disk(disk)
        assert_disk_full_error(service.http.get("/api/v1/health/ready"), 503)
        assert_disk_full_error(service.http.post("/api/v1/jobs", json=create_tiny_spec()))
        assert_disk_full_error(upload_checkpoint(service))
        with pytest.raises(DiskFullError, match="is full"):
            service.client.import_results(create_results_csv(500))
        assert len(service.client.results(kept.id)) == 6

        service.client.job(deleted.id).delete()
        assert shutil.disk_usage(disk).free > 2_000_000
        wait_until(lambda: service.http.get("/api/v1/health/ready").is_success)
        assert list(service.client.jobs()["id"]) == [kept.id]
        assert len(service.client.results()) == 6
        assert service.client.submit(create_tiny_spec()).status == "queued"


def test_delete_works_after_imports_fill_disk(tmp_path):
    with mount_disk(tmp_path, "6m") as disk, Service(disk / "home", workers=0) as service:
        job_ids = []
        with suppress(DiskFullError):
            for _ in range(100):
                job_ids.append(service.client.import_results(create_results_csv(2000)).id)
        assert 0 < len(job_ids) < 100
        fill_disk(disk)
        for job_id in job_ids:
            service.client.job(job_id).delete()
        assert service.client.import_results(create_results_csv(500)).results == 1000


def test_delete_works_at_file_size_limit(tmp_path):
    with Service(tmp_path, workers=0) as service:
        job = service.client.import_results(create_results_csv(2000))
        [api] = service.list_descendants("jsnorm_api")
        size_limit = (tmp_path / "jsnorm.db").stat().st_size
        api.rlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
        with pytest.raises(DiskFullError):
            service.client.import_results(create_results_csv(500))
        assert_disk_full_error(service.http.get("/api/v1/health/ready"), 503)
        service.client.job(job.id).delete()
        assert service.client.import_results(create_results_csv(500)).results == 1000


def test_serve_starts_on_full_disk(disk, tmp_path_factory):
    (disk / "home").mkdir()
    (disk / "home/serve.log").symlink_to(tmp_path_factory.mktemp("log") / "serve.log")
    with Service(disk / "home", workers=0) as service:
        job = service.client.import_results(create_results_csv(1000))
    fill_disk(disk)
    with Service(disk / "home") as service:
        service.wait_for_output("ready on")
        fill_disk(disk)
        assert_disk_full_error(service.http.get("/api/v1/health/ready"), 503)
        service.client.job(job.id).delete()
        wait_until(service.client.workers)


def test_commands_free_space_without_running_service(disk):
    with Service(disk / "home", workers=0) as service:
        job = service.client.submit(create_tiny_spec())
        assert upload_checkpoint(service).status_code == 201
    for command in (["checkpoints", "remove", "mine"], ["delete", job.id, "--yes"]):
        fill_disk(disk)
        result = service.run_cli(*command)
        assert result.returncode == 0, result.stderr
    assert not any((disk / "home/artifacts").rglob("*.safetensors"))
    assert json.loads(service.run_cli("jobs", "--json").stdout) == []


def test_delete_frees_weights_while_another_job_runs(disk, tmp_path_factory):
    # Corrupted images are cached only on a disk with far more space.
    (disk / "home").mkdir()
    (disk / "home/cache").symlink_to(tmp_path_factory.mktemp("cache"))
    with Service(disk / "home") as service:
        job = service.client.submit(create_tiny_spec(norms=["batch"], seeds=1)).wait(progress=False)
        [weights_path] = (disk / "home/artifacts").rglob("*.safetensors")
        long_job = service.client.submit(create_tiny_spec(seeds=1, train={"epochs": 1000}))
        wait_until(lambda: long_job.status == "running")
        fill_disk(disk)
        long_job.cancel()
        wait_until(lambda: long_job.status != "running")
        fill_disk(disk)
        job.delete()
        assert not weights_path.exists()
        wait_until(lambda: service.http.get("/api/v1/health/ready").is_success)


def test_postgresql_reports_full_disk_and_delete_frees_space(tmp_path, monkeypatch):
    # The server's user cannot enter pytest's directories.
    with tempfile.TemporaryDirectory() as mount_point, mount_disk(mount_point, "128m") as disk:
        monkeypatch.setattr(tempfile, "tempdir", mount_point)
        with (
            closing(Postgres()) as server,
            Service(tmp_path, workers=0, database_url=server.create_database()) as service,
        ):
            job = service.client.import_results(create_results_csv(3000))
            with psycopg.connect(service.settings.database_url, autocommit=True) as connection:
                connection.execute("VACUUM")  # As autovacuum does within a minute.
                # The server stops if it cannot create a log segment, so give it a recycled one.
                connection.execute("SELECT pg_switch_wal()")
                connection.execute("CHECKPOINT")
            fill_disk(disk)
            assert_disk_full_error(service.http.get("/api/v1/health/ready"), 503)
            with pytest.raises(DiskFullError, match="is full"):
                service.client.import_results(create_results_csv(500))
            fill_disk(disk)
            service.client.job(job.id).delete()
            wait_until(lambda: service.http.get("/api/v1/health/ready").is_success, 20)
            assert service.client.import_results(create_results_csv(100)).results == 200
