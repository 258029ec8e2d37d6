"""Keep users' names plain text in Markdown, LaTeX and CSV."""

import re
import unicodedata
import zlib
from collections.abc import Iterable

_LONGEST_STEM = 60
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_SYMBOLS = {"≤": "leq", "≥": "geq", "≈": "approx", "→": "to", "µ": "mu", "·": "cdot", "∞": "infty"}
for _letter in _GREEK:
    _name = unicodedata.name(_letter).split()[-1].lower().replace("lamda", "lambda")
    _SYMBOLS[_letter] = _name.capitalize() if _letter.isupper() else _name
_LATEX = {
    **{character: f"\\{character}" for character in "&%#_{}"},
    "$": r"\ensuremath{\$}",  # the text font's is a Type 3 bitmap in many installations
    # After a row's end, LaTeX would read [ and * as arguments.
    **{character: f"{{{character}}}" for character in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"\ensuremath{\pm}",
    "×": r"\ensuremath{\times}",
    "−": r"\ensuremath{-}",
    "†": r"\ensuremath{^\dagger}",
    "–": "--",
    "ß": r"\ss{}",
    "—": "---",
    **dict(zip("\u2018\u2019“”", ("`", "'", "``", "''"), strict=True)),
    "…": r"\ldots{}",
    "°": r"\ensuremath{^\circ}",
    **{
        c: f"\\{name}{{}}"
        for c, name in zip("øØæÆœŒłŁ", ["o", "O", "ae", "AE", "oe", "OE", "l", "L"], strict=True)
    },
    **{c: rf"\ensuremath{{\{name}}}" for c, name in _SYMBOLS.items()},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def file_stem(text: str) -> str:
    """Return the text in lower-case ASCII with underscores, as LaTeX's `\\input` can take it."""
    decomposed = unicodedata.normalize("NFKD", text).lower()
    stem = "_".join(re.findall(r"[a-z0-9]+", decomposed.encode("ascii", "ignore").decode()))
    # A checksum keeps apart texts that differ only in what is left out.
    if not stem or len(stem) > _LONGEST_STEM or any(c.isalnum() and c > "z" for c in decomposed):
        return f"{stem[:_LONGEST_STEM]}_{zlib.crc32(text.encode(errors='replace')):08x}".lstrip("_")
    return stem


def printable(text: str) -> str:
    """Return the text on one line, with composed accents and no control characters."""
    composed = unicodedata.normalize("NFC", text)
    return "".join(character if character.isprintable() else " " for character in composed)


def code_point(character: str) -> str:
    """Return a stand-in for a character that a font lacks."""
    return f"(U+{ord(character):04X})"


def markdown(text: str) -> str:
    # An underscore inside a word is not emphasis, and is left alone so that names can be searched.
    special = r"[\\`*|<>#$&~]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", printable(text))


def latex(text: str) -> str:
    """Return ASCII that pdflatex typesets as this text, with no package."""
    parts = re.split(r"(?<=-)(?=-)", printable(text))  # Two hyphens would become a dash.
    return "{}".join("".join(map(_latex_character, part)) for part in parts)


def spreadsheet(text: str) -> str:
    """Return text that a spreadsheet will not run as a formula."""
    text = printable(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not re.fullmatch(r"[+-]\d+(\.\d+)?", text) else text


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    letter, marks = parts[0], parts[1:]
    if letter.isascii() and marks in _ACCENTS:
        return f"\\{_ACCENTS[marks]}{{{letter}}}"
    return code_point(character)
