"""A dataset's methods, ranked within each group of comparable results."""

from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response

from jsnorm.core.registries.tasks import get_task, list_tasks
from jsnorm.schemas.comparisons import LeaderboardEntry, list_task_metrics
from jsnorm.schemas.queries import LeaderboardQuery
from jsnorm.services import comparisons
from jsnorm.storage.job_data import load_group_members
from jsnorm.storage.jobs import get_job_names, list_dataset_tasks
from jsnorm_dashboard.charts.context import map_labels_to_norms
from jsnorm_dashboard.comparison_data import describe_protocol
from jsnorm_dashboard.palette import MAX_METHODS, Palette
from jsnorm_dashboard.rendering import open_read_transaction, parse_query, render_page

router = APIRouter()


@router.get("/leaderboard")
def show_leaderboard(request: Request) -> Response:
    query = parse_query(request, LeaderboardQuery)
    with open_read_transaction(request) as connection:
        query = _remove_foreign_metric(
            query, list_dataset_tasks(connection).get(query.dataset or "")
        )
        board = comparisons.build_leaderboard(connection, query)
        job_ids = {*m.jobs for group in board.groups for m in group.methods}
        job_names = get_job_names(connection, list(job_ids))
        derived_seeds = load_group_members(connection, list(job_ids))
    resolved_query = query.model_dump(exclude_defaults=True) | {"dataset": board.dataset}
    return render_page(
        request,
        "leaderboard.html",
        board=board,
        job_names=job_names,
        create_palette=lambda methods: Palette(
            (method.method for method in methods[:MAX_METHODS]),
            map_labels_to_norms(methods[:MAX_METHODS]),
        ),
        metrics=list_task_metrics(board.task, allow_normalized=False),
        query_string=urlencode(resolved_query),
        describe_protocol=partial(describe_protocol, derived_seeds=derived_seeds),
        create_position_formatter=_create_position_formatter,
    )


def _remove_foreign_metric(query: LeaderboardQuery, task: str | None) -> LeaderboardQuery:
    """The metric of another task remains selected after the dataset is changed."""
    known_metrics = {*definition.metrics for definition in list_tasks()}
    is_foreign = task and query.metric in known_metrics - set(get_task(task).metrics)
    return query.model_copy(update={"metric": None}) if is_foreign else query


def _create_position_formatter(methods: Sequence[LeaderboardEntry]) -> Callable[[float], str]:
    """Return a function that maps a score to a CSS percentage of the group's range."""
    values = [
        value for m in methods for value in (m.mean, m.ci_low, m.ci_high) if value is not None
    ]
    low, high = min(values, default=0), max(values, default=0)
    return lambda value: f"{(value - low) / (high - low):.1%}" if high > low else "50%"
