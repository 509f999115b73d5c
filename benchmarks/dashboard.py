"""Time a job's page against `/compare` on the same job, and measure its size, both through HTTP.

The jobs pass through the real store with synthetic scores: 75 cells and the clean one for each run,
with calibration bins, so that the page draws all its charts.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sqlalchemy import select, update

from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from jsnorm.core.registries.norms import list_norms
from jsnorm.data.catalog import get_dataset_info
from jsnorm.schemas.cells import Cell
from jsnorm.services import submission
from jsnorm.spec import parse_spec
from jsnorm.spec.plan import resolve_spec
from jsnorm.storage.database import Database
from jsnorm.storage.migrate import open_database
from jsnorm.storage.results import ScoreWriter, pack_scores
from jsnorm.storage.tables import methods, runs
from tests.support.service import Service

METRIC_NAMES = "accuracy", "nll", "brier", "ece"
SHAPES = {
    "4 methods, 250 seeds": (4, 1, 250),
    "10 methods, 100 seeds": (5, 2, 100),
    "50 methods, 20 seeds": (5, 10, 20),
    "200 methods, 5 seeds": (8, 25, 5),
    "4 methods, 5 seeds": (4, 1, 5),
}
"""Norms, points of a sweep, and seeds."""


def create_scored_job(database: Database, norms: int, points: int, seeds: int) -> int:
    sweep = {"train.batch_size": [8 * n for n in range(1, points + 1)]} if points > 1 else {}
    study = {"norms": [norm.name for norm in list_norms()][:norms], "seeds": seeds, "sweep": sweep}
    spec = parse_spec({"dataset": "cifar10", "model": "resnet20", "tune": False} | study)
    spec = resolve_spec(spec, get_dataset_info("cifar10"))
    data = ("cifar10", "synthetic", "published", "cifar", None, None)
    layout = tuple(Cell(*cell, 0, 10_000, *data) for cell in spec.evaluate.cells)
    generator = np.random.default_rng(0)
    with database.write() as connection:
        job = submission.store_job(
            connection, submission.plan_submission(connection, spec, get_dataset_info("cifar10"))
        )
        run_methods = (methods.c.job_id == job) & (methods.c.variant == runs.c.variant)
        owners = select(runs.c.id, methods.c.id).join(methods, run_methods)
        writer = ScoreWriter(job)
        for run, method in connection.execute(owners.where(runs.c.job_id == job)).all():
            scores = {name: generator.uniform(0.3, 0.9, len(layout)) for name in METRIC_NAMES}
            bins = pack_scores(np.array([np.full(15, 600.0), *generator.random((2, 15))]))
            writer.add_scores(run, method, layout, scores, [(None, bins, None)] * len(layout))
        writer.write_scores(connection)
        connection.execute(update(runs).where(runs.c.job_id == job).values(status="succeeded"))
    return job


def measure_pages(service: Service, seconds: float) -> Iterator[list[str]]:
    database = open_database(service.settings.database_url)

    def fetch_content(path: str) -> bytes:
        response = service.http.get(path, headers={"Accept-Encoding": "identity"})
        return response.raise_for_status().content

    for name, shape in SHAPES.items():
        job = create_scored_job(database, *shape)
        paths = {"api": f"/api/v1/compare?job={job}", "page": f"/jobs/{job}"}
        page = fetch_content(paths["page"])
        assert b'id="chart-reliability"' in page
        times = time_interleaved(
            {key: partial(fetch_content, path) for key, path in paths.items()}, seconds
        )
        ratio = f"{times['page'] / times['api']:.1f}"
        yield [name, f"{len(page) / 1000:.0f} kB", *map(format_duration, times.values()), ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="time each job for longer")
    seconds = 10 if parser.parse_args().full else 1.5
    with tempfile.TemporaryDirectory() as home, Service(Path(home), workers=0) as service:
        header = ["Job", "Page, uncompressed", "`/compare`", "Page", "Ratio"]
        print_table(
            f"The comparison page ({describe_machine()}, SQLite)",
            header,
            measure_pages(service, seconds),
        )


if __name__ == "__main__":
    main()
