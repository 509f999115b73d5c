"""Add each adapted method's stream, and each cell's scores along it."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("methods", sa.Column("stream", sa.JSON(none_as_null=True)))
    op.add_column("cell_details", sa.Column("trace", sa.JSON(none_as_null=True)))
    connection = op.get_bind()
    methods = sa.Table("methods", sa.MetaData(), autoload_with=connection)
    query = sa.select(*methods.c["id", "plan"])
    query = query.where(methods.c.plan.is_not(None), methods.c.adapt != "none")
    for method_id, plan in connection.execute(query).all():
        batch_size = plan["evaluate"]["adapt_batch_size"]
        stream = {"order": "auto", "reset": "cell", "batch_size": batch_size}
        connection.execute(methods.update().where(methods.c.id == method_id).values(stream=stream))
