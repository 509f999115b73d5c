"""The checkboxes that filter a comparison. They show what its query selects."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jsnorm.core.registries.corruptions import find_corruption
from jsnorm.schemas.cells import expand_corruptions


class Checkbox(NamedTuple):
    value: str
    label: str
    is_checked: bool


class CheckboxGroup(NamedTuple):
    name: str
    """The value that selects all `members`. Empty if there is none."""
    members: list[Checkbox]

    @property
    def is_checked(self) -> bool:
        return all(member.is_checked for member in self.members)


def build_corruption_filter(names: Sequence[str], requested: Sequence[str]) -> list[CheckboxGroup]:
    """An import may name corruptions of its own, which have no group."""
    selected, groups = expand_corruptions(requested), defaultdict(list)
    for name in names:
        definition = find_corruption(name)
        groups[definition.group if definition else ""].append(
            Checkbox(name, name, name in selected)
        )
    return [CheckboxGroup(name * (len(boxes) > 1), boxes) for name, boxes in groups.items()]


def build_method_filter(
    names: Sequence[str], norms_by_label: Mapping[str, str], requested: Sequence[str]
) -> list[CheckboxGroup]:
    """Group by norm the labels among `names`, which are the valid baselines."""
    stored_labels = {name: name.rpartition(" [job ")[0] or name for name in names}
    ambiguous_labels = {stored for name, stored in stored_labels.items() if stored != name}
    labels_by_norm = defaultdict(list)
    for name, stored_label in stored_labels.items():
        if stored_label in norms_by_label and name not in ambiguous_labels:
            labels_by_norm[norms_by_label[stored_label].strip()].append(name)
    groups, other_names = [], dict.fromkeys(requested)
    for norm, labels in labels_by_norm.items():
        members = []
        for label in labels:
            # Without quotes, a norm's name would select all of that norm's methods.
            is_ambiguous = labels_by_norm.get(label, [label]) != [label]
            value = f'"{label}"' if is_ambiguous else label
            members.append(Checkbox(value, label, value in requested or norm in requested))
            other_names.pop(value, None)
        other_names.pop(norm, None)
        groups.append(CheckboxGroup(norm * (len(labels) > 1), members))
    return [*groups, CheckboxGroup("", [Checkbox(name, name, True) for name in other_names])]
