"""Parse and format the text of single controls: numbers, seeds, lists and YAML."""

import csv
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml

from jsnorm.core.errors import InvalidInputError
from jsnorm.schemas.validation import create_field_error
from jsnorm.spec.documents import read_document
from jsnorm.spec.job import MAX_SEEDS

_SEED_TOKEN = re.compile(
    r"([0-9]{1,10})\s*(?:[-\u2013]|\.\.|to)\s*([0-9]{1,10})(?![^\s,;\]])|[^\s,;\[\]]+"
)


def parse_number(token: str) -> int | float | str:
    """Return `token` unchanged if it is no number, so that the spec's validation rejects it."""
    with suppress(ValueError):
        return int(token)
    with suppress(ValueError):
        if math.isfinite(number := float(token)):
            return number
    return token


def parse_seeds(text: str) -> Any:
    """`5` is a count. `1, 2, 3`, `[5]` and the inclusive range `0-4` are lists."""
    if text.isdecimal():
        return parse_number(text)
    seeds: list[Any] = []
    for token in _SEED_TOKEN.finditer(text):
        if token[1] is None:
            seeds.append(parse_number(token[0]))
            continue
        if not (seed_range := range(int(token[1]), int(token[2]) + 1)):
            raise create_field_error("seeds", f"the range {token[0]} ends before it starts")
        if (count := len(seeds) + len(seed_range)) > MAX_SEEDS:
            raise create_field_error("seeds", f"{count:,} seeds exceed the limit of {MAX_SEEDS:,}")
        seeds += seed_range
    return seeds or None


def format_seeds(seeds: Sequence[int]) -> str:
    is_count = list(seeds) == list(range(len(seeds)))
    return str(len(seeds) or "") if is_count else dump_flow_yaml(list(seeds))


def parse_comma_list(text: str) -> list[str]:
    """An item in double quotes may contain commas, as in CSV."""
    items = next(csv.reader([" ".join(re.split(r"[\r\n]", text))], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def format_comma_list(items: Sequence[str]) -> str:
    return ", ".join(
        '"{}"'.format(item.replace('"', '""')) if re.search('[,"]', item) else item
        for item in items
    )


def parse_yaml(key: str, text: str) -> Any:
    """Parse the control of the spec's `key`, to which an error is attributed."""
    try:
        return json.loads(json.dumps(read_document(text)))
    except TypeError:
        raise create_field_error(
            key, "only names, numbers, lists and mappings are valid here"
        ) from None
    except InvalidInputError as error:
        raise create_field_error(key, str(error)) from None


def dump_flow_yaml(value: Any) -> str:
    """Return one line that `parse_yaml` reads as `value`."""
    text = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    ).strip()[1:-1]
    # PyYAML leaves some strings unquoted that a spec reads as numbers, such as 1e3.
    return text if text.isprintable() and read_document(text) == value else json.dumps(value)


def dump_mapping_lines(mapping: dict[str, Any]) -> str:
    return "\n".join(f"{dump_flow_yaml(k)}: {dump_flow_yaml(v)}" for k, v in mapping.items())
