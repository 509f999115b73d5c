"""Authentication by bearer token or signed cookie, with a write role and a read role."""

import hashlib
import hmac
import secrets
from contextlib import suppress
from typing import Literal

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from itsdangerous import BadSignature, TimestampSigner

from jsnorm.core.settings import Settings
from jsnorm.storage import sign_ins
from jsnorm.storage.database import Database
from jsnorm.storage.disk_space import write_with_reserve

Role = Literal["write", "read"]
COOKIE_NAME = "jsnorm_sign_in"
COOKIE_MAX_AGE_SECONDS = 14 * 24 * 3600


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._tokens: dict[Role, bytes] = {}
        if settings.token:
            self._tokens["write"] = settings.token.get_secret_value().encode()
        if settings.read_token:
            self._tokens["read"] = settings.read_token.get_secret_value().encode()
        # A role's token is its signing key, so changing the token invalidates its cookies.
        self._signers = {
            role: TimestampSigner(token, salt=COOKIE_NAME, digest_method=hashlib.sha256)
            for role, token in self._tokens.items()
        }

    @property
    def is_auth_disabled(self) -> bool:
        return not self._tokens

    async def get_request_role(self, request: Request) -> Role | None:
        if self.is_auth_disabled:
            return "write"
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.get_token_role(token)
        if (verified := self._verify_cookie(request)) is None:
            return None
        role, cookie_id = verified
        is_revoked = await run_in_threadpool(_is_revoked, request.app.state.database, cookie_id)
        return None if is_revoked else role

    def get_token_role(self, token: str) -> Role | None:
        for role, expected in self._tokens.items():
            if hmac.compare_digest(token.strip().encode(), expected):
                return role
        return None

    def sign_cookie(self, role: Role) -> str:
        """Return a cookie value with `role`, a random id, the time and a signature; no token."""
        return self._signers[role].sign(f"{role}:{secrets.token_hex(16)}").decode()

    def revoke_cookie(self, request: Request) -> None:
        """Invalidate the request's cookie, if it has a valid one, in every API process."""
        if verified := self._verify_cookie(request):
            _, cookie_id = verified
            write_with_reserve(
                request.app.state.database,
                lambda connection: sign_ins.revoke_cookie(
                    connection, cookie_id, COOKIE_MAX_AGE_SECONDS
                ),
            )

    def _verify_cookie(self, request: Request) -> tuple[Role, str] | None:
        """Return the role and the id of a cookie that has a valid signature and has not expired."""
        cookie = request.cookies.get(COOKIE_NAME, "")
        for role, signer in self._signers.items():
            with suppress(BadSignature):
                return role, signer.unsign(cookie, COOKIE_MAX_AGE_SECONDS).decode()
        return None


def _is_revoked(database: Database, cookie_id: str) -> bool:
    with database.read() as connection:
        return sign_ins.is_cookie_revoked(connection, cookie_id)
