import pytest

from jsnorm.core.errors import ConflictError, NotFoundError
from jsnorm.storage.checkpoints import find_plan_by_weights
from tests.support.scored_jobs import create_scored_job
from tests.support.service import create_tiny_spec


@pytest.mark.slow
def test_deleting_weights_keeps_results_and_other_jobs_copies(service, tmp_path):
    client, spec = service.client, create_tiny_spec(seeds=[71, 72])
    first = client.submit(spec).wait()
    second, expected = client.submit(spec).wait(), first.results()
    runs, path = first.detail().runs, tmp_path / "weights.safetensors"
    size = sum(client.download_weights(run.id, path).stat().st_size for run in runs)
    before = client.measure_storage()
    assert {usage.job: usage.bytes for usage in before.jobs}[first.id] == size
    assert first.summary().name in service.run_cli("storage").stdout

    assert service.run_cli("delete", first.id, "--weights", "--yes").returncode == 0
    after = client.measure_storage()
    assert before.totals["runs"] - after.totals["runs"] == size
    assert first.id not in [usage.job for usage in after.jobs]
    assert first.results().equals(expected)
    assert client.run(runs[0].id).record.curves
    with pytest.raises(NotFoundError, match="no stored weights"):
        client.download_weights(runs[0].id, path)
    with pytest.raises(ConflictError, match="no stored weights; export it without"):
        first.export(tmp_path / "job.zip", weights=True)
    assert client.preview(spec).trained_runs == 0
    second.delete_weights()
    assert client.preview(spec).trained_runs == 4


@pytest.mark.slow
def test_weights_of_unfinished_job_are_not_deleted(service):
    job = service.client.submit(create_tiny_spec(device="gpu", train={"epochs": 10_000}))
    with pytest.raises(ConflictError, match="has not finished"):
        job.delete_weights()
    job.cancel()


def test_run_of_downloaded_weights_is_found_after_their_deletion(api):
    database = api.app.state.database
    record = {"details": {"weights_sha256": "abc"}}
    job_id = create_scored_job(database, norms=["batch"], train={"dropout": 0.3}, record=record)
    api.delete(f"/api/v1/jobs/{job_id}/weights").raise_for_status()
    with database.read() as connection:
        assert find_plan_by_weights(connection, "simple_cnn", "abc")["train"]["dropout"] == 0.3
