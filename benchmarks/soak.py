"""Many small runs on three workers under random faults: none may be lost, duplicated or changed.

Each worker advances up to three runs at once, and every fifth job is tuned. Each component is a
process of its own, as in the fault tests, whose harness this uses.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.timing import describe_machine, print_table
from jsnorm.client.job import Job
from jsnorm.core.errors import UnavailableError
from jsnorm.schemas.jobs import ACTIVE_STATUSES
from jsnorm.storage.broker import QUEUES, TASK_NAME, create_celery_app
from tests.cluster.harness import LEASE_SECONDS, Cluster, get_result_rows
from tests.support.servers import wait_until
from tests.support.service import Command, create_tiny_spec, is_alive

WORKERS = RUNS_PER_WORKER = 3
TUNING = {"tune": {"train.lr": [0.001, 0.003]}, "tune_seeds": 1}
TUNING_INTERVAL = 5


def replace_worker(cluster: Cluster, worker: Command) -> None:
    worker.process.wait()
    cluster.workers.remove(worker)
    cluster.start_worker()


def kill_worker(cluster: Cluster, worker: Command) -> None:
    worker.process.kill()
    replace_worker(cluster, worker)


def stop_worker(cluster: Cluster, worker: Command) -> None:
    worker.process.terminate()
    replace_worker(cluster, worker)


def kill_child(_: Cluster, worker: Command) -> None:
    for child in worker.list_descendants():
        with suppress(psutil.NoSuchProcess):
            child.kill()


def freeze_worker(_: Cluster, worker: Command) -> None:
    worker.process.suspend()
    time.sleep(LEASE_SECONDS + 1)
    worker.process.resume()


def kill_api(cluster: Cluster, _: Command) -> None:
    cluster.api.kill()
    cluster.start_api()


def deliver_twice(cluster: Cluster, _: Command) -> None:
    with create_celery_app(cluster.api.settings) as celery:
        celery.send_task(TASK_NAME, ["any"], queue=QUEUES["any"])


def restart_redis(cluster: Cluster, _: Command) -> None:
    cluster.redis.stop()
    cluster.redis.start()


def restart_postgresql(cluster: Cluster, _: Command) -> None:
    cluster.postgres.stop()
    cluster.postgres.start()


COMMON_FAULTS = [kill_worker, stop_worker, kill_child, freeze_worker, kill_api, deliver_twice]
FAULTS = {
    "sqlite": COMMON_FAULTS,
    "postgresql": [*COMMON_FAULTS, restart_redis, restart_postgresql],
}


def count_ended_runs(job: Job) -> int:
    counts = wait_until(job.summary, ignoring=UnavailableError).run_counts
    return sum(count for status, count in counts.items() if status not in ACTIVE_STATUSES)


def compute_expected_rows(cluster: Cluster, slices: list[dict[str, Any]]) -> list[tuple]:
    """Run the same work without faults. A time limit keeps each run out of any group."""
    rows = []
    for is_tuned in False, True:
        if specs := [spec for spec in slices if bool(spec["tune"]) == is_tuned]:
            changes = {"seeds": [*spec["seeds"] for spec in specs], "time_limit": 3600}
            rows += get_result_rows(cluster.client.submit(specs[0] | changes).wait(progress=False))
    return rows


def run_soak_test(kind: str, runs: int, faults: int, seed: int) -> tuple[list[object], bool]:
    generator = random.Random(seed)
    spec = create_tiny_spec(norms=["batch"], seeds=runs, reuse=False)
    fault_counts: Counter[str] = Counter()
    seen: set[psutil.Process] = set()
    slices = [
        spec
        | {"seeds": list(range(runs))[number::faults]}
        | ({} if number % TUNING_INTERVAL else TUNING)
        for number in range(faults)
    ]
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), kind, runs_per_worker=RUNS_PER_WORKER) as cluster,
    ):
        for _ in range(WORKERS):
            cluster.start_worker()
        expected = compute_expected_rows(cluster, slices)
        started = time.monotonic()
        # A slice of the runs arrives before each fault, so that every fault occurs during a run.
        jobs = []
        for number, job_spec in enumerate(slices):
            wait_until(lambda: not jobs or count_ended_runs(jobs[-1]) > 0, 600)
            key = f"slice-{number}"
            submit = partial(cluster.client.submit, job_spec, idempotency_key=key)
            jobs.append(wait_until(submit, ignoring=UnavailableError))
            time.sleep(generator.uniform(0, 0.2))
            seen.update(psutil.Process().children(recursive=True))
            fault = generator.choice(FAULTS[kind])
            fault(cluster, generator.choice(cluster.list_live_workers()))
            fault_counts[fault.__name__] += 1
        wait_until(lambda: sum(map(count_ended_runs, jobs)) == runs, 600)
        seconds = time.monotonic() - started
        finished = [*job.detail().runs for job in jobs]
        actual = sorted([*get_result_rows(job) for job in jobs])
        records = (cluster.client.run(run.id).record for run in finished)
        grouped_count = sum(bool(r and "max_group_size" in r.details) for r in records)
        for run in finished:
            if run.status != "succeeded":
                print(f"Run {run.id} {run.status}: {run.error}", file=sys.stderr)
        died = [worker for worker in cluster.workers if worker not in cluster.list_live_workers()]
        for worker in died:
            print(f"A worker exited unexpectedly:\n{worker.output}", file=sys.stderr)
    lost = sum(run.status != "succeeded" for run in finished)
    duplicated = len(actual) - len({row[:4] for row in actual})
    changed = len(set(expected) ^ set(actual))
    orphans = sum(map(is_alive, seen))
    print(f"{kind}: {dict(fault_counts)}; {seconds:.0f} s", file=sys.stderr)
    retried_count = sum(run.attempt > 1 for run in finished)
    error_counts = [lost, duplicated, changed, orphans, len(died)]
    counts = len(finished), grouped_count, fault_counts.total(), retried_count
    return [kind, *counts, *error_counts], not any(error_counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--database", choices=FAULTS, action="append")
    options = parser.parse_args()
    os.environ["JSNORM_OFFLINE"] = "1"
    kinds = options.database or FAULTS
    outcomes = [run_soak_test(kind, options.runs, options.faults, options.seed) for kind in kinds]
    header = ["Database", "Runs", "Finished in a group", "Faults", "Runs started again", "Lost"]
    header += ["Doubled", "Changed", "Orphans", "Workers that died"]
    print_table(f"Soak ({describe_machine()})", header, [row for row, _ in outcomes])
    sys.exit(not all(passed for _, passed in outcomes))


if __name__ == "__main__":
    main()
