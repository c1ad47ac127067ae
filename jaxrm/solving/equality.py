"""This module compares answers, as far as that can be done without algebra."""

import contextlib
import math
import re
from fractions import Fraction
from typing import NamedTuple

MAX_CHARACTERS = 1000
"""A longer answer is compared only as text, so that the cost stays linear in its length."""

_TEXT = r"\\(?:text|textbf|textrm|textit|mbox|mathrm|mathbf)\s*+"
_DECORATION = r"\\?\$|\\[()\[\]!,;:]|\\(?:left|right|displaystyle)\b|\*\*$|^\*\*"
_NORMALIZATIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"(\\\\)|{_DECORATION}", r"\1"),
        (r"(?<!\\)\\ |\\q?quad\b|~|\s+", " "),
        (r"\{,\}", ","),
        (r"\N{MINUS SIGN}", "-"),
        (r"\\[dt]frac", r"\\frac"),
        (r"(\\frac|\\sqrt) *+(\d)", r"\1{\2}"),
        (r"(\\frac\{[^{}]*+\}) *+(\w)", r"\1{\2}"),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree\b|\N{DEGREE SIGN}", r"\\text{ degree }"),
        (r"\\?%", r"\\text{ percent }"),
        (r"(?i)(?<![a-z])([ap])\.m\b\.?", r"\1m"),
    )
]
_WRAPPED = re.compile(_TEXT + r"\{([^{}]*+)\}")
_ONE_CHARACTER = re.compile(r"([_^])\{(\w)\}")
_NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_NAME = re.compile(r"((?:[a-zA-Z]|\\[a-zA-Z]+)(?:_\w)?)=([^=]+)")
_CHOICE = re.compile(r"\(([A-Z])\)")

_DECIMAL = r"(?:\d++\.?\d*+|\.\d++)"
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_PLAIN_NUMBER = re.compile(rf"[+-]?(?:\d++/\d++|{_DECIMAL}(?:[eE][+-]?\d{{1,3}})?)")
_FRACTION = re.compile(r"(-?)(\d*)\\frac\{(-?\d+)\}\{(\d+)\}")
_POWER_OF_TEN = re.compile(
    rf"(-?)(?:({_DECIMAL})(?:\\times|\\cdot|[x*\N{{MULTIPLICATION SIGN}}]))?"
    r"10\^[{(]?([+-]?\d{1,3})[})]?"
)
_E_NOTATION = re.compile(r"(?<=\d)[eE]([+-]?\d{1,3})\b")
_TIME = re.compile(r"0?(\d?\d:[0-5]\d(?::[0-5]\d)?)")
_WORDS = re.compile(r"[^\W\d_]{2,}")
_GENOTYPE = re.compile(r"(?:([a-z])\1)+")
_RATIO = re.compile(r"([1-9]\d?):([1-9]\d)")
_VARIABLES = re.compile(r"[b-df-hj-np-tv-z]+")

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "dozen": 12}
_SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "mph": "",
    "day": "",
    "am": "",
    "pm": "",
    "degree": "deg",
    "2": "square squared sq",
    "3": "cubic cubed",
}
_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in (unit, *words.split())}
_NO_UNIT = re.compile(
    r"\b(?:[eik]|pi|and|or|not?|if|to|plus|minus|more|less|fewer|least|most|root|sqrt|factorial"
    r"|alpha|beta|theta|sinh?|cosh?|half|halve|third|quarter"
    r"|(?:four|fif|six|seven|eigh|nin|ten|twelf|\w+teen|hundred|thousand)th)\b"
)
_TAIL = re.compile(
    rf"(?:{_TEXT}\{{[a-zA-Z ./^23]++\}}| [a-zA-Z][a-zA-Z/]*+\.?| )(?:\^\{{?[23]\}}?)?$"
)


class NormalizedAnswer(NamedTuple):
    """This is an answer that is split into its value, its unit and its variable's name."""

    value: Fraction | str
    """A number, or else the text without its spacing and decoration."""
    unit: str
    name: str
    """The variable's name, such as the x of x = 4."""
    formula: str
    """The answer without its unit, in LaTeX."""

    @property
    def is_time(self) -> bool:
        return isinstance(self.value, str) and bool(_TIME.fullmatch(self.value))

    @property
    def is_words(self) -> bool:
        """Return whether the value is words. Lowercase letters without a vowel are a product."""
        letters = str(self.value)
        return bool(_WORDS.fullmatch(letters)) and not _VARIABLES.fullmatch(letters)

    @property
    def is_ratio(self) -> bool:
        """Return whether a time may be a ratio: 9:16 is in lowest terms, and 3:45 is not."""
        terms = None if self.unit else _RATIO.fullmatch(self.formula.replace(" ", ""))
        return terms is not None and math.gcd(*map(int, terms.groups())) == 1

    @property
    def key(self) -> Fraction | str:
        """Return what equal answers share. Case counts in variables, and in genotypes like Aa."""
        folded = str(self.value).casefold()
        keeps_case = _VARIABLES.fullmatch(folded) or _GENOTYPE.fullmatch(folded)
        return folded if self.is_words and not keeps_case else self.value

    @property
    def is_formula(self) -> bool:
        is_plain = isinstance(self.value, Fraction) or self.is_time or self.value.isalpha()
        return not is_plain


def are_equal(first: NormalizedAnswer, second: NormalizedAnswer) -> bool:
    """Return whether two answers are equal. A unit or a name that only one has is ignored."""
    has_conflict = _differ(first.unit, second.unit) or _differ(first.name, second.name)
    return first.key == second.key and not has_conflict


def equal_without_algebra(first: NormalizedAnswer, second: NormalizedAnswer) -> bool | None:
    """Return whether two answers are equal under `--check math`, or None if that takes algebra.

    These cases are decided here because math-verify drops units, rounds, and reads a time as a
    ratio and a word as a product.
    """
    if are_equal(first, second):
        return True
    if first.key == second.key or _differ(first.unit, second.unit):
        return False
    if isinstance(first.value, Fraction) and isinstance(second.value, Fraction):
        if "percent" in (first.unit, second.unit) and first.unit != second.unit:
            percent, share = (first, second) if first.unit else (second, first)
            return percent.value == 100 * share.value
        may_be_rounded = _is_repeating_decimal(first.value) != _is_repeating_decimal(second.value)
        return None if may_be_rounded else False
    if (first.is_words and second.is_words) or (first.is_time and second.is_time):
        return False
    if any(form.is_time and not form.is_ratio for form in (first, second)):
        return False
    is_too_long = max(len(first.formula), len(second.formula)) > MAX_CHARACTERS
    return False if is_too_long else None


def _differ(first: str, second: str) -> bool:
    return bool(first and second and first != second)


def _is_repeating_decimal(number: Fraction) -> bool:
    """Return whether the number's decimals never end."""
    return pow(10, number.denominator.bit_length(), number.denominator) != 0


def normalize(answer: str) -> NormalizedAnswer:
    """Parse an answer's text, so that different ways to write one value compare equal."""
    text = answer.strip().removesuffix(".")
    for pattern, replacement in _NORMALIZATIONS:
        text = pattern.sub(replacement, text)
    text = " ".join(text.split()).removesuffix(".")
    if len(text) > MAX_CHARACTERS:
        return NormalizedAnswer(_stripped(text), "", "", text)
    if whole := _WRAPPED.fullmatch(text):
        formula, words = _without_unit(whole[1].strip())
        formula = formula if words else text
    else:
        formula, words = _without_unit(text)
    name, bare = "", _stripped(formula)
    if named := _NAME.fullmatch(bare):
        name, bare = named.groups()
    if ", " not in formula and _THOUSANDS.fullmatch(bare):
        bare = bare.replace(",", "")
    value = _value(bare)
    while words and words[0] in _SCALES and isinstance(value, Fraction):
        scale = _SCALES[words.pop(0)]
        value, formula = value * scale, rf"{formula} \times {scale}"
    if words and words[0] in _SCALES:
        return NormalizedAnswer(_stripped(text), "", "", text)
    formula = _E_NOTATION.sub(r" \\times 10^{\1}", formula)
    formula = formula.replace(r"\text{ degree }", r"^\circ").replace(r"\text{ percent }", r"\%")
    return NormalizedAnswer(value, _unit(words), name, formula)


def _stripped(text: str) -> str:
    """Remove text commands and spaces, but keep a space between two digits."""
    text = " ".join(_WRAPPED.sub(r"\1", text).split())
    return _NEEDLESS_SPACE.sub("", _ONE_CHARACTER.sub(r"\1\2", text)).removesuffix(".")


def _without_unit(text: str) -> tuple[str, list[str]]:
    """Split a text into a quantity and the words of its unit."""
    quantity, words = text, list[str]()
    while tail := _TAIL.search(quantity, max(len(quantity) - 80, 0)):
        tail_words = re.findall(r"[a-z]+|\d+", _WRAPPED.sub(r" \1 ", tail[0]).lower())
        if tail_words and _may_be_variables(tail[0], tail_words):
            break
        quantity, words = quantity[: tail.start()], [*map(_singular, tail_words), *words]
    is_quantity = re.search(r"\d|\\pi", quantity) and not quantity.endswith(("+", "-", "=", "_"))
    has_unit = any(not _UNITS.get(word, word).isdigit() for word in words)
    if not (is_quantity and has_unit) or words[0].isdigit() or _NO_UNIT.search(" ".join(words)):
        return text, []
    unit_text = text.removeprefix(quantity).strip()
    return quantity.replace(f"{unit_text},", ","), words  # Each item of a list may have it.


def _may_be_variables(tail: str, words: list[str]) -> bool:
    r"""Return whether these are short words outside \text{}, and no known unit or rate like m/s."""
    first = _singular(words[0])
    is_known = len(first) > 1 and first in (*_UNITS, "per")
    is_rate = "/" in tail and words[-1] in _UNITS
    return not (tail.startswith("\\") or len(words[0]) > 3 or is_known or is_rate)


def _singular(word: str) -> str:
    """Remove a plural's s, but not from a short word: ms is no plural of m."""
    return word.removesuffix("s") if len(word) > 2 and not _NO_UNIT.fullmatch(word) else word


def _unit(words: list[str]) -> str:
    """Return a unit's canonical spelling, in which square metres per second are `m 2 s`."""
    unit = " ".join(_UNITS.get(word, word) for word in words if word != "per")
    return re.sub(r"^([23]) (\w+)", r"\2 \1", unit)


def _value(text: str) -> Fraction | str:
    with contextlib.suppress(ZeroDivisionError):
        if _PLAIN_NUMBER.fullmatch(text):
            return Fraction(text)
        if fraction := _FRACTION.fullmatch(text):
            sign, whole, numerator, denominator = fraction.groups()
            size = int(whole or 0) + Fraction(int(numerator), int(denominator))
            return -size if sign else size
        if power := _POWER_OF_TEN.fullmatch(text):
            sign, factor, exponent = power.groups()
            return Fraction(f"{sign}{factor or 1}e{exponent}")
    time_or_choice = _TIME.fullmatch(text) or _CHOICE.fullmatch(text)
    return time_or_choice[1] if time_or_choice else text
