"""Store each metric as rows instead of a column, and record each job's task."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_METRIC_COLUMNS = ("accuracy", "nll", "brier", "ece")


def upgrade() -> None:
    task = sa.Column("task", sa.Text(), nullable=False, server_default="image_classification")
    op.add_column("jobs", task)
    metric_values = op.create_table(
        "metric_values",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("method_id", sa.Integer(), nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("packed", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id", "method_id"],
            ["scores.run_id", "scores.method_id"],
            name="fk_metric_values_run_id",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("run_id", "method_id", "metric", name="pk_metric_values"),
    )
    for name in _METRIC_COLUMNS:
        run_id, method_id, packed = sa.table(
            "scores", sa.column("run_id"), sa.column("method_id"), sa.column(name)
        ).c
        rows = sa.select(run_id, method_id, sa.literal(name), packed).where(packed.is_not(None))
        op.execute(metric_values.insert().from_select(metric_values.c.keys(), rows))
        op.drop_column("scores", name)
