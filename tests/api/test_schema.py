"""Generated requests against the OpenAPI document: no 5xx, and no undocumented response."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.service import Service, create_tiny_spec

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"  # noqa: E501


@pytest.mark.slow
def test_api_conforms_to_openapi_document(database_url, tmp_path):
    with Service(tmp_path / "home", 0, database_url=database_url, token="secret") as service:
        rows = [f"{m},{s},fog,3,0.{5 + s}{len(m)}" for m in ("a", "bb") for s in range(3)]
        table = "\n".join(["method,seed,corruption,severity,accuracy", *rows])
        assert service.http.post("/api/v1/imports", content=table).status_code == 201
        service.client.submit(create_tiny_spec())
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{service.url}/openapi.json", "--header", "Authorization: Bearer secret"]
        command += ["--checks", CHECKS, "--phases", "examples,coverage,fuzzing"]
        command += ["--seed", "1", "--max-examples", "20", "--generation-database", "none"]
        report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert report.returncode == 0, report.stdout + service.output[-3000:]
        assert "Traceback" not in service.output
