"""Jobs, runs and workers as the API returns them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.schemas.records import RunRecord

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE_STATUSES: tuple[Status, ...] = ("queued", "running")


class JobSummary(BaseModel):
    id: int
    name: str
    kind: Literal["train", "evaluate", "import"]
    dataset: str
    task: str = DEFAULT_TASK
    tags: list[str]
    status: Status = Field(description="`failed` once all runs have ended and any has failed.")
    run_counts: dict[Status, int]
    tuning_run_counts: dict[Status, int] = Field(
        default={}, description="Empty without tuning. An extension of the grid adds runs."
    )
    progress: float = Field(description="From 0 to 1, tuning included.")
    seconds_left: float | None
    waiting: str | None = Field(description="Why no run is in progress, if none is.")
    error: str | None = Field(description="The reason of the first failed run.")
    confirms: int | None
    follows: int | None = Field(default=None, description="The job that this one was made from.")
    from_archive: bool = False
    created_at: datetime
    finished_at: datetime | None


class RunSummary(BaseModel):
    id: int
    job_id: int
    variant: str = Field(description="The label of its method, without the adaptation.")
    seed: int
    status: Status
    progress: float
    phase: str | None
    attempt: int
    worker: str | None
    error: str | None
    reused_from: int | None = Field(description="The run that first trained these weights.")
    started_at: datetime | None
    finished_at: datetime | None


class JobDetail(JobSummary):
    spec: dict[str, Any] | None = Field(description="With every default; null for an import.")
    methods: list[str]
    runs: list[RunSummary]


class JobPage(BaseModel):
    jobs: list[JobSummary]
    total: int


class JobPreview(BaseModel):
    """What a spec would expand into."""

    spec: dict[str, Any]
    methods: list[str]
    runs: int
    reused_runs: int = Field(description="Runs that will take stored weights.")
    trained_runs: int = Field(description="Runs that will train. Checkpoints count as neither.")
    tuning_runs: int = Field(description="In addition to `runs`, before any extension of the grid.")
    reused_tuning_runs: int
    max_tuning_runs: int
    tuning_grid: dict[str, list[Any]] = Field(description="The initial candidates, by key.")
    optimizers: list[str] = Field(description="Those that the runs will use.")
    cells: int


class RunDetail(RunSummary):
    plan: dict[str, Any] | None = Field(description="The resolved spec of this one run.")
    record: RunRecord | None
    log: str
    has_weights: bool


class WorkerView(BaseModel):
    name: str
    device: str
    gpu: bool
    run_id: int | None = Field(description="The run that it is executing.")
