"""The service as users start it: the `jsnorm` command in a process of its own."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from jsnorm.client.client import Client
from jsnorm.core.settings import Settings
from tests.support.servers import wait_until

JSNORM_EXECUTABLE = str(Path(sys.executable).with_name("jsnorm"))


def create_tiny_spec(**changes):
    """Return a spec that runs in about a second."""
    return {
        "dataset": "digits",
        "model": "simple_cnn",
        "norms": ["batch", "instance"],
        "seeds": 2,
        "tune": False,
        "train": {"epochs": 1, "batch_size": 32, "images": [0, 64]},
        "evaluate": {"corruptions": ["contrast"], "severities": [3], "images": [0, 40]},
    } | changes


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """A long-lived command whose output goes to a file."""

    def __init__(self, log, env, *arguments, program=JSNORM_EXECUTABLE):
        self._log = log
        with log.open("w") as out:
            self.process = psutil.Popen(
                [program, *map(str, arguments)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_output(self, pattern):
        """Wait for a pattern in the output, and return its match."""

        def find_match():
            alive = self.process.poll() is None
            match = re.search(pattern, self.output)
            assert match or alive, self.output
            return match

        return wait_until(find_match, 300)

    def list_descendants(self, module=""):
        """List the processes below this one; with a module's name, those that run it."""
        processes = []
        with suppress(psutil.NoSuchProcess):
            for child in self.process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if not module or module in child.cmdline():
                        processes.append(child)
        return processes

    def kill(self):
        self.stop(signal.SIGKILL)

    def stop(self, signal_number=signal.SIGTERM):
        """Signal this process alone, and require that all it started ends too."""
        descendants = self.list_descendants()
        if self.process.poll() is None:
            self.process.send_signal(signal_number)
        self.process.wait(60)
        wait_until(lambda: not any(map(is_alive, descendants)), 30)


class Service(Command):
    """`jsnorm serve` with a home of its own. Keyword arguments are settings, such as `token`."""

    def __init__(self, home, workers=1, port=0, env=None, **settings):
        home.mkdir(parents=True, exist_ok=True)
        self.settings = Settings(home=home, **settings)
        variables = {f"JSNORM_{k.upper()}": str(v) for k, v in (settings | {"home": home}).items()}
        self.env = os.environ | variables | (env or {})
        super().__init__(
            home / "serve.log", self.env, "serve", "--port", port, "--workers", workers
        )
        self.url = self.wait_for_output(r"API at (http://\S+)")[1]
        token = settings.get("token")
        self.client = Client(self.url, token)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def run_cli(self, *arguments, **options):
        """Run a `jsnorm` command to its end, with this service's settings."""
        command = [JSNORM_EXECUTABLE, *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.stop()
