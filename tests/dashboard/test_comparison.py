import json
from io import StringIO

import pandas as pd
import pytest
from plotly.graph_objects import Figure

from jsnorm.core.registries.tasks import DEFAULT_TASK, get_task
from jsnorm.schemas.comparisons import resolve_metric
from tests.dashboard.helpers import (
    MARKUP,
    build_results_csv,
    fetch_page,
    get_text,
    import_job,
    read_charts,
    read_table,
)
from tests.support.scored_jobs import create_scored_job

THREE_NORMS = ["batch", "r_layer", "instance"]


def load_results_frame(api, job):
    frame = pd.read_csv(StringIO(api.get(f"/api/v1/results?job={job}&format=csv").text))
    return frame.assign(points=100 * frame.accuracy)


def find_trace(figure, method):
    return next(trace for trace in figure["data"] if trace.get("name") == method)


def read_follow_ups(page):
    return {get_text(b): json.loads(b["data-body"]) for b in page.select(".follow-ups button")}


@pytest.mark.parametrize(
    "query_string", ["", "baseline=instance&metric=error&test=welch&corruption=fog&severity=5"]
)
def test_comparison_page_matches_api(api, database, query_string):
    job = create_scored_job(database, norms=THREE_NORMS)
    page = fetch_page(api, f"/jobs/{job}?{query_string}&utm_source=mail&reference=")
    response = api.get(f"/api/v1/compare?job={job}&{query_string}").json()

    assert page.select_one(".headline").text == response["summary"]
    rows = read_table(page)
    for method in response["methods"]:
        low, mean, high = (f"{100 * method[key]:.2f}" for key in ("ci_low", "mean", "ci_high"))
        assert rows[method["method"]][:3] == ["3", mean, f"{low} to {high}"]
    for difference_row in response["comparisons"]:
        difference, _, p, verdict = rows[difference_row["method"]][4:8]
        assert (verdict, difference) == (
            difference_row["verdict"],
            f"{100 * difference_row['difference']:+.2f}",
        )
        assert float(p.lstrip("< ")) == pytest.approx(difference_row["p_adjusted"], abs=5e-3)
        trace = find_trace(read_charts(page)["differences"][""], difference_row["method"])
        [center], bars = trace["x"], trace["error_x"]
        ends = [center - bars["arrayminus"][0], center + bars["array"][0]]
        assert ends == pytest.approx(
            [100 * difference_row["ci_low"], 100 * difference_row["ci_high"]], abs=1e-4
        )


def test_charts_match_stored_results(api, database):
    job = create_scored_job(database, norms=THREE_NORMS)
    figures, results = read_charts(fetch_page(api, f"/jobs/{job}")), load_results_frame(api, job)
    corrupted = results[results.severity > 0]

    def compute_means(method, *by):
        return corrupted[corrupted.method == method].groupby(list(by)).points.mean()

    def approximate(values):
        return pytest.approx(list(values), abs=1e-4)

    assert find_trace(figures["severity"][""], "instance")["y"] == approximate(
        compute_means("instance", "severity")
    )
    assert find_trace(figures["seeds"][""], "instance")["x"] == approximate(
        compute_means("instance", "seed")
    )
    scatter = find_trace(figures["clean"][""], "instance")
    assert scatter["y"] == approximate(compute_means("instance", "seed"))
    assert scatter["x"] == approximate(
        results.query("method == 'instance' and severity == 0").points
    )

    bars = figures["gains"]["All methods"]
    gains = compute_means("instance", "corruption") - compute_means("batch", "corruption")
    assert find_trace(bars, "instance")["x"] == approximate(
        gains[bars["layout"]["yaxis"]["ticktext"]]
    )

    cells = {m: compute_means(m, "corruption", "severity") for m in ("instance", "batch")}
    cells["Δ instance"] = cells["instance"] - cells["batch"]
    for view, expected in cells.items():
        heatmap = figures["heat-map"][view]
        assert heatmap["layout"]["xaxis"]["ticktext"] == ["1", "5"]
        rows = zip(heatmap["layout"]["yaxis"]["ticktext"], heatmap["data"][0]["z"], strict=True)
        for corruption, row in rows:
            assert row == approximate(expected[corruption])

    curve = find_trace(figures["reliability"]["Corrupted images"], "instance")
    correct_count = sum(n * (y or 0) for n, y in zip(curve["customdata"], curve["y"], strict=True))
    assert [correct_count / sum(curve["customdata"])] == approximate(
        [compute_means("instance", "seed").mean()]
    )


def test_figures_are_valid_with_labeled_axes(api, database):
    job = create_scored_job(
        database, norms=THREE_NORMS, sweep={"train.batch_size": [8, 512]}, runs=14
    )
    figures = read_charts(fetch_page(api, f"/jobs/{job}"))
    assert len(figures) == 8
    for views in figures.values():
        layout = Figure(next(iter(views.values()))).layout
        assert layout.xaxis.title.text
        assert layout.yaxis.title.text or layout.yaxis.ticktext
        assert layout.annotations[0].text == "PARTIAL"


def test_sweep_chart_plots_unswept_method_as_horizontal_line(api, database):
    lambdas = [{"kind": "r_layer", "lambda_init": value} for value in (0.03, 0, 0.01)]
    job = create_scored_job(database, norms=["batch", *lambdas])
    figure = read_charts(fetch_page(api, f"/jobs/{job}"))["sweep"]["lambda_init"]
    means = load_results_frame(api, job).query("severity > 0").groupby("method").points.mean()

    line = find_trace(figure, "r_layer")
    assert line["x"] == [0, 0.01, 0.03]
    assert line["y"] == pytest.approx([means[f"r_layer(lambda_init={x:g})"] for x in line["x"]])
    assert find_trace(figure, "batch")["y"] == pytest.approx([means["batch"]] * 2)


def test_sweep_chart_uses_categorical_ticks(api, database):
    job = create_scored_job(database, sweep={"model": ["simple_cnn", "resnet20"]})
    figure = read_charts(fetch_page(api, f"/jobs/{job}"))["sweep"]["model"]
    assert figure["layout"]["xaxis"]["ticktext"] == ["simple_cnn", "resnet20"]
    assert [trace["name"] for trace in figure["data"]] == ["batch", "instance"]


def test_method_color_is_stable_across_charts_and_filters(api):
    job = import_job(api, [f"mine-{n}" for n in range(12)])
    colors = set()
    for query_string in ("", "?method=mine-11", "?baseline=mine-3&metric=error"):
        page = fetch_page(api, f"/jobs/{job}{query_string}")
        figures = read_charts(page)
        for name, view in {"differences": "", "seeds": "", "gains": "mine-11"}.items():
            colors.add(find_trace(figures[name][view], "mine-11")["marker"]["color"])
        colors.add(page.select("#table .method")[-1]["style"].removeprefix("--method-color:"))
    assert len(colors) == 1


@pytest.mark.parametrize("metric", get_task(DEFAULT_TASK).metrics)
def test_charts_use_selected_metric(api, metric):
    _, *rows = build_results_csv(["batch", "mine"]).split()
    rows += [f"{method},{seed},clean,0,0.95" for method in ("batch", "mine") for seed in range(3)]
    header = "method,seed,corruption,severity,accuracy,nll,brier,ece"
    content = "\n".join([header, *(f"{row},1.5,0.5,0.1" for row in rows)])
    job = api.post("/api/v1/imports", content=content).json()["id"]
    page = fetch_page(api, f"/jobs/{job}?metric={metric}&baseline=batch")
    assert read_charts(page)["severity"][""]["layout"]["yaxis"]["title"]["text"] == (
        resolve_metric(DEFAULT_TASK, metric).heading
    )


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"runs": 0}, "No run has finished yet"),
        ({"runs": 1}, "No verdict yet"),
        ({"norms": ["batch"]}, "no other method"),
        ({"seeds": 1}, "one seed cannot separate"),
        ({"seeds": 1, "fail": {("batch", 0), ("instance", 0)}}, "the loss became NaN"),
        ({"seeds": 1, "fail": {("batch", 0)}}, "batch has no successful run"),
    ],
)
def test_page_and_report_explain_missing_verdict(api, database, shape, message):
    job = create_scored_job(database, **shape)
    assert message in get_text(fetch_page(api, f"/jobs/{job}").main)
    assert message in api.get(f"/report?job={job}").text


def test_comparison_page_lists_failed_run(api, database):
    page = fetch_page(api, f"/jobs/{create_scored_job(database, fail={('instance', 1)})}")
    assert read_table(page)["instance"][0] == "2 (1 failed)"
    seeds = page.select("#seeds dd")[1]("a")
    assert [get_text(seed.i) for seed in seeds] == ["seed 0", "seed 1", "seed 2"]
    assert "the loss became NaN" in get_text(
        fetch_page(api, seeds[1]["href"]).select_one("#failure")
    )


def test_comparison_page_keeps_controls_after_rejected_query(api):
    job = import_job(api, ["batch", "mine"])
    page = fetch_page(api, f"/jobs/{job}?metric=nll")
    assert "have no NLL" in get_text(page.select_one("#verdict"))
    assert page.select_one("[name=metric] [selected]")["value"] == "nll"
    assert "'accuracy'" in get_text(fetch_page(api, f"/jobs/{job}?metric=acuracy", 422).main)
    assert "no job 99" in get_text(fetch_page(api, "/jobs/99", 404).main)


def test_polling_omits_results_until_run_status_changes(api, database):
    job = create_scored_job(database, runs=2)
    headers = {"X-Page-State": fetch_page(api, f"/jobs/{job}").main["data-page-state"]}
    polled_page = fetch_page(api, f"/jobs/{job}", **headers)
    assert polled_page.progress
    assert not read_charts(polled_page)
    api.post(f"/api/v1/jobs/{job}/cancel")
    final_page = fetch_page(api, f"/jobs/{job}", **headers)
    assert read_charts(final_page)
    assert not final_page.main.has_attr("data-live")


def test_confirmation_gets_unused_seeds(api, database):
    job = create_scored_job(database, seeds=[0, 2, 4])
    used_seeds = {0, 2, 4}
    for _ in range(2):
        [spec] = read_follow_ups(fetch_page(api, f"/jobs/{job}")).values()
        confirmation = api.post("/api/v1/jobs", json=spec).raise_for_status().json()
        assert confirmation["confirms"] == job
        seeds = api.get(f"/api/v1/jobs/{confirmation['id']}").json()["spec"]["seeds"]
        assert len(set(seeds)) == spec["seeds"] >= 5
        assert used_seeds.isdisjoint(seeds)
        used_seeds.update(seeds)


def test_control_follow_up_requires_per_sample_norm_without_control(api, database):
    for norms in (THREE_NORMS, ["batch", "js_batch"]):
        assert (
            len(
                read_follow_ups(
                    fetch_page(api, f"/jobs/{create_scored_job(database, norms=norms)}")
                )
            )
            == 1
        )
    page = fetch_page(api, f"/jobs/{create_scored_job(database, norms=['batch', 'r_layer'])}")
    preview = api.post(
        "/api/v1/jobs/preview", json=read_follow_ups(page)["Add the instance control"]
    )
    assert preview.json()["methods"] == THREE_NORMS


def test_comparison_page_combines_jobs(api, database):
    first, second = create_scored_job(database), create_scored_job(database, norms=["group"])
    page = fetch_page(api, f"/compare?job={first}&job={second}")
    assert list(read_table(page)) == ["batch", "instance", "group"]
    assert [field["value"] for field in page.select("#controls [name=job]")] == ["1", "2"]


def test_comparison_page_limits_methods_and_size(api):
    job = import_job(api, [f"method-{n}" for n in range(500)], seeds=2)
    assert len(api.get(f"/jobs/{job}").content) < 1_000_000
    page = fetch_page(api, f"/jobs/{job}")
    figures = read_charts(page)["seeds"][""]["layout"]["yaxis"]["ticktext"]
    assert figures == [f"method-{n}" for n in (0, *range(489, 500))]
    assert "12 of 500" in get_text(page.select_one("#method-limit"))
    assert len(read_table(fetch_page(api, page.select_one("#table .footnote a")["href"]))) == 500


def test_pages_escape_markup(api):
    job = import_job(api, ["batch", MARKUP], name=MARKUP)
    api.patch(f"/api/v1/jobs/{job}", json={"tags": [MARKUP[:50]]}).raise_for_status()
    for path in ("/", f"/jobs/{job}", "/leaderboard", "/runs/4", f"/compare?job={job}"):
        page = fetch_page(api, path)
        assert not page.select("img")
        assert MARKUP in get_text(page.main)


def test_clean_only_page_omits_corruption_controls(api, database):
    page = fetch_page(
        api, f"/jobs/{create_scored_job(database, evaluate={'corruptions': 'clean'})}"
    )
    assert "Corruptions none" in get_text(page.select_one(".facts"))
    assert not page.select("[name=corruption], [name=severity], [value=mce], [href*='&by=']")
