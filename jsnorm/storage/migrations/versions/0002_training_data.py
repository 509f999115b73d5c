"""Record which images each method was trained on."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("methods", sa.Column("training_data", sa.Text(), nullable=True))
