"""The metric against a swept key or a norm's numeric option."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jsnorm.core.registries.adapters import NO_ADAPTATION, get_adapter_name
from jsnorm.schemas.comparisons import MethodSummary
from jsnorm.spec.adaptation import parse_options
from jsnorm.spec.adaptation_sweep import OPTION_PREFIX
from jsnorm.spec.plan import format_method_label, format_value, format_variant_label
from jsnorm_dashboard.charts import drawing
from jsnorm_dashboard.charts.context import ChartContext
from jsnorm_dashboard.charts.drawing import Chart, Json, scale_for_display
from jsnorm_dashboard.charts.labels import escape_plotly_text
from jsnorm_dashboard.palette import MAX_METHODS, Palette

LOG_AXIS_MIN_RATIO = 16
MAX_TICKS = 10


def build_sweep_chart(context: ChartContext) -> Chart | None:
    methods = [m for m in context.comparison.methods if m.mean is not None]
    points: dict[str, dict[str, Any]] = defaultdict(dict)
    for method in methods:
        for key, value in _get_settings(method).items():
            if key in method.sweep or _is_number(value):
                points[key][format_value(value)] = value
    lines = {key: _group_lines(methods, key) for key, members in points.items() if len(members) > 1}
    views = [(key, _build_sweep_figure(context, key, points[key], lines[key])) for key in lines]
    caption = f"Means with 95% intervals. {context.direction_caption}"
    if any(key not in _get_settings(method) for key in lines for method in methods):
        caption += " A dashed level line is a method without the swept setting."
    if any(len(members) > MAX_METHODS for members in lines.values()):
        caption += f" The first {MAX_METHODS} lines are drawn."
    return Chart("sweep", "Along the sweep", caption, views, wide=True) if views else None


def _get_settings(method: MethodSummary) -> dict[str, Any]:
    return method.options | method.sweep


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _group_lines(methods: Sequence[MethodSummary], key: str) -> dict[str, list[MethodSummary]]:
    """Group the methods that differ only in `key`."""
    lines = defaultdict(list)
    for method in methods:
        settings = _get_settings(method)
        stem = method.norm
        if not method.method.startswith(f"{stem}("):  # It may have a custom label.
            point = {k: v for k, v in method.sweep.items() if not k.startswith(OPTION_PREFIX)}
            suffix = format_method_label(format_variant_label("", point), method.adapt)
            label = method.method.partition(" [job ")[0].removesuffix(suffix)
            if label != stem and key not in method.options:
                stem, settings = label, method.sweep
        other_settings = {
            name: value
            for name, value in settings.items()
            if name != key and not name.startswith(OPTION_PREFIX)
        }
        job_suffix = "".join(method.method.partition(" [job ")[1:])
        adapt = method.adapt
        if key.startswith(OPTION_PREFIX):
            options = parse_options(adapt)
            options.pop(key.removeprefix(OPTION_PREFIX), None)
            adapt = format_variant_label(get_adapter_name(adapt), options)
        name = format_method_label(format_variant_label(stem, other_settings), adapt)
        lines[name + job_suffix].append(method)
    return lines


def _build_sweep_figure(
    context: ChartContext, key: str, points: dict[str, Any], lines: dict[str, list[MethodSummary]]
) -> Json:
    is_numeric = all(map(_is_number, points.values()))
    positions = points if is_numeric else {tick: index for index, tick in enumerate(points)}
    first, last = min(positions.values()), max(positions.values())
    x = drawing.build_axis(
        escape_plotly_text(key), type="log" if 0 < first <= last / LOG_AXIS_MIN_RATIO else "linear"
    )
    if not is_numeric or len(positions) <= MAX_TICKS:
        x |= {
            "tickvals": list(positions.values()),
            "ticktext": [escape_plotly_text(tick) for tick in positions],
        }
    names = list(lines)[:MAX_METHODS]
    norms = {name: lines[name][0].norm for name in names if lines[name][0].adapt == NO_ADAPTATION}
    metric, palette, traces = context.metric, Palette(names, norms), []
    for name in names:
        style = palette[name]
        if not (visible := [m for m in lines[name] if m.method not in context.hidden_labels]):
            continue
        methods_by_position = {
            positions[format_value(_get_settings(m)[key])]: m
            for m in visible
            if key in _get_settings(m)
        }
        # A method without this key is a horizontal reference line.
        xs, members = (
            zip(*sorted(methods_by_position.items()), strict=True)
            if methods_by_position
            else ((first, last), ())
        )
        members = members or (visible[0],) * 2
        mean, low, high = (
            scale_for_display((getattr(m, field) for m in members), metric)
            for field in ("mean", "ci_low", "ci_high")
        )
        traces.append(
            drawing.build_scatter_trace(
                name,
                style if methods_by_position else style._replace(dash="dash"),
                "lines+markers" if methods_by_position else "lines",
                f"%{{y:{drawing.get_d3_format(metric)}}} at %{{x}}<br>%{{customdata}}",
                x=xs,
                y=mean,
                error_y=drawing.build_error_bars(
                    mean, low, high, style.to_rgba(0.6), thickness=1.2, width=3
                ),
                customdata=[drawing.format_interval(metric, m.ci_low, m.ci_high) for m in members],
            )
        )
    return drawing.build_figure(traces, x, drawing.build_score_axis(metric))
