"""Stored results, one for each run and cell."""

from collections.abc import Generator
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from jsnorm.reporting.parquet import PARQUET_MEDIA_TYPE
from jsnorm.schemas.queries import ResultsQuery
from jsnorm.schemas.results import ResultPage
from jsnorm.services.results import export_csv, export_parquet, load_result_page
from jsnorm_api.dependencies import DatabaseDep
from jsnorm_api.streaming import DownloadResponse, spool_chunks

router = APIRouter(tags=["results"])
_MEDIA_TYPES = {"csv": "text/csv", "parquet": PARQUET_MEDIA_TYPE}
_CSV_EXAMPLE = """job,run,method,seed,corruption,severity,images,accuracy,...
1,1,batch,0,fog,3,10000,0.8127,...
"""


class ResultsRequest(ResultsQuery):
    format: Literal["json", "csv", "parquet"] = "json"


@router.get(
    "/results",
    response_model=ResultPage,
    responses={200: {"content": {"text/csv": {"example": _CSV_EXAMPLE}, PARQUET_MEDIA_TYPE: {}}}},
)
def list_results(
    query: Annotated[ResultsRequest, Query()], database: DatabaseDep
) -> ResultPage | Response:
    """Filter results. JSON is paginated; CSV streams them all, and `/imports` reads it back.

    Parquet also has each run's hyperparameters and cost.
    """
    if query.format == "json":
        return load_result_page(database, query)
    chunks: Generator[str | bytes] = (
        export_csv(database, query) if query.format == "csv" else export_parquet(database, query)
    )
    if database.path and database.has_blocking_reads:
        chunks = spool_chunks(chunks, database.path.parent)
    return DownloadResponse(chunks, _MEDIA_TYPES[query.format], f"results.{query.format}")
