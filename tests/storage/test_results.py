import pytest
from sqlalchemy import delete, func, select
from sqlalchemy.exc import IntegrityError

from jsnorm.spec.plan import RunPlan
from jsnorm.storage.results import find_results, save_results
from jsnorm.storage.runs import get_run_plan
from jsnorm.storage.tables import cell_details, jobs, layouts, metric_values, scores
from tests.support.runs import create_outcome, submit_job
from tests.support.scored_jobs import create_scored_job, generate_results


def generate_first_run_results(database, job_id):
    with database.read() as connection:
        return list(
            generate_results(RunPlan.model_validate(get_run_plan(connection, job_id, "batch", 0)))
        )


def test_find_results_returns_copy_from_any_job(database):
    first, second = (
        create_scored_job(database, evaluate={"adapt": ["none", "tent"]}) for _ in range(2)
    )
    saved = {result.key: result for result in generate_first_run_results(database, first)}
    assert len(saved) == 10
    with database.write() as connection:
        assert find_results(connection, [*saved, "another"]) == saved
        connection.execute(delete(jobs).where(jobs.c.id == first))
        assert find_results(connection, saved) == saved
        connection.execute(delete(jobs).where(jobs.c.id == second))
        for table in (layouts, metric_values, scores, cell_details):
            assert connection.scalar(select(func.count()).select_from(table)) == 0


def test_save_results_rejects_second_call(database):
    results = generate_first_run_results(database, create_scored_job(database))
    with pytest.raises(IntegrityError), database.write() as connection:
        save_results(connection, 1, results)


def test_save_results_stores_any_metric_without_accuracy(database):
    submit_job(database)
    [template] = create_outcome().cells
    expected = {
        key: template.model_copy(update={"key": key, "corruption": key, "metrics": metrics})
        for key, metrics in {"fog": {"mae": 2.5, "bias": -1.0}, "snow": {"mae": 0.0}}.items()
    }
    with database.write() as connection:
        save_results(connection, 1, list(expected.values()))
        assert find_results(connection, expected) == expected
        assert sorted(connection.scalars(select(metric_values.c.metric))) == ["bias", "mae"]
