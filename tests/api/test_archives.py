import io
import json
import pickle
import zipfile
from base64 import b64encode
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from fastapi.testclient import TestClient

from jsnorm.core.settings import Settings
from jsnorm.reporting import archive
from jsnorm.schemas.records import StreamTrace
from jsnorm.services.class_names import load_class_names
from jsnorm.storage import job_rows, tables
from jsnorm.storage.results import find_results
from jsnorm_api.app import create_app
from tests.support import scored_jobs
from tests.support.scored_jobs import create_scored_job

RECORD = {"curves": [{"epoch": 0, "loss": 1.5, "lr": 0.1}], "versions": {"torch": "2"}}


@contextmanager
def start_other_service(home):
    with TestClient(create_app(Settings(home=home)), base_url="http://127.0.0.1") as http:
        yield http


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A service whose job 2 adds seeds to job 1, and has a failed run."""
    with start_other_service(tmp_path_factory.mktemp("source")) as http:
        database = http.app.state.database
        create_scored_job(database, seeds=2)
        changes = {"seeds": 4, "name": "Größe", "tags": ["a, b"], "record": RECORD}
        create_scored_job(database, fail=[("batch", 3)], **changes)
        yield http


@pytest.fixture(scope="module")
def members(source):
    with zipfile.ZipFile(io.BytesIO(source.get("/api/v1/jobs/2/archive").content)) as file:
        return {name: file.read(name) for name in file.namelist()}


@pytest.fixture(scope="module")
def empty_service(tmp_path_factory):
    with start_other_service(tmp_path_factory.mktemp("empty")) as http:
        yield http


def build_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in members.items():
            if data is not None:
                file.writestr(name, data)
    return content.getvalue()


def change_row(members, table, changes):
    first, *others = members[name := f"tables/{table}.jsonl"].splitlines()
    return members | {name: b"\n".join([json.dumps(json.loads(first) | changes).encode(), *others])}


def change_manifest(members, **changes):
    manifest = json.loads(members[archive.MANIFEST_NAME]) | changes
    return members | {archive.MANIFEST_NAME: json.dumps(manifest)}


def remove_ids(value):
    if isinstance(value, dict):
        id_keys = {"id", "job", "jobs", "job_id", "run", "run_id", "run_ids", "first_job"}
        return {key: remove_ids(item) for key, item in value.items() if key not in id_keys}
    return list(map(remove_ids, value)) if isinstance(value, list) else value


def read_job(http, job_id):
    runs = http.get(f"/api/v1/jobs/{job_id}").json()["runs"]
    paths = [
        f"compare?job={job_id}&evidence=true&by=corruption",
        f"results?job={job_id}&details=true",
        *(f"runs/{run['id']}" for run in runs),
    ]
    return remove_ids([http.get(f"/api/v1/{path}").raise_for_status().json() for path in paths])


@pytest.mark.parametrize("route", ["archives", "imports"])
def test_import_gives_same_verdicts_results_and_runs(api, source, members, route):
    create_scored_job(api.app.state.database, norms=["layer"], seeds=1)  # So that the ids differ.
    response = api.post(f"/api/v1/{route}", content=build_zip(members), params={"tag": "new"})
    job = response.raise_for_status().json()
    assert (job["name"], job["tags"], job["status"]) == ("Größe", ["a, b", "new"], "failed")
    expected = read_job(source, 2)
    assert expected[0]["exploratory"]
    assert read_job(api, job["id"]) == expected
    assert api.get(f"/jobs/{job['id']}").is_success


def test_imported_job_is_never_retried_or_reused(api, members):
    job_id = api.post("/api/v1/archives", content=build_zip(members)).json()["id"]
    assert "imported from an archive" in api.post(f"/api/v1/jobs/{job_id}/retry").json()["detail"]
    database = api.app.state.database
    with database.read() as connection:
        assert not connection.execute(tables.cell_details.select().limit(1)).one().key
        assert find_results(connection, ["key"]) == {}
    spec = yaml.safe_load(members["spec.yaml"])
    assert api.post("/api/v1/jobs/preview", json=spec).json()["trained_runs"] == 8
    more_seeds = create_scored_job(database, seeds=6)
    assert api.get("/api/v1/compare", params={"job": more_seeds}).json()["exploratory"]


def test_archive_of_confirmation_names_no_other_job(tmp_path):
    with start_other_service(tmp_path) as http:
        create_scored_job(http.app.state.database, seeds=2)
        create_scored_job(http.app.state.database, seeds=2, confirms=1)
        content = http.get("/api/v1/jobs/2/archive").content
        spec = yaml.safe_load(zipfile.ZipFile(io.BytesIO(content)).read("spec.yaml"))
        assert (spec["seeds"], "confirms" in spec) == ([2, 3], False)
        job_id = http.post("/api/v1/archives", content=content).json()["id"]
        detail = http.get(f"/api/v1/jobs/{job_id}").json()
        assert (detail["confirms"], "confirms" in detail["spec"]) == (None, False)


def test_export_rejects_unfinished_and_missing_jobs(api):
    job_id = create_scored_job(api.app.state.database, runs=1)
    assert api.get(f"/api/v1/jobs/{job_id}/archive").status_code == 409
    assert api.get("/api/v1/jobs/99/archive").status_code == 404


def test_every_table_and_id_column_is_accounted_for():
    """A new table without a foreign key, or a new id without one, needs a decision."""
    other_tables = set(tables.metadata.tables) - {table.name for table in job_rows.JOB_TABLES}
    assert other_tables == {"checkpoints", "revoked_sign_ins", "used_seeds", "workers"}
    unmapped_ids = {
        column.name
        for table in job_rows.JOB_TABLES
        for column in job_rows.list_copied_columns(table)
        if column.name.endswith(("_id", "_from")) and not column.foreign_keys
    }
    assert unmapped_ids == {"first_job_id", "reused_from"}


def build_pickled_arrays():
    np.savez(content := io.BytesIO(), images=np.array([{}], object))
    return content.getvalue()


def encode_scores(*values):
    return b64encode(np.array(values, "<f8").tobytes()).decode()


FAULTS = {
    "expected one jsnorm-archive.json": lambda m: m | {archive.MANIFEST_NAME: None},
    "not a valid manifest": lambda m: m | {archive.MANIFEST_NAME: "[]"},
    "has format 2": lambda m: change_manifest(m, format_version=2),
    "unknown table 'later'": lambda m: change_manifest(m, row_counts={"later": 1}),
    "tables/scores.jsonl is missing": lambda m: m | {"tables/scores.jsonl": None},
    "has 0 of 7 rows": lambda m: m | {"tables/scores.jsonl": ""},
    "table runs, row 1: not valid JSON": lambda m: m | {"tables/runs.jsonl": "{"},
    "unknown column 'weights'": lambda m: change_row(m, "runs", {"weights": "../../secret"}),
    "unknown column 'key'": lambda m: change_row(m, "cell_details", {"key": "a cache key"}),
    "status: Input should be": lambda m: change_row(m, "runs", {"status": "queued"}),
    "record.curves": lambda m: change_row(m, "run_reports", {"record": {"curves": 1}}),
    "row 1 of jobs, which is missing": lambda m: change_row(m, "runs", {"job_id": 1}),
    "duplicate": lambda m: change_row(m, "methods", {"label": "instance"}),
    "plan is invalid": lambda m: change_row(m, "methods", {"plan": {}}),
    "install the extension": lambda m: change_row(m, "jobs", {"task": "audio"}),
    "outside [0, 1]": lambda m: change_row(m, "metric_values", {"packed": encode_scores(71.2)}),
    "inconsistent": lambda m: change_row(m, "metric_values", {"packed": encode_scores(0.5)}),
    "belongs to no run": lambda m: m | {"runs/999/weights.safetensors": b""},
    "weights.safetensors is not": lambda m: m | {"runs/5/weights.safetensors": pickle.dumps({})},
    "preview.npz is not": lambda m: m | {"runs/5/preview.npz": build_pickled_arrays()},
}


@pytest.mark.parametrize("expected", FAULTS)
def test_import_rejects_invalid_archive_and_stores_nothing(empty_service, members, expected):
    response = empty_service.post("/api/v1/archives", content=build_zip(FAULTS[expected](members)))
    assert (response.status_code, expected in response.text) == (422, True), response.text
    assert empty_service.get("/api/v1/jobs").json()["total"] == 0


def test_import_rejects_damaged_files(empty_service, members):
    content = build_zip(members)
    position = content.index(b"tables/runs.jsonl") + 100
    flipped = content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
    for body in b"", b"method,seed\n", content[: len(content) // 2], flipped:
        response = empty_service.post("/api/v1/archives", content=body)
        assert response.status_code == 422, response.text


@pytest.mark.parametrize("limit", ["MAX_ARCHIVE_BYTES", "MAX_TABLE_BYTES", "MAX_FILE_COUNT"])
def test_size_limits_apply_to_import_and_export(empty_service, source, members, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 5)
    assert empty_service.post("/api/v1/archives", content=build_zip(members)).status_code == 413
    assert source.get("/api/v1/jobs/2/archive").status_code == 413


def test_import_ignores_files_outside_the_format(tmp_path, members):
    extras = {"../escaped.py": "", "plugins/mine.py": "", "runs/5/../../x.npz": ""}
    with start_other_service(tmp_path / "home") as http:
        http.post("/api/v1/archives", content=build_zip(members | extras)).raise_for_status()
    assert [
        path for path in tmp_path.rglob("*") if path.name in ("escaped.py", "mine.py", "x.npz")
    ] == []


def test_import_reads_rows_that_lack_later_columns(tmp_path, members):
    rows = [json.loads(line) for line in members["tables/methods.jsonl"].splitlines()]
    later_columns = {"stream", "cost_samples", "kept_layers"}
    lines = (json.dumps({k: v for k, v in row.items() if k not in later_columns}) for row in rows)
    content = build_zip(members | {"tables/methods.jsonl": "\n".join(lines)})
    with start_other_service(tmp_path) as http:
        assert http.post("/api/v1/archives", content=content).json()["results"] == 35


def test_import_with_idempotency_key_stores_one_job(tmp_path, members):
    request = {"content": build_zip(members), "headers": {"Idempotency-Key": "a"}}
    with start_other_service(tmp_path) as http:
        first, second = (http.post("/api/v1/imports", **request).json() for _ in range(2))
        assert (first, http.get("/api/v1/jobs").json()["total"]) == (second, 1)


def test_import_rejects_long_member_list_before_parsing_it(empty_service, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ROW_BYTES", 40_000)
    content = build_zip({f"{index:0200}": "" for index in range(500)})
    assert empty_service.post("/api/v1/archives", content=content).status_code == 413


def test_import_keeps_class_names_without_the_dataset(tmp_path, members):
    content = build_zip(change_row(members, "jobs", {"dataset": "not-installed"}))
    with start_other_service(tmp_path) as http:
        job_id = http.post("/api/v1/archives", content=content).json()["id"]
        with http.app.state.database.read() as connection:
            assert load_class_names(connection, http.app.state.settings, job_id) == [*"0123456789"]


def test_archive_keeps_streams_and_further_test_sets(tmp_path, monkeypatch):
    generate_results = scored_jobs.generate_results

    def generate_more_results(plan, origin):
        for cell in generate_results(plan, origin):
            yield cell.model_copy(update={"trace": StreamTrace(scores=[0.25, plan.seed / 4])})
            if cell.corruption == "clean":
                data = cell.data.model_copy(update={"dataset": "shifted"})
                yield cell.model_copy(update={"data": data, "key": None})

    monkeypatch.setattr(scored_jobs, "generate_results", generate_more_results)
    with start_other_service(tmp_path) as http:
        evaluate = {"adapt": ["none", "tent"], "stream": {"reset": "never"}}
        create_scored_job(http.app.state.database, evaluate=evaluate)
        http.post("/api/v1/archives", content=http.get("/api/v1/jobs/1/archive").content)
        expected = read_job(http, 1)
        assert expected[0]["further_results"]
        assert expected[0]["evidence"]["streams"]
        assert read_job(http, 2) == expected
        table = http.get("/api/v1/compare?job=2&layout=paper&format=markdown").text
        assert "| Mean | Other test sets: shifted |" in table


def test_import_reads_format_1_also_when_zipped_again(tmp_path):
    """Every later version must read this file, so never regenerate it."""
    with zipfile.ZipFile(Path(__file__).with_name("archive-format-1.zip")) as file:
        members = {f"study/{name}": file.read(name) for name in file.namelist()}
    content = build_zip(members | {"__MACOSX/study/._jsnorm-archive.json": ""})
    with start_other_service(tmp_path) as http:
        job_id = http.post("/api/v1/imports", content=content).raise_for_status().json()["id"]
        [difference] = http.get("/api/v1/compare", params={"job": job_id}).json()["comparisons"]
    scores = pd.read_csv(io.BytesIO(members["study/results.csv"])).query("severity > 0")
    means = scores.groupby("method").accuracy.mean()
    assert difference["difference"] == pytest.approx(means["instance"] - means["batch"])
    assert difference["verdict"] == "better"
