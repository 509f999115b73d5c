"""Report the invalid rows of a file, with one line for each cause."""

import re
from collections import defaultdict
from collections.abc import Sequence

from jsnorm.core.errors import InvalidInputError, Problem
from jsnorm.schemas.validation import MAX_PROBLEMS

_QUOTED_NUMBER = re.compile(r"'[-+]?[\d.,]+\s*%?'")


def combine_row_problems(problems: Sequence[Problem]) -> InvalidInputError:
    """Build an error with all `problems`. Messages that differ only in a number share a line."""
    problems_by_cause = defaultdict(list)
    for problem in problems:
        problems_by_cause[_QUOTED_NUMBER.sub("", problem["message"])].append(problem)
    lower_bound = "at least " if len(problems) >= MAX_PROBLEMS else ""
    lines = []
    for first, *others in problems_by_cause.values():
        suffix = f" (and {lower_bound}{len(others)} more like it)" if others else ""
        lines.append(f"{first['field']}: {first['message']}{suffix}")
    return InvalidInputError("\n".join(lines), problems)
