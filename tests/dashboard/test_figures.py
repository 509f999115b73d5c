"""Charts follow the metric and keep labels distinct, on the page and as exported figures."""

import re
import subprocess
from io import BytesIO
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect

from jsnorm_dashboard.charts.labels import abbreviate_labels
from tests.dashboard.helpers import fetch_page, import_job, read_charts
from tests.support.needs import require_program
from tests.support.scored_jobs import create_scored_job

LONG_LABELS = [
    f"r_layer(lambda_init=0.01, nesterov=true, momentum={value}, batch_size=128, schedule=cosine)"
    for value in (0.1, 0.2, 0.3)
]
RECORD = {"curves": [{"epoch": 0, "loss": 1.5, "lr": 0.1}]}


def get_figure(api, chart, **query):
    return api.get(f"/api/v1/figures/{chart}", params={"job": 1} | query)


def test_figure_has_the_traces_of_the_page(api):
    create_scored_job(api.app.state.database, record=RECORD)
    for path, query in ("/jobs/1", {}), ("/runs/2", {"run": 2}):
        charts = read_charts(fetch_page(api, path))
        assert charts
        for name, views in charts.items():
            view, expected = list(views.items())[-1]
            assert get_figure(api, name, view=view, **query).json()["data"] == expected["data"]


def test_figure_omits_hidden_methods_and_keeps_their_tests(api):
    import_job(api, ["batch", "first", "second"])
    for chart in "differences", "gains", "severity", "seeds", "heat-map":
        assert "first" not in get_figure(api, chart, hide="first").raise_for_status().text
    [hidden] = get_figure(api, "gains", hide="first", view="All methods").json()["data"]
    assert hidden == get_figure(api, "gains").json()["data"][1]


def test_figure_explains_pale_bars_and_bands(api):
    import_job(api, ["batch", "mine"])
    for chart, expected in ("gains", "Pale bars"), ("differences", "band"), ("severity", "bands"):
        assert expected in get_figure(api, chart).json()["layout"]["title"]["text"]
    assert "title" not in get_figure(api, "gains", caption=False).json()["layout"]


def test_figure_errors_list_the_choices(api):
    import_job(api, ["batch", "mine"])
    for chart, query, expected in [
        ("gain", {}, "nearest valid value is 'gains'"),
        ("sweep", {}, "it has differences, gains"),
        ("loss", {}, "job 1 has no data"),
        ("heat-map", {"view": "theirs"}, "'Δ mine', 'batch', 'mine'"),
        ("gains", {"hide": "mien"}, "nearest valid value is 'mine'"),
        ("gains", {"hide": "mine"}, "no method remains"),
    ]:
        assert expected in get_figure(api, chart, **query).json()["detail"]


def test_figure_without_kaleido_names_the_extra(api, monkeypatch):
    import_job(api, ["batch", "mine"])
    monkeypatch.setattr("jsnorm.reporting.images.find_spec", lambda _: None)
    assert "jsnorm[figures]" in get_figure(api, "gains", format="pdf").json()["detail"]


def test_charts_follow_the_error_metric(api):
    create_scored_job(api.app.state.database)
    accuracy, error = (get_figure(api, "clean", metric=m).json() for m in ("accuracy", "error"))
    assert error["layout"]["xaxis"]["title"]["text"] == "Clean error (%)"
    assert error["data"][0]["x"] == pytest.approx([100 - x for x in accuracy["data"][0]["x"]])
    for metric, best_end in ("accuracy", -1), ("error", 0):
        for view in "batch", "Δ instance":
            [trace] = get_figure(api, "heat-map", metric=metric, view=view).json()["data"]
            red, _, blue, alpha = map(
                float, re.findall(r"[\d.]+", trace["colorscale"][best_end][1])
            )
            assert (blue > red, alpha > 0.5) == (True, True)


def test_long_labels_keep_their_differences(api):
    import_job(api, ["batch", *LONG_LABELS])
    charts = read_charts(fetch_page(api, "/jobs/1"))
    for texts in (
        charts["seeds"][""]["layout"]["yaxis"]["ticktext"][1:],
        [trace["name"] for trace in charts["severity"][""]["data"] if "name" in trace][1:],
        [charts["gains"][label]["data"][0]["name"] for label in LONG_LABELS],
        [charts["heat-map"][label]["layout"]["annotations"][0]["text"] for label in LONG_LABELS],
    ):
        assert [re.search(r"momentum=([\d.]+)", text)[1] for text in texts] == ["0.1", "0.2", "0.3"]


@given(st.sets(st.text("ab (,", max_size=90).map(lambda text: f"{'x' * 30}{text}{'y' * 30}")))
def test_abbreviate_labels_is_injective_and_bounded(labels):
    texts = abbreviate_labels(labels, 40).values()
    assert len(set(texts)) == len(labels)
    assert all(len(text) <= 40 for text in texts)


def test_sweep_lines_have_custom_labels(api):
    norms = ["batch", {"kind": "instance", "label": "Ours"}]
    create_scored_job(api.app.state.database, norms=norms, sweep={"train.batch_size": [16, 32]})
    assert [trace["name"] for trace in get_figure(api, "sweep").json()["data"]] == ["batch", "Ours"]
    assert [t["name"] for t in get_figure(api, "sweep", hide="Ours").json()["data"]] == ["batch"]


@pytest.mark.slow
def test_images_have_print_size_and_text(api, tmp_path):
    require_program("chromium")
    label = "$λ$ <b>"
    import_job(api, ["batch", label])
    pdf, svg, png = (
        get_figure(api, "gains", format=format, text_width=289.08).raise_for_status().content
        for format in ("pdf", "svg", "png")
    )  # 289.08 TeX points are 4 inches.
    command = [require_program("pdftotext"), "-bbox", "-", "-"]
    html = subprocess.run(command, input=pdf, capture_output=True, check=True).stdout
    [page] = ElementTree.fromstring(html).iterfind(".//{*}page")
    assert 286 < float(page.get("width")) <= 288
    assert {*label.split(), "Pale"} <= {word.text for word in page}
    root = ElementTree.fromstring(svg)
    assert float(root.get("width")) == pytest.approx(4 * 96, abs=1)
    assert label in "".join(root.itertext())
    with Image.open(BytesIO(png)) as image:
        assert image.width / image.info["dpi"][0] == pytest.approx(4, abs=0.01)


@pytest.mark.slow
def test_page_exports_omit_hidden_methods(service, open_page):
    job_id = import_job(service.http, ["batch", "first", "<second>"])
    page = open_page(service.url)
    page.goto(f"/jobs/{job_id}")
    legend = page.locator("#chart-gains .legend .traces")
    legend.last.locator(".legendtoggle").click()
    expect(page.locator("#chart-gains .trace.bars")).to_have_count(1)
    texts = {}
    for format in "SVG", "PDF":
        with page.expect_download() as download:
            page.get_by_label(f"Gain per corruption as {format}").click()
        texts[format] = download.value.path()
    command = [require_program("pdftotext"), texts["PDF"], "-"]
    pdf_text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for text in "".join(ElementTree.parse(texts["SVG"]).getroot().itertext()), pdf_text:
        assert ("first" in text, "Pale bars" in text, "second" in text) == (True, True, False)


@pytest.mark.slow
def test_difference_labels_fit_on_a_phone(service, open_page):
    rows = ["method,seed,corruption,severity,accuracy"]
    effects = {
        "batch": 0,
        "js_batch+batch_stats": -0.3,
        LONG_LABELS[0]: 0.2,
        "w" * 66: -0.1,
        "a": 0,
    }
    for index, (label, effect) in enumerate(effects.items()):
        rows += [f'"{label}",{s},fog,1,{0.5 + effect + s * index % 3 / 50}' for s in range(3)]
    job_id = service.client.import_results("\n".join(rows).encode()).id
    page = open_page(service.url, viewport={"width": 360, "height": 740})
    page.goto(f"/jobs/{job_id}")
    chart = page.locator("#chart-differences")
    expect(chart.locator(".textpoint text")).to_have_count(4)
    labels, ticks, [plot] = (
        chart.locator(selector).evaluate_all(
            "all => all.map(e => e.getBoundingClientRect().toJSON())"
        )
        for selector in (".textpoint text", ".ytick text", ".plot")
    )
    assert max(tick["right"] for tick in ticks) <= min(label["left"] for label in labels)
    assert max(label["right"] for label in labels) <= plot["right"]
    assert all(a["bottom"] <= b["top"] for a, b in pairwise(ticks))
    zero_line_heights = chart.locator(".shapelayer path[data-index='0']").evaluate(
        """path => Array.from({length: path.getTotalLength()}, (_, length) =>
            path.getPointAtLength(length).matrixTransform(path.getScreenCTM()).y)"""
    )
    assert len(zero_line_heights) > 80
    assert not any(t["top"] < y < t["bottom"] - 2 for t in labels for y in zero_line_heights)


def test_labeled_norm_keeps_its_color(api):
    def read_colors(path, chart):
        [figure, *_] = read_charts(fetch_page(api, path))[chart].values()
        return {
            trace["name"]: trace["line"]["color"] for trace in figure["data"] if "name" in trace
        }

    labeled_norms = [{"kind": "batch", "label": "Base"}, {"kind": "instance", "label": "Ours"}]
    for norms in ["batch", "instance"], labeled_norms:
        create_scored_job(api.app.state.database, norms=norms, seeds=1, record=RECORD)
    plain = read_colors("/jobs/1", "severity")
    expected = {"Base": plain["batch"], "Ours": plain["instance"]}
    assert read_colors("/jobs/2", "severity") == read_colors("/runs/4", "loss") == expected


def test_clean_results_have_no_charts_by_corruption(api):
    create_scored_job(api.app.state.database)
    charts = read_charts(fetch_page(api, "/jobs/1?corruption=clean"))
    assert ("differences" in charts, {"gains", "heat-map"} & set(charts)) == (True, set())


def test_diverging_loss_has_log_axis(api):
    curves = [{"epoch": i, "loss": loss, "lr": 0.1} for i, loss in enumerate([2, 1, 1e25])]
    create_scored_job(api.app.state.database, record={"curves": curves})
    assert get_figure(api, "loss").json()["layout"]["yaxis"]["type"] == "log"


def test_run_figure_selects_by_norm_and_rejects_unknown_lines(api):
    norms = [{"kind": "batch", "label": "Base"}, "layer", {"kind": "instance", "label": "Ours"}]
    create_scored_job(api.app.state.database, norms=norms, seeds=2, record=RECORD)
    figure = get_figure(api, "loss", method="instance", hide="batch").json()
    assert [trace["name"] for trace in figure["data"]] == ["Ours"]
    assert "no line 'Bsae'" in get_figure(api, "loss", hide="Bsae").json()["detail"]
    assert "with seed 0" in get_figure(api, "loss", run=1, beside=5).json()["detail"]
