"""`jsnorm results` and `import-results`, and the options that select results."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jsnorm.cli.connection import open_client
from jsnorm.cli.output import JsonFlag, console, error_console, print_message, show_json, show_table
from jsnorm.core.errors import InvalidInputError
lazy from jsnorm.client.files import select_format
lazy from jsnorm.client.results import RESULT_FORMAT_BY_SUFFIX
lazy from jsnorm.core.registries.tasks import list_tasks
lazy from jsnorm.core.wording import format_list, pluralize
lazy from jsnorm.schemas.comparisons import resolve_metric
lazy from jsnorm.schemas.results import ImportSummary, Result


def create_repeatable_option(name: str, help: str) -> Any:
    return typer.Option(name, help=f"{help} Repeatable.", show_default=False)


def resolve_format[Format](
    out: Path | None, formats: Mapping[str, Format], format: Format | None, as_json: bool
) -> Format | None:
    """Return the format of `out`, or else `format`. Reject options that contradict `out`."""
    if out is None:
        return format
    file_format = select_format(out, formats)
    if as_json or format not in (None, file_format):
        option = "--json" if as_json else f"--format {format}"
        raise InvalidInputError(f"{option} contradicts the extension of --out {out}")
    return file_format


def show_saved_file(path: Path) -> None:
    console.print(f"Saved {path}", soft_wrap=True)


Methods = Annotated[list[str] | None, create_repeatable_option("--method", "A label, or a norm.")]
Corruptions = Annotated[
    list[str] | None, create_repeatable_option("--corruption", "A name, a group or clean.")
]
Severities = Annotated[list[str] | None, create_repeatable_option("--severity", "From 1 to 5.")]


_DEFAULT_TABLE_ROWS = 100
_KEY_COLUMNS = {"job", "method", "seed", "corruption", "severity", "images"}


def list_results(
    jobs: Annotated[list[int] | None, typer.Argument(help="By default, all jobs.")] = None,
    dataset: Annotated[
        list[str] | None, create_repeatable_option("--dataset", "A dataset's name.")
    ] = None,
    model: Annotated[
        list[str] | None, create_repeatable_option("--model", "A model's name.")
    ] = None,
    method: Methods = None,
    seed: Annotated[list[str] | None, create_repeatable_option("--seed", "A run's seed.")] = None,
    corruption: Corruptions = None,
    severity: Severities = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add calibration bins and per-image correctness.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help=f"By default {_DEFAULT_TABLE_ROWS} in a table, else all."),
    ] = None,
    offset: int = 0,
    format: Annotated[
        Literal["csv", "parquet"] | None,
        typer.Option(help="Write all results to standard output. import-results reads them back."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", dir_okay=False, help="Save all to a .csv or .parquet file."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List results, one for each run and cell."""
    query: dict[str, Any] = {"job": jobs, "dataset": dataset, "model": model, "method": method}
    query |= {"seed": seed, "corruption": corruption, "severity": severity, "details": details}
    resolve_format(out, RESULT_FORMAT_BY_SUFFIX, format, as_json)
    if format == "parquet" and not out and sys.stdout.isatty():
        raise InvalidInputError("Parquet is binary; specify --out FILE.parquet")
    with open_client() as client:
        if out:
            show_saved_file(client.save_results(out, **query, limit=limit, offset=offset))
        elif as_json:
            separator = "["
            for result in client.iter_results(**query, limit=limit, offset=offset):
                sys.stdout.write(f"{separator}\n  {result.model_dump_json()}")
                separator = ","
            print("[]" if separator == "[" else "\n]")
        elif format:
            client.export_results(sys.stdout.buffer, format, **query, limit=limit, offset=offset)
        else:
            page = client.get_result_page(
                **query, limit=limit or _DEFAULT_TABLE_ROWS, offset=offset
            )
            show_table(_build_result_rows(page.results))
            if page.total > len(page.results):
                error_console.print(
                    f"{len(page.results):,} of {page.total:,}; `--format csv` gives all."
                )


def _build_result_rows(results: list[Result]) -> list[dict[str, Any]]:
    """Return the key columns, and the primary metric of each task that has results."""
    rows = [result.model_dump() for result in results]
    primary_metrics = dict.fromkeys(resolve_metric(task.name, None) for task in list_tasks())
    metrics = [m for m in primary_metrics if any(row.get(m.name) is not None for row in rows)]
    return [
        {column: value for column, value in row.items() if column in _KEY_COLUMNS}
        | {m.title + " (%)" * m.percent: m.format_value(row.get(m.name)) for m in metrics}
        for row in rows
    ]


def import_results(
    file: Annotated[
        Path, typer.Argument(help="A CSV, .xlsx, JSON or Parquet file, or - for standard input.")
    ],
    name: Annotated[str | None, typer.Option(help="By default, the file's.")] = None,
    tag: Annotated[
        list[str] | None, create_repeatable_option("--tag", "A tag for the job.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="If the file specifies none.")] = None,
    origin: Annotated[
        Literal["external", "published"],
        typer.Option(help="published: scored on the dataset's published corruptions."),
    ] = "external",
    images: Annotated[
        int | None, typer.Option(help="The number of test images, if the file specifies none.")
    ] = None,
    unit: Annotated[
        Literal["fraction", "percent"] | None,
        typer.Option(help="The unit of scores with no percent sign."),
    ] = None,
    severity: Annotated[
        int | None, typer.Option(min=1, max=5, help="The severity, if the file specifies none.")
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="The metric of a table with a column for each corruption, such as error."
        ),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(help="The worksheet, if several hold results.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Store results that were computed elsewhere as a finished job."""
    source = sys.stdin.buffer.read() if str(file) == "-" else file
    with open_client() as client:
        job = client.import_results(
            source,
            name,
            tags=tag or (),
            dataset=dataset,
            origin=origin,
            images=images,
            unit=unit,
            severity=severity,
            metric=metric,
            sheet=sheet,
        )
    show_import(job, as_json)


def show_import(job: ImportSummary, as_json: bool) -> None:
    if as_json:
        show_json(job)
        return
    for note in job.notes:
        error_console.print(note)
    description = f"{pluralize(job.results, 'result')} of {format_list(job.methods)}"
    print_message(f"Job {job.id} holds {description}. `jsnorm compare {job.id}` tests them.")
