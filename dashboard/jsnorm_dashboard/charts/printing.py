"""Style a page's figure for print. `static/charts.js` has the styles for the screen."""

from math import ceil

from jsnorm.reporting.images import PIXELS_PER_POINT
from jsnorm_dashboard.charts.drawing import Json
from jsnorm_dashboard.charts.labels import wrap_text

_FONT_SIZE = 12
"""In pixels, which prints at 8 pt."""
_CHARACTER_WIDTH, _LINE_HEIGHT = 5.9, 1.3 * _FONT_SIZE
_LEGEND_SYMBOL_WIDTH, _LEGEND_ROW_HEIGHT = 50, 19
_TEXT_COLOR = "#000000"
_AXIS = {
    "automargin": True,
    "gridcolor": "#e4e4e4",
    "linecolor": "#777777",
    "zeroline": False,
    "ticklabelstandoff": 6,
    "title": {"standoff": 10, "font": {"size": _FONT_SIZE}},
}
_TEMPLATE = {
    "data": {
        "heatmap": [
            {
                "textfont": {"color": _TEXT_COLOR, "size": _FONT_SIZE - 1},
                "colorbar": {"outlinewidth": 0, "title": {"font": {"size": _FONT_SIZE}}},
            }
        ]
    },
    "layout": {
        "font": {
            "family": "Helvetica, Arial, sans-serif",
            "size": _FONT_SIZE,
            "color": _TEXT_COLOR,
        },
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "xaxis": _AXIS | {"showline": True},
        "yaxis": _AXIS,
        "legend": {
            "orientation": "h",
            "xref": "container",
            "yref": "container",
            "x": 0,
            "y": 1,
            "yanchor": "top",
            "maxheight": 0.7,
            "tracegroupgap": 0,
        },
    },
}


def style_for_print(figure: Json, text_width: float, caption: str) -> Json:
    """Return `figure` at `text_width` TeX points, with `caption` below it."""
    width = int(text_width * PIXELS_PER_POINT)
    layout = figure["layout"] | {"width": width, "template": _TEMPLATE}
    layout["height"] += _estimate_legend_height(figure, width)
    if caption:
        text = wrap_text(caption, int((width - 16) / _CHARACTER_WIDTH))
        height = ceil(_LINE_HEIGHT * (text.count("<br>") + 1)) + 4
        layout["height"] += height + 10
        # Only a title can be positioned in the container, whatever the margins of the axes.
        layout["title"] = {
            "text": text,
            "font": {"size": _FONT_SIZE, "color": "#444444"},
            "x": 8 / width,
            "y": height / layout["height"],
            "xanchor": "left",
            "yanchor": "top",
        }
        layout["margin"] = layout.get("margin", {}) | {"b": height + 60}
    return {"data": figure["data"], "layout": layout}


def _estimate_legend_height(figure: Json, width: int) -> int:
    names = [trace["name"] for trace in figure["data"] if trace.get("showlegend", True)]
    if not (names and figure["layout"]["showlegend"]):
        return 0
    entry_width = _LEGEND_SYMBOL_WIDTH + _CHARACTER_WIDTH * max(map(len, names))
    return _LEGEND_ROW_HEIGHT * ceil(len(names) / max(1, (width - 70) // entry_width))
