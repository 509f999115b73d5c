"""Format lists, counts and p-values for messages."""

from collections.abc import Iterable


def format_list(items: Iterable[object], max_count: int = 4) -> str:
    """For example `a, b and c`, or `a, b, c, d and 7 more`."""
    words = [str(item) for item in items]
    if len(words) > max_count + 1:
        words = [*words[:max_count], f"{len(words) - max_count:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_named_list(noun: str, items: Iterable[object], max_count: int = 4) -> str:
    """For example `seed 3`, or `seeds 3 and 4`."""
    words = list(items)
    return f"{noun}{'' if len(words) == 1 else 's'} {format_list(words, max_count)}"


def format_p_value(p: float | None) -> str:
    if p is None:
        return "n/a"
    return "< 0.0001" if p < 1e-4 else f"{p:.4f}" if p < 0.1 else f"{p:.2f}"
