"""Each fault, on the embedded SQLite and on Redis with PostgreSQL."""

import errno
import subprocess

import pytest

from jsnorm.core.errors import UnavailableError
from jsnorm.storage.broker import QUEUES, TASK_NAME, create_celery_app
from tests.cluster.harness import Cluster, get_result_rows, wait_for_job
from tests.support.needs import require_program, skip_or_fail
from tests.support.servers import wait_until
from tests.support.service import create_tiny_spec, is_alive

pytestmark = pytest.mark.slow
BLOCKING_SPEC = create_tiny_spec(norms=["plugin/blocking"], reuse=False)
COMPUTE_MODULE = "jsnorm_worker.compute"
on_all_backends = pytest.mark.parametrize(
    "shared_cluster", ["postgresql", "sqlite"], indirect=True, scope="module"
)
on_postgresql_and_redis = pytest.mark.parametrize(
    "shared_cluster", ["postgresql"], indirect=True, scope="module"
)


@pytest.fixture(scope="module")
def shared_cluster(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), request.param) as cluster:
        cluster.start_worker()
        reference_job = cluster.client.submit(BLOCKING_SPEC)
        assert wait_for_job(reference_job).status == "succeeded"
        cluster.expected_rows = get_result_rows(reference_job)
        assert len(cluster.expected_rows) == 4
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The shared cluster, with exactly one worker."""
    if not shared_cluster.list_live_workers():
        shared_cluster.start_worker()
    yield shared_cluster
    shared_cluster.unblock_runs()
    for extra in shared_cluster.list_live_workers()[1:]:
        extra.stop()


def assert_job_recovers(cluster, job):
    """Unblock a job, assert that it equals the fault-free one, and return its runs' attempts."""
    cluster.unblock_runs()
    detail = wait_for_job(job)
    assert detail.status == "succeeded", detail.error
    assert get_result_rows(job) == cluster.expected_rows
    runs_directory = cluster.directory / "home" / "artifacts" / "runs"
    for run in detail.runs:
        wait_until(
            lambda r=run: (
                [f.name for f in (runs_directory / str(r.id)).iterdir()] == [str(r.attempt)]
            )
        )
    return [run.attempt for run in detail.runs]


@on_all_backends
@pytest.mark.parametrize("kill_count", [2, 3])
def test_worker_tolerates_two_startup_kills(cluster, kill_count):
    worker, killed = cluster.start_worker(), []
    for _ in range(kill_count):
        child = wait_until(lambda: set(worker.list_descendants(COMPUTE_MODULE)) - set(killed)).pop()
        child.kill()
        killed.append(child)
    worker.wait_for_output(
        "ready on" if kill_count < 3 else "cannot start: compute process received SIGKILL"
    )
    assert (worker.process.poll() is None) if kill_count < 3 else (worker.process.wait(30) == 78)


@on_all_backends
@pytest.mark.parametrize("kill_count", [2, 3])
def test_startup_kills_do_not_count_as_run_crashes(cluster, kill_count):
    job, child = cluster.submit_blocked_job(BLOCKING_SPEC)
    [worker], killed = cluster.list_live_workers(), []
    for _ in range(1 + kill_count):
        child.kill()
        killed.append(child)
        if len(killed) <= kill_count:
            child = wait_until(
                lambda: set(worker.list_descendants(COMPUTE_MODULE)) - set(killed)
            ).pop()
            wait_until(
                lambda c=child: any("libtorch" in mapping.path for mapping in c.memory_maps())
            )
    if kill_count == 3:
        worker.wait_for_output("cannot start: compute process received SIGKILL")
        assert worker.process.wait(30) == 78
        cluster.start_worker()
    assert assert_job_recovers(cluster, job) == [2, 1]


@on_all_backends
def test_run_recovers_from_killed_child(cluster):
    job, child = cluster.submit_blocked_job(BLOCKING_SPEC)
    child.kill()
    assert assert_job_recovers(cluster, job) == [2, 1]
    [worker] = cluster.list_live_workers()
    assert f"job={job.id} run={job.detail().runs[0].id} attempt=1 crashed" in worker.output


@on_all_backends
def test_run_recovers_from_killed_worker(cluster):
    job, child = cluster.submit_blocked_job(BLOCKING_SPEC)
    child.parent().kill()
    wait_until(lambda: not is_alive(child))
    cluster.start_worker()
    assert assert_job_recovers(cluster, job) == [2, 1]


@on_all_backends
def test_worker_releases_run_on_sigterm(cluster):
    job, child = cluster.submit_blocked_job(BLOCKING_SPEC)
    [worker] = cluster.list_live_workers()
    worker.stop()
    assert not is_alive(child)
    assert [(run.status, run.attempt) for run in job.detail().runs] == [
        ("queued", 1),
        ("queued", 0),
    ]
    cluster.start_worker()
    assert assert_job_recovers(cluster, job) == [2, 1]


@on_all_backends
def test_run_survives_killed_api(cluster):
    job, _ = cluster.submit_blocked_job(BLOCKING_SPEC)
    [api] = cluster.api.list_descendants("jsnorm_api")
    api.kill()  # `jsnorm serve` starts another.
    wait_until(lambda: not is_alive(api) and job.status == "running", ignoring=UnavailableError)
    cluster.api.kill()
    cluster.unblock_runs()
    cluster.start_api()
    assert assert_job_recovers(cluster, job) == [1, 1]


@on_all_backends
def test_suspended_worker_loses_lease(cluster):
    cluster.start_worker().wait_for_output("ready on")
    job, child = cluster.submit_blocked_job(BLOCKING_SPEC)
    [suspended] = [w for w in cluster.list_live_workers() if w.process.pid == child.ppid()]
    run = wait_until(
        lambda: next((r for r in job.detail().runs if f"run={r.id} " in suspended.output), None)
    )
    cluster.suspend_process(suspended.process)
    try:
        cluster.unblock_runs()  # Its child finishes the run during the suspension.
        assert wait_for_job(job).status == "succeeded"
    finally:
        suspended.process.resume()
    suspended.wait_for_output(f"run={run.id} attempt=1 lost")
    assert sorted(assert_job_recovers(cluster, job)) == [1, 2]


@on_all_backends
def test_duplicate_messages_start_no_extra_attempt(cluster):
    cluster.start_worker().wait_for_output("ready on")
    job, _ = cluster.submit_blocked_job(BLOCKING_SPEC)
    with create_celery_app(cluster.api.settings) as celery:
        for _ in range(10):
            celery.send_task(TASK_NAME, ["any"], queue=QUEUES["any"])
    assert assert_job_recovers(cluster, job) == [1, 1]


@on_all_backends
def test_cancel_kills_child_and_retry_finishes_job(cluster):
    job, child = cluster.submit_blocked_job(BLOCKING_SPEC)
    assert wait_for_job(job.cancel()).status == "cancelled"
    assert not is_alive(child)
    assert job.results().empty
    assert assert_job_recovers(cluster, job.retry()) == [2, 1]


@on_all_backends
def test_run_fails_at_time_limit(cluster):
    job, child = cluster.submit_blocked_job(BLOCKING_SPEC | {"seeds": 1, "time_limit": 5})
    assert wait_for_job(job).error == "the run exceeded its time_limit of 5 s"
    assert not is_alive(child)
    assert assert_job_recovers(cluster, cluster.client.submit(BLOCKING_SPEC)) == [1, 1]


@on_all_backends
def test_run_exception_fails_only_that_run(cluster):
    job = cluster.client.submit(create_tiny_spec(norms=["plugin/broken", "batch"], seeds=1))
    broken, healthy = wait_for_job(job).runs
    assert (broken.status, broken.attempt, healthy.status) == ("failed", 1, "succeeded")
    assert broken.error == "ZeroDivisionError: on purpose"
    assert "about to break" in cluster.client.run(broken.id).log


@on_all_backends
def test_run_fails_after_killing_three_workers(cluster):
    for _ in range(3):
        cluster.start_worker()
    job = cluster.client.submit(create_tiny_spec(norms=["plugin/killing"], seeds=1))
    [run] = wait_for_job(job).runs
    assert (run.status, run.attempt) == ("failed", 3)
    assert run.error.startswith("crashed 3 times")
    assert len(cluster.list_live_workers()) == 1
    assert assert_job_recovers(cluster, cluster.client.submit(BLOCKING_SPEC)) == [1, 1]


@on_all_backends
def test_run_fails_on_full_artifact_disk(cluster):
    disk = cluster.directory / "home" / "artifacts" / "runs"
    mount = [require_program("mount"), "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        skip_or_fail("a small disk cannot be mounted")
    try:
        with pytest.raises(OSError, match=str(errno.ENOSPC)):
            (disk / "filler").write_bytes(bytes(21 * 1024**2))
        job = cluster.client.submit(BLOCKING_SPEC)
        assert "No space left on device" in wait_for_job(job).error
        assert job.results().empty
        assert [file.name for file in disk.rglob("*") if file.is_file()] == ["filler"]
        (disk / "filler").unlink()
        assert assert_job_recovers(cluster, job.retry()) == [2, 2]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@on_postgresql_and_redis
def test_job_survives_redis_data_loss(cluster):
    job, _ = cluster.submit_blocked_job(BLOCKING_SPEC)
    cluster.redis.stop()
    cluster.redis.start()
    assert assert_job_recovers(cluster, job) == [1, 1]


@on_postgresql_and_redis
def test_submit_succeeds_during_redis_outage(cluster):
    cluster.redis.stop()
    try:
        job = cluster.client.submit(BLOCKING_SPEC)
        wait_until(lambda: cluster.api.http.get("/api/v1/health/ready").status_code == 503)
        assert job.status == "queued"
    finally:
        cluster.redis.start()
    assert assert_job_recovers(cluster, job) == [1, 1]
    assert cluster.api.http.get("/api/v1/health/ready").is_success


@on_postgresql_and_redis
def test_worker_survives_redis_outage_at_task_end(cluster):
    job, _ = cluster.submit_blocked_job(BLOCKING_SPEC)
    cluster.redis.stop()
    try:
        cluster.unblock_runs()
        wait_until(lambda: job.summary().run_counts["succeeded"])
    finally:
        cluster.redis.start()
    assert assert_job_recovers(cluster, job) == [1, 1]


@on_postgresql_and_redis
def test_run_survives_postgresql_outage_beyond_lease(cluster):
    job, _ = cluster.submit_blocked_job(BLOCKING_SPEC)
    [worker] = cluster.list_live_workers()
    missed_count = worker.output.count("missed a heartbeat")
    cluster.postgres.stop()
    try:
        assert cluster.api.http.get("/api/v1/jobs").status_code == 503
        wait_until(lambda: worker.output.count("missed a heartbeat") > missed_count + 10)
        cluster.unblock_runs()
        worker.wait_for_output("Retrying")  # The outcome is ready, and waits for the database.
    finally:
        cluster.postgres.start()
    assert assert_job_recovers(cluster, job) == [1, 1]
