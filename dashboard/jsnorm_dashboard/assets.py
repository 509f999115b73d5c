"""Static files. Their URLs contain a content hash, so browsers may cache them indefinitely."""

from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from jsnorm.core.errors import NotFoundError

router = APIRouter()
# Some systems map .js to text/plain, which browsers do not execute.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@cache
def list_static_files() -> dict[str, Path]:
    plotly = find_spec("plotly")  # Importing it is slow.
    assert plotly
    assert plotly.origin
    script = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    static_paths = sorted((Path(__file__).parent / "static").iterdir())
    return {path.name: path for path in (script, *static_paths) if path.suffix in _MEDIA_TYPES}


@cache
def _compute_version() -> str:
    digest = sha256()
    for path in list_static_files().values():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def get_static_url(name: str) -> str:
    return f"/static/{_compute_version()}/{name}"


@router.get("/static/{version}/{name}")
def get_static_file(version: str, name: str) -> FileResponse:
    if name not in list_static_files():
        raise NotFoundError(f"there is no static file {name!r}")
    cache_control = (
        "public, max-age=31536000, immutable" if version == _compute_version() else "no-cache"
    )
    path = list_static_files()[name]
    return FileResponse(
        path, headers={"Cache-Control": cache_control}, media_type=_MEDIA_TYPES[path.suffix]
    )
