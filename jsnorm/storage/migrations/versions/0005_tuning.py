"""Add tuning, and each method's learning rate and cost."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

MAX_COST_SAMPLES = 15


def upgrade() -> None:
    op.add_column("runs", sa.Column("is_blocked", sa.Boolean(), nullable=False, server_default="0"))
    op.add_column("methods", sa.Column("learning_rate", sa.Double()))
    op.add_column("methods", sa.Column("cost_samples", sa.JSON(none_as_null=True)))
    op.add_column("methods", sa.Column("tuning", sa.JSON(none_as_null=True)))
    op.add_column("methods", sa.Column("tuning_key", sa.Text()))
    op.add_column("methods", sa.Column("tuned_variant", sa.Text()))
    op.add_column("methods", sa.Column("grid_step", sa.Integer()))
    op.create_index("ix_methods_tuning_key", "methods", ["tuning_key"])
    connection, metadata = op.get_bind(), sa.MetaData()
    methods, runs, reports = (
        sa.Table(name, metadata, autoload_with=connection)
        for name in ("methods", "runs", "run_reports")
    )
    records = defaultdict(list)
    columns = [reports.c.record[name].label(name) for name in ("details", "seconds", "device")]
    query = sa.select(*runs.c["job_id", "variant"], *columns).join(reports).order_by(runs.c.id)
    for row in connection.execute(query.where(runs.c.status == "succeeded")):
        records[row.job_id, row.variant].append(row)
    for method in connection.execute(sa.select(methods).where(methods.c.plan.is_not(None))).all():
        is_only_method = len(method.plan["evaluate"]["adapt"]) == 1
        rows = records[method.job_id, method.variant][:MAX_COST_SAMPLES]
        values = {
            "learning_rate": (method.plan["train"] or {}).get("lr"),
            "cost_samples": [_build_cost_sample(row, is_only_method) for row in rows],
        }
        connection.execute(methods.update().where(methods.c.id == method.id).values(values))


def _build_cost_sample(row: Any, is_only_method: bool) -> list[Any]:
    """The stored evaluation time covers all adaptations, and omits reused cells."""
    details, seconds = row.details or {}, row.seconds or {}
    is_complete = is_only_method and details.get("cells_reused") == 0
    evaluate_seconds = seconds.get("evaluate") if is_complete else None
    return [details.get("parameters"), seconds.get("train"), evaluate_seconds, row.device]
