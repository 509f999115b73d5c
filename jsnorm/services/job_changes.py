"""Rename, tag and link a job, and describe the data of an import."""

from collections.abc import Iterable

from sqlalchemy import Connection

from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.core.registries.tasks import get_task
from jsnorm.core.settings import Settings
from jsnorm.reporting.importers.descriptions import normalize_dataset_name
from jsnorm.schemas.cells import UNNAMED_DATASET, Cell, Layout
from jsnorm.schemas.job_changes import MAX_TAGS, JobChanges
from jsnorm.schemas.jobs import JobSummary
from jsnorm.schemas.records import CLEAN
from jsnorm.services.imports import find_dataset_task
from jsnorm.services.jobs import load_job_summary
from jsnorm.storage import job_actions
from jsnorm.storage.database import Database
from jsnorm.storage.job_data import load_job_layouts, replace_job_data
from jsnorm.storage.jobs import list_job_tags, load_job_rows
from jsnorm.storage.related_jobs import set_original_job


def update_job(
    database: Database, settings: Settings, job_id: int, changes: JobChanges
) -> JobSummary:
    """Apply all of `changes`, or none if one is invalid."""
    dataset = normalize_dataset_name(changes.dataset or "")
    dataset_task = find_dataset_task(database, settings, dataset) if dataset else None
    with database.write() as connection:
        job_actions.lock_job(connection, job_id)
        old_tags = list_job_tags(connection, job_id) if changes.tags is None else changes.tags
        tags = {*old_tags, *changes.add_tags} - set(changes.remove_tags)
        if len(tags) > MAX_TAGS:
            raise InvalidInputError(f"a job has at most {MAX_TAGS} tags, not {len(tags)}")
        job_actions.update_job(connection, job_id, changes.name, sorted(tags))
        if changes.describes_data:
            normalized_changes = changes.model_copy(update={"dataset": dataset})
            _describe_import(connection, job_id, normalized_changes, dataset_task)
        return load_job_summary(connection, job_id)


def link_to_original(database: Database, job_id: int, original_id: int) -> JobSummary:
    with database.write() as connection:
        set_original_job(connection, job_id, original_id)
        return load_job_summary(connection, job_id)


def _describe_import(
    connection: Connection, job_id: int, changes: JobChanges, dataset_task: str | None
) -> None:
    [job] = load_job_rows(connection, [job_id])
    layouts = load_job_layouts(connection, job_id)
    if job.kind != "import" or not has_unknown_origin(layouts.values()):
        raise ConflictError(f"job {job_id} is not an import of unknown origin; its data is fixed")
    if dataset_task not in (None, job.task):
        raise InvalidInputError(
            f"dataset {changes.dataset!r} is for {get_task(str(dataset_task)).title}, "
            f"but job {job_id} has results of {get_task(job.task).title}"
        )
    dataset = changes.dataset or job.dataset
    new_layouts = {
        digest: tuple(_describe_cell(cell, dataset, changes) for cell in layout)
        for digest, layout in layouts.items()
    }
    replace_job_data(connection, job_id, dataset, new_layouts)


def has_unknown_origin(layouts: Iterable[Layout]) -> bool:
    """Return whether no cell identifies its samples, so that their description may change."""
    return all(cell.origin == "external" and not cell.source for cells in layouts for cell in cells)


def _describe_cell(cell: Cell, dataset: str, changes: JobChanges) -> Cell:
    if cell.images and changes.images not in (None, cell.images):
        raise ConflictError(
            f"the results are on {cell.images:,} test images, so images cannot be "
            f"{changes.images:,}; import the file again to change it"
        )
    cell = cell._replace(dataset=dataset, images=cell.images or changes.images)
    if not changes.origin:
        return cell
    if dataset == UNNAMED_DATASET or not cell.images:
        raise InvalidInputError(
            "results on published data need their dataset and their number of images"
        )
    return cell._replace(origin=CLEAN if cell.is_clean else changes.origin)
