"""Swagger UI at /docs, from files that ship in packages, so that it works offline."""

from importlib.resources import files

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles


def mount_documentation(app: FastAPI) -> None:
    app.mount("/docs/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    app.mount("/docs/static", StaticFiles(packages=[("jsnorm_api", "static")]))
    # FastAPI's own page has an inline script, which the Content-Security-Policy forbids.
    page = files("jsnorm_api").joinpath("static/docs.html").read_text("utf-8")

    @app.get("/docs", include_in_schema=False)
    def get_documentation() -> HTMLResponse:
        return HTMLResponse(page)
