"""The comparison of one or more jobs' methods, as a page and as an offline report."""

from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, get_args
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from markupsafe import Markup
from sqlalchemy import Connection

from jsnorm.core.errors import InvalidInputError
from jsnorm.reporting.rendering import render_tables
from jsnorm.reporting.tables import build_comparison_table
from jsnorm.schemas.comparisons import (
    CORRECTION_TITLES,
    ChartData,
    list_task_metrics,
    resolve_metric,
)
from jsnorm.schemas.jobs import ACTIVE_STATUSES, JobSummary
from jsnorm.schemas.queries import CompareQuery, TableFormat, TestName
from jsnorm.services.job_changes import has_unknown_origin
from jsnorm.services.jobs import load_job_summaries
from jsnorm.storage.job_data import load_job_layouts
from jsnorm.storage.jobs import get_method_norms, get_stored_spec, has_stored_weights
from jsnorm.storage.runs import list_running_runs
from jsnorm_dashboard import assets
from jsnorm_dashboard.comparison_data import load_comparison_data
from jsnorm_dashboard.comparison_filters import (
    CheckboxGroup,
    build_corruption_filter,
    build_method_filter,
)
from jsnorm_dashboard.follow_ups import FollowUp, RelatedJob, load_related_jobs, suggest_follow_ups
from jsnorm_dashboard.formats import pluralize_samples
from jsnorm_dashboard.rendering import Id, open_read_transaction, parse_query, render_page

router = APIRouter()
MAX_LISTED_RUNS = 6
MARGINS = (0.001, 0.0025, 0.005, 0.01, 0.02)
TEST_LABELS: dict[TestName, str] = {
    "auto": "Automatic",
    "paired_t": "Paired t",
    "welch": "Welch's t",
    "wilcoxon": "Wilcoxon",
    "permutation": "Permutation",
    "bootstrap": "Bootstrap",
    "friedman": "Friedman",
}


@router.get("/jobs/{job_id}")
def show_job(request: Request, job_id: Id) -> Response:
    return _render_comparison(request, parse_query(request, CompareQuery, job=[job_id]))


@router.get("/compare")
def show_comparison(request: Request) -> Response:
    if not request.query_params.get("job"):
        return RedirectResponse("/")
    return _render_comparison(request, parse_query(request, CompareQuery))


def _render_comparison(request: Request, query: CompareQuery) -> Response:
    with open_read_transaction(request) as connection:
        jobs = load_job_summaries(connection, query.job)
        state = "-".join(str(count) for job in jobs for count in job.run_counts.values())
        # A polling page sends its state. Until a run's status changes, the results are the same.
        is_unchanged = request.headers.get("x-page-state") == state
        all_rows = request.query_params.get("rows") == "all"
        related_jobs = load_related_jobs(connection, jobs[0].id) if len(jobs) == 1 else []
        context = (
            {}
            if is_unchanged
            else _load_results_context(connection, query, jobs, related_jobs, all_rows)
        )
        running = list_running_runs(connection, query.job, MAX_LISTED_RUNS)
        has_weights = len(jobs) == 1 and has_stored_weights(connection, jobs[0].id)
        editable_layouts = {
            job.id: layouts
            for job in jobs
            if job.kind == "import"
            and has_unknown_origin((layouts := load_job_layouts(connection, job.id)).values())
        }
    return render_page(
        request,
        "comparison.html",
        jobs=jobs,
        is_active=any(job.status in ACTIVE_STATUSES for job in jobs),
        state=state,
        is_unchanged=is_unchanged,
        running=running,
        related_jobs=related_jobs,
        has_weights=has_weights,
        editable_image_counts={
            job_id: next((layout[0].images for layout in layouts.values()), None)
            for job_id, layouts in editable_layouts.items()
        },
        query=query,
        query_string=_format_query(query),
        **context,
    )


def _load_results_context(
    connection: Connection,
    query: CompareQuery,
    jobs: list[JobSummary],
    related_jobs: list[RelatedJob],
    all_rows: bool,
) -> dict[str, Any]:
    # Outside the try block: an unknown metric is an invalid URL, not a failed comparison.
    metric = resolve_metric(jobs[0].task, query.metric)
    results = error_message = control_data = None
    try:
        results = control_data = load_comparison_data(connection, query, all_rows)
    except InvalidInputError as error:
        # Load the default comparison, so that the controls can still change the query.
        error_message = str(error)
        with suppress(InvalidInputError):
            control_data = load_comparison_data(
                connection, CompareQuery(job=query.job), all_rows=False
            )
    follow_ups = []
    if results and len(jobs) == 1 and (spec := get_stored_spec(connection, jobs[0].id)):
        has_control = any(related.is_control for related in related_jobs)
        follow_ups = suggest_follow_ups(
            jobs[0].id, spec, results.chart_context.comparison, has_control
        )
    return {
        "results": results,
        "error_message": error_message,
        "follow_ups": [(item, _format_follow_up_query(query, item)) for item in follow_ups],
        "control_data": control_data and control_data.chart_context,
        "filters": control_data
        and _describe_filters(connection, query, control_data.chart_context.evidence),
        "metrics": list_task_metrics(jobs[0].task),
        "selected_metric": metric,
        "samples": pluralize_samples(jobs[0].task),
        "tests": TEST_LABELS,
        "corrections": CORRECTION_TITLES,
        "margins": sorted({*MARGINS, query.margin}),
    }


def _describe_filters(
    connection: Connection, query: CompareQuery, evidence: ChartData
) -> dict[str, list[CheckboxGroup]]:
    norms = get_method_norms(connection, query.job)
    return {
        "corruption": build_corruption_filter(evidence.corruptions, query.corruption),
        "method": build_method_filter(evidence.baselines, norms, query.method),
    }


def _format_query(query: CompareQuery, **changes: Any) -> str:
    fields = query.model_dump(exclude_defaults=True, exclude={"by"}) | changes
    return urlencode(fields, doseq=True)


def _format_follow_up_query(query: CompareQuery, follow_up: FollowUp) -> str:
    """A follow-up opens with the same query, whose filter must not hide the new method."""
    methods = query.method and [*query.method, *filter(None, [follow_up.new_method])]
    return f"?{_format_query(query, job=[], method=methods)}".removesuffix("?")


@router.get("/report")
def download_report(request: Request) -> Response:
    """Return the whole comparison as one self-contained HTML file."""
    query = parse_query(request, CompareQuery)
    with open_read_transaction(request) as connection:
        results = load_comparison_data(connection, query, all_rows=True)
    table = build_comparison_table(results.chart_context.comparison)
    response = render_page(
        request,
        "report.html",
        results=results,
        jobs=results.chart_context.comparison.jobs,
        tables={
            table_format: _encode_data_url(render_tables(table, table_format))
            for table_format in get_args(TableFormat)
        },
        read_static_file=lambda name: Markup(assets.list_static_files()[name].read_text("utf-8")),
        created_at=datetime.now(UTC),
        offline=True,
    )
    name = f"jsnorm-report-{'-'.join(map(str, query.job[:10]))}.html"
    response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
    return response


def _encode_data_url(text: str) -> str:
    return f"data:application/octet-stream;base64,{b64encode(text.encode()).decode()}"
