"""Mount the dashboard on the API, and render the sign-in and error pages."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from jsnorm_dashboard import assets
from jsnorm_dashboard.pages import (
    comparison,
    data,
    jobs,
    leaderboard,
    new_job,
    point_gallery,
    run,
    segmentation,
    storage,
)
from jsnorm_dashboard.rendering import render_page

_ROUTE_MODULES = (
    jobs,
    new_job,
    comparison,
    segmentation,
    run,
    leaderboard,
    data,
    point_gallery,
    storage,
    assets,
)
_ERROR_TITLES = {404: "Not found", 422: "Invalid URL parameters"}


def mount_dashboard(app: FastAPI) -> None:
    """Add the pages and their static files."""
    for module in _ROUTE_MODULES:
        app.include_router(module.router, include_in_schema=False)
    app.add_api_route("/sign-in", show_sign_in_form, include_in_schema=False)


def show_sign_in_form(request: Request, next: str = "/", failed: str = "") -> Response:
    """The form posts to the API, which validates the token and `next` and sets the cookie."""
    if not request.state.needs_token:
        return RedirectResponse("/")
    return render_page(request, "sign_in.html", next=next, failed=bool(failed))


def render_error_page(request: Request, status: int, message: str) -> Response:
    title = _ERROR_TITLES.get(status) or HTTPStatus(status).phrase
    return render_page(request, "error.html", status, title=title, code=status, message=message)
