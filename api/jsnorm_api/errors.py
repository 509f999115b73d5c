"""Convert exceptions to error responses, all with one schema."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jsnorm.core.disk import create_disk_full_error, is_out_of_space
from jsnorm.core.errors import JsnormError, Problem
from jsnorm.schemas.validation import convert_validation_errors
from jsnorm.storage.database import is_disk_full, is_outage
from jsnorm.storage.disk_space import DATABASE_NAME, discard_failed_writes
from jsnorm_dashboard.app import render_error_page

logger = logging.getLogger(__name__)


class Failure(BaseModel):
    detail: str
    problems: list[Problem] = []


_STATUS_DESCRIPTIONS = {
    400: "The body or the Host header is invalid",
    401: "The token is missing or wrong",
    403: "The token is read-only, or the request comes from another site",
    404: "Not found",
    409: "The request conflicts with the stored state",
    413: "A size limit is exceeded",
    422: "Invalid input; `problems` has each field and its nearest valid value",
    503: "The database is unreachable",
    507: "The disk is full",
}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": Failure, "description": description}
    for status, description in _STATUS_DESCRIPTIONS.items()
}


def create_error_response(
    request: Request, error: JsnormError, headers: Mapping[str, str] | None = None
) -> Response:
    """Return an HTML page if the client accepts one, and JSON otherwise."""
    if accepts_html(request):
        return render_error_page(request, error.status, str(error))
    # json.dumps escapes lone surrogates in user input, which UTF-8 cannot encode.
    failure = {"detail": str(error), "problems": error.problems}
    return Response(json.dumps(failure), error.status, headers, "application/json")


def accepts_html(request: Request) -> bool:
    is_api = request.state.route_path.startswith("/api/")
    return not is_api and "text/html" in request.headers.get("accept", "")


def register_error_handlers(app: FastAPI) -> None:
    app.exception_handler(JsnormError)(create_error_response)
    for error_type in (DBAPIError, PoolTimeout):
        app.exception_handler(error_type)(create_database_error_response)

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        # The first element of each location is only "body" or "query".
        details = [detail | {"loc": detail["loc"][1:]} for detail in error.errors()]
        return create_error_response(request, convert_validation_errors(details))

    @app.exception_handler(HTTPException)
    def handle_http_error(request: Request, error: HTTPException) -> Response:
        return create_error_response(
            request, _create_error(error.detail, error.status_code), error.headers
        )

    @app.exception_handler(ClientDisconnect)
    def handle_dropped_upload(request: Request, _: ClientDisconnect) -> Response:
        return create_error_response(
            request, JsnormError("the connection closed during the upload")
        )

    @app.exception_handler(OSError)
    def handle_file_error(request: Request, error: OSError) -> Response:
        if not is_out_of_space(error):
            raise error
        logger.warning("a file write failed: %s", error)
        disk_full = create_disk_full_error("JSNORM_HOME or the artifacts", error.strerror)
        return create_error_response(request, disk_full)


def create_database_error_response(request: Request, error: Exception) -> Response:
    if not is_outage(error):
        logger.error("the database rejected a query", exc_info=error)
        message = "the database rejected a query, and may be damaged; see the API's log"
        return create_error_response(request, _create_error(message, 500))
    logger.warning("the database failed: %s", getattr(error, "orig", error))
    if is_disk_full(error):
        discard_failed_writes(request.app.state.database)
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        return create_error_response(request, create_disk_full_error(DATABASE_NAME, cause))
    unavailable = _create_error("the database is unreachable or busy; try again", 503)
    return create_error_response(request, unavailable, {"Retry-After": "2"})


def _create_error(message: str, status: int) -> JsnormError:
    error = JsnormError(message)
    error.status = status
    return error
