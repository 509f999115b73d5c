"""The ids of sign-in cookies that were revoked before their expiry."""

from sqlalchemy import Connection, delete, exists, select

from jsnorm.storage.database import insert_if_missing, now
from jsnorm.storage.tables import revoked_sign_ins


def revoke_cookie(connection: Connection, cookie_id: str, max_age_seconds: float) -> None:
    """Record `cookie_id` until it expires, and delete the records of expired cookies."""
    connection.execute(delete(revoked_sign_ins).where(revoked_sign_ins.c.expires_at < now()))
    statement = insert_if_missing(connection, revoked_sign_ins)
    connection.execute(statement.values(cookie_id=cookie_id, expires_at=now() + max_age_seconds))


def is_cookie_revoked(connection: Connection, cookie_id: str) -> bool:
    query = select(exists().where(revoked_sign_ins.c.cookie_id == cookie_id))
    return bool(connection.scalar(query))
