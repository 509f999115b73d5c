import pytest
from sqlalchemy.exc import DBAPIError

from jsnorm.storage.database import retry_on_outage


@pytest.fixture
def damaged_database(database, api):
    with database.write() as connection:
        connection.exec_driver_sql("ALTER TABLE jobs RENAME TO renamed")
    return database


def test_missing_table_returns_500_without_retry(damaged_database, api, caplog):
    response = api.get("/api/v1/jobs")
    assert response.status_code == 500
    assert "may be damaged" in response.json()["detail"]
    assert "Retry-After" not in response.headers
    [logged] = [record for record in caplog.records if record.name == "jsnorm_api.errors"]
    assert "jobs" in str(logged.exc_info[1].orig)


def test_retry_on_outage_raises_for_missing_table(damaged_database):
    attempts = []

    def read_jobs():
        attempts.append(1)
        with damaged_database.read() as connection:
            connection.exec_driver_sql("SELECT * FROM jobs")

    with pytest.raises(DBAPIError, match="jobs"):
        retry_on_outage(read_jobs, give_up=lambda: len(attempts) > 2)
    assert len(attempts) == 1
