"""Real Redis and PostgreSQL servers, each with its own port and directory."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from uuid import uuid4

import psycopg
import redis

from tests.support.needs import require_program, skip_or_fail


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=120, ignoring=()):
    """Return the condition's first true value. The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
        except ignoring:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)


class Redis:
    """Keeps nothing on disk, so a restart empties it."""

    def __init__(self):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [require_program("redis-server"), *options], stdout=subprocess.DEVNULL
        )
        with redis.Redis.from_url(self.url) as client:
            wait_until(client.ping, ignoring=redis.ConnectionError)

    def stop(self):
        self.process.kill()
        self.process.wait()

    close = stop


def require_postgres_program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    path = debian[-1] if debian else shutil.which(name)
    return str(path) if path else skip_or_fail("PostgreSQL is not installed")


class Postgres:
    def __init__(self):
        initdb = require_postgres_program("initdb")
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="jsnorm-postgres-"))
        # PostgreSQL does not run as root.
        self._as_user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if self._as_user:
            shutil.chown(self.directory, "nobody")
        options = ["--username=jsnorm", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        assert self._launch(initdb, "-D", self.directory, *options).wait() == 0
        self.start()

    def _launch(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, cwd=self.directory, **quiet, **self._as_user)

    def _get_url(self, database):
        return f"postgresql://jsnorm@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self._get_url("postgres"), autocommit=True) as connection:
            return connection.execute(statement)

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.directory]
        self.process = self._launch(
            require_postgres_program("postgres"), "-D", self.directory, *options
        )
        wait_until(lambda: self.execute("SELECT 1"), ignoring=psycopg.OperationalError)

    def stop(self):
        """Stop at once, as in a crash; the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def create_database(self):
        """Return the URL of an empty database."""
        name = f"test_{uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self._get_url(name)

    def close(self):
        self.stop()
        shutil.rmtree(self.directory)
