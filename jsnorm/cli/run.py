"""`jsnorm run`, `retry` and `presets`: start a job, wait for it and print its comparison."""

from collections.abc import Callable
from typing import Annotated

import typer

from jsnorm.cli.connection import (
    ServiceConnection,
    connect_or_start_service,
    ensure_background_service,
)
from jsnorm.cli.jobs import JobId
from jsnorm.cli.output import JsonFlag, console, error_console, show_json, show_table
from jsnorm.cli.service import Workers
from jsnorm.cli.verdicts import show_comparison
from jsnorm.core.errors import JobFailed
lazy from jsnorm.client.client import Client
lazy from jsnorm.client.job import Job
lazy from jsnorm.presets import list_presets, read_preset
lazy from jsnorm.schemas.jobs import JobPreview
lazy from jsnorm.spec import parse_spec
lazy from jsnorm.spec.documents import apply_overrides, load_spec, parse_assignment

Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not wait.")]


def run_job(
    spec: Annotated[str, typer.Argument(help="A YAML or JSON file, or a preset's name.")],
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="For example train.epochs=3; repeatable."),
    ] = None,
    detach: Detach = False,
    workers: Workers = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a job on the running service, or else on one started for it."""
    job_spec = parse_spec(
        apply_overrides(load_spec(spec), dict(map(parse_assignment, changes or [])))
    )

    def submit_job(client: Client) -> Job:
        _print_preview(client.preview(job_spec))
        return client.submit(job_spec)

    _start_and_follow_job(submit_job, detach, workers, as_json)


def _print_preview(preview: JobPreview) -> None:
    if preview.optimizers:
        error_console.print(
            f"Runs: {preview.reused_runs:,} reused, {preview.trained_runs:,} to train. "
            f"Optimizer: {', '.join(preview.optimizers)}."
        )
    if preview.tuning_runs:
        extension_count = preview.max_tuning_runs - preview.tuning_runs
        error_console.print(
            f"Tuning runs: {preview.reused_tuning_runs:,} reused, "
            f"{preview.tuning_runs - preview.reused_tuning_runs:,} to train"
            + f", and up to {extension_count:,} more if the grid is extended"
            * bool(extension_count)
            + "."
        )


def retry_job(
    job: JobId, detach: Detach = False, workers: Workers = None, as_json: JsonFlag = False
) -> None:
    """Rerun a job's failed and cancelled runs."""
    _start_and_follow_job(lambda client: client.job(job).retry(), detach, workers, as_json)


def show_presets(
    name: Annotated[str | None, typer.Argument(help="Print this preset's YAML.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the presets that `jsnorm run` accepts by name."""
    if name is None:
        show_table([{"name": n, "description": d} for n, d in list_presets().items()], as_json)
    else:
        print(read_preset(name), end="")


def _start_and_follow_job(
    start_job: Callable[[Client], Job], detach: bool, workers: int | None, as_json: bool
) -> None:
    if detach:
        ensure_background_service(workers)
    with connect_or_start_service(workers) as connection:
        job = start_job(connection.client)
        error_console.print(f"Job {job.id}: {job.url}")
        if detach:
            show_json(job.summary()) if as_json else console.print(job.id)
        else:
            follow_job(connection, job, as_json)


def follow_job(connection: ServiceConnection, job: Job, as_json: bool = False) -> None:
    """Show progress, then the comparison. Raise `JobFailed` if any run failed."""
    try:
        job.wait(on_poll=connection.check_processes)
    except KeyboardInterrupt:
        if connection.owns_service:
            job.cancel()
            error_console.print(f"Stopped. `jsnorm retry {job.id}` resumes the job.")
        else:
            error_console.print(f"The job continues. `jsnorm cancel {job.id}` stops it.")
        raise
    comparison = job.compare()
    show_json(comparison) if as_json else show_comparison(comparison)
    if failed_count := (summary := job.summary()).run_counts["failed"]:
        raise JobFailed(
            f"{failed_count} of job {job.id}'s runs failed; first error: {summary.error}"
        )
