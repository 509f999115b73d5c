"""Shorten, wrap and escape users' labels for Plotly."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from html import escape
from itertools import count

MAX_NAME_LENGTH = 48
_MAX_LINE_LENGTH = 22
_MAX_LINE_COUNT = 3
MAX_TICK_LENGTH = _MAX_LINE_COUNT * _MAX_LINE_LENGTH
_LABEL_BREAK = re.compile(r"(?=[(+\[])|(?<= )")
_PART_BREAK = re.compile(r"(?<=[( ])|(?=[)+])")
_WORD_BREAK = re.compile(r"(?<=[_/-])")


@lru_cache(1024)
def escape_plotly_text(text: str) -> str:
    """Plotly interprets tags and `%{...}` in any string, so all user text must be escaped."""
    return escape(text, quote=False).replace("%{", "&#37;{")


def truncate_middle(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Drop the middle, as labels tend to differ at their ends."""
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    )


def abbreviate_labels(labels: Iterable[str], max_length: int = MAX_NAME_LENGTH) -> dict[str, str]:
    """Map each label to a distinct text of at most `max_length` characters."""
    groups = defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[truncate_middle(label, max_length)].append(label)
    texts = {
        label: _keep_differences(label, group, max_length) if len(group) > 1 else truncated
        for truncated, group in groups.items()
        for label in group
    }
    counts = Counter(texts.values())
    return {
        label: text if counts[text] == 1 else f"{truncate_middle(text, max_length - 6)} #{number}"
        for number, (label, text) in enumerate(texts.items(), 1)
    }


def _keep_differences(label: str, group: list[str], max_length: int) -> str:
    """Drop the settings that all labels share, or else keep the text around each difference."""
    stem, *parts = _PART_BREAK.split(label)
    common_parts = set(parts).intersection(*map(_PART_BREAK.split, group)) - {")"}
    text = stem + re.sub("\0+", "…", "".join("\0" if p in common_parts else p for p in parts))
    if len(text) <= max_length:
        return text
    differences = {
        next(i for i in count() if label[i : i + 1] != other[i : i + 1])
        for other in group
        if other != label
    }
    centers = {0, len(label), *differences}
    for radius in range(max_length // 2, 1, -1):
        kept = {*range(center - radius, center + radius) for center in centers}
        text = re.sub("\0+", "…", "".join(c if i in kept else "\0" for i, c in enumerate(label)))
        if len(text) <= max_length:
            break
    return truncate_middle(text, max_length)


@lru_cache(1024)
def wrap_label(label: str) -> str:
    """Wrap a label of at most `MAX_TICK_LENGTH` characters, preferably between its parts."""
    lines = [""]
    for part in _LABEL_BREAK.split(label):
        for fragment in _WORD_BREAK.split(part) if len(part) > _MAX_LINE_LENGTH else [part]:
            if lines[-1] and len(lines[-1] + fragment.rstrip()) > _MAX_LINE_LENGTH:
                lines.append("")
            lines[-1] += fragment
    if len(lines) > _MAX_LINE_COUNT or max(map(len, lines)) > _MAX_LINE_LENGTH + 2:
        lines = [label[i : i + _MAX_LINE_LENGTH] for i in range(0, len(label), _MAX_LINE_LENGTH)]
    return "<br>".join(escape_plotly_text(line.strip()) for line in lines)


@lru_cache(1024)
def wrap_text(text: str, line_length: int) -> str:
    return "<br>".join(map(escape_plotly_text, textwrap.wrap(text, line_length)))
