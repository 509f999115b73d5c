"""Convert any text to LaTeX that pdflatex sets without a package, and estimate its size.

Widths are in em, for Computer Modern at 10 pt. Times and most other text fonts are narrower.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from anyascii import anyascii

BOLD_WIDTH_FACTOR = 1.16

_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": "{`}",
    # After \\ or a rule, these would be read as the command's options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_TEXT_SYMBOLS = {
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{LEFT SINGLE QUOTATION MARK}": "`",
    "“": "``",
    "”": "''",
    "…": r"\ldots{}",
} | {
    letter: rf"\{name}{{}}"
    for letter, name in zip(
        "ßæÆœŒøØłŁ", ["ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L"], strict=True
    )
}
_MATH_SYMBOLS = {
    "±": r"\pm",
    "\N{MULTIPLICATION SIGN}": r"\times",
    "\N{MINUS SIGN}": "-",
    "·": r"\cdot",
    "≤": r"\leq",
    "≥": r"\geq",
    "≠": r"\neq",
    "≈": r"\approx",
    "∞": r"\infty",
    "→": r"\rightarrow",
    "←": r"\leftarrow",
    "↑": r"\uparrow",
    "↓": r"\downarrow",
    "†": r"\dagger",
    "‡": r"\ddagger",
    "★": r"\star",
    "∇": r"\nabla",
    "∂": r"\partial",
    "√": r"\surd",
    "°": r"^\circ",
    "\N{SCRIPT SMALL L}": r"\ell",
    "\N{MICRO SIGN}": r"\mu",
    "\N{GREEK SMALL LETTER EPSILON}": r"\varepsilon",
    "\N{GREEK LUNATE EPSILON SYMBOL}": r"\epsilon",
    "\N{GREEK SMALL LETTER FINAL SIGMA}": r"\varsigma",
    **{digit: f"^{value}" for value, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{digit: f"_{value}" for value, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
}
# The other Greek letters have the shapes of Latin ones, and no command.
_GREEK_LETTERS = {
    letter: "\\" + name.replace("amda", "ambda")
    for letter in "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
    for word in unicodedata.name(letter).split()[-1:]
    for name in [word.lower() if letter.islower() else word.capitalize()]
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        ["`", "'", "^", "~", "=", "u", ".", '"', "r", "H", "v", "c"],
        strict=True,
    )
)
_CHARACTER_WIDTHS = {
    character: width
    for characters, width in (
        ("il.,:;!'[]", 0.28),
        ("fj |-", 0.334),
        ("rst()I", 0.395),
        ("cez", 0.445),
        ("0123456789ago/$?~^`", 0.5),
        ('bdhknpquvxyJS"', 0.556),
        ("*{}\\", 0.56),
        ("wBCEFLPTZ", 0.723),
        ("ADGHKNOQRUVXY+=_<>±", 0.785),
        ("mM%#", 0.917),
        ("W\N{EM DASH}ÆŒ∞→←", 1.2),
        ("…", 1.34),
    )
    for character in characters
}
_DEFAULT_WIDTH = 0.84
_FRAGMENT = re.compile(r"[(\[]?[^(\[_/+=,-]*[_/+=,-]*")


@lru_cache(4096)
def _convert_character(character: str) -> tuple[str, float]:
    """Return the LaTeX for `character`, and its width."""
    width = _CHARACTER_WIDTHS.get(character, _DEFAULT_WIDTH)
    if unicodedata.category(character) in ("Cc", "Cf", "Mn"):
        return "", 0
    if character.isascii():
        return _ESCAPES.get(character, character), width
    if character in _TEXT_SYMBOLS:
        return _TEXT_SYMBOLS[character], width
    if command := _MATH_SYMBOLS.get(character) or _GREEK_LETTERS.get(character):
        return f"${command}$", width
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{base}}}", _convert_character(base)[1]
    # Other scripts need fonts that the document may not have.
    converted = list(map(_convert_character, anyascii(character) or f"U+{ord(character):04X}"))
    return "".join(code for code, _ in converted), sum(width for _, width in converted)


def _split_words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).split()


def _escape_fragment(fragment: str) -> str:
    return "".join(_convert_character(character)[0] for character in fragment)


def measure_text(text: str) -> float:
    return sum(_convert_character(character)[1] for character in " ".join(_split_words(text)))


def _split_word(word: str, max_width: float) -> Iterator[str]:
    """Yield fragments of at most `max_width`, split at separators where that is enough."""
    if measure_text(word) <= max_width:
        yield word
        return
    for fragment in filter(None, _FRAGMENT.findall(word)):
        start, width = 0, 0.0
        for index, character in enumerate(fragment):
            character_width = _convert_character(character)[1]
            if width + character_width > max_width and index > start:
                yield fragment[start:index]
                start, width = index, 0
            width += character_width
        yield fragment[start:]


def escape_latex(text: str, max_word_width: float = float("inf")) -> str:
    """Escape `text`. A word that is wider than `max_word_width` gets breakpoints."""
    return " ".join(
        r"\allowbreak{}".join(map(_escape_fragment, _split_word(word, max_word_width)))
        for word in _split_words(text)
    )


def count_lines(text: str, line_width: float, max_word_width: float | None = None) -> int:
    """Return the line count of `escape_latex(text, max_word_width or line_width)`."""
    line_count, width = 1, 0.0
    for word in _split_words(text):
        for fragment_width in map(measure_text, _split_word(word, max_word_width or line_width)):
            if width and width + fragment_width > line_width:
                line_count, width = line_count + 1, 0
            width += fragment_width
        width += _CHARACTER_WIDTHS[" "]
    return line_count
