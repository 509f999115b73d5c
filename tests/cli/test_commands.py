import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import yaml

from tests.support.servers import wait_until
from tests.support.service import JSNORM_EXECUTABLE, create_tiny_spec, is_alive

pytestmark = pytest.mark.slow


def run_cli(*arguments):
    return subprocess.run([JSNORM_EXECUTABLE, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def spec_file(tmp_path):
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(create_tiny_spec()))
    return tmp_path / "spec.yaml"


def test_commands_run_tag_and_delete_job(service, spec_file):
    name = "[bold]mine[/bold] #1: a try"
    process = service.run_cli(
        "run", spec_file, "--set", "seeds=3", "--set", f"name={name}", "--json"
    )
    assert process.returncode == 0, process.stderr
    assert [method["n"] for method in json.loads(process.stdout)["methods"]] == [3, 3]
    [job] = json.loads(service.run_cli("jobs", "--search", "mine[", "--json").stdout)
    assert service.run_cli("tag", job["id"], "keep").returncode == 0
    assert name in service.run_cli("jobs", "--tag", "keep").stdout
    assert service.run_cli("delete", job["id"], input="n\n").returncode == 1
    assert service.run_cli("delete", job["id"], "--yes").returncode == 0
    missing = service.run_cli("jobs", job["id"])
    assert (missing.returncode, missing.stderr) == (3, f"Error: there is no job {job['id']}\n")


def test_run_names_import_command_for_missing_data(service, spec_file):
    process = service.run_cli("run", spec_file, "--set", "evaluate.corruptions=frost")
    assert process.returncode == 1
    assert "jsnorm data import" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "demo", "--set", "train.epoch=1"], "nearest valid value is 'epochs'"),
        (["run", "demo", "--set", "seeds"], "KEY=VALUE"),
        (["run", "rlayernorm"], "the nearest is rlayernorm-paper"),
    ],
)
def test_run_rejects_invalid_input_before_starting_service(home, arguments, message):
    process = run_cli(*arguments)
    assert (process.returncode, message in process.stderr) == (2, True)
    assert not home.exists()


def test_serve_rejects_port_in_use(home):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = run_cli("serve", "--port", listener.getsockname()[1])
    assert (process.returncode, "is in use" in process.stderr) == (4, True)


def test_worker_reports_missing_device(home):
    process = run_cli("worker", "--device", "cuda:99")
    assert process.returncode != 0
    assert "cuda:99" in process.stderr
    assert "Traceback" not in process.stderr


def test_run_detached_completes_in_background_service(home, spec_file):
    job_id = int(run_cli("run", spec_file, "--detach").stdout)
    [service] = [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if "--until-idle" in (process.info["cmdline"] or [])
        and process.info["environ"].get("JSNORM_HOME") == str(home)
    ]
    try:
        wait_until(
            lambda: json.loads(run_cli("jobs", job_id, "--json").stdout)["status"] == "succeeded"
        )
    finally:
        service.terminate()
        wait_until(lambda: not is_alive(service))
    assert len(json.loads(run_cli("compare", job_id, "--json").stdout)["methods"]) == 2


@pytest.mark.parametrize(
    ("statement", "forbidden_modules"),
    [
        ("import jsnorm.cli.main", "torch numba pandas scipy sqlalchemy celery fastapi httpx"),
        ("import jsnorm_worker.app", "torch"),
        ("import jsnorm; jsnorm.RLayerNorm(4)", "fastapi celery sqlalchemy"),
    ],
)
def test_entry_points_skip_heavy_imports(statement, forbidden_modules):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not set(forbidden_modules.split()) & set(loaded.stdout.split())


def test_home_copy_restores_jobs_and_weights(home, spec_file, tmp_path, monkeypatch):
    first = run_cli("run", spec_file, "--workers", 1, "--json")
    shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("cache"))
    shutil.rmtree(home)
    monkeypatch.setenv("JSNORM_HOME", str(tmp_path / "copy"))
    assert json.loads(run_cli("compare", 1, "--json").stdout) == json.loads(first.stdout)
    assert run_cli("run", spec_file, "--workers", 1).returncode == 0
    runs = json.loads(run_cli("jobs", 2, "--json").stdout)["runs"]
    assert [run["reused_from"] for run in runs] == [1, 2, 3, 4]
