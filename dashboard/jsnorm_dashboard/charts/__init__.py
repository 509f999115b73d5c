"""The charts of each page by name, in order. A builder returns None if its data is missing."""

from collections.abc import Callable, Mapping

from jsnorm_dashboard.charts import differences, heatmap, runs, scores, stream, sweep, tuning
from jsnorm_dashboard.charts.context import ChartContext, RunPair
from jsnorm_dashboard.charts.drawing import Chart, abbreviate_trace_names, build_annotation

COMPARISON_CHART_BUILDERS: dict[str, Callable[[ChartContext], Chart | None]] = {
    "differences": differences.build_differences_chart,
    "sweep": sweep.build_sweep_chart,
    "stream": stream.build_stream_chart,
    "gains": differences.build_gains_chart,
    "heat-map": heatmap.build_heatmap_chart,
    "severity": scores.build_severity_chart,
    "seeds": scores.build_seeds_chart,
    "tuning": tuning.build_tuning_chart,
    "clean": scores.build_clean_chart,
    "reliability": scores.build_reliability_chart,
}
RUN_CHART_BUILDERS: dict[str, Callable[[RunPair], Chart | None]] = {
    "loss": runs.build_loss_chart,
    "accuracy": runs.build_accuracy_chart,
    "running-mean": runs.build_running_mean_chart,
    "running-var": runs.build_running_variance_chart,
    "lambda": runs.build_lambda_chart,
    "shrink": runs.build_shrinkage_chart,
}


def _build_charts[Source](
    builders: Mapping[str, Callable[[Source], Chart | None]], source: Source
) -> list[Chart]:
    charts = [chart for build_chart in builders.values() if (chart := build_chart(source))]
    for chart in charts:
        abbreviate_trace_names(chart)
    return charts


def build_comparison_charts(context: ChartContext) -> list[Chart]:
    charts = _build_charts(COMPARISON_CHART_BUILDERS, context) if context.methods else []
    if context.comparison.partial:
        # In the figure itself, so that exports include the annotation.
        for chart in charts:
            for _, figure in chart.views:
                layout = figure["layout"]
                layout.setdefault("annotations", []).insert(0, build_annotation("PARTIAL", 1, 10))
                layout.setdefault("margin", {"t": 18})
    return charts


def build_run_charts(pair: RunPair) -> list[Chart]:
    return _build_charts(RUN_CHART_BUILDERS, pair)
