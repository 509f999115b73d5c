import re

import pytest
from playwright.sync_api import expect, sync_playwright

from jsnorm.storage.migrate import open_database
from tests.support.needs import require_program
from tests.support.service import Service

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MS = 180_000
"""Long enough that only a hung test reaches it."""
WRITE_TOKEN = "a-token-that-may-write"


@pytest.fixture
def database_url(tmp_path):
    """Pages query the database through storage, whose own tests cover PostgreSQL."""
    return f"sqlite:///{tmp_path / 'test.db'}"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=require_program("chromium"), args=CHROMIUM_FLAGS
        )
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """Open a tab on `base_url`. A console error or a request to another URL fails the test."""
    contexts, errors = [], []

    def open_page(base_url, expected_error=None, **options):
        def check_message(message):
            if message.type == "error" and not (
                expected_error and re.search(expected_error, message.text)
            ):
                errors.append(message.text)

        def check_request(request):
            if not request.url.startswith((base_url, "data:", "blob:")):
                errors.append(f"a request to {request.url}")

        contexts.append(browser.new_context(base_url=base_url, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("console", check_message)
        page.on("request", check_request)
        page.on("pageerror", lambda error: errors.append(str(error)))
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture(scope="session")
def idle_service(tmp_path_factory, _no_user_settings):
    """A service with tokens and no worker, so that only the tests complete runs."""
    tokens = {"token": WRITE_TOKEN, "read_token": "a-token-that-may-read"}
    with Service(tmp_path_factory.mktemp("idle"), workers=0, **tokens) as service:
        yield service


@pytest.fixture
def idle_database(idle_service):
    database = open_database(idle_service.settings.database_url)
    yield database
    database.engine.dispose()


@pytest.fixture
def page(open_page, idle_service, request):
    """A signed-in tab on `idle_service`. An indirect parameter is its expected console error."""
    page = open_page(idle_service.url, getattr(request, "param", None))
    page.request.post("/api/v1/sign-in", form={"token": WRITE_TOKEN})
    yield page
    for status in ("queued", "running"):
        for job in idle_service.client.job_page(status=status).jobs:
            idle_service.http.post(f"/api/v1/jobs/{job.id}/cancel")
