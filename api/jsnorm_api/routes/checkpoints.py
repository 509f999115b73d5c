"""Upload, list and delete checkpoints."""

import pathlib
from hashlib import sha256
from tempfile import NamedTemporaryFile
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.concurrency import run_in_threadpool

from jsnorm.schemas.records import Checkpoint
from jsnorm.services import checkpoints
from jsnorm.spec.checkpoint import NAME_PATTERN, CheckpointSpec
from jsnorm.storage import checkpoints as stored_checkpoints
from jsnorm_api.dependencies import ArtifactsDep, DatabaseDep, SettingsDep

router = APIRouter(prefix="/checkpoints", tags=["checkpoints"])

CheckpointName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["my-resnet"])]
FILE_BODY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.post(
    "", status_code=201, openapi_extra={"requestBody": {"required": True, "content": FILE_BODY}}
)
async def add_checkpoint(
    spec: Annotated[CheckpointSpec, Query()],
    request: Request,
    settings: SettingsDep,
    database: DatabaseDep,
    artifacts: ArtifactsDep,
) -> Checkpoint:
    """Store the body, a safetensors file. `jsnorm checkpoints add` converts and checks one."""
    hasher = sha256()
    # The system's temporary directory may be a tmpfs, so the upload goes to JSNORM_HOME.
    settings.home.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=settings.home, prefix=".upload-") as upload:
        async for chunk in request.stream():
            hasher.update(chunk)
            upload.write(chunk)
        upload.flush()
        path, digest = pathlib.Path(upload.name), hasher.hexdigest()
        return await run_in_threadpool(
            checkpoints.add_checkpoint, database, artifacts, spec, path, digest
        )


@router.get("")
def list_checkpoints(database: DatabaseDep) -> list[Checkpoint]:
    with database.read() as connection:
        return list(stored_checkpoints.list_checkpoints(connection).values())


@router.get("/{name}")
def get_checkpoint(name: CheckpointName, database: DatabaseDep) -> Checkpoint:
    with database.read() as connection:
        return checkpoints.get_checkpoint(connection, name)


@router.delete("/{name}", status_code=204)
def delete_checkpoint(name: CheckpointName, database: DatabaseDep, artifacts: ArtifactsDep) -> None:
    """Delete a checkpoint. Its results remain, and active jobs that use it finish."""
    checkpoints.delete_checkpoint(database, artifacts, name)
