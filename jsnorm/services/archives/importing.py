"""Store an archive as a finished job. Its content is data: nothing is unpickled, queued or run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO, FileIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sqlalchemy import Connection
from sqlalchemy.exc import DataError, IntegrityError

from jsnorm.core.artifacts import Artifacts, get_run_key_prefix
from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.core.registries.metrics import list_metrics
from jsnorm.core.registries.tasks import find_task
from jsnorm.reporting.archive import CHECKPOINT_FILE, RUN_FILE, ArchiveReader, open_archive
from jsnorm.runs.identity import get_adaptation_settings, get_training_settings
from jsnorm.schemas.queries import CompareQuery, ResultsQuery
from jsnorm.schemas.records import Checkpoint
from jsnorm.schemas.results import ImportOptions, ImportSummary
from jsnorm.schemas.validation import validate_model
from jsnorm.services.archives import contents
from jsnorm.services.checkpoints import add_checkpoint
from jsnorm.services.comparisons import compare_jobs
from jsnorm.services.jobs import delete_job, load_job_detail, load_job_summary
from jsnorm.services.results import ResultReader
from jsnorm.spec.checkpoint import CheckpointSpec
from jsnorm.storage import job_actions, job_rows
from jsnorm.storage.database import Database
from jsnorm.storage.job_rows import Row
from jsnorm.storage.jobs import find_job_by_idempotency_key, list_method_labels
from jsnorm.storage.row_encoding import create_row_decoder

_MAX_METHOD_AND_RUN_COUNT = 100_000
_INCONSISTENCY_ERRORS = (LookupError, TypeError, ValueError, AttributeError, StopIteration)


def import_archive(
    database: Database,
    artifacts: Artifacts,
    directory: Path,
    file: FileIO | BytesIO,
    options: ImportOptions,
    idempotency_key: str | None = None,
) -> ImportSummary:
    """Store the job, with the name and further tags of `options`. After an error, none is stored.

    Files are extracted below `directory`. A repeat with the same file, `options` and
    `idempotency_key` returns the first job.
    """
    if other_options := options.model_dump(exclude_defaults=True, exclude={"name", "tag"}):
        raise InvalidInputError(f"the option {min(other_options)} does not apply to an archive")
    if idempotency_key:
        digest = hashlib.file_digest(file, "sha256")
        digest.update(options.model_dump_json().encode())
        # The line break makes it differ from every key of a submitted spec.
        idempotency_key += f"\n{digest.hexdigest()}"
    directory.mkdir(parents=True, exist_ok=True)
    with open_archive(file) as reader, TemporaryDirectory(dir=directory, prefix=".upload-") as temp:
        rows = _read_main_rows(reader)
        checkpoints = _check_plans(rows["methods"])
        attempts = {run["id"]: run.get("attempt", 0) for run in rows["runs"]}
        paths = _extract_files(reader, Path(temp), attempts)
        try:
            with database.write() as connection:
                job_actions.lock_submissions(connection)
                if idempotency_key and (
                    job := find_job_by_idempotency_key(connection, idempotency_key)
                ):
                    return _summarize_job(connection, job.id, ImportOptions())
                max(rows["jobs"], key=lambda row: row["id"])["idempotency_key"] = idempotency_key
                writer = _insert_rows(connection, reader, rows)
                summary = _summarize_job(connection, writer.job_id, options)
        except IntegrityError, DataError:
            raise InvalidInputError("its tables have duplicate, missing or invalid rows") from None
        try:
            _store_run_files(database, artifacts, paths, attempts, writer.get_new_ids("runs"))
            summary.notes += _add_checkpoints(database, artifacts, paths, checkpoints)
        except BaseException:
            delete_job(database, artifacts, writer.job_id)
            raise
    return summary


def _iterate_rows(reader: ArchiveReader, table_name: str) -> Iterator[Row]:
    decode_row = create_row_decoder(job_rows.get_table(table_name))
    fractions = {metric.name for metric in list_metrics() if metric.unit == "fraction"}
    for number, line in enumerate(reader.iterate_lines(table_name), 1):
        try:
            row = decode_row(line)
            if table_name == "metric_values":
                _check_scores(row["packed"], row["metric"] in fractions)
        except InvalidInputError as error:
            raise InvalidInputError(f"table {table_name}, row {number:,}: {error}") from None
        yield row


def _check_scores(packed: bytes, is_fraction: bool) -> None:
    if len(packed) % 8:
        raise InvalidInputError("packed is not an array of float64")
    values = np.frombuffer(packed, "<f8")
    if is_fraction and ((values < 0) | (values > 1 + 1e-6)).any():
        raise InvalidInputError("a fraction is outside [0, 1]")


def _read_main_rows(reader: ArchiveReader) -> dict[str, list[Row]]:
    """Return the rows that are needed before any is inserted. The other tables are streamed."""
    row_counts = reader.manifest.row_counts
    if unknown_names := row_counts.keys() - {table.name for table in job_rows.JOB_TABLES}:
        raise InvalidInputError(f"unknown table {min(unknown_names)[:100]!r}; upgrade jsnorm")
    names = "jobs", "methods", "runs"
    for name in names:
        if not 0 < row_counts.get(name, 0) <= _MAX_METHOD_AND_RUN_COUNT:
            raise InvalidInputError(f"expected 1 to {_MAX_METHOD_AND_RUN_COUNT:,} rows of {name}")
    rows = {name: list(_iterate_rows(reader, name)) for name in names}
    for job in rows["jobs"]:
        if "task" in job and find_task(job["task"]) is None:
            raise InvalidInputError(f"install the extension of its task {job['task'][:100]!r}")
        job["spec"] = job.get("spec") and contents.remove_job_references(job["spec"])
    return rows


def _check_plans(method_rows: list[Row]) -> list[Checkpoint]:
    """Check what pooling with other jobs reads from a plan, and return the plans' checkpoints."""
    try:
        for method in method_rows:
            if method.get("plan") is not None:
                get_training_settings(method["plan"])
                hash(get_adaptation_settings(method["plan"], method["adapt"]))
        return contents.list_uploaded_checkpoints(method_rows)
    except _INCONSISTENCY_ERRORS as error:
        raise InvalidInputError(f"a method's plan is invalid: {error!r:.200}") from None


def _extract_files(
    reader: ArchiveReader, directory: Path, attempts: dict[int, int]
) -> dict[str, Path]:
    paths = {}
    for index, filename in enumerate(reader.filenames):
        run_match, checkpoint_match = (p.fullmatch(filename) for p in (RUN_FILE, CHECKPOINT_FILE))
        if run_match and attempts.get(int(run_match["run_id"]), 0) < 1:
            raise InvalidInputError(f"{filename} belongs to no run that has started")
        if run_match or checkpoint_match:
            paths[filename] = path = directory / str(index)
            reader.extract_file(filename, path)
        if checkpoint_match:
            with paths[filename].open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != checkpoint_match["digest"]:
                    raise InvalidInputError(f"{filename} does not match its digest")
    return paths


def _insert_rows(
    connection: Connection, reader: ArchiveReader, rows: dict[str, list[Row]]
) -> job_rows.JobRowWriter:
    # The first jobs of imported results are only an order, and no ids of the source host.
    is_import = any(job["kind"] == "import" for job in rows["jobs"])
    first_job_ids = [
        run["first_job_id"]
        for run in rows["runs"]
        if run["job_id"] > 0 and run.get("first_job_id") is not None
    ]
    writer = job_rows.JobRowWriter(connection, () if is_import else first_job_ids)
    for table in job_rows.JOB_TABLES:
        writer.insert_rows(table, rows.get(table.name) or _iterate_rows(reader, table.name))
    writer.finish_job()
    return writer


def _summarize_job(connection: Connection, job_id: int, options: ImportOptions) -> ImportSummary:
    """Apply `options`, then read the job as its pages will, so that an inconsistent one fails."""
    try:
        tags = [*load_job_detail(connection, job_id).tags, *options.tag]
        job_actions.update_job(connection, job_id, options.name, tags)
        with suppress(InvalidInputError):  # The pages show this error, as on the source host.
            compare_jobs(connection, CompareQuery(job=[job_id]), evidence=True)
        results = ResultReader(connection, ResultsQuery(job=[job_id], details=True))
        result_count = sum(len(block.cells) for block in results.iterate_blocks(None))
    except _INCONSISTENCY_ERRORS as error:
        raise InvalidInputError(f"its tables are inconsistent: {error!r:.200}") from None
    return ImportSummary(
        **dict(load_job_summary(connection, job_id)),
        results=result_count,
        methods=list_method_labels(connection, [job_id]),
        notes=[],
    )


def _store_run_files(
    database: Database,
    artifacts: Artifacts,
    paths: dict[str, Path],
    attempts: dict[int, int],
    new_run_ids: dict[int, int],
) -> None:
    """This follows the commit of the rows, so that a long copy blocks no other writer."""
    weights_keys = {}
    for filename, path in paths.items():
        if match := RUN_FILE.fullmatch(filename):
            run_id = new_run_ids[old_id := int(match["run_id"])]
            key = f"{get_run_key_prefix(run_id, attempts[old_id])}/{match['name']}"
            artifacts.write(key, path)
            path.unlink()
            if match["name"] == contents.WEIGHTS_FILENAME:
                weights_keys[run_id] = key
    with database.write() as connection:
        for run_id, key in weights_keys.items():
            job_rows.set_weights_key(connection, run_id, key)


def _add_checkpoints(
    database: Database, artifacts: Artifacts, paths: dict[str, Path], checkpoints: list[Checkpoint]
) -> Iterator[str]:
    """Add each checkpoint as an upload would, and yield a note on it."""
    for checkpoint in checkpoints:
        if (path := paths.get(checkpoint.artifact)) is None:
            continue
        try:
            spec = _build_checkpoint_spec(checkpoint)
            add_checkpoint(database, artifacts, spec, path, checkpoint.digest)
            yield f"Added the checkpoint {checkpoint.name}."
        except ConflictError:
            yield f"The checkpoint {checkpoint.name} was not added: another one has its name."
        except InvalidInputError as error:
            yield f"The checkpoint {checkpoint.name[:100]} was not added: {error}"


def _build_checkpoint_spec(checkpoint: Checkpoint) -> CheckpointSpec:
    values = checkpoint.model_dump(include=set(CheckpointSpec.model_fields))
    for name in "mean", "std", "class_names":
        values[name] = values.get(name) and ",".join(map(str, values[name]))
    if checkpoint.norm:
        values["norm"] = json.dumps({"kind": checkpoint.norm} | checkpoint.norm_options)
    return validate_model(CheckpointSpec, values | checkpoint.model_options)
