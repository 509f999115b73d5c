"""The errors that users can act on. Each maps to one HTTP status."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import NotRequired, TypedDict

_MIN_TYPO_SIMILARITY = 0.8
_MAX_LISTED_CHOICES = 50


class Problem(TypedDict):
    """One invalid field: its path, the cause and, if known, the nearest valid value."""

    field: str
    message: str
    nearest: NotRequired[str | int | float]


class JsnormError(Exception):
    """A failure whose message names the cause and, where there is one, the fix.

    Attributes:
        status: The HTTP status with which the API reports it.
        problems: For invalid input, each field with its message and nearest valid value.
    """

    status = 400

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)


class UnauthorizedError(JsnormError):
    status = 401


class ForbiddenError(JsnormError):
    status = 403


class NotFoundError(JsnormError):
    status = 404


class ConflictError(JsnormError):
    status = 409


class TooLargeError(JsnormError):
    status = 413


class InvalidInputError(JsnormError, ValueError):
    status = 422


class NotInstalledError(InvalidInputError):
    """A worker cannot load the named model, norm or adapter. This fails the whole job."""


class DataMissingError(JsnormError):
    """Required data is not installed. The message names the command that installs it."""

    status = 424


class UnavailableError(JsnormError):
    status = 503


class DivergenceError(JsnormError):
    """A loss, weights or outputs are not finite, or the loss is far above chance level."""


class JobFailed(JsnormError):
    """A job ended without results while a client waited for it."""

    status = 0


def find_nearest_choice(value: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `value` misspells, abbreviates or extends, if there is one."""
    ranked = _rank_choices(value, choices)
    return next((c for c in ranked if _is_typo(value, c) or _is_substring(value, c)), None)


def create_choice_error(
    field: str, message: str, value: str, choices: Iterable[str]
) -> InvalidInputError:
    """Build the error for a `value` that is not in `choices`.

    `message` is followed by the nearest choice, if any, and by the valid values unless `value` is
    a typo of that choice.
    """
    choices = list(dict.fromkeys(choices))
    problem = Problem(field=field, message=message)
    if suggestion := find_nearest_choice(value, choices):
        problem["nearest"] = suggestion
        problem["message"] += f"; the nearest valid value is {suggestion!r}"
    if choices and not (suggestion and _is_typo(value, suggestion)):
        problem["message"] += f"; {_format_choices(value, choices)}"
    return InvalidInputError(problem["message"], [problem])


def create_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> InvalidInputError:
    """Build the error for a name that is not among the choices."""
    return create_choice_error(kind, f"unknown {kind} {name[:100]!r}", name, choices)


def _format_choices(value: str, choices: list[str]) -> str:
    if len(choices) <= _MAX_LISTED_CHOICES:
        return f"the valid values are {', '.join(map(repr, choices))}"
    examples = _rank_choices(value, choices)[:10]
    return f"the {len(choices):,} valid values include {', '.join(map(repr, examples))}"


def _rank_choices(value: str, choices: Iterable[str]) -> list[str]:
    """Sort `choices` by decreasing similarity to `value`."""

    def compute_similarity(choice: str) -> tuple[float, int]:
        matcher = SequenceMatcher(None, *_normalize_pair(value, choice))
        return matcher.ratio(), matcher.find_longest_match().size

    return sorted(choices, key=compute_similarity, reverse=True)


def _is_typo(value: str, choice: str) -> bool:
    value, choice = _normalize_pair(value, choice)
    # In a short name, a single transposition or substitution already halves the ratio.
    is_transposition = sorted(value) == sorted(choice)
    is_substitution = (
        len(value) == len(choice) > 2 and sum(map(str.__ne__, value, choice, strict=True)) == 1
    )
    similarity = SequenceMatcher(None, value, choice).ratio()
    return is_transposition or is_substitution or similarity >= _MIN_TYPO_SIMILARITY


def _is_substring(value: str, choice: str) -> bool:
    shorter, longer = sorted(_normalize_pair(value, choice), key=len)
    return len(shorter) >= 4 and shorter in longer


def _normalize_pair(value: str, choice: str) -> tuple[str, str]:
    """Drop case, separators, and a shared namespace such as `timm/` or `train.`."""
    value, choice = value[:100].lower(), choice.lower()
    if (namespace := re.match(r"\w+[/.]", choice)) and value.startswith(namespace[0]):
        value, choice = value[namespace.end() :], choice[namespace.end() :]
    return re.sub(r"[\s_-]", "", value), re.sub(r"[\s_-]", "", choice)
