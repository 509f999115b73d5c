"""Alembic's entry point, used by `open_database` and by the `alembic` command."""

from alembic import context
from sqlalchemy import Connection

from jsnorm.core.settings import load_settings
from jsnorm.storage import tables
from jsnorm.storage.database import Database


def run_migrations(connection: Connection) -> None:
    context.configure(
        connection=connection,
        target_metadata=tables.metadata,
        render_as_batch=True,
        transactional_ddl=True,
    )
    context.run_migrations()


if shared_connection := context.config.attributes.get("connection"):
    run_migrations(shared_connection)
else:
    with Database(load_settings().database_url).write() as new_connection:
        run_migrations(new_connection)
