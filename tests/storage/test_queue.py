from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import func, select

from jsnorm.core.errors import ConflictError
from jsnorm.core.registries.adapters import list_adapters
from jsnorm.services.jobs import load_job_detail
from jsnorm.storage import job_actions, queue, workers
from jsnorm.storage.tables import metric_values, run_reports
from tests.support.runs import create_outcome, run_in_transaction, submit_job

ONE_RUN = {"norms": ["batch"], "seeds": 1}
ALREADY_EXPIRED = -1


def claim_run(database, queue_name="any"):
    return run_in_transaction(database, queue.claim_run, queue_name, "worker")


def get_job(database, job_id):
    return run_in_transaction(database, load_job_detail, job_id)


def test_claim_run_is_exclusive_under_concurrency(database):
    submit_job(database, seeds=10)
    with ThreadPoolExecutor(8) as pool:
        claims = [claim for claim in pool.map(lambda _: claim_run(database), range(40)) if claim]
    assert sorted(claim.run_id for claim in claims) == list(range(1, 21))


def test_claim_run_alternates_between_jobs(database):
    large = submit_job(database, seeds=250)
    run_in_transaction(database, queue.complete_run, claim_run(database), create_outcome(), "")
    small = submit_job(database, norms=["js_batch"], seeds=2)
    served = []
    for _ in range(5):
        claim = claim_run(database)
        run_in_transaction(database, queue.complete_run, claim, create_outcome(), "")
        served.append(claim.job_id)
    assert served == [small, large, small, large, large]


def test_claim_run_reserves_gpu_job_for_gpu_queue(database):
    job_id = submit_job(database, device="gpu")
    assert "No worker" in get_job(database, job_id).waiting
    run_in_transaction(database, workers.register_worker, "small", "a CPU", False)
    assert claim_run(database, "any") is None
    assert "needs a GPU" in get_job(database, job_id).waiting
    assert claim_run(database, "gpu").job_id == job_id


def test_claim_run_defers_duplicate_unless_reuse_is_off(database):
    submit_job(database, **ONE_RUN)
    duplicate = submit_job(database, **ONE_RUN)
    rerun = submit_job(database, **ONE_RUN, reuse=False)
    first = claim_run(database)
    assert claim_run(database).job_id == rerun
    assert claim_run(database) is None
    run_in_transaction(database, queue.complete_run, first, create_outcome(), "")
    assert claim_run(database).job_id == duplicate


def test_expired_attempt_cannot_write(database):
    job_id = submit_job(database, **ONE_RUN)
    stale = claim_run(database)
    assert run_in_transaction(database, queue.expire_leases, 3600) == []
    assert run_in_transaction(database, queue.expire_leases, ALREADY_EXPIRED) == [
        (job_id, stale.run_id, 1)
    ]
    current = claim_run(database)
    assert (
        run_in_transaction(database, queue.record_heartbeat, stale, 0.5, "training")
        == queue.LeaseState.LOST
    )
    assert not run_in_transaction(database, queue.complete_run, stale, create_outcome(), "")
    assert not run_in_transaction(database, queue.fail_run, stale, "late", "", False)
    run_in_transaction(database, queue.release_run, stale)
    assert get_job(database, job_id).status == "running"
    assert run_in_transaction(database, queue.complete_run, current, create_outcome(), "")
    assert not run_in_transaction(database, queue.complete_run, stale, create_outcome(), "")


def test_complete_run_is_idempotent(database):
    submit_job(database, **ONE_RUN)
    claim = claim_run(database)
    assert run_in_transaction(database, queue.complete_run, claim, create_outcome(), "")
    assert run_in_transaction(database, queue.complete_run, claim, create_outcome(), "")
    with database.read() as connection:
        for table in (run_reports, metric_values):
            assert connection.scalar(select(func.count()).select_from(table)) == 1


def test_record_crash_fails_run_at_third_crash(database):
    job_id = submit_job(database, **ONE_RUN)
    for _ in range(5):
        run_in_transaction(database, queue.release_run, claim_run(database))
    for _ in range(3):
        assert get_job(database, job_id).status == "queued"
        run_in_transaction(
            database, queue.record_crash, claim_run(database), "out of memory", "log text"
        )
    assert get_job(database, job_id).status == "failed"
    assert get_job(database, job_id).error == "crashed 3 times; the last time, out of memory"


def test_retry_job_requeues_only_unfinished_runs(database):
    job_id = submit_job(database)
    run_in_transaction(database, queue.complete_run, claim_run(database), create_outcome(), "")
    run_in_transaction(database, queue.fail_run, claim_run(database), "diverged", "", False)
    running = claim_run(database)
    run_in_transaction(database, job_actions.cancel_job, job_id)
    assert (
        run_in_transaction(database, queue.record_heartbeat, running, 0.5, "training")
        == queue.LeaseState.CANCELLED
    )
    with pytest.raises(ConflictError, match="cancel it first"):
        job_actions.delete_job(database, job_id, pytest.fail)
    run_in_transaction(database, queue.release_run, running)
    detail = get_job(database, job_id)
    assert [run.status for run in detail.runs] == ["succeeded", "failed", "cancelled", "cancelled"]
    assert (detail.status, detail.progress) == ("cancelled", 1)
    run_in_transaction(database, job_actions.retry_job, job_id)
    assert [run.status for run in get_job(database, job_id).runs] == ["succeeded", *["queued"] * 3]
    assert (
        run_in_transaction(database, queue.record_heartbeat, claim_run(database), 0, "training")
        == queue.LeaseState.ACTIVE
    )


def test_fail_run_fails_whole_job(database):
    job_id, other = submit_job(database), submit_job(database, seeds=[7])
    run_in_transaction(database, queue.fail_run, claim_run(database), "no frost", "", True)
    assert {(run.status, run.error) for run in get_job(database, job_id).runs} == {
        ("failed", "no frost")
    }
    assert get_job(database, other).status == "queued"


def test_complete_run_drops_redundant_adapter(database):
    for adapt in (["none", "batch_stats"], ["batch_stats"]):
        job_id = submit_job(database, norms=["plugin/mine"], seeds=1, evaluate={"adapt": adapt})
        run_in_transaction(database, queue.complete_run, claim_run(database), create_outcome(), "")
        assert get_job(database, job_id).methods == ["plugin/mine"]


@pytest.mark.parametrize("is_redundant", [False, True])
def test_complete_run_reads_redundancy_from_adapter_definition(database, monkeypatch, is_redundant):
    adapters = [replace(a, requires_batch_statistics=is_redundant) for a in list_adapters()]
    job_id = submit_job(database, **ONE_RUN, evaluate={"adapt": ["batch_stats", "tent"]})
    monkeypatch.setattr(queue, "find_adapter", {a.name: a for a in adapters}.get)
    run_in_transaction(database, queue.complete_run, claim_run(database), create_outcome(), "")
    job = get_job(database, job_id)
    if is_redundant:
        assert (job.status, job.methods) == ("succeeded", ["batch"])
    else:
        assert (job.status, job.methods) == ("failed", ["batch+batch_stats", "batch+tent"])


def test_store_job_is_idempotent_under_concurrency(database):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: submit_job(database, key="once"), range(8))) == {1}
    with pytest.raises(ConflictError, match="another spec"):
        submit_job(database, key="once", seeds=3)
