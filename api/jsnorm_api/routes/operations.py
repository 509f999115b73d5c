"""Health, readiness, metrics, workers and storage."""

from typing import Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from jsnorm.core.disk import DiskFullError, check_free_space
from jsnorm.core.errors import UnavailableError
from jsnorm.schemas.jobs import WorkerView
from jsnorm.schemas.usage import StorageUsage
from jsnorm.services import weights
from jsnorm.storage.disk_space import check_database_space
from jsnorm.storage.workers import list_live_workers
from jsnorm_api.dependencies import ArtifactsDep, DatabaseDep, Id, ReconcilerDep, SettingsDep
from jsnorm_api.metrics import render_metrics

router = APIRouter(tags=["operations"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/health")
async def health() -> Health:
    """The process responds. Needs no token."""
    return Health()


@router.get("/health/ready")
def ready(
    settings: SettingsDep, database: DatabaseDep, artifacts: ArtifactsDep, reconciler: ReconcilerDep
) -> Health:
    """The database and the broker respond too, and no disk is full. Needs no token."""
    try:
        check_database_space(database)
        artifacts.check_free_space()
        check_free_space(settings.home, "JSNORM_HOME")
    except DiskFullError as error:
        raise UnavailableError(str(error)) from None
    database.check_connection()
    if not reconciler.broker_reachable:
        raise UnavailableError("the broker is unreachable; jobs are accepted, and wait for it")
    return Health()


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(database: DatabaseDep, reconciler: ReconcilerDep) -> Response:
    """Metrics for Prometheus."""
    with database.read() as connection:
        text = render_metrics(connection, reconciler.broker_reachable)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/workers")
def list_workers(database: DatabaseDep) -> list[WorkerView]:
    with database.read() as connection:
        return list_live_workers(connection)


@router.get("/storage")
def measure_storage(database: DatabaseDep, artifacts: ArtifactsDep) -> StorageUsage:
    """The size of the stored files, and of each job's weights."""
    return weights.measure_storage(database, artifacts)


@router.delete("/jobs/{job_id}/weights", status_code=204)
def delete_weights(job_id: Id, database: DatabaseDep, artifacts: ArtifactsDep) -> None:
    """Delete a finished job's weights. Its results stay, and other jobs keep their copies."""
    weights.delete_weights(database, artifacts, job_id)
