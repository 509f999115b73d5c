import os
import re
import signal
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest
from bs4 import BeautifulSoup

from jsnorm.launcher.local import DEFAULT_PORT
from tests.dashboard.helpers import read_table
from tests.support.service import Command

pytestmark = pytest.mark.slow


def test_demo_prints_verdict_on_free_port_and_exits_cleanly(home, tmp_path):
    with ExitStack() as stack:
        with suppress(OSError):  # The port may be in use already.
            stack.enter_context(socket.create_server(("127.0.0.1", DEFAULT_PORT)))
        demo = Command(tmp_path / "log", os.environ, "demo")
        stack.callback(demo.stop)
        page_url = demo.wait_for_output(r"Dashboard: (\S+)\s+Press Ctrl-C")[1]
        assert httpx.URL(page_url).port != DEFAULT_PORT
        assert "15 of 15 runs" in demo.output
        assert "dataset=cifar10" in demo.output
        html = httpx.get(page_url, trust_env=False, timeout=120).text
        norms = ["batch", "js_batch", "r_layer"]
        page_rows = read_table(BeautifulSoup(html, "html.parser"))
        assert {norm: row[0] for norm, row in page_rows.items()} == dict.fromkeys(norms, "5")
        assert re.findall(r"^ *(\w+) +5 +\d+\.\d\d", demo.output, re.MULTILINE) == norms
        assert len(demo.list_descendants()) >= 3
        demo.stop(signal.SIGINT)
        assert demo.process.returncode == 0


def test_demo_interrupt_stops_processes_and_names_retry(home, tmp_path):
    demo = Command(tmp_path / "log", os.environ, "demo", "--port", 0)
    try:
        demo.wait_for_output(r"[1-9]\d* of 15 runs")
    finally:
        demo.stop(signal.SIGINT)
    assert demo.process.returncode == 130
    assert "jsnorm retry 1" in demo.output
    assert "Traceback" not in demo.output
