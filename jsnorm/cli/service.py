"""`jsnorm serve`, `worker` and `migrate`."""

import os
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from jsnorm.cli.output import console
from jsnorm.core.processes import build_module_command
lazy from jsnorm.client.client import Client
lazy from jsnorm.core.settings import load_settings
lazy from jsnorm.launcher.discovery import publish_service_url
lazy from jsnorm.launcher.local import run_local_service
lazy from jsnorm.storage.migrate import open_database

IDLE_TIMEOUT_SECONDS = 60
Port = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="By default 8000, or a free one if it is in use."),
]
Workers = Annotated[
    int | None,
    typer.Option(min=0, max=256, help="By default one per GPU, else one per core."),
]


def run_service(
    host: Annotated[str, typer.Option(help="Beyond loopback, needs JSNORM_TOKEN.")] = "127.0.0.1",
    port: Port = None,
    workers: Workers = None,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Stop after a minute with no unfinished job.")
    ] = False,
) -> None:
    """Run the API, the dashboard and workers until Ctrl-C."""
    settings = load_settings()
    with (
        suppress(KeyboardInterrupt),
        run_local_service(settings, host, port, workers, quiet=False) as service,
        publish_service_url(settings, service.url),
    ):
        console.print(f"Dashboard and API at {service.url}", soft_wrap=True)
        last_busy_time = time.monotonic()
        while time.monotonic() - last_busy_time < IDLE_TIMEOUT_SECONDS:
            time.sleep(1)
            service.check_processes()
            if not until_idle or _has_active_jobs(service.url):
                last_busy_time = time.monotonic()


def _has_active_jobs(url: str) -> bool:
    with Client(url) as client:
        return any(client.job_page(status=s, limit=1).total for s in ("queued", "running"))


def run_worker(
    device: Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    threads: Annotated[
        int | None, typer.Option(min=1, help="Unless OMP_NUM_THREADS is set; by default all.")
    ] = None,
    idle_timeout: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many seconds with no unfinished job.")
    ] = None,
) -> None:
    """Run one worker. On another host, set the database, broker and artifact URLs."""
    options = {"--device": device, "--threads": threads, "--idle-timeout": idle_timeout}
    arguments = [f"{name}={value}" for name, value in options.items() if value]
    os.execv(sys.executable, build_module_command("jsnorm_worker", *arguments))


def migrate_database() -> None:
    """Migrate the database to this version's schema. Services also do so when they start."""
    open_database(load_settings().database_url)
    console.print("The database is up to date.")
