"""Connect to the running service, or start one for the duration of a command."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jsnorm.core.errors import UnavailableError
from jsnorm.core.processes import build_module_command
lazy from jsnorm.client.client import Client
lazy from jsnorm.core.settings import load_settings
lazy from jsnorm.launcher.discovery import find_service
lazy from jsnorm.launcher.local import run_local_service


class ServiceConnection:  # Not a data class, which would load `Client` to read its annotation.
    def __init__(
        self, client: Client, owns_service: bool, check_processes: Callable[[], None] = lambda: None
    ) -> None:
        self.client = client
        self.owns_service = owns_service
        """Whether the service stops when this command exits."""
        self.check_processes = check_processes
        """Restarts an owned service's exited processes; call it while waiting."""


@contextmanager
def connect_or_start_service(
    workers: int | None, port: int | None = 0
) -> Iterator[ServiceConnection]:
    settings = load_settings()
    if url := find_service(settings):
        with Client(url) as client:
            yield ServiceConnection(client, owns_service=False)
    else:
        with (
            run_local_service(settings, port=port, workers=workers) as service,
            Client(service.url) as client,
        ):
            yield ServiceConnection(
                client, owns_service=True, check_processes=service.check_processes
            )


@contextmanager
def open_client() -> Iterator[Client]:
    """Yield a client for a command that needs no worker."""
    with connect_or_start_service(workers=0) as connection:
        yield connection.client


def ensure_background_service(workers: int | None) -> None:
    """Unless a service is running, start one that outlives this command and ends once idle."""
    settings = load_settings()
    if find_service(settings):
        return
    settings.home.mkdir(parents=True, exist_ok=True, mode=0o700)
    log_path = settings.home / "service.log"
    with log_path.open("ab") as log:
        options = [] if workers is None else ["--workers", workers]
        command = build_module_command("jsnorm", "serve", "--until-idle", *options)
        service = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    while not find_service(settings):
        if service.poll() is not None:
            raise UnavailableError(f"the service did not start; see {log_path}")
        time.sleep(0.1)
