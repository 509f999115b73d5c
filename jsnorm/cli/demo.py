"""`jsnorm demo`: an end-to-end example on data that needs no download."""

import shlex
import shutil
import sys
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from jsnorm.cli.connection import connect_or_start_service
from jsnorm.cli.output import console
from jsnorm.cli.run import follow_job
from jsnorm.cli.service import Port
lazy from jsnorm.core.settings import load_settings
lazy from jsnorm.launcher.discovery import publish_service_url


def run_demo(
    exit_after: Annotated[
        bool, typer.Option("--exit", help="End after the verdict; do not keep the dashboard up.")
    ] = False,
    port: Port = None,
) -> None:
    """Compare three norms over five seeds on corrupted digits."""
    console.print(
        "Tuning and training three norms, and testing five seeds each on corrupted digits."
    )
    with ExitStack() as stack:
        connection = stack.enter_context(connect_or_start_service(workers=None, port=port))
        job = connection.client.submit("demo")
        console.print(f"Watch it at {job.url}", soft_wrap=True)
        follow_job(connection, job)
        # `make demo` runs this from a virtual environment that is not on the PATH.
        program = "jsnorm" if shutil.which("jsnorm") else shlex.quote(sys.argv[0])
        console.print("\nThe same on CIFAR-10, which it downloads (170 MB):")
        console.print(f"  {program} run demo --set dataset=cifar10", soft_wrap=True)
        if exit_after and connection.owns_service:
            console.print(f"\nThe dashboard was at {job.url}. To restart it:", soft_wrap=True)
            console.print(f"  {program} serve", soft_wrap=True)
            return
        console.print(f"\nDashboard: {job.url}", soft_wrap=True)
        if connection.owns_service:
            stack.enter_context(publish_service_url(load_settings(), connection.client.url))
            console.print("Press Ctrl-C to stop.")
            with suppress(KeyboardInterrupt):
                while True:
                    time.sleep(1)
                    connection.check_processes()
