"""One color, marker and dash for each method, wherever it appears."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple
from zlib import crc32

from jsnorm.core.registries.norms import list_norms

# Distinct under protanopia, deuteranopia and tritanopia, and visible on white and on near-black.
# The norms take them in the order of registration.
COLORS = (
    "#837991",
    "#2363e1",
    "#4cc1ff",
    "#e06110",
    "#2cb49f",
    "#cdad00",
    "#a12a99",
    "#9a80f5",
    "#ff83c5",
    "#136c5b",
    "#795b14",
    "#aabe7e",
)
SYMBOLS = (
    "circle",
    "square",
    "triangle-left",
    "diamond",
    "triangle-up",
    "cross",
    "triangle-down",
    "x",
    "star",
    "pentagon",
    "hourglass",
    "triangle-right",
)
DASHES = ("solid", "dash", "dot", "dashdot")
MAX_METHODS = len(COLORS)

_NUMERIC_SETTING = re.compile(r"\b\w+=[-+\d.e]+(, |(?=\)))| \[job \d+\]$")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


class Style(NamedTuple):
    color: str
    symbol: str
    dash: str

    def to_rgba(self, opacity: float) -> str:
        red, green, blue = bytes.fromhex(self.color[1:])
        return f"rgba({red},{green},{blue},{opacity})"


UNASSIGNED_STYLE = Style("#b4b9c4", "circle", "solid")


class Palette:
    """Styles for methods that are seen together, whatever their order.

    A registered norm has a fixed hue. Any other name gets a free one, chosen by its hash.
    Methods that differ only in numbers, as in a sweep, are shades of one hue.
    `norms` maps labels without an adapter to their norms, so that a custom label keeps that hue.
    """

    def __init__(self, labels: Iterable[str], norms: Mapping[str, str] | None = None) -> None:
        families = defaultdict(list)
        for label in sorted(set(labels)):
            families[_get_family(label)].append(label)
        norm_slots = self._norm_slots = _assign_norm_slots(families, norms or {})
        used_slots = {norm_slots[family] for family in families if family in norm_slots}
        self._styles: dict[str, Style] = {}
        for family, family_labels in families.items():
            slot = (
                norm_slots[family] if family in norm_slots else _find_free_slot(family, used_slots)
            )
            used_slots.add(slot)
            family_labels.sort(key=lambda label: [float(n) for n in _NUMBER.findall(label)])
            for index, label in enumerate(family_labels):
                self._styles[label] = _create_style(slot, index, len(family_labels))

    def __getitem__(self, label: str) -> Style:
        if label in self._styles:
            return self._styles[label]
        slot = self._norm_slots.get(_get_family(label))
        return UNASSIGNED_STYLE if slot is None else _create_style(slot, 0, 1)


@cache
def _get_norm_slots() -> dict[str, int]:
    return {norm.name: slot for slot, norm in enumerate(list_norms()[:MAX_METHODS])}


def _assign_norm_slots(families: Iterable[str], norms: Mapping[str, str]) -> dict[str, int]:
    """Return the slots by norm and by custom label. Only one family gets each norm's slot."""
    slots, used_norms = dict(_get_norm_slots()), set(families)
    for label, norm in sorted(norms.items()):
        family = _get_family(label)
        is_custom = family not in slots and not family.startswith(f"{norm}(")
        if is_custom and norm in _get_norm_slots() and norm not in used_norms:
            slots[family] = slots[norm]
            used_norms.add(norm)
    return slots


def _get_family(label: str) -> str:
    return _NUMERIC_SETTING.sub("", label).replace(", )", ")").replace("()", "")


def _find_free_slot(family: str, used_slots: set[int]) -> int:
    """Prefer a slot that no registered norm has, then that of an absent norm."""

    def rank_slot(slot: int) -> tuple[bool, bool, int]:
        return (
            slot in used_slots,
            slot < len(_get_norm_slots()),
            (crc32(family.encode()) + slot) % 4,
        )

    return min(reversed(range(MAX_METHODS)), key=rank_slot)


def _create_style(slot: int, index: int, shade_count: int) -> Style:
    lightening = 0.55 - 0.7 * index / (shade_count - 1) if shade_count > 1 else 0
    target, fraction = 255 * (lightening > 0), abs(lightening)
    channels = (round(c + (target - c) * fraction) for c in bytes.fromhex(COLORS[slot][1:]))
    return Style(
        color=f"#{bytes(channels).hex()}",
        symbol=SYMBOLS[(slot + index) % len(SYMBOLS)],
        dash=DASHES[(shade_count - 1 - index) % len(DASHES)],
    )
