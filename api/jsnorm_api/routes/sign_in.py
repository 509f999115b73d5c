"""The targets of the dashboard's sign-in and sign-out forms."""

import re
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Request
from fastapi.responses import RedirectResponse

from jsnorm_api.access import COOKIE_MAX_AGE_SECONDS, COOKIE_NAME, Authenticator
from jsnorm_api.dependencies import SettingsDep

router = APIRouter(include_in_schema=False)
# Browsers read "//" and "/\" as the start of another host.
_SAME_ORIGIN_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.post("/sign-in")
def sign_in(
    request: Request,
    settings: SettingsDep,
    token: Annotated[str, Form()] = "",
    next: Annotated[str, Form()] = "/",
) -> RedirectResponse:
    next_path = next if _SAME_ORIGIN_PATH.fullmatch(next) else "/"
    authenticator = Authenticator(settings)
    if (role := authenticator.get_token_role(token)) is None:
        return RedirectResponse(f"/sign-in?{urlencode({'next': next_path, 'failed': 1})}", 303)
    authenticator.revoke_cookie(request)
    response = RedirectResponse(next_path, 303)
    # Lax, so that a shared link opens signed in. No GET changes anything.
    response.set_cookie(
        COOKIE_NAME,
        authenticator.sign_cookie(role),
        max_age=COOKIE_MAX_AGE_SECONDS,
        path=request.state.base_path or "/",
        httponly=True,
        samesite="lax",
        secure=request.headers.get("origin", str(request.url)).startswith("https:"),
    )
    return response


@router.post("/sign-out")
def sign_out(request: Request, settings: SettingsDep) -> RedirectResponse:
    Authenticator(settings).revoke_cookie(request)
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE_NAME, request.state.base_path or "/")
    return response
