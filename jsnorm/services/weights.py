"""Show what the artifact store holds, and delete a job's weights but not its results."""

from collections import Counter
from pathlib import PurePosixPath

from sqlalchemy import Connection

from jsnorm.core.artifacts import Artifacts, get_run_key_prefix
from jsnorm.schemas.usage import JobUsage, StorageUsage
from jsnorm.storage import weights
from jsnorm.storage.database import Database
from jsnorm.storage.disk_space import write_with_reserve
from jsnorm.storage.job_actions import lock_finished_job

_WEIGHTS_SUFFIX = ".safetensors"


def measure_storage(database: Database, artifacts: Artifacts) -> StorageUsage:
    with database.read() as connection:
        jobs = {
            get_run_key_prefix(run_id): job
            for run_id, job in weights.map_runs_to_jobs(connection).items()
        }
    totals, job_totals = Counter[str](), Counter[tuple[int, str]]()
    for key, size in artifacts.list_sizes("").items():
        parts = PurePosixPath(key).parts
        totals[parts[0]] += size
        if key.endswith(_WEIGHTS_SUFFIX) and (job := jobs.get("/".join(parts[:2]))):
            job_totals[job] += size
    return StorageUsage(
        totals=dict(totals.most_common()),
        jobs=[JobUsage(job=id_, name=name, bytes=n) for (id_, name), n in job_totals.most_common()],
    )


def delete_weights(database: Database, artifacts: Artifacts, job_id: int) -> None:
    """Also works on a full disk. Raise `ConflictError` if the job has not finished."""
    with database.read() as connection:
        run_ids = weights.list_run_ids(connection, job_id)
    # Listed first, so that no file of a later retry is deleted.
    keys = [*artifacts.list_sizes(get_run_key_prefix(run_id)) for run_id in run_ids]

    def clear_weights(connection: Connection) -> None:
        lock_finished_job(connection, job_id)
        weights.clear_weights(connection, job_id)

    write_with_reserve(database, clear_weights)
    for key in keys:
        if key.endswith(_WEIGHTS_SUFFIX):
            artifacts.remove(key)
