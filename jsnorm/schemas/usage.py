"""What the artifact store holds."""

from pydantic import BaseModel, Field


class JobUsage(BaseModel):
    job: int
    name: str
    bytes: int = Field(description="Of its runs' weights and resume points, tuning included.")


class StorageUsage(BaseModel):
    """File sizes. Weights that several jobs share count for each, but a local disk has one copy."""

    totals: dict[str, int] = Field(description="Bytes by kind, such as `runs` and `datasets`.")
    jobs: list[JobUsage] = Field(description="The jobs that have weights, the largest first.")
