"""Writes from the dashboard in real Chromium: repeated, interrupted or concurrent."""

import os

import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import build_results_csv, complete_runs, import_job
from tests.support.scored_jobs import SPEC, create_scored_job

pytestmark = pytest.mark.slow


def expect_console_error(pattern):
    return pytest.mark.parametrize("page", [pattern], indirect=True)


def get_job(service, job_id):
    return service.http.get(f"/api/v1/jobs/{job_id}").raise_for_status().json()


def submit_job(service, **changes):
    return service.http.post("/api/v1/jobs", json=SPEC | changes).raise_for_status().json()["id"]


def click_and_get_job_id(page, button_name):
    with page.expect_navigation(url="**/jobs/*"):
        page.get_by_role("button", name=button_name, exact=True).click()
    return int(page.url.rpartition("/")[2].partition("?")[0])


def choose_file(page, text):
    file = {"name": "scores.csv", "mimeType": "text/csv", "buffer": text.encode()}
    page.get_by_label("Results file").set_input_files(file)


def test_sign_out_revokes_cookie_and_back_shows_sign_in(page, idle_service):
    job = import_job(idle_service.http, ["batch", "secret"])
    page.goto(f"/jobs/{job}")
    cookies = page.context.cookies()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Token")).to_be_visible()
    page.context.add_cookies(cookies)
    assert page.request.get(f"/api/v1/jobs/{job}").status == 401


@pytest.mark.parametrize(("lr", "new_lr", "optimizer"), [(50, 0.01, "sgd"), (0.01, 0.1, "adam")])
def test_copy_keeps_optimizer_when_rate_changes(page, idle_service, lr, new_lr, optimizer):
    page.goto(f"/new?job={submit_job(idle_service, train={'lr': lr})}")
    page.get_by_label("Learning rate", exact=True).fill(str(new_lr))
    train = get_job(idle_service, click_and_get_job_id(page, "Submit job"))["spec"]["train"]
    assert (train["lr"], train["optimizer"]) == (new_lr, optimizer)


def test_unchanged_copy_has_same_spec_and_links_to_original(page, idle_service):
    original = submit_job(
        idle_service,
        tags=["z, with a comma", 'a "quote"'],
        norms=["instance", {"kind": "group", "groups": 4, "label": "Ours"}, "r_layer", "batch"],
        evaluate={"corruptions": ["fog", "shot_noise"], "adapt": ["tent", "none"]},
    )
    page.goto(f"/new?job={original}")
    copy = click_and_get_job_id(page, "Submit job")
    assert get_job(idle_service, copy)["spec"] == get_job(idle_service, original)["spec"]
    page.get_by_label(f"Compare with job {original}").click()
    page.wait_for_url(f"**/compare?job={original},{copy}")


@pytest.mark.parametrize("path", ["/jobs/{}", "/?status=queued"])
def test_double_click_on_cancel_sends_one_request(page, idle_service, path):
    other_job, job = submit_job(idle_service), submit_job(idle_service)
    urls = []
    page.on("request", lambda request: request.method == "POST" and urls.append(request.url))
    page.goto(path.format(job))
    button = page.get_by_role("button", name="Cancel").first
    button.hover()
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        # The refresh puts Retry, or the Cancel of the next job, under the pointer.
        expect(page.locator(f"[data-post='/api/v1/jobs/{job}/cancel']")).to_have_count(0)
    expect(page.locator("[data-post]").first).to_be_enabled()
    assert urls == [f"{idle_service.url}/api/v1/jobs/{job}/cancel"]
    statuses = [get_job(idle_service, job_id)["status"] for job_id in (job, other_job)]
    assert statuses == ["cancelled", "queued"]


@expect_console_error("ERR_FAILED")
@pytest.mark.parametrize("action", ["Submit job", "Upload", "Add the instance control"])
def test_repeat_after_lost_response_creates_one_job(page, idle_service, idle_database, action):
    def drop_response(route):
        route.fetch()
        route.abort()

    if action == "Submit job":
        page.goto("/new")
    elif action == "Upload":
        page.goto("/upload")
        choose_file(page, build_results_csv(["a"]))
    else:
        page.goto(f"/jobs/{create_scored_job(idle_database, norms=['batch', 'r_layer'])}")
    job_count = idle_service.client.job_page().total
    page.route("**/api/v1/**", drop_response, times=1)
    page.get_by_role("button", name=action, exact=True).click()
    expect(page.get_by_text("does not respond")).to_be_visible()
    click_and_get_job_id(page, action)
    assert idle_service.client.job_page().total == job_count + 1


def test_edits_in_two_tabs_both_persist(page, idle_service):
    job = submit_job(idle_service, name="Old name", tags=["a, b", "stale"])
    first, second = page, page.context.new_page()
    for tab in first, second:
        tab.goto(f"/jobs/{job}")
        tab.get_by_text("Manage").click()
    second.get_by_label("Tags").fill('"a, b", second')
    first.get_by_label("Name").fill("New name")
    first.get_by_label("Tags").fill('"a, b", stale, first')
    for tab, tag in (first, "first"), (second, "second"):
        tab.get_by_role("button", name="Save").click()
        expect(tab.get_by_role("link", name=tag, exact=True)).to_be_visible()
    stored = get_job(idle_service, job)
    assert (stored["name"], stored["tags"]) == ("New name", ["a, b", "first", "second"])


def test_control_job_shows_control_and_is_linked(page, idle_database):
    job = create_scored_job(idle_database, norms=["batch", "js_batch", "r_layer"], seeds=2)
    page.goto(f"/jobs/{job}?method=r_layer")
    control_job = click_and_get_job_id(page, "Add the instance control")
    complete_runs(idle_database, 8)
    expect(page.locator("#table .method")).to_have_text(["batch", "r_layer", "instance"])
    page.get_by_role("link", name=f"Adds the instance control to job {job}").click()
    expect(page.get_by_role("link", name=f"Control: job {control_job}")).to_be_visible()
    expect(page.get_by_role("button", name="instance control")).to_have_count(0)


def test_pages_have_no_dead_link_after_original_is_deleted(page, idle_service, idle_database):
    original = create_scored_job(idle_database, norms=["batch"], seeds=1)
    source_run = get_job(idle_service, original)["runs"][0]["id"]
    spec = SPEC | {"norms": ["batch"], "seeds": 1}
    job = idle_service.http.post(f"/api/v1/jobs?follows={original}", json=spec).json()["id"]
    complete_runs(idle_database, 1, reused_from=source_run)
    run_path = f"/runs/{get_job(idle_service, job)['runs'][0]['id']}"
    page.goto(run_path)
    expect(page.get_by_role("link", name=f"run {source_run}")).to_be_visible()
    idle_service.http.delete(f"/api/v1/jobs/{original}").raise_for_status()
    for path in f"/jobs/{job}", run_path:
        page.goto(path)
        urls = page.locator("main a[href]").evaluate_all("links => links.map(link => link.href)")
        assert [url for url in urls if not page.request.get(url).ok] == []
    expect(page.locator("#heading")).to_contain_text(f"run {source_run}, since deleted")


@expect_console_error("status of 422")
def test_upload_asks_again_for_corrected_file(page, tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("method,seed,corruption,severity,accuracy\na,0,fog,9,0.5\n")
    os.utime(path, (0, 1e9))
    page.goto("/upload")
    page.get_by_label("Results file").set_input_files(path)
    page.get_by_role("button", name="Upload").click()
    expect(page.locator(".error")).to_contain_text("row 2: the severity")
    path.write_text(build_results_csv(["a"]))
    page.get_by_role("button", name="Upload").click()
    expect(page.locator(".error")).to_contain_text("Choose it again")
    page.get_by_label("Results file").set_input_files(path)
    click_and_get_job_id(page, "Upload")


@expect_console_error("status of 422")
def test_upload_of_percentages_names_form_field_once(page, idle_service):
    rows = "".join(f"a,{seed},fog,1,{50 + seed}\n" for seed in range(30))
    page.goto("/upload")
    choose_file(page, f"method,seed,corruption,severity,accuracy\n{rows}")
    page.get_by_role("button", name="Upload").click()
    expect(page.locator(".error")).to_contain_text("set “Scores are” to “Percentages”")
    assert len(page.locator(".error").inner_text().splitlines()) == 1
    expect(page.get_by_label("Scores are")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Scores are").select_option(label="Percentages")
    results = idle_service.client.results(click_and_get_job_id(page, "Upload"))
    assert results.accuracy.max() == 0.79


def test_dataset_of_upload_can_be_set_from_refused_comparison(page, idle_service):
    options = {"dataset": "cifar10", "origin": "published", "images": 10000}
    content = build_results_csv(["Ours"])
    first = idle_service.http.post("/api/v1/imports", content=content, params=options).json()["id"]
    second = import_job(idle_service.http, ["BatchNorm"])
    page.goto(f"/compare?job={first},{second}")
    expect(page.locator(".headline")).to_contain_text("different datasets")
    expect(page.get_by_role("link", name="Download report")).to_have_count(0)
    expect(page.get_by_label(f"Dataset of job {second}")).to_have_value("cifar10")
    page.get_by_label("Test images").fill("10000")
    page.get_by_label("Corrupted images").select_option("published")
    page.get_by_role("button", name=f"Set the data of job {second}").click()
    expect(page.get_by_label("Baseline").first).to_have_value("BatchNorm")
    expect(page.get_by_role("link", name="Download report")).to_be_visible()
    assert set(idle_service.client.results(second).dataset) == {"cifar10"}
