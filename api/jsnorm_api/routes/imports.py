"""Import third-party results."""

from io import BytesIO
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from jsnorm.core.errors import InvalidInputError
from jsnorm.reporting.archive import is_job_archive
from jsnorm.schemas.results import ImportOptions, ImportSummary
from jsnorm.services import imports
from jsnorm.services.archives.importing import import_archive
from jsnorm_api.dependencies import ArtifactsDep, DatabaseDep, IdempotencyKey, SettingsDep

router = APIRouter(tags=["results"])
_EXAMPLE = """method,seed,corruption,severity,accuracy
batch,0,fog,3,0.712
batch,1,fog,3,0.698
batch,2,fog,3,0.705
mine,0,fog,3,0.741
mine,1,fog,3,0.733
mine,2,fog,3,0.731
"""
_BODY = {
    "required": True,
    "content": {
        "text/csv": {"schema": {"type": "string"}, "example": _EXAMPLE},
        "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": {
            "schema": {"type": "string", "format": "binary"}
        },
    },
}


async def _read_body(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InvalidInputError(
            "send the file itself as the body, as `curl --data-binary @FILE` does"
        )
    return await request.body()


@router.post("/imports", status_code=201, openapi_extra={"requestBody": _BODY})
def import_results(
    options: Annotated[ImportOptions, Query()],
    body: Annotated[bytes, Depends(_read_body)],
    response: Response,
    settings: SettingsDep,
    database: DatabaseDep,
    artifacts: ArtifactsDep,
    idempotency_key: IdempotencyKey = None,
) -> ImportSummary:
    """Store a CSV, .xlsx or JSON file, or a job's archive, as a finished job.

    It may have a row for each result, as an export has, or a column for each corruption.
    A file holds at most 64 MiB and 1,000,000 results. If any row is invalid, nothing is stored.
    """
    if is_job_archive(file := BytesIO(body)):
        imported = import_archive(
            database, artifacts, settings.home, file, options, idempotency_key
        )
    else:
        imported = imports.import_results(database, settings, body, options, idempotency_key)
    response.headers["Location"] = f"/api/v1/jobs/{imported.id}"
    return imported
