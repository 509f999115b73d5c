"""Query, export and import results and job archives."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

lazy from pandas import DataFrame

from jsnorm.client.base import BaseClient, IntFilter, NameFilter, build_params
from jsnorm.client.files import select_format
from jsnorm.client.frames import encode_results_frame, read_parquet_frame, read_results_frame
from jsnorm.core.errors import TooLargeError
from jsnorm.schemas.results import ImportSummary, Result, ResultPage
lazy from jsnorm.reporting.archive import MAX_ARCHIVE_BYTES, is_job_archive

RESULT_FORMAT_BY_SUFFIX = {".csv": "csv", ".parquet": "parquet"}
_RESULT_PAGE_SIZE = 10_000


class ResultRequests(BaseClient):
    def results(
        self,
        job: IntFilter = (),
        *,
        dataset: NameFilter = (),
        model: NameFilter = (),
        method: NameFilter = (),
        seed: IntFilter = (),
        corruption: NameFilter = (),
        severity: IntFilter = (),
        details: bool = False,
    ) -> DataFrame:
        """Fetch every matching result. Each filter takes one value or several; empty means all.

        Args:
            job: Job ids.
            dataset: Dataset names.
            model: Model names.
            method: Labels or norms.
            seed: Seeds.
            corruption: Corruptions, groups or `clean`.
            severity: Severities.
            details: Whether to add calibration bins and per-sample correctness.

        Returns:
            One row for each run and cell.

        Raises:
            NotFoundError: A job does not exist.
        """
        filters = build_params(job=job, dataset=dataset, model=model, method=method, seed=seed)
        filters |= build_params(corruption=corruption, severity=severity, details=details)
        buffer = io.BytesIO()
        self.export_results(buffer, **filters)
        buffer.seek(0)
        return read_results_frame(buffer)

    def get_result_page(self, **filters: Any) -> ResultPage:
        """Return one page of results. `filters` are those of `results`, `limit` and `offset`."""
        response = self.request("GET", "/results", params=build_params(**filters))
        return ResultPage.model_validate_json(response.content)

    def iter_results(
        self, limit: int | None = None, offset: int = 0, **filters: Any
    ) -> Iterator[Result]:
        """Yield results, fetching one page at a time.

        Args:
            limit: The maximum number of results. By default all.
            offset: The number of results to skip.
            **filters: As in `results`.
        """
        end = math.inf if limit is None else offset + limit
        while offset < end:
            page_size = min(_RESULT_PAGE_SIZE, end - offset)
            page = self.get_result_page(**filters, limit=page_size, offset=offset)
            yield from page.results
            offset, end = offset + page.limit, min(end, page.total)

    def export_results(
        self, file: IO[bytes], format: Literal["csv", "parquet"] = "csv", **filters: Any
    ) -> None:
        """Stream results, in constant memory.

        Args:
            file: A binary file that is open for writing.
            format: The file's format.
            **filters: As in `get_result_page`.
        """
        params = build_params(**filters, format=format)
        with self._transport.stream_response("GET", "/results", params=params) as response:
            file.writelines(response.iter_bytes())

    def save_results(self, path: str | Path, **filters: Any) -> Path:
        """Save results to a .csv or .parquet file, in constant memory.

        Args:
            path: The destination. Parquet adds each run's hyperparameters and cost.
            **filters: As in `get_result_page`.

        Returns:
            `path`.
        """
        file_format = select_format(path, RESULT_FORMAT_BY_SUFFIX)
        return self._download_file("/results", path, **filters, format=file_format)

    def import_results(
        self,
        results: DataFrame | str | Path | bytes,
        name: str | None = None,
        *,
        tags: NameFilter = (),
        dataset: str | None = None,
        origin: Literal["external", "published"] = "external",
        images: int | None = None,
        unit: Literal["fraction", "percent"] | None = None,
        severity: int | None = None,
        metric: str | None = None,
        sheet: str | None = None,
    ) -> ImportSummary:
        """Store results that were computed elsewhere as a finished job.

        Args:
            results: A DataFrame, the content of a CSV, .xlsx or JSON file, or the path of such a
                file or of a .parquet file.
            name: The job's name. By default the file's.
            tags: The job's tags.
            dataset: The dataset, if the results specify none.
            origin: `published` if they were scored on the dataset's published corruptions.
            images: The number of test images, if the results specify none.
            unit: The unit of scores that have no percent sign.
            severity: The severity, if the results specify none.
            metric: The metric of a table with one column for each corruption.
            sheet: The worksheet, if a workbook has several tables.

        Returns:
            The job's summary, with notes on how the input was read.

        Raises:
            InvalidInputError: The results are malformed or ambiguous.
            TooLargeError: They exceed the size limit.
        """
        if isinstance(results, str | Path):
            path = Path(results).expanduser()
            if path.suffix.lower() == ".zip" and is_job_archive(path):
                return self.import_job(path, name, tags=tags)
            name = name or path.stem[:200]
            is_parquet = path.suffix.lower() == ".parquet"
            results = read_parquet_frame(path) if is_parquet else path.read_bytes()
        if not isinstance(results, bytes):
            results = encode_results_frame(results)
        params = build_params(name=name, tag=tags, dataset=dataset, origin=origin, images=images)
        params |= build_params(unit=unit, severity=severity, metric=metric, sheet=sheet)
        headers = {"Content-Type": "text/csv"}
        response = self.request("POST", "/imports", params=params, content=results, headers=headers)
        return ImportSummary.model_validate_json(response.content)

    def export_job(self, job: int, path: str | Path, *, weights: bool = False) -> Path:
        """Save a job's spec, results, curves and provenance as one archive.

        Args:
            job: The job's id.
            path: The destination, a .zip file.
            weights: Whether to add the runs' weights, and the checkpoints that the job evaluates.

        Returns:
            `path`.

        Raises:
            ConflictError: The job is unfinished.
            TooLargeError: The archive would exceed the limit of an import.
        """
        select_format(path, {".zip": "zip"})
        return self._download_file(f"/jobs/{job}/archive", path, weights=weights)

    def import_job(
        self, path: str | Path, name: str | None = None, *, tags: NameFilter = ()
    ) -> ImportSummary:
        """Store an archive from `export_job` as a finished job. Nothing in it is run.

        Args:
            path: The archive.
            name: The job's name. By default the archived one.
            tags: Further tags.

        Returns:
            The job's summary.

        Raises:
            InvalidInputError: The file is damaged, or is not an archive.
            TooLargeError: It exceeds a size limit.
        """
        params, headers = build_params(name=name, tag=tags), {"Content-Type": "application/zip"}
        if (path := Path(path).expanduser()).stat().st_size > MAX_ARCHIVE_BYTES:
            raise TooLargeError(f"{path} exceeds the limit of {MAX_ARCHIVE_BYTES >> 30} GiB")
        with path.open("rb") as file:
            response = self.request(
                "POST", "/archives", params=params, content=file, headers=headers
            )
        return ImportSummary.model_validate_json(response.content)
