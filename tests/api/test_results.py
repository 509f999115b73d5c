"""/results, /imports, /compare and /leaderboard."""

import csv
import io
import tracemalloc

import pytest

from jsnorm.reporting.export import generate_csv
from jsnorm.schemas.queries import ResultsQuery
from jsnorm.services.results import ResultReader
from tests.support.scored_jobs import create_scored_job

HEADER = "method,seed,corruption,severity,accuracy\n"


def get_response(api, path, **query):
    response = api.get(f"/api/v1/{path}", params=query)
    assert response.status_code == 200, response.text
    return response


def import_results(api, body, **options):
    response = api.post("/api/v1/imports", content=body, params=options)
    assert response.status_code == 201, response.text
    return response.json()


def export_rows(api, **query):
    return list(
        csv.DictReader(io.StringIO(get_response(api, "results", format="csv", **query).text))
    )


def omit_keys(records, *names):
    return [{key: value for key, value in r.items() if key not in names} for r in records]


def test_compare_reproduces_reference_study(api, shared):
    job = import_results(api, (shared / "reference" / "mixed_corruption_results.csv").read_bytes())
    assert (job["status"], job["kind"], job["results"]) == ("succeeded", "import", 360)

    def get_difference(baseline):
        response = get_response(api, "compare", job=job["id"], baseline=baseline).json()
        return next(
            difference
            for difference in response["comparisons"]
            if difference["method"] == "r_layer"
        )

    assert get_difference("batch")["difference"] == pytest.approx(0.0188, abs=5e-5)
    assert get_difference("batch")["p_value"] == pytest.approx(0.0147, abs=5e-5)
    assert get_difference("instance")["p_value"] == pytest.approx(0.97, abs=5e-3)


def test_leaderboard_reproduces_robustbench(api, shared):
    import_results(
        api, (shared / "reference" / "robustbench_cifar10c.csv").read_bytes(), dataset="cifar10"
    )
    [group] = get_response(api, "leaderboard", dataset="cifar10").json()["groups"]
    means = {method["method"]: method["mean"] for method in group["methods"]}
    assert (group["total"], group["protocol"]["cells"]) == (23, 75)
    assert means["Standard"] == pytest.approx(0.7346, abs=5e-5)


@pytest.mark.parametrize(
    ("query", "predicate"),
    [
        ({}, lambda r: True),
        ({"job": 2}, lambda r: r["job"] == 2),
        ({"dataset": "cifar10"}, lambda r: r["dataset"] == "cifar10"),
        ({"model": "resnet20", "seed": "0,2"}, lambda r: r["job"] == 2 and r["seed"] != 1),
        ({"method": "batch+tent"}, lambda r: r["method"] == "batch+tent"),
        (
            {"corruption": "weather", "severity": 5},
            lambda r: (r["corruption"], r["severity"]) == ("fog", 5),
        ),
        ({"corruption": "clean"}, lambda r: r["severity"] == 0),
    ],
)
def test_list_results_filters_and_paginates(api, query, predicate):
    create_scored_job(api.app.state.database, evaluate={"adapt": ["none", "tent"]})
    create_scored_job(api.app.state.database, dataset="cifar10", model="resnet20")
    all_results = get_response(api, "results").json()["results"]
    expected = list(filter(predicate, all_results))
    assert len(all_results) == 90
    pages = [
        get_response(api, "results", limit=7, offset=start, **query).json()
        for start in range(0, 98, 7)
    ]
    assert {page["total"] for page in pages} == {len(expected)} != {0}
    assert [result for page in pages for result in page["results"]] == expected
    as_text = [
        (row["method"], float(row["accuracy"])) for row in export_rows(api, offset=2, **query)
    ]
    assert as_text == [(result["method"], result["accuracy"]) for result in expected[2:]]


@pytest.mark.parametrize("details", [False, True])
def test_export_round_trip_is_lossless(api, details):
    job = create_scored_job(
        api.app.state.database,
        norms=["batch", "instance", {"kind": "js_batch", "penalty": "ridge"}],
        sweep={"train.batch_size": [8, 16]},
        evaluate={"adapt": ["none", "tent"], "images": [7, 50]},
        fail=[("instance", 1)],
        record={"kept": {"norm": "odd"}},
    )
    copy = import_results(
        api, get_response(api, "results", job=job, format="csv", details=details).content
    )
    assert copy["notes"] == []
    original, imported = (
        export_rows(api, job=job_id, details=details) for job_id in (job, copy["id"])
    )
    assert omit_keys(original, "job", "run") == omit_keys(imported, "job", "run")
    assert bool(original[0]["bins"]) == bool(original[0]["correct"]) == details
    for metric in ("accuracy", "nll", "drop"):
        expected, actual = (
            get_response(api, "compare", job=j, metric=metric).json() for j in (job, copy["id"])
        )
        assert expected["comparisons"] == actual["comparisons"]
        assert expected["protocol"] == actual["protocol"]


def test_export_keeps_metrics_of_uninstalled_task(api):
    import_results(api, HEADER + "a,0,fog,1,0.25\n")
    with api.app.state.database.write() as connection:
        connection.exec_driver_sql("UPDATE jobs SET task = 'uninstalled'")
        connection.exec_driver_sql("UPDATE metric_values SET metric = 'custom'")
    assert [(row["accuracy"], row["custom"]) for row in export_rows(api)] == [("", "0.25")]
    assert [result["custom"] for result in get_response(api, "results").json()["results"]] == [0.25]


def test_export_separates_jobs(api):
    for _ in range(2):
        create_scored_job(api.app.state.database, norms=["batch"])
    copy = import_results(api, get_response(api, "results", format="csv").content)
    assert copy["methods"] == ["batch [job 1]", "batch [job 2]"]


def test_export_escapes_formulas_reversibly(api):
    names = ["=SUM(1,2)", "-x", "''@y", 'say "hi"; é', "NA"]
    body = io.StringIO()
    csv.writer(body).writerows([name, 0, "fog", 1, 0.5] for name in names)
    job = import_results(api, HEADER + body.getvalue(), name="<b>", tag=["a", "b"])
    assert (job["name"], job["tags"]) == ("<b>", ["a", "b"])
    exported = get_response(api, "results", format="csv")
    assert not any(
        value[:1] in ("=", "-", "@") for row in export_rows(api) for value in row.values()
    )
    assert import_results(api, exported.content)["methods"] == job["methods"]


def test_import_results_stores_nothing_on_error(api):
    response = api.post("/api/v1/imports", content=HEADER + "a,0,fog,1,0.5\na,1,fog,1,7\n")
    assert (response.status_code, response.json()["problems"][0]["field"]) == (422, "row 3")
    assert (
        get_response(api, "jobs").json()["total"]
        == get_response(api, "results").json()["total"]
        == 0
    )
    assert export_rows(api) == []
    assert "--data-binary" in api.post("/api/v1/imports", files={"file": HEADER}).text


@pytest.mark.parametrize(
    ("format", "prefix"), [("csv", "method,"), ("markdown", "Accuracy"), ("latex", "% Needs")]
)
def test_compare_renders_tables(api, format, prefix):
    job = create_scored_job(api.app.state.database)
    assert get_response(api, "compare", job=job, format=format).text.startswith(prefix)
    assert "contrast" in get_response(api, "compare", job=job, format=format, by="corruption").text
    assert "instance" in get_response(api, "leaderboard", format=format).text
    queued_job = create_scored_job(api.app.state.database, runs=0)
    for by in ([], ["group"]):
        assert (
            "attachment"
            in get_response(api, "compare", job=queued_job, format=format, by=by).headers[
                "content-disposition"
            ]
        )


def test_routes_reject_invalid_query(api):
    create_scored_job(api.app.state.database)
    for path, status, cause in [
        ("compare", 422, "job"),
        ("compare?job=", 422, "job"),
        ("compare?job=9", 404, "no job 9"),
        ("compare?job=99999999999999999999", 422, "job"),
        ("compare?job=1&basline=batch", 422, "'baseline'"),
        ("compare?job=1&baseline=%00", 422, "baseline"),
        ("compare?job=1&metric=acuracy", 422, "'accuracy'"),
        ("compare?job=1&margin=nan", 422, "margin"),
        ("compare?job=1&severity=6", 422, "nearest valid value is 5"),
        ("results?job=9&format=csv", 404, "no job 9"),
        ("results?corruption=fgo", 422, "'fog'"),
        ("results?method=%00", 422, "method"),
        ("results?limit=10001", 422, "10,000"),
        ("results?offset=99999999999999999999", 422, "offset"),
        ("leaderboard?dataset=%00", 422, "dataset"),
    ]:
        response = api.get(f"/api/v1/{path}")
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), (
            response.text
        )


def test_export_memory_is_independent_of_row_count(api):
    lines = (
        f"m,{seed},c{c},{s},0.5\n" for seed in range(2000) for c in range(2) for s in range(1, 6)
    )
    import_results(api, HEADER + "".join(lines))

    def measure_peak_bytes(limit):
        with api.app.state.database.read() as connection:
            tracemalloc.start()
            blocks = ResultReader(connection, ResultsQuery()).iterate_blocks(limit)
            assert sum(chunk.count("\n") for chunk in generate_csv(blocks)) == limit + 1
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return peak

    # The minimum excludes the first call's statement cache and the reconciler thread's allocations.
    small, large = (min(map(measure_peak_bytes, [limit] * 3)) for limit in (5000, 20_000))
    assert large < 1.1 * small
