"""The compose file, with its services run as local processes instead of containers."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from jsnorm.client.client import Client
from tests.cluster.harness import get_result_rows, wait_for_job
from tests.support.needs import require_program
from tests.support.servers import Postgres, find_free_port, require_postgres_program, wait_until
from tests.support.service import Command, create_tiny_spec

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run_compose_config(directory):
    shutil.copy(ROOT / "docker-compose.yml", directory)
    command = [require_program("docker-compose"), "--profile", "gpu", "config", "--format", "json"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compose")
    subprocess.run(["make", "-f", ROOT / "Makefile", ".env"], cwd=directory, check=True)
    assert stat.S_IMODE((directory / ".env").stat().st_mode) == 0o600
    config = run_compose_config(directory)
    assert config.returncode == 0, config.stderr
    return json.loads(config.stdout)["services"]


def test_compose_has_no_default_password(tmp_path):
    result = run_compose_config(tmp_path)
    assert (result.returncode, "make cluster" in result.stderr) == (1, True)


def test_compose_publishes_only_api_and_checks_health(services):
    ports = [(name, p["host_ip"]) for name in services for p in services[name].get("ports", [])]
    assert ports == [("api", "127.0.0.1")]
    for name in services.keys() - {"migrate"}:
        assert services[name]["restart"] == "unless-stopped"
        assert services[name]["healthcheck"]["test"][0] == "CMD"
    assert services["gpu-worker"]["profiles"] == ["gpu"]


class Stack(ExitStack):
    """The services, with their host names, ports and volumes mapped onto this machine."""

    def __init__(self, services, directory):
        super().__init__()
        self.directory = directory
        (directory / "artifacts").mkdir(parents=True)
        self.postgres = self.enter_context(closing(Postgres()))
        self.postgres.execute("CREATE DATABASE jsnorm")
        self._replacements = {
            "@postgres:5432": f"@127.0.0.1:{self.postgres.port}",
            "@redis:": "@127.0.0.1:",
            "6379": str(find_free_port()),
            "8000": str(find_free_port()),
            "/artifacts": str(directory / "artifacts"),
            "/state": str(self.directory / "state"),
        }
        self._services = services

    def _map_to_host(self, text):
        pattern = r"@postgres:5432|@redis:|\b6379\b|\b8000\b|/artifacts|/state"
        return re.sub(pattern, lambda match: self._replacements[match[0]], text)

    def _build_env(self, name):
        service_env = {
            k: self._map_to_host(v) for k, v in self._services[name]["environment"].items() if v
        }
        bin_directories = [
            Path(sys.executable).parent,
            Path(require_postgres_program("pg_dump")).parent,
        ]
        image_env = {
            "PATH": os.pathsep.join([*map(str, bin_directories), os.environ["PATH"]]),
            "JSNORM_HOME": str(self.directory / name),
            "PGHOST": "127.0.0.1",
            "PGPORT": str(self.postgres.port),
        }
        return os.environ | image_env | service_env

    def run_command(self, name, line):
        command = (
            self._map_to_host(line) if isinstance(line, str) else list(map(self._map_to_host, line))
        )
        options = {
            "env": self._build_env(name),
            "cwd": self.directory.parent,
            "capture_output": True,
        }
        return subprocess.run(command, shell=isinstance(line, str), **options)

    def is_healthy(self, name):
        return (
            self.run_command(name, self._services[name]["healthcheck"]["test"][1:]).returncode == 0
        )

    def start_services(self):
        assert self.is_healthy("postgres")
        assert self.run_command("migrate", self._services["migrate"]["command"]).returncode == 0
        for name in ("redis", "api", "worker"):
            wait_until(
                lambda name=name: not self.is_healthy(name)
            )  # A restored backup lists its old worker.
            first, *rest = map(self._map_to_host, self._services[name]["command"])
            log, env = self.directory / f"{name}.log", self._build_env(name)
            self.callback(Command(log, env, *rest, program=first).stop)
            wait_until(lambda name=name: self.is_healthy(name))
        token = self._services["api"]["environment"]["JSNORM_TOKEN"]
        return self.enter_context(Client(self._map_to_host("http://127.0.0.1:8000"), token))

    def run_documented_commands(self, step):
        manual = (ROOT / "docs" / "deployment.md").read_text()
        block = re.search(rf"<!-- {step} -->\n```console\n(.*?)```", manual, re.S)[1]
        commands = re.findall(r"^docker compose (?:exec|run)(?: -\S+)* (\w+) (.*)", block, re.M)
        assert len(commands) == 2
        for name, line in commands:
            result = self.run_command(name, line)
            assert result.returncode == 0, result.stderr


def test_stack_runs_job_and_restores_backup(services, tmp_path):
    with Stack(services, tmp_path / "first") as stack:
        client = stack.start_services()
        job = client.submit(create_tiny_spec())
        assert wait_for_job(job).status == "succeeded"
        expected_rows, weights = (
            get_result_rows(job),
            client.request("GET", "/runs/1/weights").content,
        )
        queued_job = client.submit(create_tiny_spec(device="gpu", seeds=[9]))
        assert "needs a GPU" in queued_job.summary().waiting
        stack.run_documented_commands("backup")
    logs = "".join(log.read_text() for log in (tmp_path / "first").glob("*.log"))
    assert "job=1 run=1 attempt=1 succeeded" in logs
    assert services["api"]["environment"]["JSNORM_TOKEN"] not in logs
    assert services["redis"]["environment"]["REDISCLI_AUTH"] not in logs

    with Stack(services, tmp_path / "second") as stack:
        stack.run_documented_commands("restore")
        client = stack.start_services()
        assert get_result_rows(client.job(job.id)) == expected_rows
        assert client.request("GET", "/runs/1/weights").content == weights
        assert client.job(queued_job.id).status == "queued"
        assert all(run.reused_from for run in wait_for_job(client.submit(create_tiny_spec())).runs)
