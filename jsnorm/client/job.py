"""A handle on one job, and its progress on standard error."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, Self

import httpx
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
lazy from pandas import DataFrame

from jsnorm.core.errors import JobFailed, UnavailableError
from jsnorm.schemas.comparisons import Comparison
from jsnorm.schemas.jobs import ACTIVE_STATUSES, JobDetail, JobSummary, RunSummary, Status


@contextmanager
def show_job_progress(enabled: bool) -> Iterator[Callable[[JobSummary], None]]:
    console = Console(stderr=True, markup=False, highlight=False, quiet=not enabled)
    is_interactive = console.is_terminal or console.is_jupyter
    text_column = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), text_column
    logged_steps: set[object] = set()
    with Progress(
        *columns, console=console, disable=not is_interactive, refresh_per_second=4
    ) as bar:
        task = bar.add_task("", total=1)

        def update_progress(job: JobSummary) -> None:
            bar.update(task, completed=job.progress, description=_describe_progress(job))
            step = job.waiting or int(job.progress * 10)
            if not is_interactive and step not in logged_steps:
                logged_steps.add(step)
                console.print(f"{job.progress:4.0%}  {_describe_progress(job)}", soft_wrap=True)

        yield update_progress


def _describe_progress(job: JobSummary) -> str:
    run_count = sum(job.run_counts.values())
    finished_count = run_count - sum(job.run_counts[status] for status in ACTIVE_STATUSES)
    state = f"{finished_count} of {run_count} runs"
    if tuning_count := sum(job.tuning_run_counts.values()):
        state += f"; {job.tuning_run_counts['succeeded']} of {tuning_count} tuning runs"
    if failed_count := job.run_counts["failed"]:
        state += f", {failed_count} failed"
    if job.waiting:
        return f"{state}. {job.waiting}"
    if job.seconds_left is not None:
        state += f", about {timedelta(seconds=round(job.seconds_left))} left"
    return state


POLL_INTERVAL_SECONDS = 0.2
OUTAGE_TIMEOUT_SECONDS = 60
"""How long `wait` retries while the service is unreachable."""


class JobClient(Protocol):
    """The part of `Client` that a `Job` calls."""

    url: str

    def request(self, method: str, path: str, **options: Any) -> httpx.Response: ...
    def compare(self, job: int, baseline: str | None = None) -> Comparison: ...
    def results(self, job: int) -> DataFrame: ...
    def save_table(self, job: int, path: str | Path) -> Path: ...
    def save_figure(self, job: int, chart: str, path: str | Path) -> Path: ...
    def export_job(self, job: int, path: str | Path, *, weights: bool) -> Path: ...


@dataclass(frozen=True)
class Job:
    """A handle on a job, from `Client.submit`.

    Every request raises `NotFoundError` if the job does not exist, and the errors of `Client`.
    """

    client: JobClient
    id: int

    @property
    def url(self) -> str:
        """The URL of the job's page."""
        return f"{self.client.url}/jobs/{self.id}"

    @property
    def status(self) -> Status:
        """The current status. Each access sends a request."""
        return self.summary().status

    def summary(self) -> JobSummary:
        """Return the job's status, progress and run counts."""
        return self._request_summary("GET", "/summary")

    def detail(self) -> JobDetail:
        """Return the job's summary, with its spec and runs."""
        return JobDetail.model_validate_json(self.client.request("GET", f"/jobs/{self.id}").content)

    def runs(self) -> DataFrame:
        """Return one row for each run."""
        rows = [dict(run) for run in self.detail().runs]
        return DataFrame(rows, columns=list(RunSummary.model_fields))

    def wait(
        self,
        timeout: float = math.inf,
        progress: bool = True,
        on_poll: Callable[[], None] = lambda: None,
    ) -> Self:
        """Block until the job ends. If only some runs failed, comparisons show them as missing.

        Args:
            timeout: The maximum time to wait, in seconds.
            progress: Whether to show progress on standard error.
            on_poll: Called before each status request.

        Returns:
            This job.

        Raises:
            JobFailed: The job was cancelled, or no run succeeded.
            TimeoutError: `timeout` has passed. The job continues.
            UnavailableError: The service has been unreachable for a minute.
        """
        start_time = last_response_time = time.monotonic()
        with show_job_progress(progress) as update_progress:
            while True:
                on_poll()
                try:
                    update_progress(job := self.summary())
                    last_response_time = time.monotonic()
                    if job.status not in ACTIVE_STATUSES:
                        break
                except UnavailableError:
                    if time.monotonic() - last_response_time > OUTAGE_TIMEOUT_SECONDS:
                        raise
                if (elapsed_seconds := time.monotonic() - start_time) > timeout:
                    raise TimeoutError(f"job {self.id} is unfinished after timeout={timeout:g} s")
                time.sleep(min(max(POLL_INTERVAL_SECONDS, elapsed_seconds / 100), 2))
        if job.status == "cancelled":
            raise JobFailed(f"job {self.id} was cancelled; `jsnorm retry {self.id}` resumes it")
        if not job.run_counts["succeeded"]:
            raise JobFailed(f"job {self.id} failed: {job.error}")
        return self

    def compare(self, baseline: str | None = None, **options: Any) -> Comparison:
        """Test each method against the baseline.

        Args:
            baseline: A method's label or a norm. By default `batch`, else the first method.
            **options: The keyword arguments of `Client.compare`.

        Returns:
            The comparison.

        Raises:
            InvalidInputError: An argument is invalid.
        """
        return self.client.compare(self.id, baseline=baseline, **options)

    def results(self, **filters: Any) -> DataFrame:
        """Return one row for each run and cell. `filters` are those of `Client.results`."""
        return self.client.results(job=self.id, **filters)

    def save_table(self, path: str | Path, **options: Any) -> Path:
        """Save the comparison's table. The arguments are those of `Client.save_table`."""
        return self.client.save_table(self.id, path, **options)

    def save_figure(self, chart: str, path: str | Path, **options: Any) -> Path:
        """Save a chart. The arguments are those of `Client.save_figure`."""
        return self.client.save_figure(self.id, chart, path, **options)

    def export(self, path: str | Path, *, weights: bool = False) -> Path:
        """Save the job as one archive. The arguments are those of `Client.export_job`."""
        return self.client.export_job(self.id, path, weights=weights)

    def cancel(self) -> Self:
        """Cancel the unfinished runs, and return this job. Finished runs keep their results."""
        self._request_summary("POST", "/cancel")
        return self

    def retry(self) -> Self:
        """Requeue the failed and cancelled runs, and revoke a pending cancellation.

        Returns:
            This job.

        Raises:
            ConflictError: The job has succeeded.
        """
        self._request_summary("POST", "/retry")
        return self

    def amend(self, name: str | None = None, tags: Sequence[str] | None = None) -> Self:
        """Rename the job, or replace its tags.

        Args:
            name: The new name. None keeps the current one.
            tags: The new tags. None keeps the current ones.

        Returns:
            This job.

        Raises:
            InvalidInputError: `name` or `tags` is invalid.
        """
        self._request_summary("PATCH", "", json={"name": name, "tags": tags})
        return self

    def delete_weights(self) -> None:
        """Delete the weights and resume points, and keep the results.

        Raises:
            ConflictError: The job has not finished.
        """
        self.client.request("DELETE", f"/jobs/{self.id}/weights")

    def delete(self) -> None:
        """Delete the job with its results and weights.

        Raises:
            ConflictError: The job is unfinished.
        """
        self.client.request("DELETE", f"/jobs/{self.id}")

    def _request_summary(self, method: str, action: str, **options: Any) -> JobSummary:
        response = self.client.request(method, f"/jobs/{self.id}{action}", **options)
        return JobSummary.model_validate_json(response.content)
