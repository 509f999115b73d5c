"""Track the seeds whose results could have been seen, and assign unused ones."""

from collections.abc import Collection, Sequence
from itertools import count, islice

from sqlalchemy import Connection, func, select, union, union_all

from jsnorm.schemas.jobs import ACTIVE_STATUSES
from jsnorm.storage.database import insert_if_missing
from jsnorm.storage.tables import RUN_METHOD_JOIN, jobs, methods, runs, used_seeds


def record_used_seed(connection: Connection, run_id: int) -> None:
    """Record the seed of a run that has succeeded. The record outlives the run's job."""
    columns = methods.c.variant_key, runs.c.seed, jobs.c.dataset, runs.c.first_job_id
    source = runs.join(methods, RUN_METHOD_JOIN).join(jobs, jobs.c.id == runs.c.job_id)
    row = select(*columns).select_from(source).where(runs.c.id == run_id).limit(1)
    column_names = [column.name for column in columns]
    connection.execute(insert_if_missing(connection, used_seeds).from_select(column_names, row))


def find_first_jobs(
    connection: Connection, variant_keys: Collection[str]
) -> dict[tuple[str, int], int]:
    """Map each variant key and seed that has results or an active run to its first job."""
    pending = (
        select(methods.c.variant_key, runs.c.seed, runs.c.first_job_id)
        .join(runs, RUN_METHOD_JOIN)
        .where(
            methods.c.variant_key.in_(variant_keys),
            runs.c.status.in_(ACTIVE_STATUSES),
            ~runs.c.is_blocked,
        )
    )
    recorded = select(*used_seeds.c["variant_key", "seed", "first_job_id"])
    recorded = recorded.where(used_seeds.c.variant_key.in_(variant_keys))
    key, seed, job_id = union_all(pending, recorded).subquery().c
    query = select(key, seed, func.min(job_id)).group_by(key, seed)
    return {(row[0], row[1]): row[2] for row in connection.execute(query)}


def list_job_seeds(connection: Connection, job_id: int) -> Sequence[int]:
    return connection.scalars(select(runs.c.seed).where(runs.c.job_id == job_id).distinct()).all()


def find_unused_seeds(
    connection: Connection, dataset: str, seed_count: int, excluded: Collection[int]
) -> list[int]:
    """Return the lowest seeds that are not `excluded` and that no job on `dataset` has used."""
    query = union(
        select(runs.c.seed).join(jobs, jobs.c.id == runs.c.job_id).where(jobs.c.dataset == dataset),
        select(used_seeds.c.seed).where(used_seeds.c.dataset == dataset),
    )
    used = {*connection.scalars(query), *excluded}
    return list(islice((seed for seed in count() if seed not in used), seed_count))
