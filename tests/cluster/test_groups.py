"""Faults while a worker advances three runs at once. Results must equal those of solo runs."""

import pytest

from tests.cluster.harness import Cluster, get_result_rows, wait_for_job
from tests.support.servers import wait_until
from tests.support.service import create_tiny_spec

pytestmark = pytest.mark.slow
TRAIN = {"epochs": 4, "batch_size": 4, "images": [0, 64], "dropout": 0.3, "augment": True}
SPEC = create_tiny_spec(train=TRAIN, reuse=False)
COMPUTE_MODULE = "jsnorm_worker.compute"


def describe_results(job):
    records = (job.client.run(run.id).record for run in job.detail().runs)
    return get_result_rows(job), [record.details["weights_sha256"] for record in records]


@pytest.fixture(scope="module")
def expected(service):
    job = service.client.submit(SPEC).wait()
    assert "max_group_size" not in service.client.run(job.detail().runs[0].id).record.details
    return describe_results(job)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def shared_cluster(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), request.param, runs_per_worker=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    if not shared_cluster.list_live_workers():
        shared_cluster.start_worker()
    return shared_cluster


def start_suspended_group(cluster, spec=SPEC):
    """Return the job, its worker, and the compute process, suspended with three runs."""
    [worker] = cluster.list_live_workers()
    job = cluster.client.submit(spec)
    wait_until(lambda: worker.output.count(f"job={job.id} ") >= 3)
    [child] = worker.list_descendants(COMPUTE_MODULE)
    cluster.suspend_process(child)
    assert [run.status for run in job.detail().runs] == ["running"] * 3 + ["queued"]
    return job, worker, child


def get_attempts_and_sizes(job, expected):
    runs = wait_for_job(job).runs
    assert describe_results(job) == expected
    sizes = [job.client.run(run.id).record.details.get("max_group_size", 1) for run in runs]
    return [run.attempt for run in runs], sizes


def test_small_job_starts_before_the_group_is_refilled(cluster, expected):
    job, _, child = start_suspended_group(cluster)
    small_job = cluster.client.submit(create_tiny_spec(norms="batch", seeds=1, reuse=False))
    child.resume()
    assert get_attempts_and_sizes(job, expected) == ([1, 1, 1, 1], [3, 3, 3, 1])
    assert wait_for_job(small_job).runs[0].started_at < job.detail().runs[3].started_at


def test_runs_are_retried_alone_after_a_crash(cluster, expected):
    job, _, child = start_suspended_group(cluster)
    child.kill()
    assert get_attempts_and_sizes(job, expected) == ([2, 2, 2, 1], [1, 1, 1, 1])


def test_cancel_and_retry(cluster, expected):
    job, _, _ = start_suspended_group(cluster)
    assert {run.status for run in wait_for_job(job.cancel()).runs} == {"cancelled"}
    attempts, sizes = get_attempts_and_sizes(job.retry(), expected)
    assert (attempts, sizes[:3]) == ([2, 2, 2, 1], [3, 3, 3])


def test_sigterm_releases_every_run(cluster, expected):
    job, worker, _ = start_suspended_group(cluster)
    worker.stop()
    assert {run.status for run in job.detail().runs} == {"queued"}
    cluster.start_worker()
    attempts, sizes = get_attempts_and_sizes(job, expected)
    assert (attempts, sizes[:3]) == ([2, 2, 2, 1], [3, 3, 3])


def test_suspended_worker_loses_every_lease(cluster, expected):
    job, worker, child = start_suspended_group(cluster)
    cluster.suspend_process(worker.process)
    try:
        child.resume()
        replacement = cluster.start_worker()
        wait_for_job(job)
    finally:
        worker.process.resume()
    worker.wait_for_output(f"job={job.id} .* lost")
    replacement.stop()
    assert get_attempts_and_sizes(job, expected)[0] == [2, 2, 2, 1]


def test_plugin_runs_alone_and_divergence_fails_one_run(cluster):
    sweep = {"train.lr": [0.01, 1e6]}
    spec = SPEC | {"norms": ["batch", "plugin/broken"], "seeds": 1, "sweep": sweep}
    runs = wait_for_job(cluster.client.submit(spec | {"norms": "batch"})).runs
    assert [(run.status, run.attempt) for run in runs] == [("succeeded", 1), ("failed", 1)]
    runs = wait_for_job(cluster.client.submit(spec | {"sweep": {}})).runs
    assert [(run.status, run.attempt) for run in runs] == [("succeeded", 1), ("failed", 1)]
    assert runs[0].finished_at <= runs[1].started_at
