"""Submit and list jobs, and read their runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from pandas import DataFrame

from jsnorm.client.base import build_params
from jsnorm.client.comparisons import ComparisonRequests
from jsnorm.client.files import select_format
from jsnorm.client.job import Job
from jsnorm.client.results import ResultRequests
from jsnorm.schemas.jobs import JobPage, JobPreview, JobSummary, RunDetail, Status, WorkerView
from jsnorm.schemas.usage import StorageUsage
from jsnorm.spec import JobSpec, parse_spec
from jsnorm.spec.documents import apply_overrides, load_spec

type SpecSource = JobSpec | Mapping[str, Any] | str | Path

_JOB_PAGE_SIZE = 500


class JobRequests(ResultRequests, ComparisonRequests):
    def submit(
        self,
        spec: SpecSource,
        changes: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queue a job.

        Args:
            spec: A spec, the path of a spec file, or a preset's name.
            changes: Overrides by dotted key, such as `{"train.epochs": 3}`.
            idempotency_key: A repeated submission with this key returns the first job.

        Returns:
            A handle on the job.

        Raises:
            InvalidInputError: The spec is invalid.
        """
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        response = self.request("POST", "/jobs", json=_encode_spec(spec, changes), headers=headers)
        return Job(self, JobSummary.model_validate_json(response.content).id)

    def preview(self, spec: SpecSource, changes: Mapping[str, Any] | None = None) -> JobPreview:
        """Validate a spec without storing it.

        Args:
            spec: As in `submit`.
            changes: As in `submit`.

        Returns:
            The resolved spec, its methods, and the counts of runs to reuse and to train.

        Raises:
            InvalidInputError: The spec is invalid.
        """
        response = self.request("POST", "/jobs/preview", json=_encode_spec(spec, changes))
        return JobPreview.model_validate_json(response.content)

    def job(self, job_id: int) -> Job:
        """Return a handle on the job `job_id`, without sending a request."""
        return Job(self, job_id)

    def job_page(
        self,
        search: str = "",
        tag: str | Sequence[str] = (),
        status: Status | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> JobPage:
        """Fetch one page of jobs, newest first.

        Args:
            search: As in `jobs`.
            tag: As in `jobs`.
            status: As in `jobs`.
            limit: The page size, at most 500.
            offset: The number of jobs to skip.

        Returns:
            The page's jobs, and the total number of matches.
        """
        params = build_params(search=search, tag=tag, status=status, limit=limit, offset=offset)
        return JobPage.model_validate_json(self.request("GET", "/jobs", params=params).content)

    def jobs(
        self, search: str = "", tag: str | Sequence[str] = (), status: Status | None = None
    ) -> DataFrame:
        """List every matching job, newest first.

        Args:
            search: Words in a job's name, tags, model or methods.
            tag: One or more tags to filter by.
            status: The status to filter by.

        Returns:
            One row for each job.
        """
        jobs: list[JobSummary] = []
        while page := self.job_page(search, tag, status, _JOB_PAGE_SIZE, len(jobs)).jobs:
            jobs += page
        return DataFrame([dict(job) for job in jobs], columns=list(JobSummary.model_fields))

    def run(self, run_id: int) -> RunDetail:
        """Return the plan, record and log of the run `run_id`.

        Raises:
            NotFoundError: There is no such run.
        """
        return RunDetail.model_validate_json(self.request("GET", f"/runs/{run_id}").content)

    def download_weights(self, run_id: int, path: str | Path) -> Path:
        """Save a run's weights as a safetensors file.

        Args:
            run_id: The run's id.
            path: The destination, a .safetensors file. A failed download leaves it unchanged.

        Returns:
            `path`.

        Raises:
            InvalidInputError: `path` has another extension.
            NotFoundError: There is no such run, or it has no weights.
        """
        select_format(path, {".safetensors": "safetensors"})
        return self._download_file(f"/runs/{run_id}/weights", path)

    def measure_storage(self) -> StorageUsage:
        """Return the size of the stored files, and of each job's weights."""
        return StorageUsage.model_validate_json(self.request("GET", "/storage").content)

    def workers(self) -> list[WorkerView]:
        """Return the workers that have a recent heartbeat."""
        return [WorkerView.model_validate(row) for row in self.request("GET", "/workers").json()]


def _encode_spec(spec: SpecSource, changes: Mapping[str, Any] | None) -> dict[str, Any]:
    if isinstance(spec, JobSpec):
        spec = spec.model_dump()
    elif isinstance(spec, str | Path):
        spec = load_spec(spec)
    validated_spec = parse_spec(apply_overrides(spec, changes or {}))
    return validated_spec.model_dump(mode="json", exclude_none=True)
