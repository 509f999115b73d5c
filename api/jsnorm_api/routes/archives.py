"""Export a job as one archive, and import such an archive."""

from io import FileIO
from tempfile import NamedTemporaryFile
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from jsnorm.schemas.results import ImportOptions, ImportSummary
from jsnorm.schemas.validation import Tag, Text
from jsnorm.services.archives import exporting, importing
from jsnorm_api.dependencies import ArtifactsDep, DatabaseDep, Id, SettingsDep
from jsnorm_api.streaming import DownloadResponse

router = APIRouter(tags=["jobs"])
_MEDIA_TYPE = "application/zip"
_FILE = {"schema": {"type": "string", "format": "binary"}}


@router.get(
    "/jobs/{job_id}/archive",
    response_class=Response,
    responses={200: {"content": {_MEDIA_TYPE: _FILE}}},
)
def export_archive(
    job_id: Id,
    settings: SettingsDep,
    database: DatabaseDep,
    artifacts: ArtifactsDep,
    weights: Annotated[bool, Query(description="Add the runs' weights and checkpoints.")] = False,
) -> Response:
    """Download a finished job's spec, results, curves and provenance as one zip file."""
    chunks = exporting.export_archive(database, artifacts, settings, job_id, weights)
    return DownloadResponse(chunks, _MEDIA_TYPE, f"jsnorm-job-{job_id}.zip")


@router.post(
    "/archives",
    status_code=201,
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/octet-stream": _FILE}}
    },
)
async def import_archive(
    request: Request,
    response: Response,
    settings: SettingsDep,
    database: DatabaseDep,
    artifacts: ArtifactsDep,
    name: Annotated[Text, Query(description="By default, the archived name.")] = "",
    tag: Annotated[tuple[Tag, ...], Query(max_length=20, description="Further tags.")] = (),
) -> ImportSummary:
    """Store the body, an archive of at most 4 GiB, as a finished job. Nothing in it is run."""
    options = ImportOptions(name=name, tag=list(tag))
    # The system's temporary directory may be a tmpfs, so the upload goes to JSNORM_HOME.
    settings.home.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=settings.home, prefix=".upload-") as upload:
        async for chunk in request.stream():
            upload.write(chunk)
        upload.flush()
        imported = await run_in_threadpool(
            importing.import_archive,
            database,
            artifacts,
            settings.home,
            FileIO(upload.name),
            options,
        )
    response.headers["Location"] = f"/api/v1/jobs/{imported.id}"
    return imported
