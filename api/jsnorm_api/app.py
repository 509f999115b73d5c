"""Assemble the API, its documentation and the dashboard."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Security
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.security import HTTPBearer

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.disk import release_reserve
from jsnorm.core.settings import Settings
from jsnorm.storage.database import Database, get_sqlite_path
from jsnorm.storage.migrate import open_database
from jsnorm_api.documentation import mount_documentation
from jsnorm_api.errors import ERROR_RESPONSES, register_error_handlers
from jsnorm_api.guard import SecurityMiddleware
from jsnorm_api.metrics import RequestTimer
from jsnorm_api.reconciler import Reconciler
from jsnorm_api.routes import (
    archives,
    checkpoints,
    compare,
    figures,
    imports,
    jobs,
    operations,
    plugins,
    results,
    runs,
    sign_in,
)
from jsnorm_dashboard.app import mount_dashboard

_ROUTE_MODULES = (
    jobs,
    runs,
    results,
    compare,
    figures,
    imports,
    archives,
    checkpoints,
    plugins,
    operations,
    sign_in,
)


def _open_database_and_broker(
    settings: Settings, wait_for_database: bool
) -> tuple[Database, Reconciler]:
    """Open the database and the broker. SQLite needs space for that, also on a full disk."""
    if path := get_sqlite_path(settings.database_url):
        path.parent.mkdir(parents=True, exist_ok=True)
    with release_reserve(path.parent) if path else nullcontext():
        database = open_database(settings.database_url, wait_for_database)
        return database, Reconciler(settings, database)


def create_app(settings: Settings, wait_for_database: bool = False) -> FastAPI:
    database, reconciler = _open_database_and_broker(settings, wait_for_database)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with reconciler.run_in_background():
            yield
        database.engine.dispose()

    app = FastAPI(
        title="jsnorm",
        summary="Does this normalization layer really make my model more robust?",
        description="Accuracies and their differences are fractions. Image ranges are half-open.",
        version=version("jsnorm"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.state.settings = settings
    app.state.database = database
    app.state.artifacts = Artifacts(settings)
    app.state.reconciler = reconciler

    # SecurityMiddleware checks the token; this only declares it in the OpenAPI document.
    token = Security(HTTPBearer(auto_error=False, description="JSNORM_TOKEN, where one is set."))
    api = APIRouter(prefix="/api/v1", responses=ERROR_RESPONSES, dependencies=[token])
    for module in _ROUTE_MODULES:
        api.include_router(module.router)
    app.include_router(api)
    mount_documentation(app)
    mount_dashboard(app)
    register_error_handlers(app)
    app.add_middleware(GZipMiddleware, minimum_size=32 * 1024, compresslevel=1)
    app.add_middleware(SecurityMiddleware, settings=settings)
    app.add_middleware(RequestTimer)
    return app
