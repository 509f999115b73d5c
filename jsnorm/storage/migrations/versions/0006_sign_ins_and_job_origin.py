"""Add revoked sign-in cookies, and each job's origin."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("follows", sa.Integer()))
    op.create_index("ix_jobs_follows", "jobs", ["follows"])
    op.add_column(
        "jobs", sa.Column("from_archive", sa.Boolean(), nullable=False, server_default="0")
    )
    op.create_table(
        "revoked_sign_ins",
        sa.Column("cookie_id", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("cookie_id", name="pk_revoked_sign_ins"),
    )
