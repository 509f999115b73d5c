"""Significance tests and leaderboards, as JSON or as tables."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from jsnorm.reporting.paper_table import build_paper_table
from jsnorm.reporting.rendering import TABLE_FORMATS, render_tables
from jsnorm.reporting.tables import Table, build_comparison_tables, build_leaderboard_table
from jsnorm.schemas.comparisons import Comparison, Leaderboard
from jsnorm.schemas.queries import (
    LeaderboardQuery,
    PrintOptions,
    TableFormat,
    TableQuery,
)
from jsnorm.services import comparisons
from jsnorm_api.dependencies import DatabaseDep

router = APIRouter(tags=["results"])
_TABLE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "content": {
            table_format.media_type: {"schema": {"type": "string"}}
            for table_format in TABLE_FORMATS.values()
        }
    }
}


class CompareRequest(TableQuery):
    format: Literal["json", TableFormat] = "json"
    evidence: bool = False


class LeaderboardRequest(PrintOptions, LeaderboardQuery):
    format: Literal["json", TableFormat] = "json"


@router.get("/compare", response_model=Comparison, responses=_TABLE_RESPONSES)
def compare(
    query: Annotated[CompareRequest, Query()], database: DatabaseDep
) -> Comparison | Response:
    """Test each method against the baseline, with the seed as the unit.

    `evidence` adds the data of the dashboard's charts. A table has the breakdowns that `by`
    requests, or else the overall comparison; `layout=paper` is the table of a paper.
    """
    with database.read() as connection:
        if query.format == "json":
            return comparisons.compare_jobs(connection, query, query.evidence)
        if query.layout == "paper":
            tables = [build_paper_table(query, partial(comparisons.compare_jobs, connection))[1]]
        else:
            tables = build_comparison_tables(comparisons.compare_jobs(connection, query), query.by)
    name = "comparison" + "-paper" * (query.layout == "paper")
    name += f"-by-{'-'.join(query.by)}" if query.by else ""
    return _create_table_response(tables, query.format, query.text_width, name)


@router.get("/leaderboard", response_model=Leaderboard, responses=_TABLE_RESPONSES)
def leaderboard(
    query: Annotated[LeaderboardRequest, Query()], database: DatabaseDep
) -> Leaderboard | Response:
    """Rank a dataset's methods, each among those that were scored on the same cells."""
    with database.read() as connection:
        ranking = comparisons.build_leaderboard(connection, query)
    if query.format == "json":
        return ranking
    tables = [build_leaderboard_table(ranking, group) for group in ranking.groups]
    return _create_table_response(tables, query.format, query.text_width, "leaderboard")


def _create_table_response(
    tables: Sequence[Table], format: TableFormat, text_width: float, name: str
) -> Response:
    table_format = TABLE_FORMATS[format]
    headers = {"Content-Disposition": f'attachment; filename="{name}{table_format.suffix}"'}
    return Response(
        render_tables(tables, format, text_width),
        media_type=table_format.media_type,
        headers=headers,
    )
