"""Time comparisons against MLflow, and in a database of a million results.

jsnorm is timed through HTTP, tests included; MLflow reads its database directly and only averages.
"""

import argparse
import json
import subprocess
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm.core.registries.corruptions import get_corruption_groups
from tests.support.servers import Postgres
from tests.support.service import Service

CELLS = list(product(get_corruption_groups("image")["benchmark"], range(1, 6)))
MLFLOW_PACKAGES = ["mlflow-skinny", "alembic", "pandas", "psycopg[binary]", "sqlalchemy"]
SMALL_JOB_COUNT, FILLER_JOB_COUNT = 50, 112
"""A page of jobs of 6 runs; and enough jobs of 108 runs to pass a million results."""


def build_results_csv(methods: int, seeds: int) -> bytes:
    scores = np.random.default_rng(methods).uniform(0.3, 0.9, (methods, seeds, len(CELLS), 4))
    rows = (
        f"m{method},{seed},{name},{severity},{a:.4f},{b:.4f},{c:.4f},{d:.4f}\n"
        for method, runs in enumerate(scores.tolist())
        for seed, run in enumerate(runs)
        for (name, severity), (a, b, c, d) in zip(CELLS, run, strict=True)
    )
    return ("method,seed,corruption,severity,accuracy,nll,brier,ece\n" + "".join(rows)).encode()


def install_mlflow() -> Path:
    """Install MLflow in its own environment, where its pins cannot change what jsnorm runs on."""
    directory = Path(__file__).parents[1] / ".venv" / "mlflow"
    python = directory / "bin" / "python"
    if not (directory / "bin" / "mlflow").exists():
        venv.create(directory, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *MLFLOW_PACKAGES], check=True)
    return python


class Mlflow:
    def __init__(self, python: Path, database: str, results: Path) -> None:
        script = Path(__file__).with_name("mlflow_baseline.py")
        self._process = subprocess.Popen(
            [python, "-I", script, database, results, results.with_name("artifacts")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_LOGGING_LEVEL": "ERROR"},
            text=True,
        )

    def wait_for_version(self) -> str:
        """Return its version, once it has logged all runs."""
        return self._process.stdout.readline().strip()

    def compute_means(self) -> dict[str, float]:
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()


def get_json(service: Service, path: str) -> dict:
    return service.http.get(f"/api/v1/{path}").raise_for_status().json()


def import_jobs(service: Service, filler_job_count: int, study: bytes) -> tuple[int, int]:
    """Return the ids of the 1,000-run job and of a small one."""
    filler, small = build_results_csv(12, 9), build_results_csv(2, 3)
    for _ in range(filler_job_count):
        service.client.import_results(filler)
    large_job = service.client.import_results(study).id
    return large_job, [service.client.import_results(small).id for _ in range(SMALL_JOB_COUNT)][-1]


def measure_export(service: Service, query: str) -> tuple[int, float, float]:
    """Return the rows, the seconds, and how many MiB the API process grew meanwhile."""
    api = next(iter(service.list_descendants("jsnorm_api")), psutil.Process(service.process.pid))
    before = peak = api.memory_info().rss
    rows, start = -1, time.perf_counter()
    with service.http.stream("GET", f"/api/v1/results?format=csv{query}") as response:
        for chunk in response.iter_bytes():
            rows += chunk.count(b"\n")
            peak = max(peak, api.memory_info().rss)
    return rows, time.perf_counter() - start, (peak - before) / 2**20


@dataclass
class DatabaseBenchmark:
    """One kind of database: a small one, one with a million results, and MLflow's."""

    name: str
    small: Service
    large: Service
    mlflow: Mlflow
    jobs: dict[Service, tuple[int, int]]


def measure_against_mlflow(bench: DatabaseBenchmark) -> list[str]:
    compare = partial(get_json, bench.small, f"compare?job={bench.jobs[bench.small][0]}")
    expected = bench.mlflow.compute_means()
    assert all(abs(m["mean"] - expected[m["method"]]) < 1e-9 for m in compare()["methods"])
    times = time_interleaved({"mlflow": bench.mlflow.compute_means, "jsnorm": compare}, rounds=3)
    return [
        bench.name,
        *map(format_duration, times.values()),
        f"{times['mlflow'] / times['jsnorm']:.0f}x",
    ]


def measure_large_database(bench: DatabaseBenchmark) -> Iterator[list[str]]:
    for request, path in {
        "Compare 1,000 runs": "compare?job={0}",
        "Compare 6 runs": "compare?job={1}",
        "List 50 jobs": "jobs",
    }.items():
        calls = {
            size: partial(get_json, service, path.format(*bench.jobs[service]))
            for size, service in {"small": bench.small, "large": bench.large}.items()
        }
        times = time_interleaved(calls, seconds=1.5)
        ratio = f"{times['large'] / times['small']:.2f}"
        yield [bench.name, request, *map(format_duration, times.values()), ratio]


def measure_exports(bench: DatabaseBenchmark) -> Iterator[list[str]]:
    for query in (f"&job={bench.jobs[bench.large][0]}", ""):
        rows, seconds, growth = measure_export(bench.large, query)
        yield [bench.name, f"{rows:,}", format_duration(seconds), f"{growth:.0f} MiB"]


def build_scores_csv(seed_counts: dict[str, int]) -> bytes:
    generator = np.random.default_rng(0)
    rows = (
        f"{label},{seed},fog,3,{score:.4f}\n"
        for label, seed_count in seed_counts.items()
        for seed, score in enumerate(generator.uniform(0.6, 0.8, seed_count))
    )
    return ("method,seed,corruption,severity,accuracy\n" + "".join(rows)).encode()


def build_large_baseline(scale: int) -> dict[str, int]:
    return {"batch": 1600 * scale} | {f"m{index}": 2 for index in range(200 * scale)}


def build_sweep(scale: int) -> dict[str, int]:
    norms = ("batch", "group")
    return {f"{norm}(lr={index})": 3 for index in range(150 * scale) for norm in norms}


def measure_scaling(service: Service) -> Iterator[list[str]]:
    """Time each comparison at two sizes that differ tenfold."""
    for title, build_counts, test, expected_status in [
        ("200 methods against 1,600 seeds", build_large_baseline, "auto", 200),
        ("The same, `test=wilcoxon`", build_large_baseline, "wilcoxon", 200),
        ("The same, `test=bootstrap` (rejected)", build_large_baseline, "bootstrap", 422),
        ("A sweep of 300 methods", build_sweep, "auto", 200),
    ]:
        calls = {}
        for size, scale in {"small": 1, "large": 10}.items():
            job = service.client.import_results(build_scores_csv(build_counts(scale)))
            calls[size] = partial(service.http.get, f"/api/v1/compare?job={job.id}&test={test}")
            assert calls[size]().status_code == expected_status
        times = time_interleaved(calls)
        yield [
            title,
            *map(format_duration, times.values()),
            f"{times['large'] / times['small']:.1f}",
        ]


def print_scaling() -> None:
    with tempfile.TemporaryDirectory() as directory, Service(Path(directory), 0) as service:
        print_table(
            f"Imports of two sizes, in SQLite; {describe_machine()}",
            ["Comparison", "Time", "At ten times the size", "Ratio"],
            measure_scaling(service),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mlflow", type=Path, help="a Python that has MLflow; else it is installed"
    )
    parser.add_argument("--only", choices=["SQLite", "PostgreSQL"])
    parser.add_argument("--scaling", action="store_true", help="only time imports of two sizes")
    arguments = parser.parse_args()
    print_scaling()
    if arguments.scaling:
        return
    python, study = arguments.mlflow or install_mlflow(), build_results_csv(50, 20)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "study.csv").write_bytes(study)
        benches = []
        for name in [arguments.only] if arguments.only else ["SQLite", "PostgreSQL"]:
            urls = [f"sqlite:///{directory}/{index}.db" for index in range(3)]
            if name == "PostgreSQL":
                server = stack.enter_context(closing(Postgres()))
                urls = [server.create_database() for _ in urls]
            mlflow_url = urls[2].replace("postgresql:", "postgresql+psycopg:")
            mlflow = stack.enter_context(
                closing(Mlflow(python, mlflow_url, directory / "study.csv"))
            )
            small, large = (
                stack.enter_context(Service(directory / f"{name}{index}", 0, database_url=url))
                for index, url in enumerate(urls[:2])
            )
            jobs = {
                small: import_jobs(small, 0, study),
                large: import_jobs(large, FILLER_JOB_COUNT, study),
            }
            benches.append(DatabaseBenchmark(name, small, large, mlflow, jobs))
        [version] = {bench.mlflow.wait_for_version() for bench in benches}
        print_table(
            f"Comparing 1,000 runs of 75 cells; MLflow {version}; {describe_machine()}",
            ["Database", "MLflow", "jsnorm", "Faster by"],
            map(measure_against_mlflow, benches),
        )
        print_table(
            "With 97,500 and with 1,004,700 results stored",
            ["Database", "Request", "Small", "Large", "Ratio"],
            chain.from_iterable(map(measure_large_database, benches)),
        )
        print_table(
            "Exports as CSV",
            ["Database", "Rows", "Time", "Growth of the API process"],
            chain.from_iterable(map(measure_exports, benches)),
        )


if __name__ == "__main__":
    main()
