"""Specs as people write them: YAML or JSON text, and `key=value` overrides."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from jsnorm.core.errors import InvalidInputError, TooLargeError, find_nearest_choice
from jsnorm.presets import list_presets, read_preset

MAX_SPEC_BYTES = 256 * 1024
MAX_DEPTH = 8
MAX_VALUES = 50_000
_TEXT_KEYS = ("name", "tags", "dataset", "checkpoints")
"""Top-level keys whose scalars are text, even if they resemble numbers or booleans."""
_NESTED_TEXT_KEYS = ("label", "datasets")

_TAG_PREFIX = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]*"
# Numbers follow YAML 1.2: PyYAML's 1.1 rules read 010 as 8, 1:30 as 90 and 1e-3 as text. Booleans
# follow 1.1, because the string "no" would be true as a plugin's option.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?({_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)",
    "float": rf"[-+]?({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|(?i:[-+]?\.inf|\.nan)",
    "merge": r"<<",
}


class _SpecLoader(yaml.SafeLoader):
    """Rejects a duplicate key, of which YAML would silently keep the last."""

    yaml_implicit_resolvers = {
        None: [
            (_TAG_PREFIX + tag, re.compile(rf"({pattern})\Z"))
            for tag, pattern in _SCALAR_PATTERNS.items()
        ]
    }

    def construct_document(self, node: yaml.Node) -> Any:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value in _TEXT_KEYS:
                _tag_as_text(value)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in _NESTED_TEXT_KEYS:
                    _tag_as_text(value)
                if key.value in seen_keys:
                    line = key.start_mark.line + 1
                    raise InvalidInputError(f"line {line}: the key {key.value!r} is given twice")
                seen_keys.add(key.value)
                _tag_as_text(key)
        return super().construct_mapping(node, deep)


class _TextLoader(_SpecLoader):
    """Loads the value of one of `_TEXT_KEYS`."""

    def construct_document(self, node: yaml.Node) -> Any:
        _tag_as_text(node)
        return super().construct_document(node)


def _tag_as_text(node: yaml.Node) -> None:
    """Make a scalar, or the scalars in a collection, load exactly as typed."""
    pending, visited = [node], set()
    while pending:
        if (node := pending.pop()) in visited:  # Aliases may form a cycle.
            continue
        visited.add(node)
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]
        elif node.tag.removeprefix(_TAG_PREFIX) in ("bool", "int", "float"):
            node.tag = _TAG_PREFIX + "str"


def _construct_integer(loader: _SpecLoader, node: yaml.ScalarNode) -> int:
    text = loader.construct_scalar(node).replace("_", "")
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


_SpecLoader.add_constructor(_TAG_PREFIX + "int", _construct_integer)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InvalidInputError(f"the key {key!r} is given twice")
    return dict(pairs)


def read_document(text: str | bytes, is_json: bool = False) -> Any:
    """Parse YAML or JSON. They differ enough to matter: only JSON may be indented with tabs."""
    if is_json:
        return _parse_text(text, partial(json.loads, object_pairs_hook=_build_json_object), "JSON")
    return _parse_text(text, partial(_load_yaml, _SpecLoader), "YAML")


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Parse the `KEY=VALUE` of `--set`. The value means what it would in a spec file."""
    key, separator, value = assignment.partition("=")
    if not separator:
        raise InvalidInputError(
            f"--set takes KEY=VALUE, such as train.epochs=3, not {assignment!r}"
        )
    key = key.strip()
    if key == "name":  # YAML would truncate it at a # and split it at a colon.
        return key, value
    loader = _TextLoader if key in _TEXT_KEYS else _SpecLoader
    return key, _parse_text(value, partial(_load_yaml, loader), "YAML")


def _load_yaml(loader: type[_SpecLoader], text: str | bytes) -> Any:
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text))
    # Text copied from a web page has no-break spaces where YAML's syntax needs spaces.
    text = re.sub(r"(?m)(^|[:,-])[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)
    return yaml.load(text, loader)


def _parse_text(text: str | bytes, parse: Callable[[str | bytes], Any], format_name: str) -> Any:
    if len(text) > MAX_SPEC_BYTES:
        raise TooLargeError(f"a spec takes at most {MAX_SPEC_BYTES // 1024} KiB")
    try:
        document = parse(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidInputError(f"not valid {format_name}: {error}") from None
    except RecursionError:
        raise InvalidInputError(f"a spec nests at most {MAX_DEPTH} levels deep") from None
    _check_document_size(document)
    return document


def _check_document_size(document: Any) -> None:
    """Reject deep nesting and exponential aliases before anything traverses `document`."""
    level, value_count = [document], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [v.values() if isinstance(v, dict) else v for v in level if _is_container(v)]
        value_count += sum(map(len, containers))
        if value_count > MAX_VALUES:
            raise InvalidInputError(f"a spec has at most {MAX_VALUES:,} values")
        level = [*container for container in containers]
    if level:
        raise InvalidInputError(f"a spec nests at most {MAX_DEPTH} levels deep")


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list)


def apply_overrides(document: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy with dotted keys, such as `train.epochs`, set."""
    result = deepcopy(dict(document))
    for dotted_key, value in changes.items():
        # The keys under `sweep` and `tune` have dots of their own.
        *parents, leaf_key = dotted_key.split(
            ".", 1 if dotted_key.startswith(("sweep.", "tune.")) else -1
        )
        section = result
        for name in parents:
            if section.get(name) is None or (name == "tune" and isinstance(section[name], bool)):
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                raise InvalidInputError(f"cannot set {dotted_key}: {name} has no keys")
        section[leaf_key] = value
    return result


def load_spec(source: str | Path) -> dict[str, Any]:
    """Read a YAML or JSON file, or a preset, without validating it."""
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        with path.open("rb") as file:
            document = read_document(file.read(MAX_SPEC_BYTES + 1), path.suffix.lower() == ".json")
    elif str(source) in list_presets():
        document = read_document(read_preset(str(source)))
    else:
        preset = find_nearest_choice(str(source), list_presets())
        hint = (
            f"the nearest is {preset}" if preset else f"the presets are {', '.join(list_presets())}"
        )
        raise InvalidInputError(f"{source} is neither a file nor a preset; {hint}")
    if not isinstance(document, dict):
        raise InvalidInputError(f"{source} is not a spec: expected keys such as `dataset: cifar10`")
    return document
