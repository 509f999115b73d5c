"""`jsnorm export` and `import`."""

from pathlib import Path
from typing import Annotated

import typer

from jsnorm.cli.connection import open_client
from jsnorm.cli.output import JsonFlag
from jsnorm.cli.results import create_repeatable_option, show_import, show_saved_file


def export_job(
    job: Annotated[int, typer.Argument(help="A finished job's id.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", dir_okay=False, help="By default jsnorm-job-JOB.zip."),
    ] = None,
    weights: Annotated[
        bool, typer.Option("--weights", help="Add the runs' weights and checkpoints.")
    ] = False,
) -> None:
    """Save a job's spec, results, curves and provenance as one archive."""
    with open_client() as client:
        show_saved_file(client.export_job(job, out or f"jsnorm-job-{job}.zip", weights=weights))


def import_job(
    file: Annotated[Path, typer.Argument(help="An archive from `jsnorm export`.")],
    name: Annotated[str | None, typer.Option(help="By default, the archived name.")] = None,
    tag: Annotated[list[str] | None, create_repeatable_option("--tag", "A further tag.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Store an archive as a finished job. Nothing in it is run."""
    with open_client() as client:
        show_import(client.import_job(file, name, tags=tag or ()), as_json)
