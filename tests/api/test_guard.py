import re
import time

import pytest
from fastapi.testclient import TestClient

from jsnorm.core.errors import ForbiddenError, InvalidInputError
from jsnorm.core.settings import Settings, load_settings
from jsnorm.launcher.local import open_listener
from jsnorm_api.access import COOKIE_NAME, Authenticator
from jsnorm_api.app import create_app
from tests.support.service import create_tiny_spec

WRITE_HEADERS, READ_HEADERS = (
    {"Authorization": "Bearer s3cret"},
    {"Authorization": "Bearer read-secret"},
)


def create_client(**settings):
    app = create_app(Settings(**settings))
    return TestClient(app, base_url="http://127.0.0.1:8000", follow_redirects=False)


@pytest.fixture
def open_client(home):
    return create_client()


@pytest.fixture
def auth_client(home):
    return create_client(token="s3cret", read_token="read-secret", allowed_hosts="lab.example")


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "example.org"])
def test_open_listener_requires_token_beyond_loopback(host):
    with pytest.raises(ForbiddenError, match="JSNORM_TOKEN"):
        open_listener(Settings(), host, 0)


def test_load_settings_rejects_equal_tokens(monkeypatch):
    monkeypatch.setenv("JSNORM_TOKEN", "s3cret")
    monkeypatch.setenv("JSNORM_READ_TOKEN", "s3cret")
    with pytest.raises(InvalidInputError, match="must differ") as error:
        load_settings()
    assert "s3cret" not in str(error.value)


def test_middleware_rejects_unknown_host(open_client, auth_client):
    def get_status(client, host):
        return client.get("/api/v1/health", headers={"Host": host}).status_code

    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"):
        assert get_status(open_client, host) == 200
    for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example", ""):
        assert get_status(open_client, host) == get_status(auth_client, host) == 400
    assert (get_status(open_client, "lab.example"), get_status(auth_client, "lab.example")) == (
        400,
        200,
    )


@pytest.mark.parametrize("origin", ["http://evil.example", "null", "http://127.0.0.1:9999"])
def test_middleware_rejects_cross_origin_writes(open_client, origin):
    assert (
        open_client.post(
            "/api/v1/jobs", json=create_tiny_spec(), headers={"Origin": origin}
        ).status_code
        == 403
    )
    assert open_client.delete("/api/v1/jobs/1", headers={"Origin": origin}).status_code == 403
    same_origin = {"Origin": "http://127.0.0.1:8000"}
    assert (
        open_client.post("/api/v1/jobs", json=create_tiny_spec(), headers=same_origin).json()["id"]
        == 1
    )


def test_middleware_requires_token_except_for_health(auth_client):
    documented = auth_client.get("/openapi.json", headers=READ_HEADERS).json()["paths"]
    routes = [
        (method, re.sub(r"{\w+}", "1", path)) for path in documented for method in documented[path]
    ]
    routes += [("get", page) for page in ("/", "/jobs/1", "/runs/1", "/docs", "/openapi.json")]
    assert len(routes) > 20
    for method, path in routes:
        requires_token = not path.startswith("/api/v1/health")
        for headers in ({}, {"Authorization": "Bearer s3cre"}, {"Cookie": f"{COOKIE_NAME}=s3cret"}):
            response = auth_client.request(method, f"{path}?token=s3cret", headers=headers)
            assert (response.status_code == 401) == requires_token, path
        is_write = method != "get" and path != "/api/v1/jobs/preview"
        assert (
            auth_client.request(method, path, headers=READ_HEADERS).status_code == 403
        ) == is_write, path
        assert auth_client.request(method, path, headers=WRITE_HEADERS).status_code not in (
            401,
            403,
        ), path


def test_sign_in_sets_cookie_without_token(auth_client):
    page = auth_client.get("/jobs/1?baseline=batch", headers={"Accept": "text/html"})
    assert page.headers["location"] == "/sign-in?next=%2Fjobs%2F1%3Fbaseline%3Dbatch"
    assert "set-cookie" not in auth_client.post("/api/v1/sign-in", data={"token": "wrong"}).headers

    response = auth_client.post("/api/v1/sign-in", data={"token": "read-secret", "next": "/jobs/1"})
    cookie = response.headers["set-cookie"]
    assert response.headers["location"] == "/jobs/1"
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert "read-secret" not in cookie
    assert auth_client.get("/api/v1/jobs").status_code == 200
    assert auth_client.post("/api/v1/jobs", json=create_tiny_spec()).status_code == 403
    auth_client.post("/api/v1/sign-out")
    assert auth_client.get("/api/v1/jobs").status_code == 401


def get_cookie_status(client, cookie, method="GET"):
    headers = {"Cookie": f"{COOKIE_NAME}={cookie}"}
    return client.request(method, "/api/v1/jobs", headers=headers).status_code


@pytest.mark.parametrize(
    ("age_seconds", "expected"), [(14 * 86400 - 60, 200), (14 * 86400 + 60, 401)]
)
def test_cookie_expires_after_14_days(auth_client, monkeypatch, age_seconds, expected):
    signing_time = time.time() - age_seconds
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: signing_time)
        cookie = Authenticator(auth_client.app.state.settings).sign_cookie("write")
    assert get_cookie_status(auth_client, cookie) == expected


def test_cookie_is_bound_to_role_and_token(auth_client):
    cookie = Authenticator(auth_client.app.state.settings).sign_cookie("read")
    assert get_cookie_status(auth_client, cookie) == 200
    assert get_cookie_status(auth_client, cookie, "POST") == 403
    assert get_cookie_status(auth_client, cookie.replace("read", "write", 1), "POST") == 401
    assert get_cookie_status(create_client(token="s3cret", read_token="changed"), cookie) == 401


@pytest.mark.parametrize(
    "target", ["//evil.example", "/\\evil.example", "https://evil.example", "/\t/x"]
)
def test_sign_in_redirects_only_to_same_origin(auth_client, target):
    response = auth_client.post("/api/v1/sign-in", data={"token": "s3cret", "next": target})
    assert response.headers["location"] == "/"


def test_middleware_rejects_large_body(open_client):
    json_headers = {"Content-Type": "application/json"}
    for content in (b" " * 300_000, iter([b" " * 100_000] * 3)):
        response = open_client.post("/api/v1/jobs", content=content, headers=json_headers)
        assert (response.status_code, "256 KiB" in response.json()["detail"]) == (413, True)


def test_documentation_loads_only_local_assets(open_client):
    page = open_client.get("/docs")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assets = re.findall(r'(?:src|href)="([^"]+)"', page.text)
    assert len(assets) == 4
    assert all(url.startswith("docs/") and open_client.get(url).is_success for url in assets)


def test_sign_out_revokes_only_its_cookie_in_every_process(auth_client):
    authenticator = Authenticator(auth_client.app.state.settings)
    revoked, other = authenticator.sign_cookie("write"), authenticator.sign_cookie("write")
    for _ in range(2):
        headers = {"Cookie": f"{COOKIE_NAME}={revoked}"}
        assert auth_client.post("/api/v1/sign-out", headers=headers).status_code == 303
    restarted_client = create_client(token="s3cret")
    assert [get_cookie_status(restarted_client, c) for c in (revoked, other)] == [401, 200]


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({"Content-Type": "application/json"}, True),
        ({"Sec-Fetch-Site": "same-origin"}, True),
        ({"Content-Type": "application/json", "Sec-Fetch-Site": "same-site"}, False),
        ({"Content-Type": "application/json", "Origin": "http://other.example:8080"}, False),
        ({"Content-Type": "application/json", "Host": "lab.example:8000"}, False),
        # A form on another port of the same host could send these.
        ({"Content-Type": "text/plain; charset=utf-8"}, False),
        ({}, False),
    ],
)
def test_origin_check_behind_proxy_that_drops_port(auth_client, headers, is_allowed):
    forwarded = {"Host": "lab.example", "Origin": "http://lab.example:8080"}
    forwarded |= WRITE_HEADERS | {"X-Forwarded-For": "127.0.0.1"}
    response = auth_client.post("/api/v1/jobs/1/cancel", headers=forwarded | headers)
    assert response.status_code == (404 if is_allowed else 403)


@pytest.mark.parametrize("path", ["/lab/a@b/jobs/1", "/jobs/1"])
def test_base_path_applies_with_or_without_prefix_in_request(home, path):
    client = create_client(token="s3cret", base_path="/lab/a@b/")
    response = client.get(path, headers={"Accept": "text/html"})
    assert response.headers["location"] == "/lab/a@b/sign-in?next=%2Fjobs%2F1"


def test_middleware_rejects_prefix_that_is_not_a_path(open_client):
    response = open_client.get("/compare", headers={"X-Forwarded-Prefix": "//other.example"})
    assert (response.status_code, "location" in response.headers) == (400, False)
