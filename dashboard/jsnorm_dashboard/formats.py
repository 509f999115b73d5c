"""Format times, ranges and markup for the templates."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import yaml
from markupsafe import Markup, escape
from pydantic_core import to_json

from jsnorm.core.registries.corruptions import IMAGE_MODALITY
from jsnorm.core.registries.tasks import get_task
from jsnorm.schemas.comparisons import VERDICTS, MethodSummary, Metric

_SENTENCE_START = re.compile(
    r"(a|an|the|there|this|these|no|only|choose|expected|unknown|job|run|name the) "
)


def capitalize_sentence(message: str) -> str:
    """Capitalize `message`, unless it may start with a key or a name, whose case matters."""
    return message[0].upper() + message[1:] if _SENTENCE_START.match(message) else message


def format_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 89.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours / 24:.0f} days"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_time_left(seconds: float) -> str:
    """Round to five seconds, since `seconds` is an estimate."""
    return (
        "a few seconds left"
        if seconds < 10
        else f"about {format_duration(5 * round(seconds / 5))} left"
    )


def format_relative_time(timestamp: datetime) -> str:
    minutes = int((datetime.now(UTC) - timestamp).total_seconds() // 60)
    if minutes < 60:
        return f"{minutes} min ago" if minutes > 0 else "just now"
    return f"{minutes // 60} h ago" if minutes < 24 * 60 else f"{timestamp.day} {timestamp:%b %Y}"


def format_ranges(numbers: Sequence[int], max_count: int = 6) -> str:
    """For example `0 to 4, 42`."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and number == spans[-1][-1] + 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    parts = [f"{s[0]} to {s[-1]}" if len(s) > 2 else ", ".join(map(str, s)) for s in spans]
    return ", ".join(parts[:max_count]) + ", …" * (len(parts) > max_count)


def pluralize_samples(task: str) -> str:
    """Return the plural noun for the samples of `task`."""
    return "images" if get_task(task).modality == IMAGE_MODALITY else "samples"


def dump_yaml(document: Any, width: int = 100) -> str:
    return yaml.safe_dump(
        document, default_flow_style=None, sort_keys=False, allow_unicode=True, width=width
    )


def insert_word_breaks(label: str) -> Markup:
    """Let a long label wrap between its parts."""
    return Markup(str(escape(label)).replace("(", "<wbr>(").replace("+", "<wbr>+"))


def render_inline_code(message: str) -> Markup:
    """Escape `message`, and convert its backticks to code elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def highlight_verdicts(sentence: str) -> Markup:
    """Escape `sentence`, and set its verdicts in bold."""
    verdict = rf"\b(is|are) ({'|'.join(VERDICTS)})\b"
    return Markup(re.sub(verdict, r'\1 <b class="\2">\2</b>', str(escape(sentence))))


def render_run_chips(
    method: MethodSummary, metric: Metric, has_links: bool, names_by_seed: Mapping[int, str]
) -> Markup:
    """Each seed's score, or else its status. A template is too slow for thousands of these."""
    scored_runs = zip(method.seeds, method.run_ids, method.values, strict=True)
    runs = [
        (seed, run, "succeeded", metric.format_value(value)) for seed, run, value in scored_runs
    ]
    runs += [(run.seed, run.run_id, run.status, run.status) for run in method.missing]
    chips = []
    for seed, run_id, status, text in sorted(runs):
        label = escape(names_by_seed[seed]) if seed in names_by_seed else f"seed {seed}"
        link = f' href="/runs/{run_id}"' if has_links else ""
        chips.append(f'<a class="{status}"{link}><i>{label}</i>{text}</a>')
    return Markup("".join(chips))


def dump_script_json(value: Any) -> Markup:
    """JSON that is safe inside a script element: it holds no `<`."""
    return Markup(to_json(value, inf_nan_mode="null").decode().replace("<", r"\u003c"))
