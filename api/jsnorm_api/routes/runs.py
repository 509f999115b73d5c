"""One run's record and weights."""

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from jsnorm.schemas.jobs import RunDetail
from jsnorm.services.runs import stream_weights
from jsnorm.storage.runs import get_run_detail
from jsnorm_api.dependencies import ArtifactsDep, DatabaseDep, Id
from jsnorm_api.streaming import DownloadResponse

router = APIRouter(prefix="/runs", tags=["runs"])
_BINARY_MEDIA_TYPE = "application/octet-stream"


@router.get("/{run_id}")
def get_run(run_id: Id, database: DatabaseDep) -> RunDetail:
    with database.read() as connection:
        return get_run_detail(connection, run_id)


@router.get(
    "/{run_id}/weights",
    response_class=StreamingResponse,
    responses={200: {"content": {_BINARY_MEDIA_TYPE: {}}}},
)
def get_weights(run_id: Id, database: DatabaseDep, artifacts: ArtifactsDep) -> StreamingResponse:
    """Download the trained weights as safetensors."""
    chunks = stream_weights(database, artifacts, run_id)
    return DownloadResponse(chunks, _BINARY_MEDIA_TYPE, f"run-{run_id}.safetensors")
