"""`jsnorm compare`, `leaderboard`, `figure` and `report`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jsnorm.cli.connection import open_client
from jsnorm.cli.output import JsonFlag, error_console, print_message, show_json
from jsnorm.cli.results import (
    Corruptions,
    Methods,
    Severities,
    create_repeatable_option,
    resolve_format,
    show_saved_file,
)
from jsnorm.cli.verdicts import show_comparison, show_tables
from jsnorm.core.errors import create_unknown_name_error
lazy from jsnorm.client.files import write_atomically
lazy from jsnorm.reporting.paper_table import build_paper_table
lazy from jsnorm.reporting.rendering import TABLE_FORMAT_BY_SUFFIX, render_tables
lazy from jsnorm.reporting.tables import Table, build_comparison_tables, build_leaderboard_table
lazy from jsnorm.schemas.comparisons import VERDICTS, Comparison
lazy from jsnorm.schemas.queries import CompareQuery, PrintOptions, TableFormat

EXIT_UNMET_EXPECTATION = 6

Jobs = Annotated[list[int], typer.Argument(help="One or more job ids.")]
Baseline = Annotated[
    str | None, typer.Option(help="A label or a norm; by default batch, or the first method.")
]
Dataset = Annotated[str | None, typer.Option(help="One of the jobs' further test sets.")]
Metric = Annotated[
    str | None,
    typer.Option(help="A metric of the task, such as error or mce; by default its primary one."),
]
Reference = Annotated[str | None, typer.Option(help="The method, or alexnet, that normalizes mCE.")]
Test = Annotated[
    str, typer.Option(help="auto, paired_t, welch, wilcoxon, permutation, bootstrap, friedman.")
]
Correction = Annotated[str, typer.Option(help="holm, or bh for Benjamini-Hochberg.")]
Margin = Annotated[float, typer.Option(help="Equivalence margin; 0.005 is 0.5 points.")]
Format = Annotated[
    Literal["csv", "markdown", "latex"] | None, typer.Option(help="Print the table in this format.")
]
TablePath = Annotated[
    Path | None,
    typer.Option("--out", "-o", dir_okay=False, help="Save the table to a .tex, .md or .csv file."),
]
TextWidth = Annotated[
    float | None,
    typer.Option(help="The document's text width in TeX points; by default 345, as in article."),
]


def _build_compare_query(context: typer.Context) -> CompareQuery:
    """Collect the command's parameters that are fields of `CompareQuery`."""
    parameters = context.params | {"job": context.params["jobs"]}
    return CompareQuery.parse_parameters(
        {name: value for name, value in parameters.items() if name in CompareQuery.model_fields}
    )


def _write_tables(
    tables: Sequence[Table], format: TableFormat, text_width: float, out: Path | None
) -> None:
    text = render_tables(tables, format, text_width)
    if out is None:
        sys.stdout.write(text)
        return
    with write_atomically(out) as file:
        file.write(text.encode())
    show_saved_file(out)


def compare_methods(
    context: typer.Context,
    jobs: Jobs,
    baseline: Baseline = None,
    dataset: Dataset = None,
    method: Methods = None,
    metric: Metric = None,
    reference: Reference = None,
    corruption: Corruptions = None,
    severity: Severities = None,
    test: Test = "auto",
    correction: Correction = "holm",
    margin: Margin = 0.005,
    by: Annotated[
        list[str] | None, create_repeatable_option("--by", "corruption, group or severity.")
    ] = None,
    expect: Annotated[
        list[str] | None,
        create_repeatable_option(
            "--expect", f"Exit with {EXIT_UNMET_EXPECTATION} unless every verdict is among these."
        ),
    ] = None,
    layout: Annotated[
        Literal["summary", "paper"],
        typer.Option(help="paper: columns for the clean data, each corruption and the mean."),
    ] = "summary",
    format: Format = None,
    out: TablePath = None,
    text_width: TextWidth = None,
    as_json: JsonFlag = False,
) -> None:
    """Test each method against a baseline, with the seed as the unit."""
    for verdict in set(expect or ()) - set(VERDICTS):
        raise create_unknown_name_error("verdict", verdict, VERDICTS)
    query = _build_compare_query(context)
    options = PrintOptions.parse_parameters({"text_width": text_width})
    format = resolve_format(out, TABLE_FORMAT_BY_SUFFIX, format, as_json)
    with open_client() as client:

        def compare(query: CompareQuery) -> Comparison:
            return client.compare(**dict(query))

        if layout == "paper":
            comparison, *tables = build_paper_table(query, compare)
        else:
            comparison = compare(query)
            tables = build_comparison_tables(comparison, query.by) if format else []
    if as_json:
        show_json(comparison)
    elif format:
        _write_tables(tables, format, options.text_width, out)
    elif tables:
        show_tables(tables)
        for note in comparison.notes:
            print_message(f"Note: {note}", "yellow")
        print_message(str(comparison), "bold")
    else:
        show_comparison(comparison)
    verdicts = {difference.verdict for difference in comparison.comparisons}
    if expect and not (verdicts and verdicts <= set(expect)):
        error_console.print(f"Not every verdict is {' or '.join(expect)}.")
        raise typer.Exit(EXIT_UNMET_EXPECTATION)


def show_leaderboard(
    dataset: Annotated[str | None, typer.Argument(help="By default the latest job's.")] = None,
    metric: Metric = None,
    limit: Annotated[int, typer.Option(help="The maximum methods in a group.")] = 100,
    format: Format = None,
    out: TablePath = None,
    text_width: TextWidth = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank a dataset's methods, each among those scored on the same cells."""
    options = PrintOptions.parse_parameters({"text_width": text_width})
    format = resolve_format(out, TABLE_FORMAT_BY_SUFFIX, format, as_json)
    with open_client() as client:
        board = client.leaderboard(dataset, metric, limit)
    tables = [build_leaderboard_table(board, group) for group in board.groups]
    if as_json:
        show_json(board)
    elif format:
        _write_tables(tables, format, options.text_width, out)
    else:
        show_tables(tables)


def save_figure(
    context: typer.Context,
    jobs: Jobs,
    chart: Annotated[
        str,
        typer.Argument(
            help="Of the comparison: differences, gains, heat-map, severity, seeds, sweep, tuning, "
            "stream, clean or reliability. Of a run: loss, accuracy, running-mean, running-var, "
            "lambda or shrink."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", dir_okay=False, help=".pdf, .svg or .png; by default jsnorm-CHART.pdf."
        ),
    ] = None,
    view: Annotated[str | None, typer.Option(help="An entry of the chart's menu.")] = None,
    hide: Annotated[
        list[str] | None,
        create_repeatable_option("--hide", "A method that is tested but not drawn."),
    ] = None,
    run: Annotated[int | None, typer.Option(help="The run, for a run's chart.")] = None,
    beside: Annotated[int | None, typer.Option(help="The run that is drawn beside it.")] = None,
    caption: Annotated[bool, typer.Option(help="Explain the chart in a line below it.")] = True,
    text_width: TextWidth = None,
    baseline: Baseline = None,
    dataset: Dataset = None,
    method: Methods = None,
    metric: Metric = None,
    reference: Reference = None,
    corruption: Corruptions = None,
    severity: Severities = None,
    test: Test = "auto",
    correction: Correction = "holm",
    margin: Margin = 0.005,
) -> None:
    """Save a chart of the dashboard at print size. This needs the extra `figures`."""
    options: dict[str, Any] = dict(_build_compare_query(context))
    options |= {"view": view, "hide": hide, "run": run, "beside": beside}
    options |= {"caption": caption, "text_width": text_width}
    with open_client() as client:
        show_saved_file(
            client.save_figure(chart=chart, path=out or f"jsnorm-{chart}.pdf", **options)
        )


def save_report(
    context: typer.Context,
    jobs: Jobs,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", dir_okay=False, help="By default jsnorm-report-JOB.html."),
    ] = None,
    baseline: Baseline = None,
    dataset: Dataset = None,
    method: Methods = None,
    metric: Metric = None,
    reference: Reference = None,
    corruption: Corruptions = None,
    severity: Severities = None,
    test: Test = "auto",
    correction: Correction = "holm",
    margin: Margin = 0.005,
) -> None:
    """Save a comparison with all its charts as one HTML file that opens offline."""
    query = _build_compare_query(context)
    out = out or Path(f"jsnorm-report-{'-'.join(map(str, jobs[:10]))}.html")
    with open_client() as client:
        show_saved_file(client.save_report(path=out, **dict(query)))
