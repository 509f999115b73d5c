"""What pages show in real Chromium must agree with their controls and the stored results."""

import pytest
from playwright.sync_api import expect

from jsnorm.schemas.records import EpochRecord, RunRecord
from jsnorm.storage import queue
from tests.dashboard.helpers import complete_runs, import_job
from tests.support.scored_jobs import create_scored_job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", ["ERR_INTERNET_DISCONNECTED"], indirect=True)
def test_control_change_during_outage_is_reported_and_applied_later(page, idle_service):
    job = import_job(idle_service.http, ["batch", "a"])
    page.goto(f"/jobs/{job}")
    page.context.set_offline(True)
    page.get_by_label("Baseline").first.select_option("a")
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    expect(page.locator("#verdict")).not_to_have_css("opacity", "1")
    page.context.set_offline(False)
    summary = idle_service.client.compare(job=job, baseline="a").summary
    expect(page.locator(".headline")).to_have_text(summary)
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.locator("#verdict")).to_have_css("opacity", "1")


def test_job_selection_outlasts_search(page, idle_service):
    first, second, third = (import_job(idle_service.http, [name], name=name) for name in "xyz")
    page.goto("/")
    for job in third, first:
        page.get_by_label(f"Select job {job} to").check()
    page.get_by_label("Search jobs").fill(f"#{second}")
    expect(page.locator("#jobs li")).to_have_count(1)
    page.get_by_label(f"Select job {second} to").check()
    page.get_by_label(f"Deselect job {second}").wait_for()
    page.get_by_label(f"Deselect job {third}").click()
    expect(page.locator("#selection .tag")).to_have_count(2)
    page.get_by_role("button", name="Compare the selected jobs").click()
    expect(page.locator("#table .method")).to_have_text(["x", "y"])


def test_run_page_shows_scores_and_epochs_before_divergence(page, idle_service, idle_database):
    job = create_scored_job(idle_database, runs=1, seeds=1)
    curves = [EpochRecord(epoch=epoch, loss=10.0**epoch, lr=1) for epoch in (1, 2, 3)]
    with idle_database.write() as connection:
        claim = queue.claim_run(connection, "any", "worker")
        queue.fail_run(
            connection, claim, "diverged in epoch 4", "", False, RunRecord(curves=curves)
        )
    page.goto(f"/runs/{claim.run_id}")
    expect(page.locator("#chart-loss .point")).to_have_count(3)

    results = idle_service.client.results(job)
    page.goto(f"/runs/{results.run[0]}")
    fog = results[results.corruption == "fog"].accuracy
    for metric, scores in ("accuracy", fog), ("error", 1 - fog):
        page.get_by_label("Metric").select_option(metric)
        expect(page.get_by_role("row", name="fog").locator("td")).to_have_text(
            [f"{100 * score:.2f}" for score in (*scores, scores.mean())]
        )


def test_clean_column_is_named_after_metric(page, idle_service, idle_database):
    job = create_scored_job(idle_database)
    results = idle_service.client.results(job, method="batch", corruption="clean")
    page.goto(f"/jobs/{job}")
    page.get_by_label("Metric").select_option("error")
    expect(page.locator("#table thead th").nth(4)).to_have_text("Clean error (%)")
    clean_error = f"{100 * (1 - results.accuracy.mean()):.2f}"
    expect(page.locator("#table tbody td").nth(3)).to_have_text(clean_error)
    page.goto("/leaderboard?metric=error")
    expect(page.locator("thead").first).to_contain_text("Clean error (%)")


def test_filters_select_what_is_checked(page, idle_service):
    methods = ["batch", "batch+batch_stats", "group"]
    job = import_job(idle_service.http, methods, corruptions=["shot_noise", "impulse_noise", "fog"])
    page.goto(f"/jobs/{job}?baseline=group")
    page.locator("#methods summary").click()
    page.get_by_role("checkbox", name="batch", exact=True).check()
    expect(page.locator("#table .method")).to_have_text(["batch", "group"])
    page.get_by_label("All batch").check()
    expect(page.locator("#table .method")).to_have_text(methods)

    page.locator("#corruptions summary").click()
    page.get_by_label("All noise").check()
    expect(page.locator("#verdict")).to_contain_text("2 corruptions")
    page.reload()
    page.locator("#corruptions summary").click()
    expect(page.get_by_label("impulse_noise")).to_be_checked()
    page.get_by_label("shot_noise").uncheck()
    expect(page.locator("#corruptions summary")).to_have_text("impulse_noise")
    expect(page.get_by_label("All noise")).to_be_checked(indeterminate=True)


def test_form_error_keeps_case_of_key(page):
    page.goto("/new")
    page.get_by_label("Keys and their values").fill("train.epochs: [0]")
    error = page.locator("#about-sweep .error")
    expect(error).to_contain_text("train.epochs")
    assert error.evaluate("e => getComputedStyle(e, '::first-letter').textTransform") == "none"
    assert error.inner_text().startswith("train.epochs")


def test_further_test_set_has_own_verdict_and_can_be_selected(page, idle_service, idle_database):
    job = create_scored_job(idle_database, runs=0, evaluate={"datasets": ["further"]})
    complete_runs(idle_database, 6)
    summary = idle_service.client.compare(job=job, dataset="further").summary
    page.goto(f"/jobs/{job}?corruption=fog&severity=5")
    expect(page.locator("#further-results")).to_contain_text("further")
    page.get_by_label("Test set").select_option("further")
    expect(page.locator(".headline")).to_have_text(summary)
    page.get_by_label("Test set").select_option("digits")
    expect(page.locator(".headline")).to_have_text(idle_service.client.compare(job=job).summary)
    page.locator("#seeds a").first.click()
    expect(page.locator("#scores dt")).to_have_text(["Corrupted, mean", "Clean", "further"])
