"""A spec's `checkpoints`: single checkpoints, or groups whose entries are a method's seeds."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from jsnorm.schemas.records import Checkpoint
from jsnorm.schemas.validation import (
    MAX_ID,
    EnsureList,
    Seed,
    Text,
    create_field_error,
    deduplicate,
    ensure_list,
)
from jsnorm.spec.norm import Label

MAX_CHECKPOINTS = 1000
MIN_DERIVED_SEED = 10**9
_SHARED_FIELDS = ("model", "norm", "norm_options", "input_size", "batch_statistics")

GroupEntries = list[str] | dict[int, str]
"""Checkpoint names, optionally by the seed that each was trained with."""
_Length = Field(min_length=1, max_length=MAX_CHECKPOINTS)
_NAMES: TypeAdapter[list[str]] = TypeAdapter(Annotated[list[Text], _Length, EnsureList])
_NAMES_BY_SEED: TypeAdapter[dict[int, str]] = TypeAdapter(Annotated[dict[Seed, Text], _Length])


def _parse_entries(value: Any) -> GroupEntries:
    if not isinstance(value, dict):
        return _NAMES.validate_python(value)
    if len(entries := _NAMES_BY_SEED.validate_python(value)) < len(value):
        raise ValueError("a seed is listed twice")
    return entries


def _check_entry_count(groups: dict[str, GroupEntries]) -> dict[str, GroupEntries]:
    if (entry_count := sum(map(len, groups.values()))) > MAX_CHECKPOINTS:
        raise ValueError(f"{entry_count:,} checkpoints exceed the limit of {MAX_CHECKPOINTS:,}")
    return groups


_GROUPS: TypeAdapter[dict[str, GroupEntries]] = TypeAdapter(
    Annotated[
        dict[Label, Annotated[GroupEntries, BeforeValidator(_parse_entries)]],
        _Length,
        AfterValidator(_check_entry_count),
    ]
)


def _parse_checkpoints(value: Any) -> list[str] | dict[str, GroupEntries]:
    """Validate here, so that an error names the key and not each member of the union."""
    if not isinstance(value, dict):
        return deduplicate(_NAMES.validate_python(ensure_list(value)))
    if len(groups := _GROUPS.validate_python(value)) < len(value):
        raise ValueError("a label is listed twice")
    return groups


Checkpoints = Annotated[list[str] | dict[str, GroupEntries], BeforeValidator(_parse_checkpoints)]


def list_entry_names(entries: GroupEntries) -> list[str]:
    return list(entries.values()) if isinstance(entries, dict) else entries


def assign_seeds(
    label: str, entries: GroupEntries, checkpoints: Mapping[str, Checkpoint]
) -> dict[int, Checkpoint]:
    """Return a group's checkpoints by seed.

    An unstated seed is derived from the weights. Two groups then have different seeds, so no
    comparison pairs them by their order, also across jobs or after an export.
    """
    members = [checkpoints[name] for name in list_entry_names(entries)]
    _check_members(f"checkpoints.{label}", members)
    if isinstance(entries, dict):
        return dict(zip(entries, members, strict=True))
    group: dict[int, Checkpoint] = {}
    for member in members:
        digest = sha256(_identify_weights(member).encode()).digest()
        seed = MIN_DERIVED_SEED + int.from_bytes(digest) % (MAX_ID - MIN_DERIVED_SEED)
        while seed in group:
            seed -= 1
        group[seed] = member
    return group


def _identify_weights(checkpoint: Checkpoint) -> str:
    return checkpoint.digest or checkpoint.name


def _check_members(field: str, members: Sequence[Checkpoint]) -> None:
    names: dict[str, str] = {}
    for member in members:
        if duplicate := names.get(_identify_weights(member)):
            cause = "is listed twice" if duplicate == member.name else f"equals {duplicate}"
            raise create_field_error(field, f"{member.name} {cause}; it would count as two seeds")
        names[_identify_weights(member)] = member.name
        for name in _SHARED_FIELDS:
            if (actual := getattr(member, name)) != (expected := getattr(members[0], name)):
                raise create_field_error(
                    field,
                    f"{member.name} has {name} {actual} and {members[0].name} has {expected}; "
                    "the entries of a group are seeds of one method",
                )
