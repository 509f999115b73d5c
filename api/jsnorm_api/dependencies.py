"""Route dependencies: the application's shared objects, and bounded path parameters."""

from typing import Annotated, Any

from fastapi import Depends, Header, Path, Request

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.settings import Settings
from jsnorm.schemas.validation import MAX_ID, Text
from jsnorm.storage.database import Database
from jsnorm_api.reconciler import Reconciler


def _create_state_dependency(name: str) -> Any:
    async def get_state_attribute(request: Request) -> Any:
        return getattr(request.app.state, name)

    return Depends(get_state_attribute)


SettingsDep = Annotated[Settings, _create_state_dependency("settings")]
DatabaseDep = Annotated[Database, _create_state_dependency("database")]
ArtifactsDep = Annotated[Artifacts, _create_state_dependency("artifacts")]
ReconcilerDep = Annotated[Reconciler, _create_state_dependency("reconciler")]

Id = Annotated[int, Path(ge=0, le=MAX_ID, examples=[1])]
IdempotencyKey = Annotated[
    Text | None, Header(description="A repeat with the same key returns the first job.")
]
