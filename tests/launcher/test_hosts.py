"""Hosts that are simulated by a `sitecustomize` module, which every child process loads."""

import json
import os
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from sqlalchemy.exc import OperationalError

from jsnorm.core import host_lease
from jsnorm.core.errors import UnavailableError
from jsnorm.storage.database import Database
from tests.api.test_downloads import ROW_COUNT, import_job, start_download
from tests.support.servers import find_free_port
from tests.support.service import JSNORM_EXECUTABLE, Service, create_tiny_spec

NFS_HOST = """
import os, socket, types, psutil
psutil.disk_partitions = lambda all: [types.SimpleNamespace(mountpoint="/", fstype="nfs4")]
socket.gethostname = lambda: os.environ["NODE"]
"""
UNUSABLE_GPU = """
import sys
if "jsnorm.training.gpu_check" in sys.orig_argv:
    import torch
    torch.cuda.device_count = lambda: 1
"""


def simulate_host(directory, code):
    (directory / "sitecustomize.py").write_text(code)
    paths = filter(None, [str(directory), os.getenv("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}


def run_cli(env, *arguments):
    command = [JSNORM_EXECUTABLE, *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def run_doctor(env):
    result = run_cli(env, "doctor", "--json")
    return result.returncode, {finding["subject"]: finding for finding in json.loads(result.stdout)}


def test_lease_passes_to_another_host_only_after_release_or_expiry(tmp_path, monkeypatch):
    def create_lease(host):
        monkeypatch.setattr(host_lease.socket, "gethostname", lambda: host)
        return host_lease.HostLease(tmp_path)

    first, second = create_lease("a.example"), create_lease("b.example")
    monkeypatch.setattr(host_lease, "RENEWAL_SECONDS", 0)
    first.ensure_held()
    with pytest.raises(UnavailableError, match=r"in use on a\.example"):
        second.ensure_held()
    first.ensure_held()
    [path] = (tmp_path / "hosts").iterdir()
    os.utime(path, (0, time.time() - host_lease.EXPIRY_SECONDS - 5))  # The host is suspended.
    second.ensure_held()
    with pytest.raises(UnavailableError, match=r"in use on b\.example"):
        first.ensure_held()
    second.release()
    first.ensure_held()


@pytest.mark.slow
def test_home_on_nfs_uses_no_wal_and_serves_one_host(tmp_path):
    env, home = simulate_host(tmp_path, NFS_HOST), tmp_path / "home"
    second_host = env | {"NODE": "second", "JSNORM_HOME": str(home)}
    with Service(home, env=env | {"NODE": "first"}) as service:
        job = service.client.submit(create_tiny_spec(norms="batch")).wait()
        assert (job.status, len(job.results())) == ("succeeded", 4)
        job.delete()
        for name in "jsnorm.db", "broker.db":
            with closing(sqlite3.connect(home / name)) as connection:
                assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        result = run_cli(second_host, "jobs")
        assert (result.returncode, "in use on first" in result.stderr) == (4, True)
        assert "Traceback" not in result.stderr
    assert run_cli(second_host, "jobs").returncode == 0


@pytest.mark.slow
def test_unusable_gpu_gives_way_to_the_cpu_with_a_remedy(tmp_path, home):
    env = simulate_host(tmp_path, UNUSABLE_GPU) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    (tmp_path / "nvidia-smi").touch(0o700)
    (tmp_path / "spec.json").write_text(json.dumps(create_tiny_spec(seeds=1, norms="batch")))
    result = run_cli(env, "run", str(tmp_path / "spec.json"), "--workers", "1")
    assert result.returncode == 0, result.stderr
    assert all(text in result.stderr for text in ("cu126", "Running on the CPU"))
    exit_code, findings = run_doctor(env)
    assert (exit_code, findings["GPU"]["status"]) == (0, "warning")
    assert "cu126" in findings.pop("GPU")["remedy"]
    assert {finding["status"] for finding in findings.values()} == {"ok"}
    assert "CPU" in findings["Device"]["detail"]


@pytest.mark.slow
def test_doctor_gives_each_problem_a_remedy_and_hides_passwords(tmp_path):
    (tmp_path / "file").touch()
    address = f"user:secret@127.0.0.1:{find_free_port()}"
    exit_code, findings = run_doctor(
        {
            "JSNORM_HOME": str(tmp_path / "file" / "home"),
            "JSNORM_DATABASE_URL": f"postgresql://{address}/jsnorm",
            "JSNORM_BROKER_URL": f"redis://{address}/0",
        }
    )
    problems = {name for name, finding in findings.items() if finding["status"] == "problem"}
    assert (exit_code, problems) == (1, {"Home", "Database", "Broker", "Artifacts"})
    assert all(findings[name]["remedy"] for name in problems)
    assert "secret" not in json.dumps(findings)


def test_lease_holder_ignores_contender_and_hidden_files(tmp_path, monkeypatch):
    monkeypatch.setattr(host_lease, "RENEWAL_SECONDS", 0)
    (tmp_path / "hosts").mkdir()
    (tmp_path / "hosts" / ".DS_Store").touch()
    holder = host_lease.HostLease(tmp_path)
    holder.ensure_held()
    (tmp_path / "hosts" / "contender.123").touch()  # It has yet to see the holder's file.
    holder.ensure_held()
    monkeypatch.setattr(host_lease, "UNCONTESTED_SECONDS", 0)  # The holder was suspended.
    with pytest.raises(UnavailableError, match="in use on contender"):
        holder.ensure_held()


@pytest.mark.slow
def test_stalled_download_on_nfs_blocks_no_writer(tmp_path):
    env, home = simulate_host(tmp_path, NFS_HOST) | {"NODE": "first"}, tmp_path / "home"
    with Service(home, workers=0, env=env) as service:
        path = f"/api/v1/results?job={import_job(service).id}&format=csv"
        with start_download(service, path) as response:
            with closing(sqlite3.connect(home / "jsnorm.db", timeout=5)) as connection:
                connection.execute("BEGIN EXCLUSIVE")
            assert len(response.read().splitlines()) == 1 + ROW_COUNT


def test_commit_that_times_out_under_rollback_journal_releases_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("jsnorm.storage.database.LOCK_TIMEOUT_SECONDS", 0.01)
    database = Database(f"sqlite:///{tmp_path / 'test.db'}")
    with closing(sqlite3.connect(database.path, timeout=0, isolation_level=None)) as reader:
        reader.executescript("CREATE TABLE numbers (number); BEGIN; SELECT * FROM numbers")
        with pytest.raises(OperationalError, match="locked"), database.write() as connection:
            connection.exec_driver_sql("INSERT INTO numbers VALUES (1)")
        reader.commit()
        assert reader.execute("SELECT * FROM numbers").fetchall() == []
        with database.write() as connection:
            connection.exec_driver_sql("INSERT INTO numbers VALUES (2)")
        assert reader.execute("SELECT * FROM numbers").fetchall() == [(2,)]
    database.engine.dispose()
