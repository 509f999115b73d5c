import subprocess

import pytest
from alembic.autogenerate import compare_metadata
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

from jsnorm.core.errors import ConflictError, UnavailableError
from jsnorm.storage.migrate import begin_schema_change, open_database
from jsnorm.storage.tables import metadata
from tests.support.scored_jobs import create_scored_job
from tests.support.servers import find_free_port
from tests.support.service import JSNORM_EXECUTABLE

pytestmark = pytest.mark.slow


def test_migrations_match_table_definitions(database):
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_table_rebuild_keeps_referencing_rows(database):
    def count_scores():
        with database.read() as connection:
            return connection.scalar(text("SELECT count(*) FROM scores"))

    create_scored_job(database)
    with (
        begin_schema_change(database) as connection,
        Operations(MigrationContext.configure(connection)).batch_alter_table("methods") as table,
    ):
        table.alter_column("model", nullable=False)
    assert count_scores() == 6
    with database.write() as connection:
        connection.execute(text("DELETE FROM jobs"))
    assert count_scores() == 0


def test_migrate_allows_concurrent_processes(database_url, monkeypatch):
    monkeypatch.setenv("JSNORM_DATABASE_URL", database_url)
    processes = [
        subprocess.Popen([JSNORM_EXECUTABLE, "migrate"], stdout=subprocess.DEVNULL)
        for _ in range(4)
    ]
    assert [process.wait() for process in processes] == [0] * 4


def test_open_database_rejects_newer_schema(database, database_url, home, monkeypatch):
    with database.write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(ConflictError, match="newer than this program"):
        open_database(database_url)
    monkeypatch.setenv("JSNORM_DATABASE_URL", database_url)
    command = [JSNORM_EXECUTABLE, "serve", "--port", "0", "--workers", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 4
    assert "newer than this program" in result.stderr


def test_open_database_error_omits_password():
    with pytest.raises(UnavailableError, match="cannot open the database") as error:
        open_database(f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/none")
    assert "hunter2" not in str(error.value)
