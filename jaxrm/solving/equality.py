"""Whether two answers are equal, as far as that can be told without algebra."""

import contextlib
import math
import re
from fractions import Fraction
from typing import NamedTuple

MOST_CHARACTERS = 1000
"""A longer answer is compared only as text, so that the cost stays linear in its length."""

_TEXT = r"\\(?:text|textbf|textrm|textit|mbox|mathrm|mathbf)\s*+"
_DECORATION = r"\\?\$|\\[()\[\]!,;:]|\\(?:left|right|displaystyle)\b|\*\*$|^\*\*"
_RESPELLINGS = [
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


class Form(NamedTuple):
    value: Fraction | str
    """A number, or else the text without its spacing and decoration."""
    unit: str
    name: str
    """The x of x = 4."""
    formula: str
    """The answer without its unit, in LaTeX."""

    @property
    def is_time(self) -> bool:
        return isinstance(self.value, str) and bool(_TIME.fullmatch(self.value))

    @property
    def is_words(self) -> bool:
        """Small letters without a vowel, as in xy, are a product."""
        letters = str(self.value)
        return bool(_WORDS.fullmatch(letters)) and not _VARIABLES.fullmatch(letters)

    @property
    def is_ratio(self) -> bool:
        """Whether a time may be a ratio instead: 9:16 is in lowest terms, and 3:45 is not."""
        terms = None if self.unit else _RATIO.fullmatch(self.formula.replace(" ", ""))
        return terms is not None and math.gcd(*map(int, terms.groups())) == 1

    @property
    def key(self) -> Fraction | str:
        """The value that equal answers share. Case counts in variables, and in genotypes as Aa."""
        folded = str(self.value).casefold()
        keeps_case = _VARIABLES.fullmatch(folded) or _GENOTYPE.fullmatch(folded)
        return folded if self.is_words and not keeps_case else self.value

    @property
    def is_formula(self) -> bool:
        is_plain = isinstance(self.value, Fraction) or self.is_time or self.value.isalpha()
        return not is_plain


def are_equal(one: Form, other: Form) -> bool:
    """A unit or a name that only one of them has is decoration."""
    has_conflict = _differ(one.unit, other.unit) or _differ(one.name, other.name)
    return one.key == other.key and not has_conflict


def settled(one: Form, other: Form) -> bool | None:
    """Equality under `--check math`. None if it takes algebra.

    math-verify drops units, rounds, and reads a time as a ratio and a word as a product.
    """
    if are_equal(one, other):
        return True
    if one.key == other.key or _differ(one.unit, other.unit):
        return False
    if isinstance(one.value, Fraction) and isinstance(other.value, Fraction):
        if "percent" in (one.unit, other.unit) and one.unit != other.unit:
            percent, share = (one, other) if one.unit else (other, one)
            return percent.value == 100 * share.value
        may_be_rounded = _recurs(one.value) != _recurs(other.value)
        return None if may_be_rounded else False
    if (one.is_words and other.is_words) or (one.is_time and other.is_time):
        return False
    if any(form.is_time and not form.is_ratio for form in (one, other)):
        return False
    return False if max(len(one.formula), len(other.formula)) > MOST_CHARACTERS else None


def _differ(one: str, other: str) -> bool:
    return bool(one and other and one != other)


def _recurs(number: Fraction) -> bool:
    """Whether its decimals never end."""
    return pow(10, number.denominator.bit_length(), number.denominator) != 0


def form_of(answer: str) -> Form:
    text = answer.strip().removesuffix(".")
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    text = " ".join(text.split()).removesuffix(".")
    if len(text) > MOST_CHARACTERS:
        return Form(_bare(text), "", "", text)
    if whole := _WRAPPED.fullmatch(text):
        formula, words = _without_unit(whole[1].strip())
        formula = formula if words else text
    else:
        formula, words = _without_unit(text)
    name, bare = "", _bare(formula)
    if named := _NAME.fullmatch(bare):
        name, bare = named.groups()
    if ", " not in formula and _THOUSANDS.fullmatch(bare):
        bare = bare.replace(",", "")
    value = _value(bare)
    while words and words[0] in _SCALES and isinstance(value, Fraction):
        scale = _SCALES[words.pop(0)]
        value, formula = value * scale, rf"{formula} \times {scale}"
    if words and words[0] in _SCALES:
        return Form(_bare(text), "", "", text)
    formula = _E_NOTATION.sub(r" \\times 10^{\1}", formula)
    formula = formula.replace(r"\text{ degree }", r"^\circ").replace(r"\text{ percent }", r"\%")
    return Form(value, _unit(words), name, formula)


def _bare(text: str) -> str:
    """A space between two digits stays."""
    text = " ".join(_WRAPPED.sub(r"\1", text).split())
    return _NEEDLESS_SPACE.sub("", _ONE_CHARACTER.sub(r"\1\2", text)).removesuffix(".")


def _without_unit(text: str) -> tuple[str, list[str]]:
    """A quantity, and the words of its unit."""
    quantity, words = text, list[str]()
    while tail := _TAIL.search(quantity, max(len(quantity) - 80, 0)):
        own = re.findall(r"[a-z]+|\d+", _WRAPPED.sub(r" \1 ", tail[0]).lower())
        if own and _may_be_variables(tail[0], own):
            break
        quantity, words = quantity[: tail.start()], [*map(_singular, own), *words]
    is_quantity = re.search(r"\d|\\pi", quantity) and not quantity.endswith(("+", "-", "=", "_"))
    has_unit = any(not _UNITS.get(word, word).isdigit() for word in words)
    if not (is_quantity and has_unit) or words[0].isdigit() or _NO_UNIT.search(" ".join(words)):
        return text, []
    spelt = text.removeprefix(quantity).strip()
    return quantity.replace(f"{spelt},", ","), words  # Each item of a list may have it.


def _may_be_variables(tail: str, words: list[str]) -> bool:
    r"""Short words outside \text{}, unless they are known, or are a rate such as m/s."""
    first = _singular(words[0])
    is_known = len(first) > 1 and first in (*_UNITS, "per")
    is_rate = "/" in tail and words[-1] in _UNITS
    return not (tail.startswith("\\") or len(words[0]) > 3 or is_known or is_rate)


def _singular(word: str) -> str:
    """ms is no plural of m."""
    return word.removesuffix("s") if len(word) > 2 and not _NO_UNIT.fullmatch(word) else word


def _unit(words: list[str]) -> str:
    """One spelling, in which square metres per second are `m 2 s`."""
    unit = " ".join(_UNITS.get(word, word) for word in words if word != "per")
    return re.sub(r"^([23]) (\w+)", r"\2 \1", unit)


def _value(text: str) -> Fraction | str:
    with contextlib.suppress(ZeroDivisionError):
        if _PLAIN_NUMBER.fullmatch(text):
            return Fraction(text)
        if fraction := _FRACTION.fullmatch(text):
            sign, whole, above, below = fraction.groups()
            size = int(whole or 0) + Fraction(int(above), int(below))
            return -size if sign else size
        if power := _POWER_OF_TEN.fullmatch(text):
            sign, factor, exponent = power.groups()
            return Fraction(f"{sign}{factor or 1}e{exponent}")
    spelt = _TIME.fullmatch(text) or _CHOICE.fullmatch(text)
    return spelt[1] if spelt else text
