"""Fifty clients read and submit at once while a worker computes; then the time to cancel."""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

from benchmarks.timing import describe_machine, format_duration, print_table
from tests.cluster.harness import Cluster, wait_for_job
from tests.support.service import create_tiny_spec, is_alive

DATABASES = ("sqlite", "postgresql")
CLIENTS = 50
SUBMIT_FRACTION = 0.1
TUNED_FRACTION = 0.2
READS = [
    "/api/v1/jobs",
    "/api/v1/jobs/1",
    "/api/v1/runs/1",
    "/api/v1/compare?job=1",
    "/api/v1/results?job=1&format=csv",
    "/",
    "/jobs/1",
]


def run_client(url: str, deadline: float, seed: int) -> list[tuple[int, float]]:
    """Return each request's status, 599 for no answer, and its seconds."""
    generator = random.Random(seed)
    responses = []
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        while (started := time.monotonic()) < deadline:
            try:
                if generator.random() < SUBMIT_FRACTION:
                    spec = create_tiny_spec(seeds=[generator.randrange(10**6)])
                    spec["tune"] = generator.random() < TUNED_FRACTION
                    status = http.post("/api/v1/jobs", json=spec).status_code
                else:
                    status = http.get(generator.choice(READS)).status_code
            except httpx.TransportError:
                status = 599
            responses.append((status, time.monotonic() - started))
    return responses


def measure_slowest_cancel(cluster: Cluster) -> float:
    times = []
    for _ in range(3):
        job, child = cluster.submit_blocked_job(
            create_tiny_spec(norms=["plugin/blocking"], reuse=False)
        )
        started = time.monotonic()
        assert wait_for_job(job.cancel()).status == "cancelled"
        assert not is_alive(child)
        times.append(time.monotonic() - started)
    cluster.unblock_runs()
    return max(times)


def run_load_test(kind: str, seconds: float) -> tuple[list[object], int]:
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), kind, lease_seconds=30, runs_per_worker=3) as cluster,
    ):
        cluster.start_worker()
        cluster.client.submit(create_tiny_spec(seeds=3)).wait(progress=False).compare()
        cancel = measure_slowest_cancel(cluster)
        with ThreadPoolExecutor(CLIENTS) as pool:
            client = partial(run_client, cluster.api.url, time.monotonic() + seconds)
            responses = [*client_responses for client_responses in pool.map(client, range(CLIENTS))]
        accepted = sum(status == 201 for status, _ in responses)
        assert cluster.client.job_page().total == accepted + 4
    failures = sum(status >= 400 for status, _ in responses)
    percentiles = statistics.quantiles([elapsed for _, elapsed in responses], n=100)
    times = map(format_duration, [percentiles[49], percentiles[98], cancel])
    return [kind, len(responses), accepted, failures, *times], failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--database", choices=DATABASES, action="append")
    options = parser.parse_args()
    os.environ["JSNORM_OFFLINE"] = "1"
    outcomes = [run_load_test(kind, options.seconds) for kind in options.database or DATABASES]
    header = ["Database", "Requests", "Jobs accepted", "4xx, 5xx or no answer", "Median"]
    header += ["99th percentile", "Slowest of three cancels"]
    print_table(f"Load ({describe_machine()})", header, [row for row, _ in outcomes])
    sys.exit(any(failures for _, failures in outcomes))


if __name__ == "__main__":
    main()
