"""What a job was scored on: its cells, streams and checkpoints."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, delete, select, update

from jsnorm.schemas.cells import Layout
from jsnorm.spec.checkpoint_groups import MIN_DERIVED_SEED
from jsnorm.storage.database import insert_if_missing
from jsnorm.storage.results import compute_layout_digest, read_layout
from jsnorm.storage.tables import jobs, layouts, methods, scores


def load_job_layouts(connection: Connection, job_id: int) -> dict[str, Layout]:
    """Return the job's layouts by digest."""
    query = select(*layouts.c["digest", "cells"]).where(layouts.c.job_id == job_id)
    return {row.digest: read_layout(row.cells) for row in connection.execute(query)}


def load_group_members(connection: Connection, job_ids: Sequence[int]) -> dict[int, str]:
    """Return the name of each checkpoint in a group whose seed is derived, by that seed."""
    query = select(methods.c.plan["group"]).where(methods.c.job_id.in_(job_ids))
    groups = filter(None, connection.scalars(query))
    return {
        int(seed): checkpoint["name"]
        for group in groups
        for seed, checkpoint in group.items()
        if int(seed) >= MIN_DERIVED_SEED
    }


def replace_job_data(
    connection: Connection, job_id: int, dataset: str, new_layouts: Mapping[str, Layout]
) -> None:
    """Set the job's dataset. `new_layouts` has a replacement for each of its layouts' digests."""
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(dataset=dataset))
    connection.execute(delete(layouts).where(layouts.c.job_id == job_id))
    is_job_score = scores.c.method_id.in_(select(methods.c.id).where(methods.c.job_id == job_id))
    for old_digest, layout in new_layouts.items():
        digest = compute_layout_digest(layout)
        statement = insert_if_missing(connection, layouts)
        connection.execute(statement.values(job_id=job_id, digest=digest, cells=layout))
        old_scores = update(scores).where(is_job_score, scores.c.layout == old_digest)
        connection.execute(old_scores.values(layout=digest))
