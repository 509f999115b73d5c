"""The JSON lines that a worker and its compute process exchange."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from jsnorm.schemas.records import RunOutcome, RunRecord


class Message(BaseModel, extra="forbid"):
    """Rejects unknown fields, so that a misspelled flag cannot take its default unnoticed."""


class RunRequest(Message):
    job_id: int
    run_id: int
    attempt: int
    plan: dict[str, Any] | None


class Ready(Message):
    kind: Literal["ready"] = "ready"
    device: str
    description: str
    gpu_problems: list[str] = []
    """Why faster devices were not selected."""


class Progress(Message):
    kind: Literal["progress"] = "progress"
    run_id: int
    fraction: float
    phase: str


class Done(Message):
    kind: Literal["done"] = "done"
    run_id: int
    outcome: RunOutcome


class Failed(Message):
    kind: Literal["failed"] = "failed"
    run_id: int | None = None
    """None if the process cannot start."""
    reason: str
    fails_job: bool = False
    record: RunRecord | None = None
    is_unexpected: bool = False
    """Whether the process may be in an invalid state, as after a CUDA fault."""


class GroupSize(Message):
    """How many runs of the current job the process can advance at once."""

    kind: Literal["group_size"] = "group_size"
    size: int


class Requeue(Message):
    """The run was out of memory beside others, and has been stopped."""

    kind: Literal["requeue"] = "requeue"
    run_id: int


class Restart(Message):
    """A plugin has changed since the process imported it. The run has not started."""

    kind: Literal["restart"] = "restart"


Reply = Ready | Progress | Done | Failed | GroupSize | Requeue | Restart
REPLY_ADAPTER: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])
