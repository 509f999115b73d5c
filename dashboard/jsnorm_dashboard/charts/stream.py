"""The primary metric along the stream that the adapters received."""

from jsnorm.schemas.streams import StreamCurve, StreamCurves
from jsnorm_dashboard.charts import drawing
from jsnorm_dashboard.charts.context import ChartContext
from jsnorm_dashboard.charts.drawing import Chart, Json
from jsnorm_dashboard.charts.labels import escape_plotly_text

MAX_TICKS = 15
MAX_SEGMENTED_CELLS = 20
"""With more cells, their segments are too narrow to read, and each cell is one point."""


def build_stream_chart(context: ChartContext) -> Chart | None:
    streams = context.evidence.streams
    if streams is None:
        return None
    curves = [curve for curve in streams.methods if curve.method in context.methods]
    step = -(-len(streams.cells) // MAX_TICKS)
    x = drawing.build_axis(
        "Position in the stream",
        tickvals=[index + 0.5 for index in range(0, len(streams.cells), step)],
        ticktext=[escape_plotly_text(name) for name in streams.cells[::step]],
        range=[0, len(streams.cells)],
        showgrid=False,
    )
    figure = drawing.build_figure(
        [_build_curve(context, streams, curve) for curve in curves],
        x,
        drawing.build_score_axis(context.absolute_metric),
        shapes=[drawing.build_vertical_line(i) for i in range(step, len(streams.cells), step)],
    )
    caption = "Means over seeds, in the order in which the samples arrived."
    if len(streams.cells) <= MAX_SEGMENTED_CELLS:
        caption += " A line breaks at each reset, and is level without adaptation."
    return Chart("stream", "Along the stream", caption, [("", figure)], wide=True)


def _build_curve(context: ChartContext, streams: StreamCurves, curve: StreamCurve) -> Json:
    points: list[tuple[float, float | None, str]] = []
    for index, (name, scores) in enumerate(zip(streams.cells, curve.scores, strict=True)):
        text = escape_plotly_text(name)
        if len(streams.cells) > MAX_SEGMENTED_CELLS:
            known = [score for score in scores if score is not None]
            points.append((index + 0.5, sum(known) / len(known) if known else None, text))
            continue
        if len(scores) == 1:
            points += [(index, scores[0], text), (index + 1, scores[0], text)]
        else:
            points += [(index + (i + 0.5) / len(scores), s, text) for i, s in enumerate(scores)]
        if curve.stream is None or curve.stream.reset == "cell":
            points.append((index + 1, None, text))
    positions, scores_at_positions, texts = zip(*points, strict=True)
    return drawing.build_scatter_trace(
        curve.method,
        context.palette[curve.method],
        "lines",
        f"%{{y:{drawing.get_d3_format(context.absolute_metric)}}} in %{{customdata}}",
        x=[round(position, 3) for position in positions],
        y=context.scale_stored_scores(scores_at_positions),
        customdata=texts,
    )
