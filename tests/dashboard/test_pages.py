import re
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from plotly.graph_objects import Figure

from jsnorm.core.settings import Settings
from jsnorm.data.suite import Suite
from jsnorm.storage.workers import register_worker
from jsnorm_api.app import create_app
from tests.dashboard.helpers import fetch_page, get_text, import_job, read_charts, read_table
from tests.support.runs import run_in_transaction, submit_job
from tests.support.scored_jobs import create_scored_job

HISTOGRAM = {"edges": [0, 0.5, 1], "counts": [1, 3]}
RECORD = {
    "curves": [{"epoch": n, "loss": 2 / n, "accuracy": n / 4, "lr": 0.1} for n in (1, 2)],
    "layers": [
        {"name": "a", "type": "T", "running_mean": HISTOGRAM, "running_var": HISTOGRAM},
        {"name": "b", "type": "T", "noise_lambda": 0.02, "mean_shrink": 0.7, "var_shrink": 0.9},
    ],
    "device": "Abacus",
}


def list_job_names(page):
    return [get_text(link) for link in page.select(".jobs .about > a")]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/", "There are none yet"),
        ("/?search=x", "No job matches"),
        ("/compare", "There are none yet"),
        ("/sign-in", "There are none yet"),
        ("/leaderboard", "Nothing to rank yet"),
        ("/data", "not installed"),
        ("/upload", "Results file"),
        ("/new", "15 runs"),
    ],
)
def test_pages_render_with_empty_database(api, path, message):
    assert message in get_text(fetch_page(api, path).main)


def test_jobs_page_searches_filters_and_paginates(api, database):
    for n in range(30):
        submit_job(database, name=f"study {n}", tags=["a&b"] * (n < 28))
    api.post("/api/v1/jobs/3/cancel")
    assert list_job_names(fetch_page(api, "/?search=STUDY+29")) == ["study 29"]
    assert list_job_names(fetch_page(api, "/?status=cancelled&search=")) == ["study 2"]
    tagged = fetch_page(api, fetch_page(api, "/").select_one(".jobs .tag")["href"])
    older = fetch_page(api, tagged.select_one("[rel=next]")["href"])
    assert list_job_names(tagged) + list_job_names(older) == [
        f"study {n}" for n in reversed(range(28))
    ]


def test_jobs_page_shows_waiting_reason_and_worker_devices(api, database):
    submit_job(database, device="gpu")
    assert "No worker" in get_text(fetch_page(api, "/").select_one(".waiting"))
    run_in_transaction(database, register_worker, "host-1", "Abacus", False)
    page = fetch_page(api, "/")
    assert "needs a GPU" in get_text(page.select_one(".waiting"))
    assert "Abacus host-1" in get_text(page.select_one("#workers"))


def test_run_page_plots_baseline_of_same_seed_and_sweep_point(api, database):
    sweep = {"train.epochs": [1, 2]}
    job = create_scored_job(database, norms=["js_batch", "batch"], sweep=sweep, record=RECORD)
    runs = {
        (r["variant"], r["seed"]): r["id"] for r in api.get(f"/api/v1/jobs/{job}").json()["runs"]
    }
    page = fetch_page(api, f"/runs/{runs['js_batch(epochs=2)', 1]}")
    assert page.select_one("[name=beside] [selected]")["value"] == str(runs["batch(epochs=2)", 1])
    assert "Abacus" in get_text(page.select_one("#provenance"))

    traces = {
        name: Figure(next(iter(views.values()))).data for name, views in read_charts(page).items()
    }
    assert [trace.name for trace in traces["running-var"]] == [
        "batch(epochs=2)",
        "js_batch(epochs=2)",
    ]
    histogram = traces["running-mean"][1]
    assert np.diff(histogram.x) @ histogram.y[:-1] == pytest.approx(1)
    assert traces["loss"][1].y == (2, 1)
    assert traces["accuracy"][1].y == (25, 50)
    assert traces["lambda"][0].y == (0.02,)
    assert [trace.y for trace in traces["shrink"]] == [(0.7,), (0.9,)]


def test_run_page_omits_charts_without_data(api, database):
    curves = [{"epoch": 1, "loss": 2, "accuracy": None, "lr": 0.1}]
    create_scored_job(database, record={"curves": curves})
    assert list(read_charts(fetch_page(api, "/runs/1"))) == ["loss"]


def test_run_page_renders_without_record(api, database):
    submit_job(database)
    assert "No worker" in get_text(fetch_page(api, "/runs/1").main)
    import_job(api, ["mine"])
    assert "was imported" in get_text(fetch_page(api, "/runs/5").main)


def test_leaderboard_page_ranks_within_comparable_groups(api, database):
    create_scored_job(database)
    create_scored_job(database, norms=["group"], evaluate={"severities": [3]})
    page = fetch_page(api, "/leaderboard")
    groups = [
        [get_text(m) for m in card.select(".method")] for card in page.select("#groups .card")
    ]
    assert groups == [["instance", "batch"], ["group"]]
    assert (
        list(read_table(fetch_page(api, page.select_one("#groups .button")["href"])))
        == groups[0][::-1]
    )
    exports = [api.get(link["href"]).text for link in page.select(".exports a")]
    ranked_labels = [re.findall(r"\b(?:instance|batch)\b", export) for export in exports]
    assert ranked_labels == [["instance", "batch"]] * 3


@pytest.mark.slow
def test_pages_render_on_postgresql(home, postgres):
    app = create_app(Settings(database_url=postgres.create_database()))
    with TestClient(app, base_url="http://127.0.0.1") as api:
        create_scored_job(app.state.database, name="Here", tags=["a"], record=RECORD)
        for path in ("/", "/new?job=1", "/jobs/1", "/runs/2", "/leaderboard"):
            assert "Here" in get_text(fetch_page(api, path).main)


def test_gallery_matches_suite_without_downloading(api):
    page = fetch_page(api, "/data?dataset=digits&image=7")
    assert len({image["src"] for image in page.select("#gallery img")}) == 1 + 18 * 5
    png = api.get(page.select_one("img[alt='contrast at severity 4']")["src"]).content
    expected = Suite("digits").images("test", "contrast", 4, 7, 8)[0]
    assert np.array_equal(Image.open(BytesIO(png)), expected)
    for missing_path in ("digits/frost/1/0", "cifar10/clean/0/0", "digits/mist/1/0"):
        assert api.get(f"/data/{missing_path}.png").status_code == 404
    for invalid_path in ("digits/fog/0/0", "digits/fog/1/500"):
        assert api.get(f"/data/{invalid_path}.png").status_code == 422


def test_static_file_is_immutable_only_for_current_version(api):
    url = fetch_page(api, "/").select_one("script")["src"]
    assert "immutable" in api.get(url).headers["cache-control"]
    assert api.get("/static/older/theme.js").headers["cache-control"] == "no-cache"
    assert api.get("/static/older/app.py").status_code == 404


def test_dashboard_import_skips_heavy_modules():
    heavy_modules = ["torch", "plotly", "numba", "cv2", "scipy", "jsnorm_api"]
    script = f"import sys, jsnorm_dashboard.app; assert not sys.modules.keys() & {heavy_modules}"
    subprocess.run([sys.executable, "-c", script], check=True)
