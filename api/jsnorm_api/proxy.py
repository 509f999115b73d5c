"""Serve behind a reverse proxy that adds a path prefix or drops the port from `Host`."""

import re
from urllib.parse import quote, unquote

from fastapi import Request

from jsnorm.core.errors import JsnormError

_BASE_PATH = re.compile(r"(/[^/]+)*")
# A page can post these to another origin without a CORS preflight, which this service never grants.
_PREFLIGHT_FREE_TYPES = (
    "",
    "text/plain",
    "application/x-www-form-urlencoded",
    "multipart/form-data",
)
_FORM_PATHS = ("/api/v1/sign-in", "/api/v1/sign-out")


def apply_base_path(request: Request, configured_path: str) -> None:
    """Set ASGI's `root_path`, whether or not the proxy has stripped the prefix from the path.

    Also set `state.base_path`, the prefix in URL encoding, and `state.route_path`, the rest.
    """
    path = request.scope["path"]
    request.state.base_path, request.state.route_path = "", path
    stated_path = configured_path or request.headers.get("x-forwarded-prefix", "")
    if not _BASE_PATH.fullmatch(prefix := unquote(stated_path).rstrip("/")):
        raise JsnormError(f"X-Forwarded-Prefix {stated_path[:100]!r} is not a path such as /jsnorm")
    if not prefix:
        return
    if f"{path}/".startswith(f"{prefix}/"):
        path = path.removeprefix(prefix) or "/"
    request.state.base_path, request.state.route_path = quote(prefix, safe="/@"), path
    request.scope.update(root_path=prefix, path=prefix + path)


def is_same_origin(request: Request, origin: str) -> bool:
    host, origin = request.headers.get("host", "").lower(), origin.lower()
    if origin in (f"http://{host}", f"https://{host}"):
        return True
    # Browsers send this header only over HTTPS or to loopback.
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    if "x-forwarded-for" not in request.headers:
        return False
    # The proxy may have dropped the port. Accept only what a page on another port cannot send.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    needs_preflight = request.method != "POST" or media_type not in _PREFLIGHT_FREE_TYPES
    has_same_name = re.fullmatch(rf"https?://{re.escape(host)}:[0-9]+", origin) is not None
    return has_same_name and (needs_preflight or request.state.route_path in _FORM_PATHS)
