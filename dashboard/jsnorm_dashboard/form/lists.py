"""A spec's ordered list, as three controls: checkboxes, lines of YAML, and a hidden order.

For the key `norms`, the controls are named `norms`, `norms.lines` and `norms.order`.
"""

from collections.abc import Sequence
from typing import Any

from jsnorm_dashboard.form.syntax import dump_flow_yaml, parse_yaml

FormValues = dict[str, list[str]]
"""The values of each control, as a browser submits them."""
_NEXT_LINE = "*"
"""In the order, the position of a line. A line keeps its position when it is edited."""


def format_list_controls(key: str, items: Sequence[Any], options: Sequence[str]) -> FormValues:
    """`options` are the values of the checkboxes. Any other item becomes a line."""
    checked = [item for item in items if item in options]
    lines = [dump_flow_yaml(item) for item in items if item not in options]
    values = {key: checked, f"{key}.lines": ["\n".join(lines)]}
    if parse_list_controls(key, values, options) != list(items):
        values[f"{key}.order"] = [item if item in options else _NEXT_LINE for item in items]
    return values


def parse_list_controls(key: str, values: FormValues, options: Sequence[str]) -> list[Any]:
    """Return the items in the stored order, then other checked `options`, then other lines."""
    checked = dict.fromkeys(name for name in options if name in values.get(key, []))
    checked |= dict.fromkeys(values.get(key, []))
    text = "".join(values.get(f"{key}.lines", []))
    parsed_lines = (parse_yaml(key, line) for line in text.split("\n"))
    lines = [item for item in parsed_lines if item is not None]
    items = []
    for name in values.get(f"{key}.order", []):
        if name == _NEXT_LINE and lines:
            items.append(lines.pop(0))
        elif name in checked:
            del checked[name]
            items.append(name)
    return [*items, *checked, *lines]
