"""Store third-party results as a finished job."""

from functools import partial
from hashlib import sha256
from typing import Any

from sqlalchemy import Connection

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.settings import Settings
from jsnorm.core.wording import format_list
from jsnorm.data.catalog import get_dataset_info
from jsnorm.reporting.importers.long_form import ParsedImport, read_results
from jsnorm.schemas.results import ImportOptions, ImportSummary
from jsnorm.services.jobs import load_job_summary
from jsnorm.storage import job_actions
from jsnorm.storage.database import Database
from jsnorm.storage.jobs import find_job_by_idempotency_key, list_dataset_tasks
from jsnorm.storage.results import ScoreWriter, pack_bins

_METHOD_COLUMNS = (
    *("label", "norm", "adapt", "model", "options", "sweep", "kept_layers"),
    *("trained", "learning_rate", "tuning", "stream"),
)
_MISSING_SEED_ERROR = "the file lists this seed as having no results"


def import_results(
    database: Database,
    settings: Settings,
    content: bytes,
    options: ImportOptions,
    idempotency_key: str | None = None,
) -> ImportSummary:
    """Parse a results file and store it. If any row is invalid, nothing is stored.

    A repeat with the same `content`, `options` and `idempotency_key` returns the first job.
    """
    parsed = read_results(content, options, partial(find_dataset_task, database, settings))
    with database.write() as connection:
        if not idempotency_key:
            return save_import(connection, parsed)
        digest = sha256(options.model_dump_json().encode() + content).hexdigest()
        # The line break makes it differ from every key of a submitted spec.
        stored_key = f"{idempotency_key}\n{digest}"
        job_actions.lock_submissions(connection)
        if existing := find_job_by_idempotency_key(connection, stored_key):
            return _summarize_import(connection, existing.id, parsed)
        return save_import(connection, parsed, stored_key)


def find_dataset_task(database: Database, settings: Settings, dataset: str) -> str | None:
    with database.read() as connection:
        if task := list_dataset_tasks(connection).get(dataset):
            return task
    try:
        return get_dataset_info(dataset, settings).task
    except InvalidInputError:  # Results may name a dataset that is not installed.
        return None


def save_import(
    connection: Connection, parsed: ParsedImport, idempotency_key: str | None = None
) -> ImportSummary:
    labels = [method.label for method in parsed.methods]
    job_id = job_actions.insert_job(
        connection,
        parsed.options.tag,
        name=parsed.options.name or f"Imported: {format_list(labels, 3)}"[:200],
        kind="import",
        dataset=parsed.dataset,
        task=parsed.task,
        idempotency_key=idempotency_key,
    )
    method_rows = [
        {name: getattr(method, name) for name in _METHOD_COLUMNS} | {"variant": method.label}
        for method in parsed.methods
    ]
    method_ids = job_actions.insert_methods(connection, job_id, method_rows)
    run_ids = job_actions.insert_finished_runs(connection, job_id, _build_run_rows(parsed))
    writer = ScoreWriter(job_id)
    for run in parsed.runs:
        label = labels[run.method]
        details = [(None, pack_bins(bins), correct) for bins, correct in run.details]
        writer.add_scores(
            run_ids[label, run.seed], method_ids[label], run.layout, run.scores, details
        )
    writer.write_scores(connection)
    return _summarize_import(connection, job_id, parsed)


def _summarize_import(connection: Connection, job_id: int, parsed: ParsedImport) -> ImportSummary:
    return ImportSummary(
        **dict(load_job_summary(connection, job_id)),
        results=sum(len(run.layout) for run in parsed.runs),
        methods=[method.label for method in parsed.methods],
        notes=parsed.notes,
    )


def _build_run_rows(parsed: ParsedImport) -> list[dict[str, Any]]:
    rows: dict[tuple[str, int], dict[str, Any]] = {
        (parsed.methods[run.method].label, run.seed): {
            "status": "succeeded",
            "error": None,
            "first_job_id": run.first_job,
        }
        for run in parsed.runs
    }
    failed_row = {"status": "failed", "error": _MISSING_SEED_ERROR, "first_job_id": None}
    # Keeping failed seeds prevents survivorship bias after an export and import.
    for method in parsed.methods:
        for seed in sorted(method.missing_seeds):
            rows.setdefault((method.label, seed), failed_row)
    return [row | {"variant": label, "seed": seed} for (label, seed), row in rows.items()]
