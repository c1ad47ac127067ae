"""Math-Shepherd: `input` has a tag after each step, and `label` is that text with + or - for it.

OpenRLHF's copy lists the signs alone, in `value`.
"""

from jaxrm.data.draft import Draft, Label
from jaxrm.data.layouts.base import Layout, Reading, one_each, stepped
from jaxrm.data.record import BadValue, Record, list_of, probability, text, unpacked

_TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
_SIGNS = {"+": 1.0, "-": 0.0}


def _sign(value: object) -> Label:
    return _SIGNS[value] if isinstance(value, str) and value in _SIGNS else probability(value)


def _read(record: Record, reading: Reading) -> list[Draft]:
    *pieces, rest = record.get("input", text).split(_TAG)
    if not pieces or rest.strip():
        raise record.field_error("input", f"should end with the step tag {_TAG}")

    def signs(value: object) -> list[Label]:
        if isinstance(unpacked(value), list):
            return list_of(_sign)(value)
        labelled, at = text(value), 0
        labels: list[Label] = []
        for piece in pieces:
            sign = labelled[at + len(piece) : at + len(piece) + 1]
            if not labelled.startswith(piece, at) or sign not in _SIGNS:
                raise BadValue(f"the input with + or - for each {_TAG}", labelled[at:])
            labels.append(_SIGNS[sign])
            at += len(piece) + 1
        return labels

    name = record.first_of(["label", "value", "labels"]) or "label"
    unknown: list[Label] = [None] * len(pieces)
    labels = reading.label(record, name, signs) or unknown
    if reading.scoring and len(labels) != len(pieces):
        labels = unknown
    one_each(record, name, labels, len(pieces), "steps")
    start = max(pieces[0].find("Step 1:"), 0)
    steps = [piece.strip() for piece in (pieces[0][start:], *pieces[1:])]
    return [Draft([stepped(pieces[0][:start].rstrip(), steps, labels, reading)])]


def _is_tagged(record: Record) -> bool:
    tagged = record.raw("input")
    return isinstance(tagged, str) and tagged.rstrip().endswith((f" {_TAG}", f"\n{_TAG}"))


MATH_SHEPHERD = Layout("math_shepherd", "steps", [("input",)], _read, fits=_is_tagged)
