"""Read all rows of a job, and insert them as a new job. Both follow the table definitions.

A table belongs to a job if its foreign keys lead to `jobs`. Any other table is not copied.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

from sqlalchemy import Column, Connection, Table, delete, insert, select, update

from jsnorm.core.errors import InvalidInputError
from jsnorm.storage.database import now
from jsnorm.storage.seeds import record_used_seed
from jsnorm.storage.tables import cell_details, jobs, metadata, methods, runs

type Row = dict[str, Any]

HOST_COLUMNS = (
    *jobs.c["confirms", "follows", "idempotency_key", "from_archive"],
    *runs.c["weights", "fingerprint", "training_key"],
    methods.c.tuning_key,
    cell_details.c.key,
)
"""References to other jobs and to files, and the keys by which later runs would reuse results."""
_BATCH_SIZE = 500


def _find_id_table(column: Column[Any]) -> Table | None:
    """Return the table whose generated ids `column` holds, through any chain of foreign keys."""
    if column.table in (jobs, methods, runs) and column.name == "id":
        return column.table
    return next((_find_id_table(key.column) for key in column.foreign_keys), None)


def list_copied_columns(table: Table) -> list[Column[Any]]:
    return [column for column in table.columns if column not in set(HOST_COLUMNS)]


def _list_id_columns(table: Table) -> dict[str, Table]:
    return {
        c.name: owner
        for c in list_copied_columns(table)
        if (owner := _find_id_table(c)) is not None
    }


JOB_TABLES = [table for table in metadata.sorted_tables if _list_id_columns(table)]
"""Each table follows those that it references."""


def get_table(name: str) -> Table:
    return metadata.tables[name]


def iterate_job_rows(connection: Connection, job_id: int, table: Table) -> Iterator[Row]:
    """Yield the rows of the job and of its hidden tuning job, ordered by primary key."""
    job_ids, id_columns = [job_id, -job_id], _list_id_columns(table)
    name = next((n for n, owner in id_columns.items() if owner is jobs), next(iter(id_columns)))
    owner = id_columns[name]
    ids = job_ids if owner is jobs else select(owner.c.id).where(owner.c.job_id.in_(job_ids))
    query = select(*list_copied_columns(table)).where(table.c[name].in_(ids))
    query = query.order_by(*table.primary_key).execution_options(yield_per=_BATCH_SIZE)
    with connection.execute(query) as rows:
        yield from map(dict, rows.mappings())


def list_weights_keys(connection: Connection, job_id: int) -> dict[int, str]:
    """Return the artifact keys by run id, without those of tuning runs."""
    query = select(*runs.c["id", "weights"]).where(runs.c.job_id == job_id)
    return {row.id: row.weights for row in connection.execute(query) if row.weights}


def set_weights_key(connection: Connection, run_id: int, key: str) -> None:
    connection.execute(update(runs).where(runs.c.id == run_id).values(weights=key))


class JobRowWriter:
    """Inserts one job's rows under new ids. Call `insert_rows` in the order of `JOB_TABLES`."""

    def __init__(self, connection: Connection, first_job_ids: Iterable[int]) -> None:
        """`first_job_ids` are the runs' `first_job_id`s, if they are ids of the source host."""
        self._connection = connection
        self._new_ids: dict[Table, dict[int, int]] = defaultdict(dict)
        self._first_job_ids = sorted(set(first_job_ids))
        self._new_first_job_ids: dict[int, int] = {}
        self._reused_from: dict[int, int] = {}
        self._succeeded_run_ids: list[int] = []
        self.job_id = 0

    def insert_rows(self, table: Table, rows: Iterable[Row]) -> None:
        if table is jobs:
            return self._insert_jobs(sorted(rows, key=lambda row: -row["id"]))
        id_columns = _list_id_columns(table)
        has_generated_id = id_columns.pop("id", None) is table
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            for row in batch:
                for name, owner in id_columns.items():
                    row[name] = self._get_new_id(owner, row[name])
                if table is runs:
                    self._adjust_run(row)
            if not has_generated_id:
                self._connection.execute(insert(table), batch)
                continue
            old_ids = [row.pop("id") for row in batch]
            statement = insert(table).returning(table.c.id, sort_by_parameter_order=True)
            new_ids = self._connection.scalars(statement, batch).all()
            self._new_ids[table].update(zip(old_ids, new_ids, strict=True))
        return None

    def finish_job(self) -> None:
        """Link the runs that reused each other, and record that the seeds' results can be seen."""
        run_ids = self._new_ids[runs]
        for run_id, source_id in self._reused_from.items():
            if source_id in run_ids:
                statement = update(runs).where(runs.c.id == run_ids[run_id])
                self._connection.execute(statement.values(reused_from=run_ids[source_id]))
        for run_id in self._succeeded_run_ids:
            record_used_seed(self._connection, run_ids[run_id])

    def get_new_ids(self, table_name: str) -> dict[int, int]:
        return self._new_ids[get_table(table_name)]

    def _get_new_id(self, owner: Table, old_id: int | None) -> int | None:
        if old_id is not None and old_id not in self._new_ids[owner]:
            raise InvalidInputError(f"it references row {old_id} of {owner.name}, which is missing")
        return None if old_id is None else self._new_ids[owner][old_id]

    def _insert_jobs(self, rows: list[Row]) -> None:
        old_ids = [row["id"] for row in rows]
        if not old_ids or old_ids[0] < 1 or old_ids[1:] not in ([], [-old_ids[0]]):
            raise InvalidInputError("expected one job, and at most its tuning job")
        # The order of the seeds' first jobs decides the exploratory mark. Each earlier job gets
        # an id of its own, as if it had been deleted here.
        for first_job_id in self._first_job_ids[:-1]:
            placeholder = {"name": "", "kind": "import", "dataset": "", "created_at": now()}
            self._new_first_job_ids[first_job_id] = new_id = self._insert_job(placeholder)
            self._connection.execute(delete(jobs).where(jobs.c.id == new_id))
        del rows[0]["id"]
        self.job_id = self._insert_job(rows[0])
        self._new_first_job_ids |= dict.fromkeys(self._first_job_ids[-1:], self.job_id)
        for row in rows[1:]:
            self._insert_job(row | {"id": -self.job_id})
        self._new_ids[jobs] = dict(zip(old_ids, (self.job_id, -self.job_id), strict=False))

    def _insert_job(self, row: Row) -> int:
        statement = insert(jobs).values(row | {"from_archive": True}).returning(jobs.c.id)
        job_id: int = self._connection.execute(statement).scalar_one()
        return job_id

    def _adjust_run(self, row: Row) -> None:
        if (source_id := row.pop("reused_from", None)) is not None:
            self._reused_from[row["id"]] = source_id
        if (first_job_id := row.get("first_job_id")) in self._new_first_job_ids:
            row["first_job_id"] = self._new_first_job_ids[first_job_id]
            if row["status"] == "succeeded" and row["job_id"] > 0:
                self._succeeded_run_ids.append(row["id"])
