"""The dashboard in real Chromium, behind a real nginx with Debian's stock `proxy_params`."""

import re
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from jsnorm.client.client import Client
from tests.dashboard.conftest import WRITE_TOKEN
from tests.dashboard.helpers import build_results_csv
from tests.support.needs import require_program
from tests.support.servers import find_free_port, wait_until

pytestmark = pytest.mark.slow
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /user/stripped/ {{
            include /etc/nginx/proxy_params;
            proxy_set_header X-Forwarded-Prefix /user/stripped;
            proxy_pass {upstream}/;
        }}
        location /user/kept/ {{
            include /etc/nginx/proxy_params;
            proxy_set_header X-Forwarded-Prefix /user/kept;
            # A browser omits this header over plain HTTP, except to loopback.
            proxy_set_header Sec-Fetch-Site "";
            proxy_pass {upstream};
        }}
    }}
}}
"""


@pytest.fixture(scope="module")
def proxy_url(idle_service, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("nginx"), find_free_port()
    (directory / "nginx.conf").write_text(NGINX_CONFIG.format(port=port, upstream=idle_service.url))
    command = [require_program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: httpx.get(url, trust_env=False), ignoring=httpx.ConnectError)
            yield url
        finally:
            process.terminate()


@pytest.mark.parametrize("prefix", ["/user/stripped/", "/user/kept/"])
def test_dashboard_works_under_prefix_on_another_port(open_page, proxy_url, prefix):
    root_url = proxy_url + prefix
    page = open_page(root_url)  # A request outside the prefix fails the test.
    page.goto("upload")
    page.get_by_label("Token").fill(WRITE_TOKEN)
    page.keyboard.press("Enter")
    content = build_results_csv(["batch", "a"]).encode()
    file = {"name": "Proxied.csv", "mimeType": "text/csv", "buffer": content}
    page.get_by_label("Results file").set_input_files(file)
    page.get_by_role("button", name="Upload").click()
    expect(page.locator("h1")).to_have_text("Proxied")
    job = int(page.url.rpartition("/")[2])
    page.get_by_label("Baseline").first.select_option("a")
    with Client(root_url, WRITE_TOKEN) as client:
        summary = client.compare(job=job, baseline="a").summary
    expect(page.locator(".headline")).to_have_text(summary)

    for path in f"jobs/{job}", "", "leaderboard", "new", "storage":
        # Every attribute that starts with a slash is a URL.
        urls = re.findall(r'="(/[^"]*)"', page.request.get(path).text())
        assert urls
        assert [url for url in urls if not url.startswith(prefix)] == []

    page.goto("new")
    page.get_by_role("button", name="Submit job").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#heading .pill")).to_have_text("cancelled")
    page.get_by_role("link", name="API").click()
    expect(page.locator(".servers select")).to_have_value(prefix.rstrip("/"))
    page.go_back()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.context.cookies() == []
