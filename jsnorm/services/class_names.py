"""The class names of a job. An archive carries them to a service that lacks the dataset."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from sqlalchemy import Connection

from jsnorm.core.artifacts import Artifacts, get_run_key_prefix
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.settings import Settings
from jsnorm.data.catalog import get_dataset_info
from jsnorm.schemas.jobs import RunSummary
from jsnorm.storage.jobs import load_job_rows
from jsnorm.storage.runs import list_job_runs

CLASS_NAMES_FILENAME = "class_names.npz"
"""Among the files of the job's first succeeded run."""


def find_first_succeeded_run(connection: Connection, job_id: int) -> RunSummary | None:
    runs = list_job_runs(connection, job_id)
    return next((run for run in runs if run.status == "succeeded" and run.attempt), None)


def encode_class_names(names: list[str]) -> bytes:
    np.savez(content := BytesIO(), np.array(names, str))
    return content.getvalue()


def load_class_names(connection: Connection, settings: Settings, job_id: int) -> list[str]:
    """Return the archived names, or else the dataset's. Empty if the dataset was removed."""
    if run := find_first_succeeded_run(connection, job_id):
        artifacts = Artifacts(settings)
        key = f"{get_run_key_prefix(run.id, run.attempt)}/{CLASS_NAMES_FILENAME}"
        if artifacts.exists(key):
            with np.load(BytesIO(artifacts.read(key))) as arrays:
                return [*map(str, array.flat) for array in arrays.values()]
    with suppress(InvalidInputError):
        dataset = load_job_rows(connection, [job_id])[0].dataset
        return list(get_dataset_info(dataset, settings).class_names)
    return []
