"""Real Chromium on a real service. A console error or an outside request fails a test."""

from xml.etree import ElementTree

import pytest
from openpyxl import Workbook
from PIL import Image
from playwright.sync_api import expect

from jsnorm.core.registries.corruptions import list_corruption_names
from tests.dashboard.helpers import MARKUP, build_results_csv, complete_runs, import_job
from tests.support.scored_jobs import create_scored_job

pytestmark = pytest.mark.slow
PHONE_VIEWPORT = {"width": 360, "height": 740}


def wait_for_charts(page):
    expect(page.locator(".plot").first).to_be_visible()
    expect(page.locator(".plot:not(:has(.main-svg))")).to_have_count(0)


def download_file(page, control):
    with page.expect_download() as download_info:
        control.click()
    return download_info.value.path()


def get_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def test_form_submits_job_and_pages_show_results(open_page, service):
    page = open_page(service.url)
    page.goto("/")
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Name", exact=True).fill("From the form")
    page.get_by_label("Seeds", exact=True).fill("2")
    for norm in ("js_batch", "r_layer"):
        page.locator(f"[name=norms][value={norm}]").uncheck()
    page.get_by_role("button", name="None").click()
    page.get_by_label("contrast").check()
    page.get_by_label("Training images: end").fill("64")
    page.get_by_label("Test images: end").fill("40")

    epochs = page.get_by_label("Epochs")
    epochs.fill("0")
    epochs.press("Enter")
    expect(page.locator("[id='about-train.epochs']")).to_contain_text("nearest valid value is 1")
    expect(epochs).to_be_focused()
    epochs.fill("1")
    page.get_by_role("button", name="Submit job").click()

    expect(page.locator("#heading .pill")).to_have_text("succeeded")
    [job] = service.client.job_page(search="From the form").jobs
    spec = service.http.get(f"/api/v1/jobs/{job.id}").json()["spec"]
    assert (spec["train"]["epochs"], spec["evaluate"]["images"]) == (1, [0, 40])
    expect(page.locator(".headline")).to_have_text(service.client.compare(job=job.id).summary)
    wait_for_charts(page)

    page.locator("#seeds a").first.click()
    wait_for_charts(page)
    expect(page.locator("#chart-running-mean .legendtext")).to_have_text(["batch"])
    weights = download_file(page, page.get_by_role("link", name="Download weights"))
    assert weights.stat().st_size > 1000

    page.goto("/storage")
    page.on("dialog", lambda dialog: dialog.accept())
    page.locator(f"#job-{job.id}").get_by_role("button", name="Delete weights").click()
    expect(page.locator(f"#job-{job.id}")).to_have_count(0)
    page.go_back()
    expect(page.locator("#scores")).to_be_visible()
    expect(page.get_by_role("link", name="Download weights")).to_have_count(0)


def test_live_update_preserves_zoom_and_job_cancels_and_retries(page, idle_database):
    # With the epochs of another test's job, a fourth seed would make this one exploratory.
    spec = {"name": "To be cancelled", "seeds": 4, "train": {"epochs": 7}}
    job = create_scored_job(idle_database, runs=4, **spec)
    page.goto(f"/jobs/{job}")
    expect(page.locator("#verdict .pill")).to_have_text("partial")
    wait_for_charts(page)

    plot = page.locator("#chart-seeds .plot")
    plot.scroll_into_view_if_needed()
    area = plot.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 60, area["y"] + 60)
    page.mouse.down()
    page.mouse.move(area["x"] + 200, area["y"] + 60, steps=4)
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    zoom = plot.evaluate("plot => plot.layout.xaxis.range")
    page.locator("#chart-heat-map select").select_option("instance")
    initial_box = plot.bounding_box()

    complete_runs(idle_database, 2)
    page.wait_for_function("plot => plot.data[0].x.length === 3", arg=plot.element_handle())
    assert plot.evaluate("plot => plot.layout.xaxis.range") == zoom
    assert plot.bounding_box() == pytest.approx(initial_box, abs=1)
    expect(page.locator("#chart-heat-map .annotation").last).to_have_text("instance")
    expect(page.locator("#chart-heat-map .cbtitle")).to_have_text("Accuracy (%)")
    page.get_by_role("button", name="Reset zoom").click()
    page.wait_for_function("plot => plot.layout?.xaxis.autorange", arg=plot.element_handle())

    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#heading .pill")).to_have_text("cancelled")
    page.goto("/")
    page.get_by_label("Search jobs").fill("to be cancelled")
    row = page.locator(f"#job-{job}")
    row.get_by_role("button", name="Retry").click()
    expect(row).to_contain_text("No worker is ready")
    row.get_by_role("button", name="Cancel").click()
    expect(row.locator(".pill")).to_have_text("cancelled")


def test_comparison_controls_support_keyboard_and_history(page, idle_service):
    jobs = [import_job(idle_service.http, methods) for methods in (["batch", "a"], ["b"])]
    page.goto("/")
    for job in jobs:
        page.get_by_label(f"Select job {job} to").check()
    page.get_by_role("button", name="Compare the selected jobs").click()

    def expect_summary(**query):
        summary = idle_service.client.compare(job=jobs, **query).summary
        expect(page.locator(".headline")).to_have_text(summary)

    expect_summary()
    page.get_by_label("Baseline", exact=False).first.select_option("a")
    expect_summary(baseline="a")
    page.locator("#corruptions summary").press("Enter")
    page.get_by_label("fog").press("Space")
    expect_summary(baseline="a", corruption="fog")
    expect(page.get_by_label("fog")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.get_by_label("fog")).to_be_hidden()
    page.locator("[name=severity][value='5']").check()
    expect_summary(baseline="a", corruption="fog", severity=5)
    assert page.url.endswith("baseline=a&corruption=fog&severity=5")

    page.go_back()
    expect_summary(baseline="a", corruption="fog")
    expect(page.locator("[name=severity][value='5']")).not_to_be_checked()
    page.reload()
    expect_summary(baseline="a", corruption="fog")


def test_upload_and_exports_escape_markup(page, idle_service, open_page, tmp_path):
    label = "<b>x</b><br>%{x}&amp;"
    page.emulate_media(color_scheme="dark")
    page.goto("/upload")
    file = {
        "name": "a.csv",
        "mimeType": "text/csv",
        "buffer": build_results_csv(["a", label]).encode(),
    }
    page.get_by_label("Results file").set_input_files(file)
    page.get_by_label("Name").fill(MARKUP)
    page.get_by_role("button", name="Upload").click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    wait_for_charts(page)
    expect(page.locator("#chart-severity .legendtext")).to_have_text(["a", label])
    expect(page.locator("#chart-differences .ytick")).to_have_text(label)
    page.locator("#chart-differences .point").hover(force=True)
    expect(page.locator("#chart-differences .hovertext")).to_contain_text(label)

    svg = download_file(page, page.get_by_label("Accuracy against severity as SVG"))
    texts = ["".join(text.itertext()) for text in ElementTree.parse(svg).iterfind(".//{*}text")]
    assert {label, "Accuracy (%)", "Severity"} <= set(texts)
    with Image.open(download_file(page, page.get_by_label("Corruption by severity as PNG"))) as png:
        assert png.width > 1500
        assert png.convert("RGB").getpixel((0, 0)) == (255, 255, 255)
    tables = {
        name: download_file(page, page.get_by_role("link", name=name).first).read_text()
        for name in ("CSV", "Markdown", "LaTeX")
    }
    assert label in tables["CSV"]
    assert r"\begin{tabular}" in tables["LaTeX"]

    report = tmp_path / "report.html"
    assert (
        idle_service.run_cli("report", page.url.rpartition("/")[2], "--out", report).returncode == 0
    )
    failed_command = idle_service.run_cli("report", 9999, "--out", report)
    assert (failed_command.returncode, failed_command.stderr.strip()) == (
        3,
        "Error: there is no job 9999",
    )
    offline = open_page(report.as_uri(), offline=True)
    offline.goto(report.as_uri())
    wait_for_charts(offline)
    expect(offline.locator(".headline")).to_have_text(page.locator(".headline").inner_text())
    expect(offline.locator("#chart-severity .legendtext")).to_have_text(["a", label])
    for name, table_text in tables.items():
        assert (
            download_file(offline, offline.get_by_role("link", name=name)).read_text() == table_text
        )
    assert b"<svg" in download_file(offline, offline.get_by_label("Every seed as SVG")).read_bytes()


def test_job_page_submits_follow_ups_tags_and_deletes(page, idle_service, idle_database):
    job = create_scored_job(idle_database, norms=["batch", "r_layer"], name="First look")
    for button, name in {
        "Add the instance control": "First look, with the instance control",
        "fresh seeds": "Confirmation: First look",
    }.items():
        page.goto(f"/jobs/{job}")
        page.get_by_role("button", name=button).dblclick()
        expect(page.locator("h1")).to_have_text(name)
        assert idle_service.client.job_page(search=name).total == 1
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#heading .pill")).to_have_text("cancelled")

    page.get_by_text("Manage").click()
    page.get_by_label("Tags").fill("paper, table 2,")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#heading .tag")).to_have_text(["paper", "table 2"])
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_text("Manage").click()
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("h1")).to_have_text("Jobs")
    assert idle_service.client.job_page(search="Confirmation: First look").total == 0


def test_confirm_button_gets_disjoint_seeds_in_two_tabs(page, idle_service, idle_database):
    job = create_scored_job(idle_database, seeds=[0, 2, 4], name="Two tabs")
    tabs = [page, page.context.new_page()]
    for tab in tabs:  # Both pages are rendered before either submits.
        tab.goto(f"/jobs/{job}")
    seed_sets = []
    for tab in tabs:
        button = tab.get_by_role("button", name="fresh seeds")
        seed_count = int(button.inner_text().split()[2])
        button.click()
        expect(tab.locator("h1")).to_have_text("Confirmation: Two tabs")
        confirmation = idle_service.http.get(f"/api/v1/jobs/{tab.url.rpartition('/')[2]}").json()
        seed_sets.append(set(confirmation["spec"]["seeds"]))
        assert (confirmation["confirms"], len(seed_sets[-1])) == (job, seed_count)
    assert seed_sets[0].isdisjoint(seed_sets[1])
    assert {0, 2, 4}.isdisjoint(seed_sets[0] | seed_sets[1])


def test_leaderboard_and_gallery_update_from_controls(page, idle_service):
    import_job(idle_service.http, ["a", "b"])
    page.goto("/leaderboard")
    page.get_by_label("Metric").select_option("error")
    expect(page.locator("thead").first).to_contain_text("Error (%)")
    page.go_back()
    expect(page.get_by_label("Metric")).to_have_value("accuracy")

    page.goto("/data")
    page.get_by_label("Test image").fill("7")
    image = page.get_by_alt_text("gaussian_noise at severity 5")
    expect(image).to_have_attribute("src", "/data/digits/gaussian_noise/5/7.png")
    expect(image).to_have_js_property("naturalWidth", 32)


def test_live_page_reports_outage_and_recovers(open_page, service):
    page = open_page(service.url, expected_error="ERR_INTERNET_DISCONNECTED")
    page.goto("/")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    import_job(service.http, ["a"], name="Made meanwhile")
    page.context.set_offline(False)
    expect(page.get_by_role("link", name="Made meanwhile")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_empty()


def test_upload_shows_validation_error(open_page, service):
    page = open_page(service.url, expected_error="status of 422")
    page.goto("/upload")
    rows = b"method,seed,corruption,severity,accuracy\na,0,fog,9,0.5\n"
    file = {"name": "a.csv", "mimeType": "text/csv", "buffer": rows}
    page.get_by_label("Results file").set_input_files(file)
    page.get_by_role("button", name="Upload").click()
    expect(page.locator(".error")).to_contain_text("severity")
    expect(page.get_by_role("button", name="Upload")).to_be_enabled()


def test_shared_link_opens_read_only_on_phone_after_sign_in(open_page, idle_service):
    labels = [f"r_layer(lambda_init=0.00{n}, batch_size=1024)+batch_stats" for n in range(12)]
    job = import_job(idle_service.http, labels, name="x" * 200, corruptions=list_corruption_names())
    page = open_page(idle_service.url, viewport=PHONE_VIEWPORT)
    page.goto(f"/jobs/{job}?metric=error")
    for token in ("a-wrong-token", "a-token-that-may-read"):
        expect(page.locator("#invalid-token")).to_have_count(int(token.endswith("read")))
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
    expect(page.get_by_label("Metric")).to_have_value("error")
    wait_for_charts(page)
    assert min(area.bounding_box()["width"] for area in page.locator(".nsewdrag").all()) > 120

    light_style = page.locator(".main-svg").first.get_attribute("style")
    page.get_by_label("Switch between light and dark").click()
    expect(page.locator(".main-svg").first).not_to_have_attribute("style", light_style)
    for path in (
        page.url,
        "/",
        "/new",
        "/leaderboard",
        "/upload",
        "/runs/1",
        "/data?dataset=cifar10",
    ):
        page.goto(path)
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(page.locator("[data-post], [data-delete], [data-uploads], #submit")).to_have_count(0)
        assert get_horizontal_overflow(page) == 0, path
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_upload_sends_workbook_with_table_options(open_page, service, tmp_path):
    workbook = Workbook()
    for row in [["Method", "Fog"], ["batch", 0.35], ["mine", 0.15]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "paper.xlsx")
    page = open_page(service.url)
    page.goto("/upload")
    page.get_by_label("Results file").set_input_files(tmp_path / "paper.xlsx")
    page.get_by_label("Severity").fill("4")
    page.get_by_label("Metric").select_option("error")
    page.get_by_role("button", name="Upload").click()
    page.wait_for_url("**/jobs/*")
    frame = service.client.results(int(page.url.rpartition("/")[2]))
    assert frame[["severity", "accuracy"]].to_numpy().tolist() == [[4, 0.65], [4, 0.85]]
