"""Start the API and workers as child processes, restart them when they exit, and stop them."""

import errno
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import httpx

from jsnorm.core.errors import ForbiddenError, UnavailableError
from jsnorm.core.host_lease import acquire_host_lease
from jsnorm.core.processes import EXIT_CONFIG_ERROR, build_module_command
from jsnorm.core.settings import Settings, is_loopback
from jsnorm.launcher.workers import plan_workers

DEFAULT_PORT = 8000


def open_listener(settings: Settings, host: str, port: int | None) -> socket.socket:
    """Listen on `port`. If it is None, use `DEFAULT_PORT`, or a free port if that is in use."""
    if not is_loopback(host) and settings.token is None:
        raise ForbiddenError(f"host {host!r} is not a loopback address: set JSNORM_TOKEN first")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, DEFAULT_PORT if port is None else port), family=family
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise UnavailableError(f"cannot listen on {host}: {error.strerror}") from None
        if port is not None:
            raise UnavailableError(f"port {port} is in use; choose another with --port") from None
        return open_listener(settings, host, 0)
    # Connections inherit this. Without it a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


STOP_TIMEOUT_SECONDS = 10
MAX_EARLY_EXITS = 5
EARLY_EXIT_SECONDS = 20


@dataclass
class _ChildProcess:
    """A child that stops when its standard input closes, however this process ends."""

    role: str
    command: list[str]
    listener: socket.socket | None = None
    process: subprocess.Popen[bytes] = field(init=False)
    _early_exit_count: int = 0

    def __post_init__(self) -> None:
        self._start_time = time.monotonic()
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[self.listener.fileno()] if self.listener else [],
            start_new_session=True,  # Ctrl-C reaches only this process, which stops the rest.
        )

    def restart_if_exited(self) -> bool:
        """Return False after a configuration error or more than `MAX_EARLY_EXITS` early exits."""
        if self.process.poll() is None:
            return True
        is_early = time.monotonic() - self._start_time < EARLY_EXIT_SECONDS
        self._early_exit_count = self._early_exit_count + 1 if is_early else 0
        if self.process.returncode == EXIT_CONFIG_ERROR or self._early_exit_count > MAX_EARLY_EXITS:
            return False
        self.process.communicate()
        self.__post_init__()
        return True

    def stop(self, deadline: float) -> None:
        try:
            self.process.communicate(timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class LocalService:
    def __init__(self, url: str) -> None:
        self.url = url
        self.processes: list[_ChildProcess] = []

    def check_processes(self) -> None:
        """Restart exited processes. Raise `UnavailableError` if one cannot start."""
        for child in self.processes:
            if not child.restart_if_exited():
                raise UnavailableError(f"the {child.role} cannot start; see the error above")

    def wait_until_healthy(self) -> None:
        with httpx.Client(trust_env=False, timeout=0.5) as http:
            while True:
                self.check_processes()
                try:
                    http.get(f"{self.url}/api/v1/health")
                    return
                except httpx.TransportError:  # The port is already open, so this is no busy loop.
                    continue


@contextmanager
def run_local_service(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int | None = 0,
    workers: int | None = None,
    quiet: bool = True,
) -> Iterator[LocalService]:
    """Run a service during the block, which should call `check_processes` periodically."""
    settings.home.mkdir(parents=True, exist_ok=True, mode=0o700)
    if settings.database_url.endswith(quote(str(settings.home / "jsnorm.db"))):
        acquire_host_lease(settings.home)  # This process exits last, and releases its children's.
    flags = ["--quiet"] if quiet else []
    with open_listener(settings, host, port) as listener:
        service = LocalService(get_listener_url(listener))
        try:
            api_command = build_module_command("jsnorm_api", "--socket", listener.fileno(), *flags)
            service.processes.append(_ChildProcess("API", api_command, listener))
            for device, thread_count in plan_workers(workers):
                worker_arguments = [
                    "--device",
                    device,
                    "--threads",
                    thread_count,
                    "--with-parent",
                    *flags,
                ]
                service.processes.append(
                    _ChildProcess(
                        "worker", build_module_command("jsnorm_worker", *worker_arguments)
                    )
                )
            service.wait_until_healthy()
            yield service
        finally:
            for child in service.processes:
                child.process.terminate()
            deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
            for child in service.processes:
                child.stop(deadline)
