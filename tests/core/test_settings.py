"""Where state is stored, and what the host allows."""

import socket
import subprocess
from contextlib import closing

import pytest
from fastapi.testclient import TestClient
from kombu.exceptions import OperationalError

from jsnorm.core.settings import Settings
from jsnorm.launcher import workers
from jsnorm.launcher.workers import get_memory_limit
from jsnorm.storage.broker import create_celery_app
from jsnorm_api.app import create_app
from tests.support.needs import require_program
from tests.support.servers import find_free_port, wait_until
from tests.support.service import create_tiny_spec

MIB = 1024**2
SPECIAL_HOMES = ["my%20home", "what?now"]


def submit_job(**settings):
    with TestClient(create_app(Settings(**settings)), base_url="http://127.0.0.1") as api:
        return api.post("/api/v1/jobs", json=create_tiny_spec()).json()["id"]


@pytest.mark.parametrize("name", [*SPECIAL_HOMES, "a;b #1 é"])
def test_home_with_url_characters_holds_all_files(tmp_path, name):
    assert submit_job(home=tmp_path / name) == 1
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert {"jsnorm.db", "broker.db"} <= {path.name for path in (tmp_path / name).iterdir()}


@pytest.mark.filterwarnings("ignore:Query string argument")
@pytest.mark.parametrize("name", SPECIAL_HOMES)
def test_home_finds_misplaced_database(tmp_path, name):
    home = tmp_path / name
    assert submit_job(home=home, database_url=f"sqlite:///{home}/jsnorm.db") == 1
    assert not (home / "jsnorm.db").exists()
    assert submit_job(home=home) == 2


def test_home_ignores_database_of_another_home(tmp_path):
    submit_job(home=tmp_path / "my home")
    (tmp_path / "my home/artifacts").mkdir()
    assert submit_job(home=tmp_path / "my%20home") == 1


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 300 * MIB}),
        ("0::/job/step", {"job/memory.max": 300 * MIB, "job/step/memory.max": "max"}),
        ("3:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 300 * MIB}),
    ],
)
def test_get_memory_limit_reads_cgroup(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_memory_limit(tmp_path) == 300 * MIB


def test_worker_count_follows_slurm_memory(monkeypatch):
    monkeypatch.setattr(workers, "cpu_count", lambda: 16)
    monkeypatch.setenv("PATH", "")  # No nvidia-smi.
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3000")
    assert workers.plan_workers(None) == [("auto", 16)]


@pytest.fixture
def tls_redis(tmp_path):
    """The port of a server whose self-signed certificate names 127.0.0.1, and that certificate."""
    port, certificate, key = find_free_port(), tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [require_program("openssl"), *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no".split()
    files = ["--tls-cert-file", certificate, "--tls-key-file", key]
    with subprocess.Popen(
        [require_program("redis-server"), *options, *files], cwd=tmp_path, stdout=subprocess.DEVNULL
    ) as server:
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)), ignoring=OSError).close()
        yield port, certificate
        server.kill()


@pytest.mark.slow
def test_rediss_verifies_certificate_and_hostname(tls_redis):
    def connect(url):
        with closing(
            create_celery_app(Settings(broker_url=url)).connection_for_write()
        ) as connection:
            return connection.ensure_connection(max_retries=0).connected

    port, certificate = tls_redis
    assert connect(f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}")
    with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(f"rediss://127.0.0.1:{port}/0")
    with pytest.raises(OperationalError, match="Hostname mismatch"):
        connect(f"rediss://localhost:{port}/0?ssl_ca_certs={certificate}")
