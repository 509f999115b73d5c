"""The database schema. Times are seconds since 1970 on the database's clock.

Results are packed: a comparison reads one row of `metric_values` for each run and method,
whatever the number of cells.
"""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    ColumnElement,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    FromClause,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

from jsnorm.core.registries.tasks import DEFAULT_TASK

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)


def _create_job_id_column(primary_key: bool = False) -> Column[int]:
    foreign_key = ForeignKey("jobs.id", ondelete="CASCADE")
    return Column("job_id", Integer, foreign_key, nullable=False, primary_key=primary_key)


# Ids appear in URLs and artifact keys, so SQLite must never reuse one.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("kind", Text, nullable=False),  # train, evaluate, import or tuning (see storage.tuning)
    Column("dataset", Text, nullable=False, index=True),
    Column("task", Text, nullable=False, server_default=DEFAULT_TASK),
    Column("spec", JSON(none_as_null=True)),  # NULL for an import
    Column("confirms", Integer, ForeignKey("jobs.id", ondelete="SET NULL")),
    Column("idempotency_key", Text, unique=True),
    Column("created_at", Double, nullable=False),
    Column("follows", Integer, index=True),  # the job that this is a copy or a control of
    # Imported from an archive, so its runs are never retried or reused.
    Column("from_archive", Boolean, nullable=False, server_default="0"),
    sqlite_autoincrement=True,
)

tags = Table(
    "tags", metadata, _create_job_id_column(primary_key=True), Column("tag", Text, primary_key=True)
)

# A method is a variant with one adapter. Its results come from that variant's runs.
methods = Table(
    "methods",
    metadata,
    Column("id", Integer, primary_key=True),
    _create_job_id_column(),
    Column("label", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("adapt", Text, nullable=False),
    Column("norm", Text, nullable=False),  # the kind, or a checkpoint's or imported method's name
    Column("model", Text),
    Column("options", JSON, nullable=False),  # norm options that vary within the job
    Column("sweep", JSON, nullable=False),  # the point of the sweep
    Column("plan", JSON(none_as_null=True)),  # the variant's RunPlan without the seed
    Column("kept_layers", Integer, nullable=False, server_default="0"),  # norms not replaced
    Column("variant_key", Text, index=True),  # see jsnorm.runs.identity; NULL for an import
    Column("trained", Boolean, nullable=False, server_default="0"),  # seeds vary the training
    Column("warnings", JSON(none_as_null=True)),  # RunRecord.warnings
    Column("learning_rate", Double),
    # [parameters, training seconds, evaluation seconds, device] of the first few runs
    Column("cost_samples", JSON(none_as_null=True)),
    Column("tuning", JSON(none_as_null=True)),  # a StoredTuning, once a candidate is selected
    Column("tuning_key", Text, index=True),  # equal for variants with the same tuning runs
    Column("tuned_variant", Text),  # for a candidate, the label of the variant that it tunes
    Column("grid_step", Integer),  # for a candidate; `sweep` has its values
    Column("stream", JSON(none_as_null=True)),  # how an adapter receives the samples
    UniqueConstraint("job_id", "label"),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    _create_job_id_column(),
    Column("variant", Text, nullable=False),
    Column("seed", Integer, nullable=False),
    Column("status", Text, nullable=False),
    Column("queue", Text, nullable=False, server_default="any"),
    Column("fingerprint", Text),  # equal for potential duplicate runs
    Column("is_blocked", Boolean, nullable=False, server_default="0"),  # it awaits tuning
    Column("attempt", Integer, nullable=False, server_default="0"),
    Column("crashes", Integer, nullable=False, server_default="0"),
    Column("cancel_requested", Boolean, nullable=False, server_default="0"),
    Column("worker", Text),
    Column("heartbeat_at", Double),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("progress", Double, nullable=False, server_default="0"),
    Column("phase", Text),
    Column("error", Text),
    Column("provenance", Text),  # canonical JSON, pinned when an attempt starts
    Column("first_job_id", Integer),  # the earliest job with this variant key and seed
    Column("training_key", Text),
    Column("weights", Text),
    Column("reused_from", Integer),
    UniqueConstraint("job_id", "variant", "seed"),
    Index(None, "status", "queue", "job_id"),
    Index(None, "job_id", "status"),
    sqlite_autoincrement=True,
)

# Separate from `runs`, which every heartbeat rewrites and every comparison scans.
run_reports = Table(
    "run_reports",
    metadata,
    Column("run_id", Integer, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("record", JSON(none_as_null=True)),
    Column("log", Text, nullable=False),
)

# No foreign key: deleting a job does not make its seeds unused again.
used_seeds = Table(
    "used_seeds",
    metadata,
    Column("variant_key", Text, primary_key=True),
    Column("seed", Integer, primary_key=True),
    Column("dataset", Text, nullable=False),
    Column("first_job_id", Integer, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("device", Text, nullable=False),
    Column("gpu", Boolean, nullable=False),
    Column("heartbeat_at", Double, nullable=False),
)

revoked_sign_ins = Table(
    "revoked_sign_ins",
    metadata,
    Column("cookie_id", Text, primary_key=True),
    Column("expires_at", Double, nullable=False),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("name", Text, primary_key=True),
    Column("description", JSON, nullable=False),  # a records.Checkpoint
    Column("created_at", Double, nullable=False),
)

# An ordered list of cells, which all the runs of a job usually share.
layouts = Table(
    "layouts",
    metadata,
    _create_job_id_column(primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("cells", JSON, nullable=False),
)

# One row for each run and method that has results.
scores = Table(
    "scores",
    metadata,
    Column("run_id", Integer, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column(
        "method_id",
        Integer,
        ForeignKey("methods.id", ondelete="CASCADE"),
        primary_key=True,
        index=True,
    ),
    Column("layout", Text, nullable=False),
    Column("reliability", LargeBinary),  # calibration bins, summed over clean and corrupted cells
)

metric_values = Table(
    "metric_values",
    metadata,
    Column("run_id", Integer, primary_key=True),
    Column("method_id", Integer, primary_key=True),
    Column("metric", Text, primary_key=True),
    # Little-endian float64, one for each cell of the layout, NaN where unknown.
    Column("packed", LargeBinary, nullable=False),
    ForeignKeyConstraint(
        ["run_id", "method_id"], ["scores.run_id", "scores.method_id"], ondelete="CASCADE"
    ),
)

# Large, rarely read values, for the cells that have any.
cell_details = Table(
    "cell_details",
    metadata,
    Column("run_id", Integer, primary_key=True),
    Column("method_id", Integer, primary_key=True),
    Column("position", Integer, primary_key=True),  # in the layout
    Column("key", Text, index=True),
    Column("bins", LargeBinary),
    Column("correct", LargeBinary),
    Column("trace", JSON(none_as_null=True)),  # a StreamTrace
    ForeignKeyConstraint(
        ["run_id", "method_id"], ["scores.run_id", "scores.method_id"], ondelete="CASCADE"
    ),
)

RUN_METHOD_JOIN = (methods.c.job_id == runs.c.job_id) & (methods.c.variant == runs.c.variant)
IS_VISIBLE_JOB = jobs.c.id > 0


def filter_runs_with_tuning(job_id: int | ColumnElement[int]) -> ColumnElement[bool]:
    """Select the compared runs and the tuning runs of a job, given either of its two ids."""
    return runs.c.job_id.in_([job_id, -job_id])


def build_metric_join(metric_name: str, values: FromClause = metric_values) -> ColumnElement[bool]:
    """Join `scores` to one metric's rows in `values`, which may be an alias of `metric_values`."""
    return (
        (values.c.run_id == scores.c.run_id)
        & (values.c.method_id == scores.c.method_id)
        & (values.c.metric == metric_name)
    )
