"""A run's charts: training curves, running statistics, lambda and shrink factors."""

from collections.abc import Sequence
from itertools import pairwise

from jsnorm.layers.records import Histogram, LayerRecord
from jsnorm.schemas.comparisons import list_task_metrics
from jsnorm_dashboard.charts import drawing
from jsnorm_dashboard.charts.context import PlottedRun, RunPair
from jsnorm_dashboard.charts.drawing import Chart, Json
from jsnorm_dashboard.charts.labels import escape_plotly_text, truncate_middle
from jsnorm_dashboard.palette import Style

MAX_MARKED_EPOCHS = 30
MAX_NAMED_TICKS = 6
LOG_AXIS_MIN_RATIO = 1000


def build_loss_chart(pair: RunPair) -> Chart | None:
    if not pair.run.record.curves:
        return None
    views = [
        ("Loss", _build_curve_figure(pair, "loss", "Training loss (nats)")),
        ("Learning rate", _build_curve_figure(pair, "lr", "Learning rate")),
    ]
    return Chart("loss", "Training loss", "The mean over each epoch's batches.", views)


def build_accuracy_chart(pair: RunPair) -> Chart | None:
    if not any(epoch.accuracy is not None for epoch in pair.run.record.curves):
        return None
    titles = (metric.title for metric in list_task_metrics(pair.task))
    title = f"Training {next((t for t in titles if t.endswith('accuracy')), 'accuracy')}"
    figure = _build_curve_figure(pair, "accuracy", f"{title} (%)", scale=100)
    return Chart("accuracy", title, "On the training batches.", [("", figure)])


def _build_curve_figure(pair: RunPair, field: str, heading: str, scale: int = 1) -> Json:
    epoch_count = len(pair.run.record.curves)
    traces = [
        drawing.build_scatter_trace(
            label,
            style,
            "lines+markers" if epoch_count <= MAX_MARKED_EPOCHS else "lines",
            "%{y:.4~g} in epoch %{x}",
            x=list(range(1, len(record.curves) + 1)),
            y=[(value := getattr(epoch, field)) and value * scale for epoch in record.curves],
        )
        for label, style, record in pair.plotted_runs
    ]
    integer_ticks = {"dtick": 1} if epoch_count <= 10 else {}
    x_axis = drawing.build_axis("Epoch", showgrid=False, **integer_ticks)
    y_axis, values = drawing.build_axis(heading), [*trace["y"] for trace in traces]
    # A diverging loss would flatten every other epoch.
    if field == "loss" and 0 < min(values) < max(values) / LOG_AXIS_MIN_RATIO:
        y_axis |= {"type": "log", "exponentformat": "power"}
    return drawing.build_figure(traces, x_axis, y_axis, height=280)


def build_running_mean_chart(pair: RunPair) -> Chart | None:
    return _build_histogram_chart(pair, "running_mean", "Running mean")


def build_running_variance_chart(pair: RunPair) -> Chart | None:
    return _build_histogram_chart(pair, "running_var", "Running variance")


def _build_histogram_chart(pair: RunPair, field: str, quantity: str) -> Chart | None:
    histograms = [(run, _get_layer_histograms(run, field)) for run in pair.plotted_runs]
    views = [
        (
            name,
            drawing.build_figure(
                [
                    _build_histogram_trace(run, layers[name])
                    for run, layers in histograms
                    if name in layers
                ],
                drawing.build_axis(
                    f"{quantity} in {escape_plotly_text(truncate_middle(name, 28))}"
                ),
                drawing.build_axis("Density of channels", rangemode="tozero"),
                height=280,
            ),
        )
        for name in _get_layer_histograms(pair.run, field)
    ]
    caption = "Over one layer's channels, after training."
    return Chart(field.replace("_", "-"), f"{quantity}s", caption, views) if views else None


def _get_layer_histograms(run: PlottedRun, field: str) -> dict[str, Histogram]:
    histograms = {layer.name: getattr(layer, field) for layer in run.record.layers}
    return {name: bins for name, bins in histograms.items() if bins and any(bins.counts)}


def _build_histogram_trace(run: PlottedRun, bins: Histogram) -> Json:
    # Bin widths differ between models, so plot densities instead of counts.
    widths = (end - start for start, end in pairwise(bins.edges))
    densities = [n / sum(bins.counts) / width for n, width in zip(bins.counts, widths, strict=True)]
    return drawing.build_scatter_trace(
        run.label,
        run.style,
        "lines",
        "channels from %{x:.3~g}: %{customdata}",
        x=[float(f"{edge:.6g}") for edge in (bins.edges[0], *bins.edges)],
        y=[float(f"{density:.4g}") for density in (0, *densities, 0)],
        customdata=[0, *bins.counts, 0],
        line={"color": run.style.color, "width": 1.5, "shape": "hv"},
        fill="tozeroy",
        fillcolor=run.style.to_rgba(0.25),
    )


def build_lambda_chart(pair: RunPair) -> Chart | None:
    layers = [layer for layer in pair.run.record.layers if layer.noise_lambda is not None]
    if not layers:
        return None
    traces = [_build_layer_trace(pair.run.label, pair.run.style, layers, "noise_lambda")]
    y = drawing.build_axis("Learned λ", rangemode="tozero", zeroline=True)
    figure = drawing.build_figure(traces, _build_layer_axis(layers), y, height=280)
    return Chart("lambda", "Lambda by layer", "At λ = 0 a layer is InstanceNorm.", [("", figure)])


def build_shrinkage_chart(pair: RunPair) -> Chart | None:
    layers = [layer for layer in pair.run.record.layers if layer.mean_shrink is not None]
    if not layers:
        return None
    style = pair.run.style
    traces = [
        _build_layer_trace("means", style, layers, "mean_shrink"),
        _build_layer_trace(
            "variances", Style(style.color, "circle-open", "dot"), layers, "var_shrink"
        ),
    ]
    y = drawing.build_axis("James-Stein factor", autorangeoptions={"include": [0, 1]})
    figure = drawing.build_figure(traces, _build_layer_axis(layers), y, height=280)
    caption = "On one training batch, after training. At 1 nothing is shrunk."
    return Chart("shrink", "Shrink factors by layer", caption, [("", figure)])


def _build_layer_trace(name: str, style: Style, layers: Sequence[LayerRecord], field: str) -> Json:
    return drawing.build_scatter_trace(
        name,
        style,
        "lines+markers",
        "%{y:.4~g} in %{customdata}",
        x=list(range(1, len(layers) + 1)),
        y=[getattr(layer, field) for layer in layers],
        customdata=[escape_plotly_text(layer.name) for layer in layers],
    )


def _build_layer_axis(layers: Sequence[LayerRecord]) -> Json:
    x = drawing.build_axis("Norm layer, from input to output", showgrid=False)
    if len(layers) > MAX_NAMED_TICKS:
        return x | {"tickformat": "d"}
    names = [escape_plotly_text(truncate_middle(layer.name, 20)) for layer in layers]
    return x | {"tickvals": list(range(1, len(layers) + 1)), "ticktext": names}
