"""Compare methods, and save a comparison's tables and figures."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jsnorm.client.base import BaseClient, IntFilter, NameFilter, build_params
from jsnorm.client.files import select_format, write_atomically
from jsnorm.schemas.comparisons import Comparison, Leaderboard
from jsnorm.schemas.queries import DEFAULT_MARGIN, Correction, Factor, TableFormat, TestName
lazy from jsnorm.reporting.images import IMAGE_MEDIA_TYPES, render_image
lazy from jsnorm.reporting.rendering import TABLE_FORMAT_BY_SUFFIX


class ComparisonRequests(BaseClient):
    def compare(
        self,
        job: IntFilter,
        baseline: str | None = None,
        *,
        dataset: str | None = None,
        method: NameFilter = (),
        metric: str | None = None,
        reference: str | None = None,
        corruption: NameFilter = (),
        severity: IntFilter = (),
        test: TestName = "auto",
        correction: Correction = "holm",
        margin: float = DEFAULT_MARGIN,
        by: Factor | Iterable[Factor] = (),
    ) -> Comparison:
        """Test each method against the baseline.

        Args:
            job: One or more job ids.
            baseline: A method's label or a norm. By default `batch`, else the first method.
            dataset: One of the jobs' `evaluate.datasets`, in place of their dataset.
            method: The labels or norms to include. By default all.
            metric: A metric of the jobs' task. By default the primary one.
            reference: The method, or `alexnet`, whose errors normalize mCE.
            corruption: Corruptions, groups or `clean`. By default all corrupted cells.
            severity: The severities to include. By default all.
            test: The significance test.
            correction: The correction for multiple tests.
            margin: The equivalence margin; 0.005 is half a percentage point.
            by: The factors whose levels are also tested separately.

        Returns:
            The comparison. Its `to_frame()` returns a DataFrame.

        Raises:
            NotFoundError: A job does not exist.
            InvalidInputError: An argument is invalid, or the results are not comparable.
        """
        params = build_params(job=job, baseline=baseline, method=method, metric=metric)
        params |= build_params(reference=reference, corruption=corruption, severity=severity)
        params |= build_params(test=test, correction=correction, margin=margin, by=by)
        params |= build_params(dataset=dataset)
        response = self.request("GET", "/compare", params=params)
        return Comparison.model_validate_json(response.content)

    def leaderboard(
        self, dataset: str | None = None, metric: str | None = None, limit: int = 100
    ) -> Leaderboard:
        """Rank a dataset's methods, in groups that were scored on the same cells.

        Args:
            dataset: The dataset's name. By default that of the latest job.
            metric: A metric of the dataset's task. By default the primary one.
            limit: The maximum number of methods in a group.

        Returns:
            The leaderboard. Its `to_frame()` returns a DataFrame.

        Raises:
            InvalidInputError: `metric` or `limit` is invalid.
        """
        params = build_params(dataset=dataset, metric=metric, limit=limit)
        response = self.request("GET", "/leaderboard", params=params)
        return Leaderboard.model_validate_json(response.content)

    def format_table(self, job: IntFilter, format: TableFormat = "latex", **options: Any) -> str:
        """Return a comparison's table as text.

        Args:
            job: One or more job ids.
            format: `latex`, `markdown` or `csv`.
            **options: Those of `compare`, and `layout` (`summary` or `paper`) and `text_width`
                (in TeX points; by default 345, as in LaTeX's article class).

        Raises:
            NotFoundError: A job does not exist.
            InvalidInputError: An argument is invalid, or the results are not comparable.
        """
        params = build_params(job=job, format=format, **options)
        return self.request("GET", "/compare", params=params).text

    def save_table(self, job: IntFilter, path: str | Path, **options: Any) -> Path:
        """Save the result of `format_table` to `path`, a .tex, .md or .csv file, and return it."""
        table_format = select_format(path, TABLE_FORMAT_BY_SUFFIX)
        return self._download_file("/compare", path, job=job, format=table_format, **options)

    def get_figure(self, job: IntFilter, chart: str, **options: Any) -> dict[str, Any]:
        """Return a chart of the dashboard at print size, as `plotly.graph_objects.Figure` takes it.

        Args:
            job: One or more job ids.
            chart: The chart's name, such as `differences`, `gains`, `severity` or `loss`.
            **options: Those of `compare`, and `view`, `hide` (methods that are not drawn),
                `text_width`, `caption`, and for a run's chart `run` and `beside`.

        Raises:
            NotFoundError: A job or run does not exist.
            InvalidInputError: An argument is invalid, or the job has no data for the chart.
        """
        route, params = f"/figures/{quote(chart, safe='')}", build_params(job=job, **options)
        figure: dict[str, Any] = self.request("GET", route, params=params).json()
        return figure

    def save_figure(self, job: IntFilter, chart: str, path: str | Path, **options: Any) -> Path:
        """Save the result of `get_figure` to `path`, a .pdf, .svg or .png file, and return it.

        Raises:
            DataMissingError: Kaleido or its browser is not installed on this machine.
        """
        image_format = select_format(path, {f".{name}": name for name in IMAGE_MEDIA_TYPES})
        with write_atomically(path) as file:
            file.write(render_image(self.get_figure(job, chart, **options), image_format))
        return Path(path).expanduser()

    def save_report(self, job: IntFilter, path: str | Path, **options: Any) -> Path:
        """Save a comparison with its charts to `path`, an .html file, and return it.

        `options` are those of `compare`.
        """
        hint = "; `jsnorm figure` writes a chart as PDF, SVG or PNG"
        select_format(path, {".html": "html", ".htm": "html"}, hint)
        return self._download_file(f"{self.url}/report", path, job=job, **options)
