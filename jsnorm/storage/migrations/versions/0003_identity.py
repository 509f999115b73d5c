"""Record each run's provenance, each method's variant key, and the seeds that have been used."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

# Both are stable across versions by contract, which tests/runs/test_identity.py guards.
from jsnorm.runs.identity import compute_variant_key, get_training_data_key

revision = "0003"
down_revision = "0002"

NUMERICS_VERSION_1 = "4875f551f4c89b64"
"""Schema 0002 identified the engine by a digest of its source. This is the released one."""


def upgrade() -> None:
    op.add_column("runs", sa.Column("provenance", sa.Text()))
    op.add_column("runs", sa.Column("first_job_id", sa.Integer()))
    op.drop_index("ix_runs_training_key", "runs")
    op.add_column("methods", sa.Column("variant_key", sa.Text()))
    op.add_column("methods", sa.Column("trained", sa.Boolean(), nullable=False, server_default="0"))
    op.add_column("methods", sa.Column("warnings", sa.JSON(none_as_null=True)))
    op.create_index("ix_methods_variant_key", "methods", ["variant_key"])
    op.drop_column("methods", "plugin_code")
    op.drop_column("methods", "training_data")
    used_seeds = op.create_table(
        "used_seeds",
        sa.Column("variant_key", sa.Text(), nullable=False),
        sa.Column("seed", sa.Integer(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("first_job_id", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("variant_key", "seed", name="pk_used_seeds"),
    )
    op.bulk_insert(used_seeds, _migrate_runs(op.get_bind()))


def _migrate_runs(connection: sa.Connection) -> list[dict[str, Any]]:
    """Fill the new columns, and return the rows of `used_seeds`."""
    metadata = sa.MetaData()
    methods, runs, reports = (
        sa.Table(name, metadata, autoload_with=connection)
        for name in ("methods", "runs", "run_reports")
    )
    variants = {}
    for method in connection.execute(sa.select(methods).where(methods.c.plan.is_not(None))).all():
        key = compute_variant_key(method.plan)
        variants[method.job_id, method.variant] = method.plan, key
        values = {"variant_key": key, "trained": method.plan["train"] is not None}
        connection.execute(methods.update().where(methods.c.id == method.id).values(values))
    run_ids = set(connection.scalars(sa.select(runs.c.id)))
    query = sa.select(
        *runs.c["id", "job_id", "variant", "seed", "status", "fingerprint", "reused_from"],
        reports.c.record["versions"].label("versions"),
        reports.c.record["details"].label("details"),
    )
    used: dict[tuple[str, int], dict[str, Any]] = {}
    for run in connection.execute(query.outerjoin(reports).order_by(runs.c.id)).all():
        if (run.job_id, run.variant) not in variants:
            continue
        plan, key = variants[run.job_id, run.variant]
        # Weights reused from a deleted job were seen before any job that is left.
        is_orphan = run.reused_from is not None and run.reused_from not in run_ids
        row = {"variant_key": key, "seed": run.seed, "dataset": plan["dataset"]}
        row = used.get((key, run.seed), row | {"first_job_id": 0 if is_orphan else run.job_id})
        values = {
            "first_job_id": row["first_job_id"],
            "fingerprint": run.fingerprint and f"{key}-{run.seed}",
        }
        if run.status == "succeeded":
            used[key, run.seed] = row
            values["provenance"] = _build_provenance(plan, run.versions or {}, run.details or {})
        connection.execute(runs.update().where(runs.c.id == run.id).values(values))
    return list(used.values())


def _build_provenance(
    plan: dict[str, Any], versions: dict[str, str], details: dict[str, Any]
) -> str:
    engine = versions.get("engine")
    norm = (plan["checkpoint"] or {}).get("norm") or (plan["norm"] or {}).get("kind")
    provenance = {
        "numerics": "1" if engine == NUMERICS_VERSION_1 else engine,
        f"code:model {plan['model']}": versions.get("model"),
        f"code:norm {norm}": versions.get("norm"),
        "library:timm": versions.get("timm"),
        "library:torchvision": versions.get("torchvision"),
    }
    if plan["train"]:
        provenance[get_training_data_key(plan["train"])] = details.get("training_data")
    return json.dumps({key: value for key, value in provenance.items() if value}, sort_keys=True)
