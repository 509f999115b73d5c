"""Write a job's archive."""

import shutil
from collections.abc import Generator, Iterator
from contextlib import closing
from importlib.metadata import version
from tempfile import TemporaryFile
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from sqlalchemy import Connection

from jsnorm.core.artifacts import Artifacts, get_run_key_prefix
from jsnorm.core.errors import ConflictError, NotFoundError, TooLargeError
from jsnorm.core.settings import Settings
from jsnorm.reporting import archive
from jsnorm.schemas.jobs import ACTIVE_STATUSES
from jsnorm.schemas.queries import ResultsQuery
from jsnorm.services import class_names
from jsnorm.services.archives import contents
from jsnorm.services.archives.specs import format_spec_files
from jsnorm.services.jobs import load_job_summary
from jsnorm.services.results import generate_result_csv
from jsnorm.storage import job_rows
from jsnorm.storage.database import Database
from jsnorm.storage.jobs import get_stored_spec
from jsnorm.storage.row_encoding import encode_row
from jsnorm.storage.runs import list_job_runs


def export_archive(
    database: Database, artifacts: Artifacts, settings: Settings, job_id: int, with_weights: bool
) -> Generator[bytes]:
    """Yield the archive. It is first completed in the home, so errors precede any output."""
    settings.home.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=settings.home) as file:
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as output:
            with database.read() as connection:
                if load_job_summary(connection, job_id).status in ACTIVE_STATUSES:
                    raise ConflictError(f"job {job_id} has not finished; wait for it, or cancel it")
                _write_rows(connection, output, job_id)
                _write_class_names(connection, settings, output, job_id)
                keys = dict(_list_files(connection, artifacts, job_id, with_weights))
            for filename, key in keys.items():
                _write_file(artifacts, output, filename, key)
        file.seek(0)
        while chunk := file.read(archive.MIB):
            yield chunk


def _write_rows(connection: Connection, output: ZipFile, job_id: int) -> None:
    if spec := get_stored_spec(connection, job_id):
        method_rows = job_rows.iterate_job_rows(connection, job_id, job_rows.get_table("methods"))
        for filename, text in format_spec_files(spec, method_rows):
            output.writestr(filename, text)
    chunks = generate_result_csv(connection, ResultsQuery(job=[job_id]))
    with output.open("results.csv", "w", force_zip64=True) as file, closing(chunks):
        file.writelines(chunk.encode() for chunk in chunks)
    row_counts = {}
    for table in job_rows.JOB_TABLES:
        row_counts[table.name] = 0
        with output.open(archive.get_table_filename(table.name), "w", force_zip64=True) as file:
            for row in job_rows.iterate_job_rows(connection, job_id, table):
                file.write(encode_row(row))
                row_counts[table.name] += 1
    manifest = archive.Manifest(
        format_version=archive.FORMAT_VERSION,
        jsnorm_version=version("jsnorm"),
        row_counts=row_counts,
    )
    output.writestr(archive.MANIFEST_NAME, manifest.model_dump_json(indent=2))
    archive.check_sizes(output.infolist())


def _write_class_names(
    connection: Connection, settings: Settings, output: ZipFile, job_id: int
) -> None:
    run = class_names.find_first_succeeded_run(connection, job_id)
    if run and (names := class_names.load_class_names(connection, settings, job_id)):
        filename = f"runs/{run.id}/{class_names.CLASS_NAMES_FILENAME}"
        output.writestr(filename, class_names.encode_class_names(names))


def _list_files(
    connection: Connection, artifacts: Artifacts, job_id: int, with_weights: bool
) -> Iterator[tuple[str, str]]:
    """Yield each file's name in the archive, and its artifact key."""
    for run in list_job_runs(connection, job_id):
        if run.status == "succeeded" and run.attempt:
            key_prefix = get_run_key_prefix(run.id, run.attempt)
            for name in artifacts.list_names(key_prefix):
                if name.endswith(".npz") and name != class_names.CLASS_NAMES_FILENAME:
                    yield f"runs/{run.id}/{name}", f"{key_prefix}/{name}"
    if with_weights:
        keys = job_rows.list_weights_keys(connection, job_id)
        if not keys and load_job_summary(connection, job_id).kind != "evaluate":
            raise ConflictError(f"job {job_id} has no stored weights; export it without weights")
        for run_id, key in keys.items():
            yield f"runs/{run_id}/{contents.WEIGHTS_FILENAME}", key
        method_rows = job_rows.iterate_job_rows(connection, job_id, job_rows.get_table("methods"))
        for checkpoint in contents.list_uploaded_checkpoints(method_rows):
            yield checkpoint.artifact, checkpoint.artifact


def _write_file(artifacts: Artifacts, output: ZipFile, filename: str, key: str) -> None:
    if not artifacts.exists(key):
        raise NotFoundError(f"{key} is no longer stored; export the job without weights")
    # Weights hardly compress, and a ZipInfo is stored uncompressed.
    with (
        artifacts.open(key) as source,
        output.open(ZipInfo(filename), "w", force_zip64=True) as file,
    ):
        shutil.copyfileobj(source, file, archive.MIB)
    if filename.endswith(".safetensors"):
        try:
            archive.check_sizes(output.infolist())
        except TooLargeError as error:
            raise TooLargeError(f"{error}; export the job without weights") from None
