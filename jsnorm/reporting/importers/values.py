"""Parse single values as people and spreadsheets write them. Invalid ones raise ValueError."""

import re
import unicodedata
from decimal import Decimal
from difflib import get_close_matches
from functools import lru_cache

from jsnorm.core.registries.corruptions import get_corruption_groups, list_corruption_names
from jsnorm.core.registries.metrics import MetricDefinition
from jsnorm.reporting.escaping import unescape_formula
from jsnorm.schemas.records import CLEAN

MISSING_VALUES = frozenset(["", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"])
_NUMBER = re.compile(
    r"'?([-+]?(?:\d{1,40}(?:[.,]\d{0,40})?|[.,]\d{1,40})(?:[eE][-+]?\d{1,3})?)\s*(%?)"
)
_INTEGER_PREFIX = re.compile(r"^(severity|level|seed|s)[\s_]*", re.IGNORECASE)
_INVISIBLE = dict.fromkeys([0x200B, 0x200E, 0x200F, 0xFEFF])
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def normalize_label(label: str) -> str:
    """Return the form in which a method's name is compared: `Tent.` equals `tent`."""
    return label.translate(_FULL_WIDTH).casefold().rstrip(".")


def normalize_name(text: str) -> str:
    """Keep only lowercase letters and digits: `Gaussian Noise` becomes `gaussiannoise`."""
    return "".join(filter(str.isalnum, text.lower()))


_SUMMARY_NAMES = frozenset(["mean", "average", "avg", "total", "overall", "mce"])


@lru_cache(1)
def _index_corruption_aliases(names: tuple[str, ...]) -> dict[str, str]:
    # Papers abbreviate a name to its first word. `gaussian` alone could be noise or blur.
    aliases = {name.partition("_")[0]: name for name in reversed(names)}
    aliases.pop("gaussian", None)
    return (
        aliases
        | {"gaussnoise": "gaussian_noise", "bright": "brightness", "pixel": "pixelate"}
        | dict.fromkeys([CLEAN, "none", "identity", "original", "uncorrupted"], CLEAN)
        | {normalize_name(name): name for name in names}
    )


def find_registered_corruption(text: str) -> str | None:
    aliases = _index_corruption_aliases(tuple(list_corruption_names()))
    return aliases.get(normalize_name(text[:100]))


def parse_corruption(text: str) -> str:
    """Return the corruption's name. An unregistered one is valid unless it resembles a typo."""
    if registered_name := find_registered_corruption(text):
        return registered_name
    name = re.sub(r"[\W_]+", "_", parse_text(text, "corruption", 100).lower()).strip("_")
    if not name:
        raise ValueError("the corruption is missing")
    if name in _SUMMARY_NAMES or name in get_corruption_groups():
        raise ValueError(f"{text.strip()!r} is a summary, not a corruption; remove it")
    if name in ("gauss", "gaussian"):
        raise ValueError(f"{text.strip()!r} could be gaussian_noise or gaussian_blur")
    for nearest in get_close_matches(name, list_corruption_names(), n=1, cutoff=0.88):
        if not re.search(rf"(^|_){nearest}(_|$)", name):
            raise ValueError(f"unknown corruption {name!r}; the nearest valid value is {nearest!r}")
    return name


def parse_text(text: str, field_name: str, max_length: int = 200) -> str:
    text = unescape_formula(text.translate(_INVISIBLE).strip())
    if len(text) > max_length:
        raise ValueError(f"the {field_name} is longer than {max_length:,} characters")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError(f"the {field_name} {text[:50]!r} holds a line break or control character")
    return unicodedata.normalize("NFC", text)


def parse_number(text: str, field_name: str) -> tuple[Decimal, bool]:
    """Return the number, and whether it has a percent sign."""
    text = text.translate(_INVISIBLE).translate(_FULL_WIDTH).strip()
    if not text:
        raise ValueError(f"the {field_name} is missing")
    if not (match := _NUMBER.fullmatch(text)):
        raise ValueError(f"the {field_name} {text[:50]!r} is not a number")
    return Decimal(match[1].replace(",", ".")), bool(match[2])


def parse_integer(text: str, field_name: str, minimum: int, maximum: int, decimal_mark: str) -> int:
    """`decimal_mark` determines whether `10.000` is ten or ten thousand."""
    digits = _INTEGER_PREFIX.sub("", text.strip())
    thousands = "." if decimal_mark == "," else ","
    if maximum >= 1000:
        digits = re.sub(rf"(?<=\d)[\s'\u2019{thousands}](?=\d{{3}}(?!\d))", "", digits)
    number, percent = parse_number(digits, field_name)
    if percent or not minimum <= number <= maximum or number != int(number):
        raise ValueError(
            f"the {field_name} {text.strip()[:50]!r} "
            f"is not an integer from {minimum} to {maximum:,}"
        )
    return int(number)


class ScoreColumn:
    """Parses one column of scores, and requires one unit throughout."""

    def __init__(self, metric: MetricDefinition, unit: str | None, is_main: bool) -> None:
        self._name, self.unit, self._is_main = metric.name, unit, is_main
        self.is_fraction = metric.unit == "fraction"
        self._minimum, self._maximum = (0.0, 1.0) if self.is_fraction else metric.value_range
        self._has_sign: bool | None = None
        self.max_without_percent_sign = -1.0
        """Of the numbers without a percent sign, as written."""

    def parse_score(self, text: str) -> float:
        if self._has_sign is False and self.unit != "percent" and "_" not in text:
            try:  # fast path for a plain decimal
                if self._minimum <= (value := float(text.replace(",", "."))) <= self._maximum:
                    return value
            except ValueError:
                pass
        number, has_sign = parse_number(text, self._name)
        description = f"the {self._name} {text.strip()!r}"
        if has_sign and not self.is_fraction and self.unit != "percent":
            raise ValueError(f"{description} cannot be a percentage")
        if self._has_sign is None and number:
            self._has_sign = has_sign
        if has_sign != self._has_sign and number and self.unit is None:
            raise ValueError(
                f"{description} is ambiguous: only some of its column have a percent sign"
            )
        if not has_sign:
            self.max_without_percent_sign = max(self.max_without_percent_sign, float(number))
        in_percent = has_sign or self.unit == "percent"
        value = float(number.scaleb(-2) if in_percent else number)
        if self._minimum <= value <= self._maximum:
            return value
        if in_percent:
            raise ValueError(
                f"{description} is not between {100 * self._minimum:.3g}% "
                f"and {100 * self._maximum:.3g}%"
            )
        hint = ""
        if self.is_fraction and 1 < value <= 100:
            hint = f"; if the column is in percent, name it '{self._name} (%)'"
            hint += " or set unit=percent" * self._is_main
        raise ValueError(
            f"{description} is not between {self._minimum:g} and {self._maximum:g}{hint}"
        )
