"""What an export and an import both derive from a job's rows."""

from collections.abc import Iterable
from typing import Any

from jsnorm.schemas.records import Checkpoint
from jsnorm.storage.job_rows import Row

WEIGHTS_FILENAME = "weights.safetensors"


def remove_job_references(spec: dict[str, Any]) -> dict[str, Any]:
    """A job id would name another job on another service."""
    return {key: value for key, value in spec.items() if key != "confirms"}


def list_uploaded_checkpoints(method_rows: Iterable[Row]) -> list[Checkpoint]:
    """Return the checkpoints that the methods evaluate, except published weights."""
    plans = [row["plan"] for row in method_rows if row.get("plan")]
    records = [*(plan.get("checkpoint"), *(plan.get("group") or {}).values()) for plan in plans]
    checkpoints = map(Checkpoint.model_validate, filter(None, records))
    return list({c.name: c for c in checkpoints if c.digest}.values())
