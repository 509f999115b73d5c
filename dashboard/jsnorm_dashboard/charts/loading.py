"""Load one chart of a comparison or of a run by its name, as a figure for print."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from html import unescape

from sqlalchemy import Connection

from jsnorm.core.errors import InvalidInputError, create_choice_error, create_unknown_name_error
from jsnorm.schemas.comparisons import Comparison
from jsnorm.schemas.jobs import RunDetail
from jsnorm.schemas.queries import FigureQuery
from jsnorm.services.comparisons import compare_jobs
from jsnorm.services.runs import list_same_seed_runs
from jsnorm.storage.jobs import list_method_labels, load_job_rows, map_variants_to_norms
from jsnorm.storage.runs import get_run_detail, list_job_runs
from jsnorm_dashboard.charts import (
    COMPARISON_CHART_BUILDERS,
    RUN_CHART_BUILDERS,
    build_comparison_charts,
    build_run_charts,
)
from jsnorm_dashboard.charts.context import (
    ChartContext,
    PlottedRun,
    RunPair,
    select_plotted_methods,
)
from jsnorm_dashboard.charts.drawing import Chart, Json
from jsnorm_dashboard.charts.labels import escape_plotly_text
from jsnorm_dashboard.charts.printing import style_for_print
from jsnorm_dashboard.palette import MAX_METHODS, Palette

CHART_NAMES = (*COMPARISON_CHART_BUILDERS, *RUN_CHART_BUILDERS)


def load_figure(connection: Connection, name: str, query: FigureQuery) -> Json:
    """Return one view of the chart `name`, without the methods in `query.hide`."""
    if name not in CHART_NAMES:
        raise create_unknown_name_error("chart", name, CHART_NAMES)
    load_chart = _load_run_chart if name in RUN_CHART_BUILDERS else _load_comparison_chart
    chart, hidden_labels = load_chart(connection, name, query)
    figure = _select_view(chart, query.view)
    hidden_groups = set(map(escape_plotly_text, hidden_labels))
    traces = [trace for trace in figure["data"] if trace["legendgroup"] not in hidden_groups]
    if not traces:
        raise InvalidInputError(f"hide: no method remains in the chart {name!r}")
    caption = chart.caption if query.caption else ""
    return style_for_print(figure | {"data": traces}, query.text_width, caption)


def _select_view(chart: Chart, view: str | None) -> Json:
    figures = dict(chart.views)
    if not view:
        return chart.views[0][1]
    if len(figures) == 1 and "" in figures:
        raise InvalidInputError(f"view: the chart {chart.name!r} has only one view")
    if view not in figures:
        message = f"the chart {chart.name!r} has no view {view[:100]!r}"
        raise create_choice_error("view", message, view, figures)
    return figures[view]


def _load_comparison_chart(
    connection: Connection, name: str, query: FigureQuery
) -> tuple[Chart, Sequence[str]]:
    comparison = compare_jobs(connection, query, evidence=True, draw=select_plotted_methods)
    context = ChartContext.from_comparison(
        comparison,
        list_method_labels(connection, query.job),
        map_variants_to_norms(connection, query.job),
    )
    charts = {chart.name: chart for chart in build_comparison_charts(context)}
    if name not in charts:
        available = f"it has {', '.join(charts)}" if charts else "it has no results yet"
        raise InvalidInputError(f"this comparison has no data for the chart {name!r}; {available}")
    chart = charts[name]
    if query.hide:
        hidden_labels = _find_hidden_labels(comparison, chart, query.hide)
        methods = {label: m for label, m in context.methods.items() if label not in hidden_labels}
        context = replace(context, methods=methods, hidden_labels=hidden_labels)
        if not (remaining := [c for c in build_comparison_charts(context) if c.name == name]):
            raise InvalidInputError(f"hide: no method remains in the chart {name!r}")
        [chart] = remaining
    notes = [chart.caption]
    if len(comparison.methods) > MAX_METHODS and name != "sweep":
        notes.append(f"Only the best of {len(comparison.methods):,} methods are drawn.")
    if comparison.exploratory:
        notes.append("Exploratory.")
    return replace(chart, caption=" ".join(notes)), query.hide


def _find_hidden_labels(
    comparison: Comparison, chart: Chart, names: Sequence[str]
) -> frozenset[str]:
    """A name is a label, or else a norm, or else a line of `chart`."""
    labels = [method.method for method in comparison.methods]
    line_groups = {trace["legendgroup"] for _, figure in chart.views for trace in figure["data"]}
    hidden_labels = set()
    for name in names:
        matches = [name] * (name in labels) or [
            method.method for method in comparison.methods if method.norm == name
        ]
        if not matches and escape_plotly_text(name) not in line_groups:
            raise create_choice_error("hide", f"unknown method {name[:100]!r}", name, labels)
        hidden_labels.update(matches)
    return frozenset(hidden_labels)


def _load_run_chart(
    connection: Connection, name: str, query: FigureQuery
) -> tuple[Chart, Sequence[str]]:
    norms = map_variants_to_norms(connection, query.job)
    for detail in _iterate_candidate_runs(connection, query, norms):
        peer_ids = {detail.id, *list_same_seed_runs(connection, detail)}
        if query.beside and query.beside not in peer_ids:
            raise InvalidInputError(
                f"beside: expected a succeeded run of job {detail.job_id} with seed {detail.seed}"
            )
        pair = load_run_pair(connection, detail, query.beside)
        for chart in build_run_charts(pair) if pair else ():
            if chart.name == name:
                return chart, _find_hidden_lines(chart, query.hide, norms)
    subject = f"run {query.run}" if query.run else f"job {query.job[0]}"
    raise InvalidInputError(f"{subject} has no data for the chart {name!r}")


def _find_hidden_lines(chart: Chart, names: Sequence[str], norms: Mapping[str, str]) -> list[str]:
    """A name is a line of `chart`, or else the norm of one."""
    traces = [*figure["data"] for _, figure in chart.views]
    lines = list(dict.fromkeys(unescape(trace["legendgroup"]) for trace in traces))
    hidden_lines = []
    for name in names:
        matches = [name] * (name in lines) or [line for line in lines if norms.get(line) == name]
        if not matches:
            raise create_choice_error("hide", f"the chart has no line {name[:100]!r}", name, lines)
        hidden_lines += matches
    return hidden_lines


def _iterate_candidate_runs(
    connection: Connection, query: FigureQuery, norms: Mapping[str, str]
) -> Iterator[RunDetail]:
    """Yield `query.run`, or else the runs of the first seed with the baseline's last."""
    if not load_job_rows(connection, query.job):
        raise InvalidInputError("job: specify a job")
    if query.run:
        if (detail := get_run_detail(connection, query.run)).job_id not in query.job:
            raise InvalidInputError(f"run {query.run} belongs to job {detail.job_id}")
        yield detail
        return
    runs = [run for run in list_job_runs(connection, query.job[0]) if run.status == "succeeded"]
    if runs:
        peers = [*list_same_seed_runs(connection, get_run_detail(connection, runs[0].id)).items()]
        for run_id, variant in peers[1:] + peers[:1]:
            if not query.method or {variant, norms.get(variant)} & set(query.method):
                yield get_run_detail(connection, run_id)


def load_run_pair(connection: Connection, detail: RunDetail, beside: int | None) -> RunPair | None:
    """Pair a run with the run `beside` of its seed, by default the baseline's."""
    if not detail.record:
        return None
    peers = list_same_seed_runs(connection, detail)
    peer_id = beside if beside in peers else next(iter(peers), detail.id)
    peer = get_run_detail(connection, peer_id) if peer_id != detail.id else None
    labels = list_method_labels(connection, [detail.job_id])
    if len(labels) > MAX_METHODS:
        labels = [run.variant for run in (peer, detail) if run]
    palette = Palette(labels, map_variants_to_norms(connection, [detail.job_id]))
    return RunPair(
        PlottedRun(detail.variant, palette[detail.variant], detail.record),
        PlottedRun(peer.variant, palette[peer.variant], peer.record)
        if peer and peer.record
        else None,
        load_job_rows(connection, [detail.job_id])[0].task,
    )
