"""Middleware that checks each request's host, origin, token and size, and sets security headers."""

import socket
from ipaddress import ip_address
from urllib.parse import quote, urlencode

from fastapi import HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jsnorm.core.errors import ForbiddenError, JsnormError, TooLargeError, UnauthorizedError
from jsnorm.core.settings import Settings, is_loopback
from jsnorm.spec.documents import MAX_SPEC_BYTES
from jsnorm_api.access import Authenticator
from jsnorm_api.errors import accepts_html, create_database_error_response, create_error_response
from jsnorm_api.proxy import apply_base_path, is_same_origin

MIB = 1024 * 1024
BODY_LIMITS = {
    "/api/v1/imports": 64 * MIB,
    "/api/v1/archives": 4096 * MIB,
    "/api/v1/checkpoints": 4096 * MIB,
}
"""In bytes, by path prefix. Any other body is limited to `MAX_SPEC_BYTES`."""
PUBLIC_PATHS = {
    "/api/v1/health",
    "/api/v1/health/ready",
    "/api/v1/sign-in",
    "/api/v1/sign-out",
    "/sign-in",
}
PUBLIC_PREFIX = "/static/"
READ_ONLY_POST_PATHS = {"/api/v1/jobs/preview"}
SECURITY_HEADERS = {
    # Plotly and Swagger UI set styles inline; scripts come from files only.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # After a sign-out, the Back button must not find a response in the browser's cache.
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._base_path = settings.base_path
        self._authenticator = Authenticator(settings)
        self._hosts = {name.strip().lower() for name in settings.allowed_hosts.split(",")} - {""}
        if not self._authenticator.is_auth_disabled:
            self._hosts.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
                if headers.get("location", "").startswith("/"):
                    headers["location"] = request.state.base_path + headers["location"]
            await send(message)

        request = Request(scope)
        request.state.role = None
        request.state.body_limits = BODY_LIMITS
        request.state.needs_token = not self._authenticator.is_auth_disabled
        try:
            apply_base_path(request, self._base_path)
            limit = _get_body_limit(request.state.route_path)
            self._check_host_and_origin(request)
            await self._check_role(request)
            if int(request.headers.get("content-length", 0)) > limit:
                raise TooLargeError(_format_size_error(limit))
        except JsnormError as error:
            return await _create_rejection(request, error)(scope, receive, send_with_headers)
        except (DBAPIError, PoolTimeout) as error:  # The cookie's revocation is unknown.
            return await create_database_error_response(request, error)(
                scope, receive, send_with_headers
            )
        return await self._app(scope, _limit_body_size(receive, limit), send_with_headers)

    def _check_host_and_origin(self, request: Request) -> None:
        host = request.headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # DNS rebinding needs a host name, so an IP address is safe.
        is_allowed_address = not self._authenticator.is_auth_disabled and _is_ip_address(name)
        if not (is_loopback(name) or is_allowed_address or name in self._hosts):
            raise JsnormError(f"the host {name[:100]!r} is not among JSNORM_ALLOWED_HOSTS")
        origin = request.headers.get("origin")
        is_cross_origin = origin is not None and not is_same_origin(request, origin)
        if is_cross_origin and request.method not in ("GET", "HEAD"):
            raise ForbiddenError("cross-origin requests are not allowed")

    async def _check_role(self, request: Request) -> None:
        path = request.state.route_path
        if path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIX):
            return
        request.state.role = role = await self._authenticator.get_request_role(request)
        if role is None:
            raise UnauthorizedError("this service needs its token: set JSNORM_TOKEN, or sign in")
        if (
            role == "read"
            and request.method not in ("GET", "HEAD")
            and path not in READ_ONLY_POST_PATHS
        ):
            raise ForbiddenError("this token is read-only")


def _get_body_limit(path: str) -> int:
    limits = (size for prefix, size in BODY_LIMITS.items() if path.startswith(prefix))
    return next(limits, MAX_SPEC_BYTES)


def _is_ip_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _create_rejection(request: Request, error: JsnormError) -> Response:
    if not isinstance(error, UnauthorizedError):
        return create_error_response(request, error)
    if accepts_html(request):
        requested_path = f"{quote(request.state.route_path)}?{request.url.query}".removesuffix("?")
        return RedirectResponse(f"/sign-in?{urlencode({'next': requested_path})}", 303)
    return create_error_response(request, error, {"WWW-Authenticate": "Bearer"})


def _format_size_error(limit: int) -> str:
    size = f"{limit // MIB} MiB" if limit >= MIB else f"{limit // 1024} KiB"
    return f"the body is larger than the limit of {size}"


def _limit_body_size(receive: Receive, limit: int) -> Receive:
    """Enforce the limit on a body that does not declare its length."""
    received_bytes = 0

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > limit:
            # FastAPI turns any other exception raised while it reads a body into a 400.
            raise HTTPException(413, _format_size_error(limit))
        return message

    return receive_within_limit
